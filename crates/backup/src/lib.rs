//! The backup code that the agent and the command line share. Any data that may be large is streamed.

mod applied;
mod archive;
mod bucket;
mod secrets;

pub use applied::Published;
pub use archive::{Contents, Manifest};
pub use bucket::Bucket;
pub use secrets::secrets_by_key;

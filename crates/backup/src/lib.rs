//! What the agent and the command line share for backups. Whatever may be large is streamed.

mod applied;
mod archive;
mod bucket;
mod etcd;

pub use applied::Published;
pub use archive::{Contents, Manifest};
pub use bucket::Bucket;
pub use etcd::{Etcdctl, MemberStatus, Scratch};

//! The one way in which Kubestead talks to etcd: typed requests to the JSON gateway on a member's client port.
//!
//! Work on data that no member serves is done by etcd's own programs. [`restore`] runs `etcdutl`, and [`Scratch`] runs
//! a temporary member.

mod client;
mod connection;
mod messages;
mod scalars;
mod scratch;
mod snapshot;

pub use client::Client;
pub use connection::{Connection, Credentials, Refused};
pub use messages::{Alarm, AlarmKind, Entry, Member, Members, Page, Status};
pub use scratch::Scratch;
pub use snapshot::restore;

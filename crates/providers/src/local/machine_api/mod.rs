//! Lets the operator manage local machines. The operator runs inside one of them, so a process on the host, the machine
//! API, takes the place of a cloud's API. Only the control plane's machines have its socket. Messages, file names and
//! the hidden subcommand call this process the porter.
//!
//! A connection carries one call as a line of JSON, after one byte that passes the file descriptors of the caller's
//! standard streams.

mod client;
mod server;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

pub use client::{MachineApi, run_through};
use kubestead_spec::{ClusterId, Name};
use serde::{Deserialize, Serialize};
pub use server::serve;
pub(super) use server::{is_running, keep};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Call {
    List,
    Create(Name),
    Delete(ClusterId, Name),
    /// Runs a command on a machine. The command is killed when the connection closes.
    Run(Name, Vec<String>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Answer {
    /// The cluster's ID and its machines, each with its address and whether it is running.
    Machines(Option<ClusterId>, BTreeMap<Name, (Ipv4Addr, bool)>),
    Made(Ipv4Addr),
    Ended(u8),
    Failed(String),
}

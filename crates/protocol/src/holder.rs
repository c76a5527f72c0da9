//! Who holds the lease, or asks for it.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// One run of a command that changes the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// A random ID, by which an agent recognises a run that reconnects.
    pub run: u64,
    pub command: String,
    pub user: String,
    pub host: String,
    pub pid: u32,
    pub since: Timestamp,
}

impl Holder {
    /// The command of a control-plane agent that changes the roster, or finishes the last request of a run that has
    /// died. It holds the lease only for a moment.
    pub const AGENT: &str = "agent";
    /// The command of a run by a host in pull mode.
    pub const PULL: &str = "agent pull";
    /// The command of a run by the operator, on a control-plane node.
    pub const OPERATOR: &str = "agent operate";

    /// Describes a run of this process that begins now.
    pub fn new(command: &str, user: String, host: String) -> Self {
        let run = u64::from_be_bytes(kubestead_pki::random());
        Self { run, command: command.into(), user, host, pid: std::process::id(), since: Timestamp::now() }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, user, host, pid, since, .. } = self;
        write!(f, "`kubestead {command}`, run by {user} on {host} (process {pid}) since {since:.0}")
    }
}

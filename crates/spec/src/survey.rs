//! What a borrowed host is like, as a shell can tell before anything of ours is on it.

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::{Cidr, ClusterId, Name};

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Survey {
    pub owner: Option<Owner>,
    /// As `uname` gives them.
    pub system: String,
    pub kernel: String,
    pub machine: String,
    pub distribution: String,
    /// None unless it is the init system.
    pub systemd: Option<u32>,
    pub glibc: Option<(u32, u32)>,
    pub nft: Option<String>,
    pub cgroup_controllers: BTreeSet<String>,
    pub shared_kernel: bool,
    pub selinux_enforcing: bool,
    /// Whether our store would be on a file system that runs no programs.
    pub noexec: bool,
    pub machine_id: String,
    /// How many seconds its clock is ahead of ours.
    pub clock_ahead: i64,
    pub free_mib: Option<u64>,
    pub memory_mib: Option<u64>,
    /// Without loopback.
    pub addresses: BTreeSet<Ipv4Addr>,
    /// The one that SSH came in by.
    pub login_address: Option<Ipv4Addr>,
    /// Each with its link. The default route is `0.0.0.0/0`.
    pub routes: Vec<(Cidr, String)>,
    /// The addresses that its routes send from, each with its link.
    pub sources: BTreeSet<(Ipv4Addr, String)>,
    /// With `0.0.0.0` for every address.
    pub listeners: BTreeSet<(Port, Ipv4Addr)>,
    /// Those of the programs and libraries that we ask about.
    pub programs: BTreeSet<String>,
    /// Other container engines and Kubernetes that run, or will at the next boot.
    pub rivals: BTreeSet<String>,
    /// Those of the paths that a node writes which exist.
    pub occupied: Vec<String>,
    /// Those of `layout::SHARED_FOLDERS` which exist.
    pub folders: Vec<String>,
    pub firewall: Option<Firewall>,
    /// iptables' FORWARD chain.
    pub forward_rules: Vec<String>,
    pub uses_proxy: bool,
    /// As they would be pinned.
    pub host_keys: Vec<String>,
}

impl Survey {
    /// Whether kubeadm's files are in place, or on their way out or back.
    pub fn is_kubeadms(&self) -> bool {
        self.occupied
            .iter()
            .any(|path| [crate::kubeadm::KUBELET_CONFIG, crate::layout::TAKEOVER].contains(&path.as_str()))
    }
}

/// The stamp on a borrowed host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    pub cluster: ClusterId,
    pub name: Name,
    #[serde(default)]
    pub cluster_name: Option<Name>,
    /// Those of `layout::SHARED_FOLDERS` which the host did not have.
    #[serde(default)]
    pub made: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Firewall {
    Firewalld,
    Ufw,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Port {
    Tcp(u16),
    Udp(u16),
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(port) => write!(f, "{port}/tcp"),
            Self::Udp(port) => write!(f, "{port}/udp"),
        }
    }
}

/// A way that must be open from one host to another.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub from: Name,
    pub to: Name,
    pub address: Ipv4Addr,
    pub port: Port,
    /// Whether the far end needs a stand-in listener, since it is no node yet.
    pub listen: bool,
}

/// The numbers in a version such as `6.1.0-18-amd64`, to compare.
pub fn numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

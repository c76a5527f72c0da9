//! What a node measures about itself. Rendering reads these instead of assuming them.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::lock::Arch;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    pub arch: Arch,
    pub cgroup_v2: bool,
    /// Whether limits may rise and OOM scores fall, which takes `CAP_SYS_RESOURCE`.
    pub may_raise_limits: bool,
    /// The hard limit on open files.
    pub max_open_files: u64,
    /// Whether kernel-wide settings belong to someone else, as in a container.
    pub shared_kernel: bool,
    pub cpus: u32,
    pub memory_mib: u64,
    /// The MTU of the link that has the node's address, once the node has both.
    pub mtu: Option<u32>,
    /// Name servers that pods can reach, so none on loopback.
    pub resolvers: Vec<IpAddr>,
}

impl Facts {
    /// The link's MTU, less the 50 bytes that VXLAN adds to each packet.
    pub fn pod_mtu(&self) -> Option<u32> {
        self.mtu?.checked_sub(50)
    }
}

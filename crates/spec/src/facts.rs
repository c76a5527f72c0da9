//! What a node measures about itself. Rendering reads these instead of assuming them.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::lock::Arch;
use crate::node::PodNetwork;
use crate::tunnel::{Stage, Stages};

const WIREGUARD_OVERHEAD: u32 = 60;
const LEAST_IPV6_MTU: u32 = 1280;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    pub arch: Arch,
    pub cgroup_v2: bool,
    /// This is true if resource limits may be raised and OOM scores lowered, which takes `CAP_SYS_RESOURCE`.
    pub may_raise_limits: bool,
    /// This is the hard limit on open files.
    pub max_open_files: u64,
    /// This is true if kernel-wide settings belong to someone else, as in a container.
    pub shared_kernel: bool,
    pub cpus: u32,
    pub memory_mib: u64,
    /// This is the MTU of the interface that has the node's address. It is None until there is such an interface.
    pub mtu: Option<u32>,
    /// Pods can reach these name servers, so none of them is on loopback.
    pub resolvers: Vec<IpAddr>,
}

impl Facts {
    /// Returns the interface's MTU, less the 50 bytes that VXLAN adds to each packet.
    pub fn overlay_mtu(&self) -> Option<u32> {
        self.mtu?.checked_sub(50)
    }

    /// Returns the interface's MTU, less what WireGuard adds to each packet.
    pub fn tunnel_mtu(&self) -> Option<u32> {
        self.mtu?.checked_sub(WIREGUARD_OVERHEAD)
    }

    /// Returns the MTU of a new pod on the node with this address. A larger packet, as from an older pod or a pod on a
    /// private node, still arrives, since it crosses the tunnel in two fragments.
    pub fn pod_mtu(&self, network: &PodNetwork, address: Ipv4Addr) -> Option<u32> {
        let overlay = self.overlay_mtu()?;
        if Stages::of(network.encryption).between(address, address) == Stage::Off {
            return Some(overlay);
        }
        let least = if network.cluster6.is_some() { LEAST_IPV6_MTU.min(overlay) } else { 0 };
        Some(overlay.checked_sub(WIREGUARD_OVERHEAD)?.max(least))
    }
}

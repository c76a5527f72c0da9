//! Who may reach a node's ports and pods. The other nodes come from the roster, so they are not named here.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{AnyCidr, Cidr};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostFirewall {
    pub pods: Vec<AnyCidr>,
    pub services: Vec<AnyCidr>,
    /// These ranges may reach everything that a node may.
    pub trusted: Vec<AnyCidr>,
    /// These TCP ports answer only nodes, pods and trusted ranges.
    pub closed_ports: BTreeSet<u16>,
    /// Each opening lets more sources reach one of the closed ports.
    pub openings: Vec<Opening>,
    /// The pod network's VXLAN uses this UDP port, which answers only nodes.
    pub overlay_port: Option<u16>,
    pub pod_links: PodLinks,
    /// If this is true, packets from outside the cluster to pods' addresses are dropped. Where eBPF serves node ports,
    /// packets to a node port look the same.
    pub closes_pods: bool,
    pub allows_metadata: bool,
    /// This is true if the user has asked for the host to forward IPv4 for others.
    pub routes_ipv4: bool,
    pub routes_ipv6: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub port: u16,
    pub from: Vec<Cidr>,
}

/// Says how much is known about the interfaces that pods' packets pass through.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PodLinks {
    /// The network is the built-in one, so its interfaces are known.
    Builtin,
    /// One of Kubestead's charts runs the network. The pods' addresses are known, but their interfaces are not.
    Chart,
    /// The user's own plugin may give pods any address, so every packet that does not come by an uplink counts as a
    /// pod's.
    Unknown,
}

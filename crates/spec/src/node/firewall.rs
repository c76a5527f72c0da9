//! Who may reach a node's ports and pods. The other nodes come from the roster, so they are not named here.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{AnyCidr, Cidr};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostFirewall {
    pub pods: Vec<AnyCidr>,
    pub services: Vec<AnyCidr>,
    /// The ranges that may reach all that a node may.
    pub trusted: Vec<AnyCidr>,
    /// The TCP ports that answer only nodes, pods and trusted ranges.
    pub closed_ports: BTreeSet<u16>,
    /// The further sources that some of those ports answer.
    pub openings: Vec<Opening>,
    /// The UDP port of the pod network's VXLAN, which answers only nodes.
    pub overlay_port: Option<u16>,
    pub pod_links: PodLinks,
    /// Whether strangers' packets to pods' addresses are dropped. Where eBPF serves node ports, those look the same.
    pub closes_pods: bool,
    pub allows_metadata: bool,
    /// Whether the user has asked for the host to forward IPv4 for others.
    pub routes_ipv4: bool,
    pub routes_ipv6: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub port: u16,
    pub from: Vec<Cidr>,
}

/// How much is known of the ways that pods' packets take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PodLinks {
    /// The network is the built-in one, so its links are known.
    Builtin,
    /// A chart of ours runs the network. The pods' addresses are known, but their links are not.
    Chart,
    /// The user's own plugin may give pods any address, so whatever does not come by an uplink counts as a pod's.
    Unknown,
}

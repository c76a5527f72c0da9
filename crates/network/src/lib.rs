//! The built-in pod network: a VXLAN overlay between nodes, and one nftables table on each.
//!
//! Both follow the roster on the node's disk, so they need no API server.

mod netlink;
mod overlay;
mod pods;
pub mod rules;
mod table;

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use kubestead_spec::Cidr;
use kubestead_spec::node::PodNetwork;
use kubestead_spec::roster::Roster;

pub use netlink::Netlink;
pub use overlay::DEVICE;
pub use pods::CNI_RESULTS;
pub use table::has_service_rules;

/// What one node's network must be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    pub address: Ipv4Addr,
    pub pods: PodNetwork,
    pub services: Cidr,
    /// Every other node's address and pod range.
    pub peers: Vec<(Ipv4Addr, Cidr)>,
}

impl Topology {
    pub fn new(address: Ipv4Addr, pods: PodNetwork, roster: &Roster) -> Self {
        let others = roster.members.values().filter(|member| member.pod_range != pods.range);
        let peers = others.map(|member| (member.address, member.pod_range)).collect();
        Self { address, pods, services: roster.service_cidr, peers }
    }
}

/// Keeps the kernel equal to a topology.
#[derive(Default)]
pub struct Keeper {
    table: table::Table,
}

impl Keeper {
    /// Changes only what differs, and returns a line for each kind of change.
    pub async fn keep(&mut self, netlink: &Netlink, topology: &Topology, mtu: u32) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        // The table comes first: it guards the overlay's port.
        if self.table.keep(rules::compile(topology)).await? {
            changes.push(format!("loaded the nftables table {}", rules::TABLE));
        }
        const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
        if std::fs::read(FORWARDING).is_ok_and(|value| value != b"1\n") {
            std::fs::write(FORWARDING, "1").context("cannot turn on net.ipv4.ip_forward")?;
            changes.push("turned on net.ipv4.ip_forward".into());
        }
        let routes = netlink.routes().await?;
        changes.extend(overlay::keep(netlink, topology, mtu, &routes).await?);
        changes
            .extend(pods::keep(netlink, topology, &routes).await.context("cannot set the routes to this node's pods")?);
        Ok(changes)
    }
}

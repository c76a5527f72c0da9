//! The built-in pod network: a VXLAN overlay between nodes, and one nftables table on each.
//!
//! Both follow the roster on the node's disk, so they need no API server.

mod netlink;
mod overlay;
pub mod rules;

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use kubestead_spec::Cidr;
use kubestead_spec::node::PodNetwork;
use kubestead_spec::roster::Roster;
use kubestead_sys::process;

pub use netlink::Netlink;
pub use overlay::DEVICE;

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
    /// The rules that were loaded last, and how `nft` listed them then.
    loaded: Option<(String, String)>,
}

impl Keeper {
    /// Changes only what differs, and returns a line for each kind of change.
    pub async fn keep(&mut self, netlink: &Netlink, topology: &Topology, mtu: u32) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        // The table comes first: it guards the overlay's port.
        if self.keep_table(&rules::compile(topology)).await? {
            changes.push(format!("loaded the nftables table {}", rules::TABLE));
        }
        const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
        if std::fs::read(FORWARDING).is_ok_and(|value| value != b"1\n") {
            std::fs::write(FORWARDING, "1").context("cannot turn on net.ipv4.ip_forward")?;
            changes.push("turned on net.ipv4.ip_forward".into());
        }
        changes.extend(overlay::keep(netlink, topology, mtu).await?);
        Ok(changes)
    }

    async fn keep_table(&mut self, rules: &str) -> Result<bool> {
        let list = || process::run("nft", ["list", "table", "inet", rules::TABLE]);
        if let Some((loaded, listing)) = &self.loaded
            && loaded == rules
            && list().await.is_ok_and(|found| found == *listing)
        {
            return Ok(false);
        }
        process::finish(&mut process::command("nft", ["-f", "-"]), rules.as_bytes(), process::QUICK).await?;
        self.loaded = Some((rules.to_owned(), list().await?));
        Ok(true)
    }
}

//! The node that policies are compiled for.

use std::net::IpAddr;

use ipnet::IpNet;

use super::text::Family;

/// The node that rules are made for.
#[derive(Debug, Clone, PartialEq)]
pub struct Scope {
    pub node: String,
    /// `own` holds this node's pod ranges and `cluster` holds the cluster's. Each has one range for each address
    /// family.
    pub own: Vec<IpNet>,
    pub cluster: Vec<IpNet>,
    pub isolate: bool,
    /// Each other node's address, paired with the address that the node sends from on the overlay.
    pub tunnels: Vec<(IpAddr, IpAddr)>,
}

impl Scope {
    /// Returns the entry for the [check pod](crate::check_pod), which is like a pod that no policy selects.
    pub(super) fn check_pod_verdict(&self) -> Option<(IpAddr, String)> {
        let range = self.own.iter().find(|range| range.addr().is_ipv4())?;
        Some((range.broadcast(), "accept".into()))
    }

    pub(super) fn families(&self) -> impl Iterator<Item = Family> {
        self.own.iter().map(|range| Family::of(range.addr()))
    }
}

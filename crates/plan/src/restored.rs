//! Decides how the data from a backup is fitted to the cluster as it is now.

use jiff::Timestamp;
use kubestead_k8s::Node;
use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, Fixed};
use kubestead_spec::node::Component;
use kubestead_spec::roster::Roster;
use serde_json::json;

use crate::objects::nodes;

/// What becomes of a restored Node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeFate {
    Stays,
    /// The Node is created again, and its pods stay. It has a member's name but another pod range, and a Node's pod
    /// range cannot be changed.
    MadeAnew,
    /// The Node is deleted with its pods, so that their controllers create them again elsewhere.
    Dropped,
}

/// Decides what becomes of a restored Node. A Node that is not in the roster is left alone if Kubestead did not create
/// it.
pub fn fate(node: &Node, roster: &Roster) -> NodeFate {
    let name = node.metadata.name.parse::<Name>().ok();
    match name.and_then(|name| roster.members.get(&name)) {
        Some(member) if node.spec.pod_cidr.as_deref().is_some_and(|range| range != member.pod_range.to_string()) => {
            NodeFate::MadeAnew
        }
        None if nodes::is_ours(node) => NodeFate::Dropped,
        _ => NodeFate::Stays,
    }
}

/// Returns the first immutable field in which a file differs from a backup's file, with the backup's value.
pub fn departure(now: &Cluster, then: &Cluster) -> Option<(&'static str, String)> {
    let network = &then.spec.network;
    let domain = now.spec.network.domain.as_str();
    // If the kubelets were given a domain by hand, the backup's pods use that domain.
    let by_hand = then.nodes().iter().all(|node| {
        let kubelet = then.tuning(node, Component::Kubelet);
        let flag = kubelet.flags.get("cluster-domain").map(|flag| json!(flag));
        flag.as_ref().or(kubelet.config.get("clusterDomain")).is_some_and(|given| given == domain)
    });
    if network.domain.as_str() != domain && !by_hand {
        return Some(("network.domain", network.domain.as_str().into()));
    }
    // The runtime is not compared, since new machines may run another runtime with the same data.
    now.departs_from(Fixed { runtime: now.spec.runtime, ..then.fixed() }, network.pod_cidr, network.service_cidr)
}

/// Returns how far to raise a snapshot's revision. The raised revision grows with the clock, faster than etcd can
/// write, so it is above every revision that a watcher has seen, even after several restores.
pub fn bump(revision: u64, now: Timestamp) -> u64 {
    (now.as_second().unsigned_abs() * 100_000).checked_sub(revision).filter(|bump| *bump > 0).unwrap_or(1_000_000_000)
}

//! How restored data fits the cluster of today.

use jiff::Timestamp;
use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, Fixed};
use kubestead_spec::node::Component;
use kubestead_spec::roster::Roster;
use serde_json::{Value, json};

use crate::objects::nodes;

/// What becomes of a restored Node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeFate {
    Stays,
    /// Its name is a member's, but its pod range is not, and that cannot be changed. Its pods stay.
    MadeAnew,
    /// With its pods, for their controllers to make them again elsewhere.
    Dropped,
}

/// A Node that we have not made is left alone.
pub fn fate(node: &Value, roster: &Roster) -> NodeFate {
    let name = node["metadata"]["name"].as_str().and_then(|name| name.parse::<Name>().ok());
    match name.and_then(|name| roster.members.get(&name)) {
        Some(member) if node["spec"]["podCIDR"].as_str().is_some_and(|range| range != member.pod_range.to_string()) => {
            NodeFate::MadeAnew
        }
        None if nodes::is_ours(node) => NodeFate::Dropped,
        _ => NodeFate::Stays,
    }
}

/// The first immutable field in which a file departs from a backup's, with the backup's value.
pub fn departure(now: &Cluster, then: &Cluster) -> Option<(&'static str, String)> {
    let (network, domain) = (&then.spec.network, now.spec.network.domain.as_str());
    // A domain that the kubelets were given by hand is the one that the backup's pods have.
    let by_hand = then.nodes().iter().all(|node| {
        let kubelet = then.tuning(node, Component::Kubelet);
        let flag = kubelet.flags.get("cluster-domain").map(|flag| json!(flag));
        flag.as_ref().or(kubelet.config.get("clusterDomain")).is_some_and(|given| given == domain)
    });
    if network.domain.as_str() != domain && !by_hand {
        return Some(("network.domain", network.domain.as_str().into()));
    }
    // New machines may run another runtime under the same data.
    now.departs_from(Fixed { runtime: now.spec.runtime, ..then.fixed() }, network.pod_cidr, network.service_cidr)
}

/// How far to raise a snapshot's revision. The result follows the clock, by more than etcd can write in that time, so
/// it is above all that a watcher has seen even after several restores.
pub fn bump(revision: u64, now: Timestamp) -> u64 {
    (now.as_second().unsigned_abs() * 100_000).checked_sub(revision).filter(|bump| *bump > 0).unwrap_or(1_000_000_000)
}

//! The objects in restored data that belong to machines and processes which are no more.

use jiff::Timestamp;
use kubestead_spec::Name;
use kubestead_spec::roster::Roster;
use serde_json::Value;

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

/// How far to raise a snapshot's revision. The result follows the clock, by more than etcd can write in that time, so
/// it is above all that a watcher has seen even after several restores.
pub fn bump(revision: u64, now: Timestamp) -> u64 {
    (now.as_second().unsigned_abs() * 100_000).checked_sub(revision).filter(|bump| *bump > 0).unwrap_or(1_000_000_000)
}

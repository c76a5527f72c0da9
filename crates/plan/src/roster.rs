//! The roster that the file and the machines call for.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::cluster::{Cluster, NODE_RANGE_LENGTH};
use kubestead_spec::roster::{Member, Revoked, Roster};
use kubestead_spec::{Cidr, Name};

use crate::Observed;

/// Lists every node whose identity is known. A node keeps its pod range for life, and
/// one that cannot be asked now keeps its entry. The serial rises only if it must.
pub fn next(cluster: &Cluster, observed: &Observed) -> Roster {
    let (network, nodes, old) = (&cluster.spec.network, observed.nodes(cluster), observed.roster.as_ref());
    let recorded = |name: &Name| old.and_then(|roster| roster.members.get(name));
    let range = |name: &Name| {
        recorded(name).map(|member| member.pod_range).or_else(|| Some(observed.spec(name)?.network?.range))
    };
    let names = nodes.iter().map(|node| &node.name).chain(old.iter().flat_map(|roster| roster.members.keys()));
    let taken: BTreeSet<Cidr> = names.filter_map(range).filter(|range| range.overlaps(network.pod_cidr)).collect();
    let mut free = network.pod_cidr.subnets(NODE_RANGE_LENGTH).filter(|range| !taken.contains(range));

    let mut members = BTreeMap::new();
    for node in &nodes {
        let seen = observed
            .machines
            .get(&node.name)
            .and_then(|machine| Some((machine.address?, machine.report()?.identity.clone())));
        let Some((address, identity)) =
            seen.or_else(|| recorded(&node.name).map(|old| (old.address, old.identity.clone())))
        else {
            continue;
        };
        let Some(pod_range) = range(&node.name).filter(|range| taken.contains(range)).or_else(|| free.next()) else {
            continue;
        };
        let (pool, joined) = (node.pool.map(|pool| pool.name.clone()), observed.is_joined(&node.name));
        members.insert(node.name.clone(), Member { pool, address, pod_range, identity, joined });
    }
    let held = || observed.reports().filter_map(|(_, report)| report.roster);
    let serial = held().map(|(serial, _)| serial).chain(old.map(|old| old.serial)).max().unwrap_or(0);
    let revoked = old.map(|old| revoked(old, &members, cluster, observed)).unwrap_or_default();
    let mut roster =
        Roster { serial, pod_cidr: network.pod_cidr, service_cidr: network.service_cidr, members, revoked };
    // Two killed runs can each have left their own roster under one serial.
    let digest = roster.digest();
    if old != Some(&roster) || held().any(|(other, hash)| other == serial && hash != digest) {
        roster.serial += 1;
    }
    roster
}

/// A machine that was wiped has a new identity, and whoever has its old disk must not renew by its name.
fn revoked(old: &Roster, members: &BTreeMap<Name, Member>, cluster: &Cluster, observed: &Observed) -> Vec<Revoked> {
    let mut roster = old.clone();
    for (name, member) in &old.members {
        if observed.has_served() && members.get(name).is_some_and(|new| new.identity != member.identity) {
            roster.revoke(name, observed.at, cluster.spec.pki.leaf_lifetime.duration());
        }
    }
    roster.revoked
}

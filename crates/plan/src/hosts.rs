//! What the lock records of borrowed hosts.

use kubestead_spec::cluster::{Cluster, NodeDecl};
use kubestead_spec::lock::Lock;

use crate::{Desired, Observed};

/// With the name and the keys of each host that has been met, and without those that have left for good.
pub fn lock(desired: &Desired, observed: &Observed) -> Lock {
    let (mut lock, nodes) = (desired.lock.clone(), desired.cluster.nodes());
    let mut stays: std::collections::BTreeSet<_> = nodes.iter().map(|node| &node.name).collect();
    stays.extend(observed.roster.iter().flat_map(|roster| roster.members.keys()));
    let holds = observed.machines.iter().filter(|(name, machine)| {
        machine.owner().is_some() || (machine.doubt().is_some() && !observed.is_revoked(name))
    });
    stays.extend(holds.map(|(name, _)| name));
    lock.hosts.retain(|name, _| stays.contains(name));
    lock.host_keys.retain(|name, _| stays.contains(name));
    for (name, host) in nodes.iter().filter_map(|node| Some((&node.name, node.host?))) {
        if let Some(survey) = observed.machines.get(name).and_then(|machine| machine.survey.as_ref()) {
            lock.hosts.insert(name.clone(), host.login());
            if !survey.host_keys.is_empty() {
                lock.host_keys.entry(name.clone()).or_insert_with(|| survey.host_keys.clone());
            }
        }
    }
    lock
}

/// The lock once the cluster is destroyed. No host may hold its data any more, so none is looked for again, and names
/// go by the places in `file` once more. Each host's keys follow it.
pub fn released(desired: &Desired, file: &Cluster) -> Lock {
    let key =
        |(old, new): (NodeDecl<'_>, NodeDecl<'_>)| Some((new.name, desired.lock.host_keys.get(&old.name)?.clone()));
    let host_keys = desired.cluster.nodes().into_iter().zip(file.nodes()).filter_map(key).collect();
    Lock { hosts: Default::default(), host_keys, ..desired.lock.clone() }
}

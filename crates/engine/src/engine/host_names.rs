//! Matches borrowed hosts to node names where the lock has no entry or is out of date.

use kubestead_plan::{MachineState, Observed};
use kubestead_spec::Name;
use kubestead_spec::lock::Lock;

use crate::run::Run;

/// Names each host by the stamp on it. Returns whether a name has changed, in which case the provider and the
/// connections have been replaced too.
pub(super) fn rename_hosts(run: &mut Run, observed: &Observed) -> bool {
    if !run.cluster().spec.provider.borrows() {
        return false;
    }
    let nodes = run.cluster().nodes();
    let mut known = run.desired.lock.hosts.clone();
    let logins = observed
        .roster
        .iter()
        .flat_map(|roster| &roster.members)
        .filter_map(|(name, member)| Some((name, member.login.as_ref()?)));
    for (name, login) in logins {
        known.entry(name.clone()).or_insert_with(|| login.clone());
    }
    let is_member = |name| observed.roster.as_ref().is_some_and(|roster| roster.members.contains_key(name));
    // If no cluster exists, the hosts of an earlier cluster do not keep their names.
    let is_blank =
        |name| observed.machines.get(name).is_some_and(|machine| matches!(machine.state, MachineState::Blank));
    let void = run.desired.lock.hosts.keys().filter(|name| {
        let unneeded = run.desired.orders.forget.contains(*name) || (observed.owner.is_none() && is_blank(name));
        unneeded && !is_member(name) && nodes.iter().all(|node| node.name != **name)
    });
    let void: Vec<Name> = void.cloned().collect();
    // A forgotten host's name stays reserved for this run. Another host that got the name would be forgotten
    // instead.
    let is_forgotten = |name: &Name| run.desired.orders.forget.contains(name);
    known.retain(|name, _| !void.contains(name) || is_forgotten(name));
    for (node, host) in nodes.iter().filter_map(|node| Some((node, node.host?))) {
        // A revoked host could write any name into its stamp.
        if observed.is_barred(&node.name) {
            continue;
        }
        let stamp = observed.machines.get(&node.name).and_then(|machine| machine.owner());
        if let Some(stamp) = stamp.filter(|stamp| Some(stamp.cluster) == observed.owner && stamp.name != node.name) {
            known.retain(|_, other| !other.is_same(host));
            known.insert(stamp.name.clone(), host.login());
        }
    }
    let mut cluster = run.workspace.file.cluster.clone();
    cluster.name_hosts(&known);
    let changed = cluster != run.desired.cluster || !void.is_empty();
    if changed {
        known.retain(|name, _| !void.contains(name));
        run.desired.lock.host_keys.retain(|name, _| !void.contains(name));
        let lock = Lock { hosts: known, ..run.desired.lock.clone() };
        run.desired.cluster = cluster;
        run.reconnect(&lock);
    }
    changed
}

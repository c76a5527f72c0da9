//! Which nodes a plan deals with, which it removes or replaces, and which it leaves out.

use std::collections::BTreeSet;

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;

use super::cloud;
use crate::Job;
use crate::planner::omission::Omission;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Observed, Refusal};

pub fn names_of(nodes: &[&NodeDecl<'_>]) -> Vec<Name> {
    nodes.iter().map(|node| node.name.clone()).collect()
}

/// Splits nodes that are in the file's order into the control plane and the pools.
pub fn by_pool<'s, 'n>(nodes: &'s [&'n NodeDecl<'n>]) -> impl Iterator<Item = &'s [&'n NodeDecl<'n>]> {
    nodes.chunk_by(|one, other| one.pool.map(|pool| &pool.name) == other.pool.map(|pool| &pool.name))
}

/// Returns the nodes that the plan deals with. A node that is to be replaced need not answer.
pub fn reachable<'n>(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    declared: &'n [NodeDecl<'n>],
) -> Vec<&'n NodeDecl<'n>> {
    let is_included = |name: &Name| picture.is_reachable(name) || wanted.orders.replace.contains(name);
    declared.iter().filter(|node| is_included(&node.name)).collect()
}

/// Returns whether a node has a machine that is the cluster's to delete or to wipe.
fn has_own_machine(wanted: &Wanted<'_>, observed: &Observed, name: &Name) -> bool {
    observed.machines.get(name).is_some_and(|machine| !wanted.borrows_hosts() || machine.owner().is_some())
}

/// Returns the nodes that the cluster has and the file does not.
fn unlisted(wanted: &Wanted<'_>, picture: &Picture<'_>, declared: &[NodeDecl<'_>]) -> Vec<Name> {
    let observed = picture.observed;
    let listed = wanted.cluster.nodes();
    let staying: BTreeSet<&Name> = declared.iter().chain(&listed).map(|node| &node.name).collect();
    let machines = observed.machines.keys().filter(|name| has_own_machine(wanted, observed, name));
    let present: BTreeSet<&Name> = machines.chain(picture.roster.members.keys()).collect();
    present.difference(&staying).map(|name| (*name).clone()).collect()
}

/// Returns why a node that has left the file cannot be removed now, or `None` if it can.
fn why_not_removable(wanted: &Wanted<'_>, observed: &Observed, name: &Name) -> Option<String> {
    if wanted.orders.forget.contains(name) {
        return None;
    }
    observed.out_of_reach(wanted.cluster, name)
}

/// Returns the notes on the nodes that the plan neither changes nor removes.
pub fn left_out(wanted: &Wanted<'_>, picture: &Picture<'_>, declared: &[NodeDecl<'_>]) -> Segment {
    let observed = picture.observed;
    let mut notes = Segment::default();
    for node in wanted.cluster.nodes() {
        if observed.is_revoked(&node.name) {
            notes.note(Omission::RevokedNode(node.name));
        }
    }
    for node in declared.iter().map(|node| &node.name) {
        let is_named = wanted.orders.replace.contains(node) || wanted.orders.forget.contains(node);
        if !is_named && let Some(why) = picture.why_unreachable(node) {
            notes.note(Omission::UnreachableNode { node: node.clone(), why });
        }
    }
    for node in unlisted(wanted, picture, declared) {
        if let Some(why) = why_not_removable(wanted, observed, &node) {
            notes.note(Omission::Removal { node, why });
        }
    }
    notes
}

/// Returns the nodes that have left the file and can be removed now.
pub fn removed(wanted: &Wanted<'_>, picture: &Picture<'_>, declared: &[NodeDecl<'_>]) -> Result<Vec<Name>, Refusal> {
    let observed = picture.observed;
    let mut removed = unlisted(wanted, picture, declared);
    removed.retain(|name| why_not_removable(wanted, observed, name).is_none());

    // No running node is removed while a new node is unreachable, since that is how a mistyped address looks.
    let Some(old) = removed.iter().find(|name| !is_idle(observed, name)) else { return Ok(removed) };
    for new in wanted.cluster.nodes().iter().map(|node| &node.name) {
        let is_new = !picture.is_in_roster(new) && !observed.is_revoked(new);
        if is_new && let Some(why) = picture.why_unreachable(new) {
            return Err(Refusal::new(
                format!("{old} would be removed, but {new}, which is new, is not there to take over: {why}"),
                "nothing was changed; bring the new one up, or correct its entry",
            ));
        }
    }
    Ok(removed)
}

/// Returns whether the job itself should remove a node that is not in the file. That is so for a stand-in for the
/// control plane, a node named with `--forget`, and a member that a restore has stopped.
pub fn is_left_by_job(wanted: &Wanted<'_>, picture: &Picture<'_>, name: &Name) -> bool {
    let stands_in = name.stands_in_for().is_some_and(|node| wanted.cluster.control_plane_nodes().contains(&node));
    let is_stopped_member = wanted.orders.job == Some(Job::Restore) && picture.is_control_plane(name);
    stands_in || wanted.orders.forget.contains(name) || is_stopped_member
}

/// Returns whether a node runs nothing for the cluster, as far as can be seen.
fn is_idle(observed: &Observed, name: &Name) -> bool {
    observed.spec(name).is_none() || observed.is_revoked(name)
}

/// Returns the nodes that leave at once since a drain would not help them: forgotten, revoked and unconfigured ones.
pub fn dead(wanted: &Wanted<'_>, picture: &Picture<'_>, removed: &[Name]) -> Vec<Name> {
    let forgotten = &wanted.orders.forget;
    let mut dead = removed.to_vec();
    dead.retain(|name| is_idle(picture.observed, name) || forgotten.contains(name));
    for name in forgotten {
        if picture.is_in_roster(name) && !dead.contains(name) {
            dead.push(name.clone());
        }
    }
    dead
}

/// Returns whether the file makes a worker of a running control-plane node, or the reverse.
pub fn changes_role(observed: &Observed, node: &NodeDecl<'_>) -> bool {
    observed.spec(&node.name).is_some_and(|spec| spec.components.etcd.is_some() != node.is_control_plane())
}

/// The nodes that need a new machine because the user says so, or because their role changes.
#[derive(Default)]
pub struct Replaced {
    /// The nodes whose old machines go before anything else happens.
    pub at_once: Vec<Name>,
    /// The nodes that serve until it is their turn.
    pub in_turn: BTreeSet<Name>,
}

pub fn replaced(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &[&NodeDecl<'_>]) -> Replaced {
    let observed = picture.observed;
    let mut replaced = Replaced::default();
    for node in nodes.iter().filter(|node| has_own_machine(wanted, observed, &node.name)) {
        let is_idle = is_idle(observed, &node.name);
        let changes_role = changes_role(observed, node);
        // An outdated machine that runs no node yet is simply created again.
        let is_unfit = is_idle && cloud::outdated(wanted, picture, node).is_some();
        if !(wanted.orders.replace.contains(&node.name) || changes_role || is_unfit) {
            continue;
        }
        // A worker that becomes a control-plane node is retired early, since it must be blank before new members join.
        if is_idle || (changes_role && node.is_control_plane()) {
            replaced.at_once.push(node.name.clone());
        } else {
            replaced.in_turn.insert(node.name.clone());
        }
    }
    replaced
}

//! The steps that take nodes out of a cluster.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, Host, NodeDecl};

use super::{backups, drains, etcd};
use crate::planner::draft::Draft;
use crate::planner::omission::Omission;
use crate::planner::picture::Picture;
use crate::planner::segment::{Decision, Segment};
use crate::planner::wanted::Wanted;
use crate::{BackupReason, Change, Class, Disruption, MachineState, Observed, Operation, Refusal, Setting, Step};

/// For each node that gets a new machine, the changes that call for one. The plan shows them.
pub type Causes = BTreeMap<Name, Vec<Change>>;

/// Takes nodes out of the cluster.
pub fn retire(wanted: &Wanted<'_>, picture: &Picture<'_>, names: &[Name], reason: &str) -> Result<Segment, Refusal> {
    retire_for(wanted, picture, names, reason, &Causes::new())
}

/// Takes nodes out of the cluster: their pods, their backups, their members of etcd, their machines, and last their
/// entries in the roster, since the roster is how the next run finds them if this one is killed.
pub fn retire_for(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    names: &[Name],
    reason: &str,
    causes: &Causes,
) -> Result<Segment, Refusal> {
    if names.is_empty() {
        return Ok(Segment::default());
    }
    // Members that are down leave first, since they raise the quorum and do not help to reach it.
    let mut in_order: Vec<&Name> = names.iter().collect();
    in_order.sort_by_key(|name| picture.is_live_voter(name));
    let mut running = in_order.clone();
    running.retain(|name| {
        picture.is_reachable(name) && !picture.observed.is_revoked(name) && !wanted.orders.forget.contains(*name)
    });

    let mut draft = Draft::starting_from(picture);
    draft.add(drains::evacuate(wanted, picture, &running, reason));
    if names.iter().any(|name| picture.is_live_voter(name) && !picture.has_never_served(name)) {
        draft.add(backups::back_up_once(draft.picture(), BackupReason::BeforeRemoval, names));
    }
    draft.add(backups::hand_on(wanted, draft.picture(), names));
    for name in in_order {
        draft.add(etcd::remove_member(draft.picture(), name, reason)?);
    }
    draft.add(remove_nodes(wanted, draft.picture(), names, reason, causes));
    Ok(draft.finish())
}

/// Deletes or wipes the machines of these nodes, and then revokes the nodes.
fn remove_nodes(wanted: &Wanted<'_>, picture: &Picture<'_>, names: &[Name], reason: &str, causes: &Causes) -> Segment {
    let observed = picture.observed;
    let mut segment = Segment::default();
    segment.stage(names.iter().filter_map(|name| {
        let step = end_machine(wanted, picture, name, reason)?;
        let changes = causes.get(name).cloned().unwrap_or_else(|| Vec::from_iter(role_change(wanted, observed, name)));
        Some(step.changing(changes))
    }));
    if observed.has_served() {
        let members = names.iter().filter(|name| picture.is_in_roster(name) || picture.is_fresh(name));
        let reason = "its identity is revoked, and its Node goes";
        segment.stage(members.map(|name| Step::new(Operation::RemoveNode(name.clone()), reason)));
    }

    let with_steps: BTreeSet<Name> = segment.steps().filter_map(Step::node).cloned().collect();
    for name in names {
        if !with_steps.contains(name) {
            segment.decide(Decision::GiveUp(name.clone()));
        }
        let holds_something =
            observed.machines.get(name).is_some_and(|machine| !matches!(machine.state, MachineState::Blank));
        if wanted.borrows_hosts() && wanted.orders.forget.contains(name) && holds_something {
            segment.note(Omission::ForgottenHost(name.clone()));
        }
    }
    segment
}

/// Returns the step that deletes a node's machine or wipes its host, if it has one of ours.
fn end_machine(wanted: &Wanted<'_>, picture: &Picture<'_>, name: &Name, reason: &str) -> Option<Step> {
    let machine = picture.observed.machines.get(name);
    let step = if wanted.borrows_hosts() {
        if machine?.owner().is_none() || wanted.orders.forget.contains(name) {
            return None;
        }
        let host = host_title(wanted.cluster, picture.observed, wanted.desired.lock.hosts.get(name), name);
        Step::new(Operation::WipeHost(name.clone()), format!("{reason}; {host} is left blank"))
    } else {
        if machine.is_none() && !picture.is_fresh(name) {
            return None;
        }
        let deletion = Operation::DeleteMachine { node: name.clone(), keeps_volume: true };
        Step::new(deletion, format!("{reason}; all data on its disk goes"))
    };
    Some(step.disrupting(Disruption::Destroy))
}

/// Names a borrowed host by the address that the user logs in to, since node names look alike in every folder.
/// `locked` is the lock's record of the host.
pub fn host_title(cluster: &Cluster, observed: &Observed, locked: Option<&Host>, name: &Name) -> String {
    let listed = cluster.nodes().into_iter().find(|node| node.name == *name).and_then(|node| node.host);
    let recorded = observed.roster.as_ref().and_then(|roster| roster.members.get(name)?.login.as_ref());
    let seen = || {
        let machine = observed.machines.get(name)?;
        let surveyed = machine.survey.as_ref().and_then(|survey| survey.login_address);
        surveyed.or(machine.address).or(observed.recorded_address(name))
    };
    match (listed.or(recorded).or(locked), seen()) {
        (Some(Host { address, port: Some(port), .. }), _) => format!("the host {address} (port {port})"),
        (Some(host), _) => format!("the host {}", host.address),
        (None, Some(address)) => format!("the host {address}"),
        (None, None) => "the host".into(),
    }
}

/// Returns the change of role for which a borrowed host is wiped, if the file gives it another.
fn role_change(wanted: &Wanted<'_>, observed: &Observed, name: &Name) -> Option<Change> {
    if !wanted.borrows_hosts() {
        return None;
    }
    let was_control_plane = observed.spec(name)?.components.etcd.is_some();
    let is_control_plane = observed.describe(wanted.cluster, name)?.is_control_plane();
    let role = |is_control_plane: bool| Some(if is_control_plane { "control-plane" } else { "worker" }.to_owned());
    (was_control_plane != is_control_plane).then(|| Change {
        setting: Setting::other("role"),
        old: role(was_control_plane),
        new: role(is_control_plane),
        class: Class::Replace,
    })
}

/// Retires those of the `removed` nodes that are still there, after waiting for any `staying` nodes that an earlier run
/// created in their place.
pub fn retire_removed(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    staying: &[&NodeDecl<'_>],
    removed: &[Name],
) -> Result<Segment, Refusal> {
    let leaving: Vec<Name> = removed.iter().filter(|name| !picture.is_retired(name)).cloned().collect();
    let mut segment = Segment::default();
    if leaving.is_empty() {
        return Ok(segment);
    }
    for name in staying.iter().map(|node| &node.name) {
        let is_from_earlier_run = picture.observed.spec(name).is_some() && !picture.is_retired(name);
        if is_from_earlier_run && picture.has_never_served(name) && !picture.is_promoted(name) {
            segment.decide(Decision::AwaitBeforeDisruption(name.clone()));
        }
    }
    segment.append(retire(wanted, &picture.after(&segment), &leaving, "it is no longer in the file")?);
    Ok(segment)
}

/// Does what `retire_removed` does, for the control-plane nodes alone.
pub fn retire_removed_members(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    staying: &[&NodeDecl<'_>],
    removed: &[Name],
) -> Result<Segment, Refusal> {
    let members: Vec<Name> = removed.iter().filter(|name| picture.is_control_plane(name)).cloned().collect();
    retire_removed(wanted, picture, staying, &members)
}

/// Returns the step that removes from the lock the hosts that have left, so that other hosts can take their names.
pub fn unpin_hosts(wanted: &Wanted<'_>, picture: &Picture<'_>) -> Option<Step> {
    let listed = wanted.cluster.nodes();
    let has_left =
        |name: &Name| wanted.desired.lock.hosts.contains_key(name) && listed.iter().all(|node| node.name != *name);
    let reason = "it forgets the hosts that have left";
    picture.retired().iter().any(has_left).then(|| Step::new(Operation::PinHostKeys, reason))
}

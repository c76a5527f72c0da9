//! The steps that move running nodes to new machines.

use std::collections::BTreeSet;
use std::slice;

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;

use super::generations::Comparer;
use super::nodes::names_of;
use super::retirement::{self, Causes};
use super::{cloud, etcd, images, machines, objects};
use crate::planner::blocker::Blocker;
use crate::planner::draft::Draft;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Binaries, Observed, Operation, Refusal, Step};

const IS_REPLACED: &str = "it is replaced";
const HAS_STOOD_IN: &str = "it has stood in";

/// Returns the temporary node that carries a node's load while that gets a new machine.
fn stand_in<'n>(observed: &Observed, node: &NodeDecl<'n>) -> Result<NodeDecl<'n>, Refusal> {
    let Some(name) = node.name.stand_in().filter(|name| !observed.is_joined(name)) else {
        let cause =
            format!("the name {0}-next, for the machine that stands in for {0}, is too long or is taken", node.name);
        return Err(Refusal::new(cause, "change this node in place"));
    };
    Ok(NodeDecl { name, ..node.clone() })
}

/// Takes a control-plane node from no machine at all to a vote in etcd.
fn add_member(wanted: &Wanted<'_>, picture: &Picture<'_>, node: &NodeDecl<'_>) -> Result<Segment, Blocker> {
    let mut draft = Draft::starting_from(picture);
    draft.add(machines::provide(wanted, picture, &[node]));
    draft.stage([objects::publish(wanted, objects::MEMBERS_CHANGE)]);
    draft.add(etcd::join(wanted, draft.picture(), &[node])?);
    Ok(draft.finish())
}

/// Gives one control-plane node a new machine. A stand-in, if there is one, is a member of etcd meanwhile.
fn replace_member(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    node: &NodeDecl<'_>,
    stand_in: Option<&NodeDecl<'_>>,
    reason: &str,
    causes: &Causes,
) -> Result<Segment, Blocker> {
    let mut draft = Draft::starting_from(picture);
    if let Some(stand_in) = stand_in {
        draft.add(add_member(wanted, draft.picture(), stand_in)?);
    }
    draft.add(retirement::retire_for(wanted, draft.picture(), slice::from_ref(&node.name), reason, causes)?);
    draft.add(add_member(wanted, draft.picture(), node)?);
    if let Some(stand_in) = stand_in {
        draft.add(retirement::retire(wanted, draft.picture(), slice::from_ref(&stand_in.name), HAS_STOOD_IN)?);
    }
    Ok(draft.finish())
}

/// Gives a new machine to each control-plane node in `replaced`. If etcd has only one member, that member first hands
/// its data to a stand-in, provided that the provider can create one.
pub fn replace_members(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    replaced: &BTreeSet<Name>,
    removed: &[Name],
) -> Result<Segment, Blocker> {
    let mut draft = Draft::starting_from(picture);
    for node in control_plane.iter().filter(|node| replaced.contains(&node.name)) {
        let now = draft.picture();
        let is_only_member = now.voters().len() == 1 && now.is_voter(&node.name);
        let needs_stand_in = is_only_member && !wanted.borrows_hosts();
        let stand_in = if needs_stand_in { Some(stand_in(now.observed, node)?) } else { None };
        if let Some(NodeDecl { name, .. }) = &stand_in
            && removed.contains(name)
            && !now.is_retired(name)
        {
            let cause = format!("an earlier run has left {name} half made");
            return Err(Refusal::new(cause, "run `kubestead apply` first").into());
        }
        draft.add(replace_member(wanted, now, node, stand_in.as_ref(), IS_REPLACED, &Causes::new())?);
    }
    let becomes_worker =
        |name: &&Name| draft.picture().is_voter(name) && control_plane.iter().all(|node| node.name != **name);
    let former_members: Vec<Name> = replaced.iter().filter(becomes_worker).cloned().collect();
    draft.add(retirement::retire(wanted, draft.picture(), &former_members, IS_REPLACED)?);
    Ok(draft.finish())
}

/// Gives a new machine to each member whose image or type calls for one. A stand-in joins first, so the old machine is
/// not lost if the cloud turns out to be unable to supply the new one.
pub fn renew_members(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    removed: &[Name],
) -> Result<Segment, Blocker> {
    let outdated = cloud::all_outdated(wanted, picture, control_plane);
    if outdated.is_empty() {
        return Ok(Segment::default());
    }
    // Any stand-ins that a killed run has left behind go first, whether or not they have entered the roster.
    let mut draft = Draft::starting_from(picture);
    draft.add(retirement::retire_removed_members(wanted, picture, control_plane, removed)?);
    let members = names_of(control_plane);
    let mut left_behind = removed.to_vec();
    left_behind.retain(|name| {
        !draft.picture().is_retired(name) && name.stands_in_for().is_some_and(|node| members.contains(&node))
    });
    draft.add(retirement::retire(wanted, draft.picture(), &left_behind, HAS_STOOD_IN)?);

    for node in control_plane.iter().filter(|node| outdated.contains_key(&node.name)) {
        let stand_in = stand_in(picture.observed, node)?;
        let reason = "it changes on a new machine";
        draft.add(replace_member(wanted, draft.picture(), node, Some(&stand_in), reason, &outdated)?);
    }
    Ok(draft.finish())
}

/// Gives a new machine to each worker in `replaced`, one at a time. A control-plane node that becomes a worker has been
/// retired by now.
pub fn replace_workers(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    workers: &[&NodeDecl<'_>],
    replaced: &BTreeSet<Name>,
) -> Result<Segment, Blocker> {
    let mut draft = Draft::starting_from(picture);
    // An earlier hop of an upgrade may have given a worker a new machine already.
    for node in workers.iter().filter(|node| replaced.contains(&node.name) && !picture.is_fresh(&node.name)) {
        if !picture.is_retired(&node.name) {
            draft.add(retirement::retire(wanted, draft.picture(), slice::from_ref(&node.name), IS_REPLACED)?);
        }
        draft.add(machines::add_workers(wanted, draft.picture(), &[node])?);
    }
    Ok(draft.finish())
}

/// Moves these workers to new machines. Node names are fixed, so new machines are created twice: as stand-ins that take
/// the pods, and then under the old names. No old machine is touched until every stand-in serves, and none is deleted
/// until all are drained.
pub fn replace_through_stand_ins(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    old: &[&NodeDecl<'_>],
    causes: &Causes,
    binaries: Binaries,
) -> Result<Segment, Blocker> {
    let stand_ins = old.iter().map(|node| stand_in(picture.observed, node)).collect::<Result<Vec<_>, _>>()?;
    let stand_ins: Vec<&NodeDecl<'_>> = stand_ins.iter().collect();

    let mut draft = Draft::starting_from(picture);
    draft.add(retire_stale_stand_ins(wanted, picture, &stand_ins, binaries)?);
    draft.add(start_stand_ins(wanted, draft.picture(), &stand_ins, binaries)?);
    let reason = "the pool changes on new machines";
    draft.add(retirement::retire_for(wanted, draft.picture(), &names_of(old), reason, causes)?);
    draft.add(machines::start_workers(wanted, draft.picture(), old, binaries.release, None)?);
    draft.stage(images::copy(wanted, picture.observed, old));
    draft.add(retirement::retire(wanted, draft.picture(), &names_of(&stand_ins), HAS_STOOD_IN)?);
    Ok(draft.finish())
}

/// Retires the stand-ins that a killed run has configured for an earlier edit. Refuses one that does not answer.
fn retire_stale_stand_ins(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    stand_ins: &[&NodeDecl<'_>],
    binaries: Binaries,
) -> Result<Segment, Blocker> {
    for name in stand_ins.iter().map(|node| &node.name).filter(|name| !picture.is_retired(name)) {
        if let Some(why) = picture.why_unreachable(name) {
            let cure = format!("bring it back, or pass --forget {name}");
            return Err(Refusal::new(format!("{name} stands in, but {why}"), cure).into());
        }
    }
    let mut comparer = Comparer::new(wanted, binaries);
    let mut stale = Vec::new();
    for node in stand_ins {
        if comparer.difference(picture, node)?.is_some() {
            stale.push(node.name.clone());
        }
    }
    Ok(retirement::retire(wanted, picture, &stale, "it was made for another change")?)
}

/// Starts the stand-ins that do not run yet, and waits until all of them serve and take pods.
fn start_stand_ins(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    stand_ins: &[&NodeDecl<'_>],
    binaries: Binaries,
) -> Result<Segment, Blocker> {
    let names = names_of(stand_ins);
    let mut new = stand_ins.to_vec();
    new.retain(|node| !picture.is_configured(&node.name));
    // A rollback must keep the stand-ins that have served, since they may run the pods of machines that are gone.
    let mut rollback = names.clone();
    rollback.retain(|name| !picture.is_configured(name) || picture.has_never_served(name));

    let mut segment = machines::start_workers(wanted, picture, &new, binaries.release, Some(&rollback))?;
    segment.stage(names.iter().map(|name| {
        Step::new(Operation::ProveNode(name.clone()), "it serves before an old machine drains").rolling_back(&rollback)
    }));
    segment.stage(images::copy(wanted, picture.observed, &new));
    let cordoned = names.iter().filter(|name| picture.is_cordoned(name));
    segment.stage(cordoned.map(|name| Step::new(Operation::UncordonNode(name.clone()), "it stands in again")));
    Ok(segment)
}

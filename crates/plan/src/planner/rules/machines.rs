//! The steps that give new nodes their machines, their agents and their place in the roster.

use std::collections::BTreeSet;
use std::sync::Arc;

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::roster::Roster;
use kubestead_spec::{Name, VersionRequest};

use super::{generations, images, objects, volumes};
use crate::planner::blocker::Blocker;
use crate::planner::draft::Draft;
use crate::planner::picture::Picture;
use crate::planner::segment::{Decision, Segment};
use crate::planner::wanted::Wanted;
use crate::roster::Holding;
use crate::{Operation, Payload, PlannedRoster, Step, encryption};

/// Returns whether the roster gains a node's identity or a volume's device when these nodes are provided.
pub fn grows_roster(picture: &Picture<'_>, nodes: &[&NodeDecl<'_>]) -> bool {
    let has_new_identity = nodes.iter().any(|node| picture.report(&node.name).is_none());
    let has_new_volume = nodes.iter().any(|node| volumes::is_missing(picture.observed, node));
    has_new_identity || has_new_volume || (picture.has_new_volume && !picture.is_roster_sent)
}

/// Plans machines, volumes, agents and roster entries for these nodes.
pub fn provide(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &[&NodeDecl<'_>]) -> Segment {
    let mut creations = Vec::new();
    let mut installations = Vec::new();
    for name in nodes.iter().map(|node| &node.name) {
        let has_machine = picture.observed.machines.contains_key(name) && !picture.is_retired(name);
        if !has_machine && !wanted.borrows_hosts() {
            creations.push(Step::new(Operation::CreateMachine(name.clone()), "it does not exist"));
        }
        if picture.report(name).is_none_or(|report| report.enrolment.is_none()) {
            installations.push(Step::new(Operation::InstallAgent(name.clone()), "it is blank"));
        }
    }
    let mut draft = Draft::starting_from(picture);
    draft.stage(creations);
    draft.stage(nodes.iter().filter_map(|node| volumes::update(picture, node)));
    draft.stage(installations);
    draft.stage(update_roster(draft.picture(), grows_roster(picture, nodes)));
    draft.finish()
}

/// Returns the steps that send the roster: to every node if it has grown, and otherwise to those that lack it.
fn update_roster(picture: &Picture<'_>, has_grown: bool) -> Vec<Step> {
    // A node that waits for its turn may have had an agent all along. The plan's first update has then put it in the
    // roster already.
    if !has_grown && picture.is_roster_sent {
        return Vec::new();
    }
    let current = Holding::of(&picture.roster);
    let mut receivers = BTreeSet::new();
    for (name, report) in picture.observed.reports() {
        let is_member = picture.is_in_roster(name) && !picture.is_retired(name) && picture.is_reachable(name);
        if is_member && (has_grown || !current.is_shown_by(report)) {
            receivers.insert(name);
        }
    }
    if has_grown {
        receivers.extend(picture.fresh());
    }
    let planned = Arc::new(planned_roster(picture));
    let step = |name: &Name| {
        Step::new(Operation::UpdateRoster(name.clone()), reason_for_roster(picture, name))
            .sending(Payload::Roster(planned.clone()))
    };
    receivers.into_iter().map(step).collect()
}

fn planned_roster(picture: &Picture<'_>) -> PlannedRoster {
    let mut unsettled: BTreeSet<Name> = picture.fresh().union(picture.retired()).cloned().collect();
    // Pod ranges are given out in the file's order, so that of a node which needs a new one depends on the new machines.
    let range_in = |roster: &Roster, name: &Name| roster.members.get(name).map(|member| member.pod_range);
    for name in picture.observed.machines.keys().chain(picture.roster.members.keys()) {
        let recorded = picture.observed.roster.as_ref().and_then(|old| range_in(old, name));
        if recorded.is_none() || recorded != range_in(&picture.roster, name) {
            unsettled.insert(name.clone());
        }
    }
    PlannedRoster { roster: picture.roster.clone(), unsettled }
}

fn reason_for_roster(picture: &Picture<'_>, name: &Name) -> &'static str {
    let stages = |roster: &Roster| Some(roster.members.get(name)?.tunnel.map(|tunnel| tunnel.stages));
    match picture.observed.roster.as_ref().and_then(stages).zip(stages(&picture.roster)) {
        Some((old, new)) if old != new => encryption::describe(old.unwrap_or_default(), new.unwrap_or_default()),
        _ => "it must know who the members are",
    }
}

/// Starts workers that run `release`, at a later point than the plan's first new nodes. `rollback` names the nodes to
/// remove again if one of these workers fails to start.
pub fn start_workers(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    nodes: &[&NodeDecl<'_>],
    release: VersionRequest,
    rollback: Option<&[Name]>,
) -> Result<Segment, Blocker> {
    if nodes.is_empty() {
        return Ok(Segment::default());
    }
    let mut segment = provide(wanted, picture, nodes);
    let first = generations::first_generations(wanted, &picture.after(&segment), nodes, Some(release))?;
    segment.stage(first.into_iter().map(|step| Step { rollback: rollback.map(Into::into), ..step }));
    segment.stage([objects::publish(wanted, objects::MEMBERS_CHANGE)]);
    for node in nodes {
        segment.decide(Decision::AwaitBeforeDisruption(node.name.clone()));
    }
    Ok(segment)
}

/// Adds workers that run the file's version, and gives them the loaded images.
pub fn add_workers(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &[&NodeDecl<'_>]) -> Result<Segment, Blocker> {
    let mut segment = start_workers(wanted, picture, nodes, wanted.route.target(), None)?;
    segment.stage(images::copy(wanted, picture.observed, nodes));
    Ok(segment)
}

//! The order of the steps in an ordinary plan, which makes a cluster match its file.

use std::collections::BTreeSet;

use kubestead_protocol::RestoreState;
use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;

use super::blocker::Blocker;
use super::draft::Draft;
use super::guards;
use super::picture::Picture;
use super::rules::preparations::Preparations;
use super::rules::{
    addons, etcd, founding, generations, images, machines, moves, nodes, objects, pools, replacement, restore,
    retirement, rollout, upgrade, volumes,
};
use super::segment::{Decision, Segment};
use super::wanted::Wanted;
use crate::{Action, Refusal, Step, encryption};

/// The nodes that a plan deals with, by what is to become of them.
struct Nodes<'n> {
    /// The file's nodes that can be reached. The next two lists divide them.
    all: Vec<&'n NodeDecl<'n>>,
    control_plane: Vec<&'n NodeDecl<'n>>,
    workers: Vec<&'n NodeDecl<'n>>,
    /// The nodes that have left the file. The picture says which of them are gone already.
    removed: Vec<Name>,
    /// The running nodes that are to get a new machine.
    replaced: BTreeSet<Name>,
    /// The control-plane nodes that are to join a running etcd.
    joiners: Vec<&'n NodeDecl<'n>>,
    /// The new nodes that can start without waiting for an upgrade.
    early: Vec<&'n NodeDecl<'n>>,
    /// The new workers that wait until the API servers run the file's version, since they start with that version.
    late: Vec<&'n NodeDecl<'n>>,
}

/// Plans an ordinary run. New nodes come first, then the objects that they need, then every step that disrupts a
/// running node, and add-ons last.
pub fn converge(wanted: &Wanted<'_>, picture: &Picture<'_>, declared: &[NodeDecl<'_>]) -> Result<Segment, Blocker> {
    let observed = picture.observed;
    guards::not_half_restored(wanted.cluster, observed)?;
    let founding = founding::decide(observed, declared, wanted.cluster.name())?;

    let (nodes, mut opening) = sort_nodes(wanted, picture, declared)?;
    let (new_nodes, roster_grows) = start_new_nodes(wanted, &picture.after(&opening), &nodes, founding)?;
    opening.append(new_nodes);

    // Objects are written last if the API is down or accepts no writes, since the change may be meant to fix that.
    let publishes_last = (observed.api.is_err() || observed.is_full()) && !opening.has_steps();
    let started = picture.after(&opening);
    let mut publication = objects::compare(wanted, &started, roster_grows || !started.retired().is_empty())?;
    if !publishes_last {
        opening.append(write_objects(wanted, &started, publication.take()));
    }
    opening.append(supply_new_nodes(wanted, &started, &nodes));

    let mut rest = Draft::starting_from(&picture.after(&opening));
    let changes = change_running_nodes(wanted, rest.picture(), &nodes)?;
    if publication.is_none() && changes.steps().any(|step| outdates_objects(wanted, step)) {
        publication = Some(objects::publish(wanted, "they follow the members and their version"));
    }
    rest.add(changes);
    if publishes_last {
        rest.add(write_objects(wanted, rest.picture(), publication));
    } else {
        rest.stage(publication);
    }
    rest.add(tidy_up(wanted, rest.picture(), &nodes)?);
    let end = rest.picture().clone();
    let rest = rest.finish();

    // The preparations come before the first disruption, and depend on the steps after it.
    let preparations = Preparations { observed, nodes: &nodes.all, before: &opening, after: &rest };
    let preparations = preparations.segment(end.new_binaries());

    let mut whole = opening;
    whole.append(preparations);
    whole.append(rest);
    whole.stage(await_tunnels(wanted, &end));
    Ok(whole)
}

/// Sorts the nodes by what is to become of them. Also returns the steps that remove dead nodes and dead members of
/// etcd, since those block other steps.
fn sort_nodes<'n>(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    declared: &'n [NodeDecl<'n>],
) -> Result<(Nodes<'n>, Segment), Refusal> {
    let all = nodes::reachable(wanted, picture, declared);
    let (control_plane, workers): (Vec<_>, Vec<_>) = all.iter().copied().partition(|node| node.is_control_plane());
    let mut removed = nodes::removed(wanted, picture, declared)?;
    if !wanted.changes_machines() {
        removed.retain(|name| nodes::is_left_by_job(wanted, picture, name));
    }

    let mut draft = Draft::starting_from(picture);
    let dead = nodes::dead(wanted, picture, &removed);
    draft.add(retirement::retire(wanted, picture, &dead, "it has left the cluster")?);
    let replaced = nodes::replaced(wanted, draft.picture(), &all);
    draft.add(retirement::retire(wanted, draft.picture(), &replaced.at_once, "it is replaced")?);
    let replaced = replaced.in_turn;
    draft.add(etcd::remove_dead_members(wanted, draft.picture(), &control_plane, &removed)?);

    let cleared = draft.picture();
    let joiners = etcd::joiners(wanted, cleared, &control_plane, &replaced)?;
    let new = all.iter().copied().filter(|node| !cleared.is_configured(&node.name) && !joiners.contains(node));
    let (early, late) = new.partition(|node| node.is_control_plane() || wanted.route.is_settled);
    Ok((Nodes { all, control_plane, workers, removed, replaced, joiners, early, late }, draft.finish()))
}

/// Plans machines, agents and first generations, and the new addresses of nodes that have moved. Also returns whether
/// the roster gains a node's identity or a volume's device.
fn start_new_nodes(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    nodes: &Nodes<'_>,
    founding: Option<Step>,
) -> Result<(Segment, bool), Blocker> {
    let mut draft = Draft::starting_from(picture);
    // A node that already has a machine learns of its volume from the roster update that is planned below.
    let keeps_machine =
        |node: &&&NodeDecl<'_>| picture.is_configured(&node.name) && !nodes.replaced.contains(&node.name);
    draft.stage(nodes.all.iter().filter(keeps_machine).filter_map(|node| volumes::update(picture, node)));

    let mut new = nodes.early.clone();
    new.extend(nodes.joiners.iter().filter(|node| !picture.is_configured(&node.name)));
    let roster_grows = machines::grows_roster(draft.picture(), &new);
    draft.add(machines::provide(wanted, draft.picture(), &new));
    draft.stage(founding);

    let corrections = moves::correct_first_generations(wanted, draft.picture(), &nodes.all)?;
    let corrected = draft.picture().after(&Segment::of(corrections.clone()));
    let first = generations::first_generations(wanted, &corrected, &nodes.early, None)?;
    draft.stage(first.into_iter().chain(corrections));
    draft.add(moves::move_nodes(wanted, draft.picture(), &nodes.all)?);
    Ok((draft.finish(), roster_grows))
}

/// Plans the writes to the API that nodes need in order to serve.
fn write_objects(wanted: &Wanted<'_>, picture: &Picture<'_>, publication: Option<Step>) -> Segment {
    let mut segment = Segment::default();
    if !picture.observed.restoring(wanted.cluster, RestoreState::Started).is_empty() {
        segment.stage([restore::settle(wanted)]);
    }
    segment.stage(publication);
    segment.append(addons::install_network(wanted, picture.observed));
    segment
}

/// Gives the loaded images to the new nodes and to the serving nodes that lack them. In a cluster whose API answers,
/// the new nodes must then serve before any other is disrupted.
fn supply_new_nodes(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &Nodes<'_>) -> Segment {
    let mut receivers = nodes.early.clone();
    let lacking = images::lacking(wanted, picture, &nodes.all);
    receivers.extend(lacking.into_iter().filter(|node| !picture.has_never_served(&node.name)));
    let mut segment = Segment::of(images::copy(wanted, picture.observed, &receivers));
    if picture.observed.api.is_ok() {
        for node in &nodes.early {
            segment.decide(Decision::AwaitBeforeDisruption(node.name.clone()));
        }
    }
    segment
}

/// Plans the changes to etcd's members, the control plane and the workers. The node that the run itself is on comes
/// last.
fn change_running_nodes(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &Nodes<'_>) -> Result<Segment, Blocker> {
    let Nodes { all, control_plane, workers, removed, replaced, joiners, late, .. } = nodes;
    let binaries = wanted.final_binaries();
    let (own, others): (Vec<_>, Vec<_>) = control_plane.iter().copied().partition(|node| wanted.runs_on(&node.name));
    let mut draft = Draft::starting_from(picture);

    draft.add(etcd::join(wanted, draft.picture(), joiners)?);
    draft.add(replacement::replace_members(wanted, draft.picture(), control_plane, replaced, removed)?);
    if wanted.changes_machines() {
        draft.add(replacement::renew_members(wanted, draft.picture(), control_plane, removed)?);
    }
    draft.add(retirement::retire_removed_members(wanted, draft.picture(), control_plane, removed)?);
    if wanted.reconfigures_nodes() {
        draft.add(upgrade::upgrade(wanted, draft.picture(), control_plane, workers, removed)?);
        draft.add(rollout::roll(wanted, draft.picture(), &others, binaries)?);
    }
    if wanted.changes_machines() {
        draft.add(rollout::resize(wanted, draft.picture(), control_plane)?);
    }

    draft.add(machines::add_workers(wanted, draft.picture(), late)?);
    draft.add(replacement::replace_workers(wanted, draft.picture(), workers, replaced)?);
    if wanted.changes_machines() {
        draft.add(pools::roll_pools(wanted, draft.picture(), workers, binaries, removed)?);
    } else if wanted.reconfigures_nodes() {
        for pool in nodes::by_pool(workers) {
            draft.add(rollout::roll(wanted, draft.picture(), pool, binaries)?);
        }
    }
    draft.add(retirement::retire_removed(wanted, draft.picture(), all, removed)?);
    if wanted.reconfigures_nodes() {
        draft.add(rollout::roll(wanted, draft.picture(), &own, binaries)?);
    }
    Ok(draft.finish())
}

/// Returns whether our objects in the API must be written again after a step.
fn outdates_objects(wanted: &Wanted<'_>, step: &Step) -> bool {
    step.action() == Action::RemoveNode || (step.action() == Action::ReconfigureNode && !wanted.route.is_settled)
}

/// Plans what follows the changes to the nodes: images, the lock, volumes and add-ons.
fn tidy_up(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &Nodes<'_>) -> Result<Segment, Refusal> {
    let observed = picture.observed;
    // A node that a killed run has configured may need the earlier steps before its runtime accepts images.
    let mut starting = images::lacking(wanted, picture, &nodes.all);
    starting.retain(|node| picture.has_never_served(&node.name));
    let mut segment = Segment::of(images::copy(wanted, observed, &starting));
    segment.stage(retirement::unpin_hosts(wanted, picture));
    segment.append(volumes::delete_unlisted(wanted, picture)?);
    segment.append(addons::keep_addons(wanted, observed)?);
    Ok(segment)
}

fn await_tunnels(wanted: &Wanted<'_>, picture: &Picture<'_>) -> Vec<Step> {
    let mut waits = encryption::await_stage(wanted.cluster, picture.observed, &picture.roster);
    waits.retain(|step| step.node().is_some_and(|node| !picture.is_retired(node)));
    waits
}

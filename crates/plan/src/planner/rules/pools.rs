//! Decides for each worker whether a change reaches it in place or on a new machine.

use kubestead_spec::Name;
use kubestead_spec::cluster::{NodeDecl, Pool, Strategy};
use kubestead_spec::node::Component;

use super::generations::{Comparer, Difference};
use super::replacement::replace_through_stand_ins;
use super::retirement::Causes;
use super::{cloud, rollout};
use crate::planner::blocker::Blocker;
use crate::planner::draft::Draft;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Binaries, Change, Class, Setting};

/// Rolls out the workers' changes one pool after another, in the file's order. `removed` names the nodes that have left
/// the file, which include any stand-ins that a killed run has left.
pub fn roll_pools(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    workers: &[&NodeDecl<'_>],
    binaries: Binaries,
    removed: &[Name],
) -> Result<Segment, Blocker> {
    let mut draft = Draft::starting_from(picture);
    for pool in &wanted.cluster.spec.pools {
        let mut nodes = workers.to_vec();
        nodes.retain(|node| node.pool.is_some_and(|own| own.name == pool.name));
        draft.add(roll_pool(wanted, draft.picture(), pool, nodes, binaries, removed)?);
    }
    Ok(draft.finish())
}

fn roll_pool(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    pool: &Pool,
    nodes: Vec<&NodeDecl<'_>>,
    binaries: Binaries,
    removed: &[Name],
) -> Result<Segment, Blocker> {
    let batch_size = wanted.batch_size(Some(pool));
    let mut draft = Draft::starting_from(picture);

    let causes = match wanted.cluster.rollout(Some(pool)).strategy {
        Strategy::Replace => replaced_by_strategy(wanted, picture, &nodes, binaries)?,
        Strategy::InPlace => Causes::new(),
    };
    let (replaced, others): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| causes.contains_key(&node.name));
    // Stand-ins cannot take pods that need a node's volume, so a pool with volumes is replaced in batches.
    for batch in replaced.chunks(if pool.volume.is_some() { batch_size } else { usize::MAX }) {
        draft.add(replace_through_stand_ins(wanted, draft.picture(), batch, &causes, binaries)?);
    }

    // Machines with an outdated image or type are replaced in batches, beginning with those whose stand-ins exist.
    let causes = cloud::all_outdated(wanted, draft.picture(), &others);
    let (mut outdated, in_place): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|node| causes.contains_key(&node.name));
    let exists = |stand_in: Name| removed.contains(&stand_in) && !draft.picture().is_retired(&stand_in);
    outdated.sort_by_key(|node| !node.name.stand_in().is_some_and(exists));
    for batch in outdated.chunks(batch_size) {
        draft.add(replace_through_stand_ins(wanted, draft.picture(), batch, &causes, binaries)?);
    }

    draft.add(rollout::roll(wanted, draft.picture(), &in_place, binaries)?);
    if binaries == wanted.final_binaries() {
        draft.add(rollout::resize(wanted, draft.picture(), &in_place)?);
    }
    Ok(draft.finish())
}

/// Returns the nodes that need a new machine under the strategy `replace`, with the changes that call for it. A node
/// that has joined by a token always changes in place, since no provider makes its machine.
fn replaced_by_strategy(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    nodes: &[&NodeDecl<'_>],
    binaries: Binaries,
) -> Result<Causes, Blocker> {
    let mut comparer = Comparer::new(wanted, binaries);
    let mut causes = Causes::new();
    for node in nodes {
        let Some(difference) = comparer.difference(picture, node)? else { continue };
        if needs_new_machine(&difference) && !picture.observed.is_joined(&node.name) {
            causes.insert(node.name.clone(), difference.changes.iter().map(on_new_machine).collect());
        }
    }
    Ok(causes)
}

fn needs_new_machine(difference: &Difference) -> bool {
    let restarts_more_than_agent =
        difference.restarts.iter().any(|component| component.binary() != Component::Agent.binary());
    (restarts_more_than_agent && !difference.changes.iter().all(keeps_the_machine))
        || difference.changes.iter().any(prepares_the_host)
}

/// Returns a change as it is shown for a node that gets a new machine.
fn on_new_machine(change: &Change) -> Change {
    let is_live = change.class == Class::Live && !prepares_the_host(change);
    Change { class: if is_live { Class::Live } else { Class::Replace }, ..change.clone() }
}

/// Returns whether a change installs or runs something on the host, which nothing can undo in place.
fn prepares_the_host(change: &Change) -> bool {
    matches!(change.setting.keys().as_slice(), ["host", "prepare" | "packages", ..])
}

/// Returns whether a change is no reason to replace a machine and lose its disk. New keys and a new agent are examples.
fn keeps_the_machine(change: &Change) -> bool {
    change.class == Class::Live
        || change.setting == Setting::SigningKeys
        || change.setting.is_key_file()
        || change.setting.keys() == ["certificates", "anySigner"]
        || change.setting.is_binary_of(Component::Agent)
}

//! The steps that move pods off nodes.

use std::collections::BTreeMap;

use kubestead_spec::Name;

use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Disruption, Operation, Step};

/// Returns whether a node may have pods, and there is another node for them to move to. The API need not answer now,
/// since a drain waits for it.
pub fn can_drain(picture: &Picture<'_>, name: &Name) -> bool {
    let staying = picture.roster.members.keys().filter(|other| !picture.is_retired(other));
    let has_other_node = staying.chain(picture.fresh()).any(|other| other != name);
    picture.is_configured(name) && picture.observed.may_have_pods() && has_other_node
}

pub fn drain(name: &Name, reason: &str, is_leaving: bool) -> Step {
    Step::new(Operation::DrainNode { node: name.clone(), is_leaving }, reason).disrupting(Disruption::Drain)
}

/// Returns the waits for the new nodes, which must serve before any other node is disrupted.
pub fn await_unproven(picture: &Picture<'_>) -> Vec<Step> {
    let reason = "it serves before another node is disrupted";
    picture.unproven().iter().map(|name| Step::new(Operation::AwaitNode(name.clone()), reason)).collect()
}

/// Returns the pool that the roster has for a node, or for the node that it stands in for.
fn recorded_pool<'p>(picture: &'p Picture<'_>, name: &Name) -> Option<&'p Name> {
    let members = &picture.roster.members;
    let member = members.get(name).or_else(|| members.get(&name.stands_in_for()?))?;
    member.pool.as_ref()
}

/// Drains nodes that are about to leave the cluster, in batches that each pool's rollout allows.
pub fn evacuate(wanted: &Wanted<'_>, picture: &Picture<'_>, names: &[&Name], reason: &str) -> Segment {
    let names: Vec<&Name> = names.iter().copied().filter(|name| can_drain(picture, name)).collect();
    if names.is_empty() {
        return Segment::default();
    }
    let mut segment = Segment::of(await_unproven(picture));
    if names.len() > 1 {
        let reason = "no evicted pod is to land on it";
        segment.stage(names.iter().map(|name| Step::new(Operation::CordonNode((*name).clone()), reason)));
    }
    let mut pools = BTreeMap::<Option<&Name>, Vec<&Name>>::new();
    for name in names {
        pools.entry(recorded_pool(picture, name)).or_default().push(name);
    }
    for (pool, names) in pools {
        let size = match pool.map(|pool| wanted.cluster.pool(pool)) {
            // The pool has left the file, so the cluster's limit applies.
            Some(None) => wanted.cluster.spec.rollout.max_unavailable.of(names.len()),
            listed => wanted.batch_size(listed.flatten()),
        };
        for batch in names.chunks(size) {
            segment.stage(batch.iter().map(|name| drain(name, reason, true)));
        }
    }
    segment
}

//! Changes to etcd's membership. The plan makes one change at a time, adds each member as a learner first, and never
//! loses the quorum.

use std::collections::BTreeSet;

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::Component;

use super::{generations, images};
use crate::planner::blocker::Blocker;
use crate::planner::draft::Draft;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Disruption, Observed, Operation, Refusal, Step};

const BRING_IT_BACK: &str = "nothing was changed; bring that back, replace it, or drop it with --forget";

fn listed(names: &[&Name]) -> String {
    names.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ")
}

fn no_quorum(observed: &Observed, what: String) -> Refusal {
    let reason = observed.etcd.as_ref().err().map_or("too few members are up", String::as_str);
    Refusal::new(
        format!("{what}, and etcd has no quorum to agree to that: {reason}"),
        "no new cluster is founded over the old one: bring a majority of the members back with their disks, \
         or run `kubestead etcd recover` or `kubestead restore`",
    )
}

/// Refuses a step that restarts a member's etcd while another member is down, unless the remaining members are a
/// majority. If no member is down, the restart is allowed even in a cluster too small to keep its quorum.
pub fn require_quorum_during(picture: &Picture<'_>, step: &Step) -> Result<(), Refusal> {
    let stops_voter =
        step.restarts.contains(&Component::Etcd) && step.node().is_some_and(|name| picture.is_live_voter(name));
    let lost = picture.lost_voters();
    let voters = picture.voters().len();
    if stops_voter && !lost.is_empty() && (voters - lost.len() - 1) * 2 <= voters {
        let cause =
            format!("etcd would lose its quorum while {} restarts, since {} is down", step.target(), listed(&lost));
        return Err(Refusal::new(cause, BRING_IT_BACK));
    }
    Ok(())
}

/// Refuses the removal of a member unless etcd can agree to it, and keeps its quorum afterwards.
fn require_quorum_without(picture: &Picture<'_>, name: &Name) -> Result<(), Refusal> {
    let observed = picture.observed;
    if observed.etcd.is_err() {
        return Err(no_quorum(observed, format!("{name} is to leave the control plane")));
    }
    let lost = picture.lost_voters();
    let voters = picture.voters().len();
    let live = voters - lost.len();
    if picture.is_live_voter(name) && (live - 1) * 2 < voters {
        let cause = if lost.is_empty() {
            format!("{name} is the only member of etcd, and all data would go with it")
        } else {
            format!("etcd would lose its quorum without {name}, since {} is down", listed(&lost))
        };
        return Err(Refusal::new(cause, "nothing was changed; first have the other members up, or add some"));
    }
    if lost.contains(&name) && live * 2 < voters {
        return Err(no_quorum(observed, format!("{name} is to leave etcd")));
    }
    Ok(())
}

/// Plans the removal of a node's member from etcd. There is no step for a node that is not a member.
pub fn remove_member(picture: &Picture<'_>, name: &Name, reason: &str) -> Result<Segment, Refusal> {
    let observed = picture.observed;
    let is_learner =
        observed.etcd_member(name).is_some_and(|member| member.learner) && !picture.has_changed_member(name);
    if !(picture.is_voter(name) || is_learner) || !observed.has_served() {
        return Ok(Segment::default());
    }
    require_quorum_without(picture, name)?;
    let runs_until_rebuilt =
        picture.is_to_be_rebuilt(name) && observed.report(name).is_some_and(|report| report.runs(Component::Etcd));
    let disruption =
        if picture.is_live_voter(name) || runs_until_rebuilt { Disruption::Restart } else { Disruption::None };
    Ok(Segment::of([Step::new(Operation::RemoveMember(name.clone()), reason).disrupting(disruption)]))
}

/// Plans the removal of the members that are of no more use, such as those that have lost their data.
pub fn remove_dead_members(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&NodeDecl<'_>],
    removed: &[Name],
) -> Result<Segment, Refusal> {
    let observed = picture.observed;
    if observed.etcd.is_err() {
        return Ok(Segment::default());
    }
    let mut draft = Draft::starting_from(picture);
    // A learner that is no longer wanted would keep the next learner from joining.
    for name in removed.iter().filter(|name| !picture.is_retired(name) && !picture.is_live_voter(name)) {
        draft.add(remove_member(draft.picture(), name, "it is no longer in the file")?);
    }
    for node in wanted.cluster.nodes().iter().filter(|node| !node.is_control_plane()) {
        let name = &node.name;
        if picture.is_voter(name) && !picture.is_live_voter(name) && picture.is_reachable(name) {
            draft.add(remove_member(draft.picture(), name, "it has lost its data, and is to be a worker")?);
        }
    }
    for name in control_plane.iter().map(|node| &node.name) {
        let report = observed.report(name);
        let is_yet_to_start =
            report.is_some() && observed.etcd_member(name).is_some_and(|member| member.name.is_empty());
        if !picture.can_run_etcd(name) && !is_yet_to_start {
            let has_data = report.is_some_and(|report| report.has_etcd_data);
            let reason = if has_data { "its data is rebuilt from the others'" } else { "it has lost its data" };
            draft.add(remove_member(draft.picture(), name, reason)?);
        }
    }
    Ok(draft.finish())
}

/// Refuses a control-plane node that would have to join while etcd does not answer. A member that has lost only its
/// data is not refused here, since the node itself reports that and offers a restore.
fn require_no_joiner(picture: &Picture<'_>, control_plane: &[&NodeDecl<'_>]) -> Result<(), Refusal> {
    let observed = picture.observed;
    for name in control_plane.iter().map(|node| &node.name) {
        let had_data = observed.report(name).is_some_and(|report| report.had_etcd_data);
        if picture.is_to_be_rebuilt(name) || !(picture.can_run_etcd(name) || had_data) {
            let what = if picture.is_voter(name) {
                format!("{name} has lost its disk and must join anew")
            } else {
                format!("{name} is to join the control plane")
            };
            return Err(no_quorum(observed, what));
        }
    }
    Ok(())
}

/// Returns the file's control-plane nodes that must join a running etcd, in the order in which they do so.
pub fn joiners<'n>(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    control_plane: &[&'n NodeDecl<'n>],
    replaced: &BTreeSet<Name>,
) -> Result<Vec<&'n NodeDecl<'n>>, Refusal> {
    let observed = picture.observed;
    if !observed.has_served() {
        return Ok(Vec::new());
    }
    let Ok(members) = &observed.etcd else {
        require_no_joiner(picture, control_plane)?;
        return Ok(Vec::new());
    };
    let mut joiners = control_plane.to_vec();
    joiners.retain(|node| !picture.is_voter(&node.name) && !replaced.contains(&node.name));
    // etcd allows only one learner, so a node that is already a learner goes first.
    joiners.sort_by_key(|node| observed.etcd_member(&node.name).is_none() || picture.has_changed_member(&node.name));

    let known = observed.control_plane_nodes(wanted.cluster);
    let ours: BTreeSet<u64> = known.iter().filter_map(|name| Some(observed.etcd_member(name)?.id)).collect();
    if !joiners.is_empty()
        && let Some(stranger) = members.iter().find(|member| !ours.contains(&member.id))
    {
        return Err(Refusal::new(
            format!("etcd has a member that is no node of this cluster, {:x}", stranger.id),
            "if you do not need it, run `etcdctl member remove` on a control-plane node",
        ));
    }
    Ok(joiners)
}

/// Plans the steps by which these nodes join etcd, one at a time. Their machines must have agents by now.
pub fn join(wanted: &Wanted<'_>, picture: &Picture<'_>, joiners: &[&NodeDecl<'_>]) -> Result<Segment, Blocker> {
    let Some(first) = joiners.first() else { return Ok(Segment::default()) };
    let lost = picture.lost_voters();
    if !lost.is_empty() {
        let cause = format!("etcd takes no new member such as {} while {} is down", first.name, listed(&lost));
        return Err(Refusal::new(cause, BRING_IT_BACK).into());
    }
    let mut draft = Draft::starting_from(picture);
    for (index, node) in joiners.iter().enumerate() {
        // An even number of members tolerates no more failures than one member fewer. So if the count is even now, a
        // rollback also removes the previous joiner.
        let is_even = draft.picture().voters().len().is_multiple_of(2);
        let undone = &joiners[if is_even { index.saturating_sub(1) } else { index }..];
        let rollback: Vec<Name> =
            undone.iter().map(|node| node.name.clone()).filter(|name| picture.has_never_served(name)).collect();
        draft.add(join_one(wanted, draft.picture(), node, &rollback)?);
    }
    Ok(draft.finish())
}

/// Takes one node from learner to voter. `rollback` names the nodes to remove again if that fails.
fn join_one(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    node: &NodeDecl<'_>,
    rollback: &[Name],
) -> Result<Segment, Blocker> {
    let name = &node.name;
    let step = |operation, reason| Step::new(operation, reason).rolling_back(rollback);
    let mut segment = Segment::default();

    let has_begun = picture.observed.etcd_member(name).is_some_and(|member| !member.name.is_empty());
    if !has_begun || picture.has_changed_member(name) {
        segment.stage([step(Operation::AddLearner(name.clone()), "it copies etcd's data, and has no vote yet")]);
    }
    let is_new = !picture.is_configured(name);
    if is_new {
        let first = generations::first_generations(wanted, picture, &[node], None)?;
        segment.stage(first.into_iter().map(|step| step.rolling_back(rollback)));
    }
    segment.stage([step(Operation::PromoteMember(name.clone()), "it gets its vote once it has caught up")]);
    segment.stage([step(Operation::ProveNode(name.clone()), "it serves before the control plane changes again")]);
    if is_new {
        segment.stage(images::copy(wanted, picture.observed, &[node]));
    }
    Ok(segment)
}

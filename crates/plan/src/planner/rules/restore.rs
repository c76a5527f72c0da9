//! The steps that replace the control plane's data with a backup.

use std::collections::BTreeSet;

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::{Name, layout};

use super::{backups, generations, machines, nodes, objects, retirement};
use crate::planner::blocker::Blocker;
use crate::planner::draft::Draft;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Action, Disruption, KeyChange, Operation, Plan, Refusal, Restoring, Step};

/// Plans a restore. No member stops until every new member has its data ready. Running nodes that have left the file
/// are removed by the next plan.
pub fn restore(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    declared: &[NodeDecl<'_>],
    restoring: &Restoring,
) -> Result<Segment, Blocker> {
    require_old_members(wanted, picture)?;
    require_same_roles(wanted, picture)?;
    let lost = lost_nodes(wanted, picture, declared)?;
    let mut nodes = nodes::reachable(wanted, picture, declared);
    nodes.retain(|node| !(picture.observed.is_joined(&node.name) && lost.contains(&node.name)));
    let members: Vec<Name> =
        nodes.iter().filter(|node| node.is_control_plane()).map(|node| node.name.clone()).collect();
    if members.is_empty() {
        let cause = "no control-plane node is left to restore onto";
        return Err(Refusal::new(cause, "put another host into the file").into());
    }

    let mut draft = Draft::starting_from(&picture.without_etcd());
    draft.add(retirement::retire(wanted, draft.picture(), &Vec::from_iter(lost), "it cannot come back")?);
    draft.add(machines::provide(wanted, draft.picture(), &nodes));
    draft.add(prepare(wanted, &nodes, &members));
    // The old data is saved as late as possible, so that undoing the restore loses the fewest writes.
    draft.stage(backups::save_before_restore(wanted, draft.picture()));
    draft.stage(stop_members(wanted, draft.picture(), &members));
    draft.stage(configure_nodes(wanted, draft.picture(), &nodes)?);
    draft.stage(members.into_iter().map(|node| Step::new(Operation::StartMember(node), "all start together")));
    draft.stage([settle(wanted)]);
    draft.stage([objects::publish(wanted, "they follow the nodes and the keys of today")]);

    let mut segment = draft.finish();
    segment.note(format!("The cluster goes back to {}. What was written since is not in it.", restoring.taken_at));
    Ok(segment)
}

/// Refuses a restore if an old member cannot be stopped, since it would go on serving the old data beside the restored
/// data.
fn require_old_members(wanted: &Wanted<'_>, picture: &Picture<'_>) -> Result<(), Refusal> {
    let mut old = picture.observed.control_plane_nodes(wanted.cluster);
    if picture.observed.roster.is_none() {
        // Without a roster, any host in the lock may have been a member.
        old.extend(wanted.desired.lock.hosts.keys().cloned());
    }
    old.retain(|name| !wanted.orders.forget.contains(name) && !wanted.orders.replace.contains(name));
    let silent: Vec<_> = old.iter().filter_map(|name| Some((name, picture.why_unreachable(name)?))).collect();
    let Some((name, why)) = silent.first() else { return Ok(()) };
    let flags: String = silent.iter().map(|(name, _)| format!(" --forget {name}")).collect();
    Err(Refusal::new(
        format!("every old member must stop first, but for {name} {why}"),
        format!("nothing was changed; bring it back, or for what is gone for good, pass{flags}"),
    ))
}

fn require_same_roles(wanted: &Wanted<'_>, picture: &Picture<'_>) -> Result<(), Refusal> {
    match wanted.cluster.nodes().iter().find(|node| nodes::changes_role(picture.observed, node)) {
        Some(node) => Err(Refusal::new(
            format!("{} has another role than the file gives it", node.name),
            "put its role back until the restore is done",
        )),
        None => Ok(()),
    }
}

/// Returns the nodes whose present machines cannot be part of the restored cluster.
fn lost_nodes(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    declared: &[NodeDecl<'_>],
) -> Result<BTreeSet<Name>, Refusal> {
    let observed = picture.observed;
    let removed = nodes::removed(wanted, picture, declared)?;
    let mut lost: BTreeSet<Name> = removed.into_iter().filter(|name| observed.spec(name).is_none()).collect();

    let given_up = wanted.orders.forget.iter().chain(&wanted.orders.replace);
    lost.extend(given_up.filter(|name| picture.is_in_roster(name) || observed.machines.contains_key(*name)).cloned());

    // Nodes that joined by a token accept a roster only from a control-plane node that they know.
    let listed = wanted.cluster.control_plane_nodes();
    let known_member_stays =
        picture.roster.control_plane().any(|(name, _)| observed.spec(name).is_some() && listed.contains(name));
    if !known_member_stays {
        lost.extend(picture.roster.joined().map(|(name, _)| name.clone()));
    }
    Ok(lost)
}

/// Sends every node the backup's binaries, and has each new member build its data, while the old cluster still runs.
fn prepare(wanted: &Wanted<'_>, nodes: &[&NodeDecl<'_>], members: &[Name]) -> Segment {
    let binaries = wanted.final_binaries();
    let mut segment = Segment::of(nodes.iter().map(|node| {
        let operation = Operation::StageNode { node: node.name.clone(), generations: vec![binaries] };
        Step::new(operation, "the backup's binaries arrive before anything stops")
    }));
    segment.stage(members.iter().map(|node| {
        let operation = Operation::PrepareMember { node: node.clone(), binaries, members: members.to_vec() };
        Step::new(operation, "it builds etcd's data from the backup")
    }));
    segment
}

/// Returns the steps that stop the new `members`, and every old member that has data.
fn stop_members(wanted: &Wanted<'_>, picture: &Picture<'_>, members: &[Name]) -> Vec<Step> {
    let mut steps = Vec::new();
    for name in picture.observed.control_plane_nodes(wanted.cluster) {
        let has_data = picture.report(&name).is_some_and(|report| report.has_etcd_data);
        let is_leaving = !members.contains(&name);
        let operation = Operation::StopMember { node: name, is_leaving };
        if has_data {
            let reason = if is_leaving {
                "it has left the file, so the next plan removes it with its old data".into()
            } else {
                format!("its data moves aside, to {}/member.replaced-*", layout::ETCD_DATA)
            };
            steps.push(Step::new(operation, reason).disrupting(Disruption::Restart));
        } else if !is_leaving {
            steps.push(Step::new(operation, "it waits for the others"));
        }
    }
    steps
}

/// Returns the steps that give every node a generation with the backup's release.
fn configure_nodes(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &[&NodeDecl<'_>]) -> Result<Vec<Step>, Blocker> {
    let release = wanted.route.target();
    let mut steps = generations::first_generations(wanted, picture, nodes, Some(release))?;
    for step in &mut steps {
        step.reason = format!("it runs Kubernetes {release}, as the backup did");
        if step.node().is_some_and(|node| picture.is_configured(node)) {
            step.disruption = Disruption::Restart;
        }
    }
    Ok(steps)
}

pub fn settle(wanted: &Wanted<'_>) -> Step {
    Step::new(
        Operation::SettleRestore { cluster: wanted.cluster.name().clone() },
        "Nodes whose machines are gone are dropped, and tokens are reissued",
    )
}

/// Plans the writes of the secrets file and the lock. They must come before all steps of `plan`, or a killed run would
/// leave machines that the user's files know nothing of.
pub fn save_files(restoring: &Restoring, plan: &Plan) -> Segment {
    let mut segment = Segment::default();
    if restoring.saves_secrets {
        let reason = "it takes the keys that the backup's data needs";
        segment.stage([Step::new(Operation::UpdateSecrets(KeyChange::Save), reason)]);
    }
    if restoring.saves_lock && !plan.has(Action::LockArtifacts) && plan.has(Action::StartMember) {
        segment.stage([Step::new(Operation::LockArtifacts, "it takes the backup's release")]);
    }
    segment
}

//! The planner. It makes every choice, and the executor makes none.

mod founding;
mod guards;

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::Component;
use kubestead_spec::roster::Roster;

pub use founding::founding;
pub use guards::ownership;

use crate::{
    Action, Desired, Disruption, MachineState, Observed, Plan, Refusal, Step, diff, node_spec, objects, roster,
};

pub fn plan(desired: &Desired, observed: &Observed) -> Result<Plan, Refusal> {
    ownership(desired, observed)?;
    let (nodes, mut plan) = (desired.cluster.nodes(), Plan::default());
    guards::supported(desired, observed, &nodes)?;

    // What a dormant machine holds is unknown, so nothing else is decided until it has spoken.
    let wake = wake(observed, &nodes);
    if !wake.is_empty() {
        plan.stage(prepare_provider(desired, observed));
        plan.stage(wake);
        plan.notes.push("These nodes cannot say what they hold. The rest is planned once they can.".into());
        return Ok(plan);
    }
    let found = founding::decide(observed, &nodes, desired.cluster.name())?;
    let (reachable, lost): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| doubt(observed, node).is_none());
    plan.notes
        .extend(lost.iter().filter_map(|node| Some(format!("{} is left out: {}", node.name, doubt(observed, node)?))));
    let new: Vec<&NodeDecl<'_>> =
        reachable.iter().copied().filter(|node| observed.spec(&node.name).is_none()).collect();
    let unenrolled =
        |node: &&&NodeDecl<'_>| observed.report(&node.name).is_none_or(|report| report.enrolment.is_none());
    let roster = roster::next(&desired.cluster, observed);
    let roster_grows = new.iter().any(|node| observed.report(&node.name).is_none());

    plan.stage(local_files(desired, observed, &nodes, !new.is_empty()));
    plan.stage(prepare_provider(desired, observed));
    let absent = new.iter().filter(|node| !observed.machines.contains_key(&node.name));
    plan.stage(absent.map(|node| Step::new(Action::CreateMachine, &node.name, "it does not exist")));
    plan.stage(new.iter().filter(unenrolled).map(|node| Step::new(Action::InstallAgent, &node.name, "it is blank")));
    let current = Some((roster.serial, roster.digest()));
    let behind = reachable
        .iter()
        .filter(|node| roster_grows || observed.report(&node.name).is_some_and(|report| report.roster != current));
    plan.stage(behind.map(|node| Step::new(Action::UpdateRoster, &node.name, "it must know who the members are")));
    plan.stage(found);
    plan.stage(new.iter().map(|node| {
        let role = if node.is_control_plane() { "a control-plane node" } else { "a worker" };
        Step::new(Action::ConfigureNode, &node.name, format!("it becomes {role}"))
    }));
    plan.stage(publish(desired, observed, &roster, roster_grows));
    for node in reachable {
        plan.stage(reconfigure(desired, observed, &roster, node)?);
    }
    Ok(plan)
}

fn doubt(observed: &Observed, node: &NodeDecl<'_>) -> Option<String> {
    observed.machines.get(&node.name)?.doubt()
}

/// All at once, since etcd's members wait for each other.
fn wake(observed: &Observed, nodes: &[NodeDecl<'_>]) -> Vec<Step> {
    let step = |node: &NodeDecl<'_>| match &observed.machines.get(&node.name)?.state {
        MachineState::Stopped => Some(Step::new(Action::StartMachine, &node.name, "it is stopped")),
        MachineState::AgentDown(reason) => {
            Some(Step::new(Action::InstallAgent, &node.name, format!("its agent does not answer: {reason}")))
        }
        _ => None,
    };
    nodes.iter().filter_map(step).collect()
}

fn prepare_provider(desired: &Desired, observed: &Observed) -> Option<Step> {
    observed.provider_work.as_ref().map(|work| Step::new(Action::PrepareProvider, desired.cluster.name(), work))
}

fn local_files(desired: &Desired, observed: &Observed, nodes: &[NodeDecl<'_>], needs_binaries: bool) -> Vec<Step> {
    let mut steps = Vec::new();
    if desired.secrets.is_none() {
        steps.push(Step::new(Action::GenerateSecrets, "secrets.sops.yaml", "there is no cluster and no secrets file"));
    }
    if nodes.iter().any(|node| desired.release(observed, observed.arch(&node.name)).is_none()) {
        let reason = format!("Kubernetes {} is not locked yet", desired.version(observed));
        steps.push(Step::new(Action::LockArtifacts, "cluster.lock", reason));
    } else if needs_binaries && !observed.uncached.is_empty() {
        let reason = format!("the cache lacks {} of its binaries", observed.uncached.len());
        steps.push(Step::new(Action::FetchArtifacts, "cluster.lock", reason));
    }
    steps
}

fn publish(desired: &Desired, observed: &Observed, roster: &Roster, roster_grows: bool) -> Option<Step> {
    let step = |reason: String| Step::new(Action::PublishObjects, desired.cluster.name(), reason);
    let api = match &observed.api {
        Ok(api) => api,
        Err(_) if !observed.has_served() => {
            return Some(step("the nodes need their Node objects, DNS and access rules".into()));
        }
        Err(reason) => return Some(step(format!("they cannot be compared now: {reason}"))),
    };
    let changes: Vec<_> = objects::writes(desired, roster, api).into_iter().flat_map(|write| write.changes).collect();
    let reason = if roster_grows { "there are new nodes" } else { "some differ from the file" };
    (roster_grows || !changes.is_empty()).then(|| step(reason.into()).changing(changes))
}

/// One node at a time, and the control plane first, which is the order of `Cluster::nodes`.
fn reconfigure(
    desired: &Desired,
    observed: &Observed,
    roster: &Roster,
    node: &NodeDecl<'_>,
) -> Result<Option<Step>, Refusal> {
    let running = observed.report(&node.name).zip(observed.spec(&node.name)).zip(roster.members.get(&node.name));
    let inputs = desired.secrets.as_ref().zip(desired.release(observed, observed.arch(&node.name)));
    let Some((((report, old), member), (secrets, release))) = running.zip(inputs) else { return Ok(None) };
    let new = node_spec(&desired.cluster, secrets, release, &desired.agent, node, member)?.redacted();
    if new == *old {
        return Ok(None);
    }
    guards::in_place(old, &new)?;
    let reason = match &report.failed {
        Some(failure) => format!("its configuration differs; the last change was rolled back: {}", failure.reason),
        None => "its configuration differs".into(),
    };
    let restarts: Vec<Component> = diff::restarts(old, &new, &report.facts);
    Ok(Some(
        Step::new(Action::ReconfigureNode, &node.name, reason).restarting(restarts).changing(diff::changes(old, &new)),
    ))
}

/// The steps of `destroy`, once `ownership` has passed.
pub fn plan_destroy(cluster: &kubestead_spec::Name, observed: &Observed) -> Plan {
    let mut plan = Plan::default();
    let delete = |name| Step {
        disruption: Disruption::Destroy,
        ..Step::new(Action::DeleteMachine, name, "with all data on its disk")
    };
    plan.stage(observed.machines.keys().map(delete));
    plan.stage(observed.owner.map(|_| Step::new(Action::ReleaseProvider, cluster, "what its machines shared")));
    plan
}

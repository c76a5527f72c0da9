//! The planner. It makes every choice, and the executor makes none.

mod destroy;
mod founding;
mod guards;
mod reconfigure;

use kubestead_spec::cluster::NodeDecl;

use kubestead_spec::roster::Roster;

pub use destroy::plan_destroy;
pub use founding::founding;
pub use guards::ownership;

use crate::{Action, Desired, MachineState, Observed, Plan, Refusal, Step, objects, preflight, roster};

pub fn plan(desired: &Desired, observed: &Observed) -> Result<Plan, Refusal> {
    if let Some(fault) = desired.faults.first() {
        return Err(fault.clone());
    }
    // Where no host is ours yet, preflight has more to say of one that is down.
    observed.owner.map_or(Ok(()), |_| ownership(desired, observed))?;
    let (nodes, mut plan) =
        (observed.nodes(&desired.cluster), Plan { notes: preflight::check(desired, observed)?, ..Plan::default() });
    ownership(desired, observed)?;
    guards::supported(desired, observed, &nodes)?;

    // What a dormant machine holds is unknown, so nothing else is decided until it has spoken.
    let wake = wake(observed, &desired.cluster.nodes());
    if !wake.is_empty() {
        plan.stage(prepare_provider(desired, observed));
        plan.stage(wake);
        plan.notes.push("These nodes cannot say what they hold. The rest is planned once they can.".into());
        return Ok(plan);
    }
    let found = founding::decide(observed, &nodes, desired.cluster.name())?;
    let (reachable, lost): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| doubt(observed, node).is_none());
    let revoked = observed.machines.keys().filter(|name| observed.is_revoked(name));
    plan.notes.extend(revoked.map(|name| format!("{name} is left out: it has been revoked")));
    plan.notes
        .extend(lost.iter().filter_map(|node| Some(format!("{} is left out: {}", node.name, doubt(observed, node)?))));
    let new: Vec<&NodeDecl<'_>> =
        reachable.iter().copied().filter(|node| observed.spec(&node.name).is_none()).collect();
    let unenrolled =
        |node: &&&NodeDecl<'_>| observed.report(&node.name).is_none_or(|report| report.enrolment.is_none());
    let roster = roster::next(&desired.cluster, observed);
    let roster_grows = new.iter().any(|node| observed.report(&node.name).is_none());

    plan.stage(local_files(desired, observed, &nodes, !new.is_empty()));
    plan.stage(pin_host_keys(desired, observed));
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
    let changes = reconfigure::decide(desired, observed, &roster, &reachable)?;
    let first = new.iter().map(|node| {
        let role = if node.is_control_plane() { "a control-plane node" } else { "a worker" };
        Step::new(Action::ConfigureNode, &node.name, format!("it becomes {role}"))
    });
    plan.stage(first.chain(changes.afresh));
    changes.moves.into_iter().for_each(|stage| plan.stage(stage));
    let mut rest: Vec<Option<Step>> = changes.rolling.into_iter().map(Some).collect();
    // An API that is down may be what the change is meant to mend.
    let turn = if observed.api.is_err() && new.is_empty() && plan.stages.is_empty() { rest.len() } else { 0 };
    rest.insert(turn, publish(desired, observed, &roster, roster_grows)?);
    rest.into_iter().for_each(|step| plan.stage(step));
    guards::not_paused(observed, &plan).map(|()| plan)
}

fn pin_host_keys(desired: &Desired, observed: &Observed) -> Option<Step> {
    let count = observed.unpinned(&desired.lock).count();
    (count > 0).then(|| {
        Step::new(Action::PinHostKeys, "cluster.lock", format!("{count} of the hosts are met for the first time"))
    })
}

fn doubt(observed: &Observed, node: &NodeDecl<'_>) -> Option<String> {
    let joining = observed.is_joined(&node.name) && observed.spec(&node.name).is_none();
    observed.machines.get(&node.name)?.doubt().or(joining.then(|| "it is still joining".into()))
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

fn publish(
    desired: &Desired,
    observed: &Observed,
    roster: &Roster,
    roster_grows: bool,
) -> Result<Option<Step>, Refusal> {
    let step = |reason: String| Step::new(Action::PublishObjects, desired.cluster.name(), reason);
    let api = match &observed.api {
        Ok(api) => api,
        Err(_) if !observed.has_served() => {
            return Ok(Some(step("the nodes need their Node objects, DNS and access rules".into())));
        }
        Err(reason) => return Ok(Some(step(format!("they cannot be compared now: {reason}")))),
    };
    let changes: Vec<_> =
        objects::writes(desired, observed, roster, api)?.into_iter().flat_map(|write| write.changes).collect();
    let reason = if roster_grows { "there are new nodes" } else { "some differ from the file" };
    Ok((roster_grows || !changes.is_empty()).then(|| step(reason.into()).changing(changes)))
}

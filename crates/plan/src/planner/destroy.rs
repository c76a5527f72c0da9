//! The steps of `destroy`.

use kubestead_spec::Name;
use kubestead_spec::cluster::Cluster;

use crate::{Action, Disruption, Observed, Plan, Refusal, Step};

/// `ownership` must have passed. `forgotten` are hosts that the user has given up on.
pub fn plan_destroy(cluster: &Cluster, observed: &Observed, forgotten: &[Name]) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    let step =
        |action, name: &Name, reason| Step { disruption: Disruption::Destroy, ..Step::new(action, name, reason) };
    for (name, member) in observed.roster.iter().flat_map(|roster| roster.joined()) {
        plan.notes.push(format!("{name} at {} joined by a token, so it stays as it is.", member.address));
    }
    if observed.owner.is_some() {
        plan.notes.push("The backups on the nodes go too. `kubestead backup create --to FILE` keeps one here.".into());
    }
    if !cluster.spec.provider.borrows() {
        plan.stage(observed.machines.keys().map(|name| step(Action::DeleteMachine, name, "with all data on its disk")));
        plan.stage(
            observed.owner.map(|_| Step::new(Action::ReleaseProvider, cluster.name(), "what its machines shared")),
        );
        return Ok(plan);
    }
    let down = observed.machines.iter().filter(|(name, machine)| machine.survey.is_none() && !forgotten.contains(name));
    let down: Vec<String> = down.filter_map(|(name, machine)| Some(format!("{name}: {}", machine.doubt()?))).collect();
    if !down.is_empty() {
        return Err(Refusal::new(
            down.join("\n"),
            "nothing was deleted; bring it back, or leave it as it is with --forget NODE",
        ));
    }
    let ours = observed.machines.iter().filter(|(name, machine)| {
        machine.owner().is_some_and(|owner| Some(owner.cluster) == observed.owner) && !forgotten.contains(name)
    });
    plan.stage(ours.map(|(name, _)| {
        step(Action::WipeHost, name, "its pods, the cluster's data and all our files go; the host stays")
    }));
    let members = observed.roster.iter().flat_map(|roster| roster.members.iter());
    for (name, member) in members.filter(|(name, member)| !member.joined && !observed.machines.contains_key(*name)) {
        plan.notes.push(format!(
            "{name} at {} has left the file with no record of its login, so it stays as it is.",
            member.address
        ));
    }
    Ok(plan)
}

//! The steps of `destroy`.

use kubestead_spec::Name;
use kubestead_spec::cluster::Cluster;

use super::rules::retirement::host_title;
use super::rules::{backups, volumes};
use crate::Permits;
use crate::{
    Desired, Disruption, MachineState, Observed, Operation, Plan, Records, Refusal, Step, Target, dns, safeguards,
};

/// Refuses a `destroy` that could not be finished, or that needs a permission which the user has not given.
pub fn permit_destroy(cluster: &Cluster, observed: &Observed, permits: Permits) -> Result<(), Refusal> {
    let refuse = |cause: String, cure: &str| Err(Refusal::new(cause, format!("nothing was deleted; {cure}")));
    if cluster.spec.protected && !permits.unprotect {
        return refuse(format!("the cluster {} is protected", cluster.name()), "pass --unprotect if you mean it");
    }
    let Some(cloud_state) = &observed.cloud_state else { return Ok(()) };
    let servers = cloud_state
        .servers
        .values()
        .filter(|server| server.protected)
        .map(|server| format!("the server {}", server.name));
    let volumes = cloud_state
        .volumes
        .iter()
        .filter(|(_, volume)| volume.protected)
        .map(|(node, _)| Target::Volume(node).to_string());
    let obstacles: Vec<String> =
        servers.chain(volumes).map(|what| what + " is protected").chain(cloud_state.undeletable.clone()).collect();
    if !obstacles.is_empty() {
        return refuse(obstacles.join("\n"), "change that in the cloud's console, and run this again");
    }
    match cloud_state.volumes.len() {
        count @ 1.. if !permits.delete_volumes => refuse(
            format!("the data on {count} of the cluster's volumes would go"),
            "pass --delete-volumes if you mean it",
        ),
        _ => Ok(()),
    }
}

/// Plans the start of a control plane that is switched off, since only the control plane can say whether the cluster is
/// protected, and supply a last backup.
pub fn plan_last_start(desired: &Desired, observed: &Observed) -> Plan {
    let mut plan = Plan::default();
    let control_plane_nodes = observed.control_plane_nodes(&desired.cluster);
    let has_begun = safeguards::founded(desired).is_some_and(|founded| founded.is_being_destroyed);
    if has_begun || desired.secrets.is_none() || control_plane_nodes.iter().any(|name| observed.report(name).is_some())
    {
        return plan;
    }
    let is_stopped = |name: &&Name| {
        observed.machines.get(*name).is_some_and(|machine| matches!(machine.state, MachineState::Stopped))
    };
    let reason = "it is asked for a last backup, and whether the cluster is protected";
    let starts: Vec<Step> = control_plane_nodes
        .iter()
        .filter(is_stopped)
        .map(|name| Step::new(Operation::StartMachine(name.clone()), reason))
        .collect();
    // Local machines need their network after a reboot. A cloud's firewall stays as it is.
    let starts_local_machines = !starts.is_empty() && observed.cloud_state.is_none();
    let work = if starts_local_machines { observed.provider_work.as_ref() } else { None };
    plan.stage(
        work.map(|work| Step::new(Operation::PrepareProvider { cluster: desired.cluster.name().clone() }, work)),
    );
    plan.stage(starts);
    plan.notes.push("The steps that destroy the cluster are planned once these nodes have answered.".into());
    plan
}

/// Plans the destruction of a cluster. The `ownership` check must have passed. `forgotten` names the hosts that the
/// user has given up on.
pub fn plan_destroy(cluster: &Cluster, observed: &Observed, forgotten: &[Name]) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    let step = |operation, reason: &str| Step::new(operation, reason).disrupting(Disruption::Destroy);
    for (name, member) in observed.roster.iter().flat_map(|roster| roster.joined()) {
        plan.notes.push(format!("{name} at {} joined by a token, so it stays as it is.", member.address));
    }
    let saving = backups::save_before_destroy(cluster, observed, forgotten);
    if saving.is_some() {
        plan.notes.push("The backups on the nodes go too. Those on this machine and in a bucket stay.".into());
    } else if observed.owner.is_some() && observed.machines.values().any(|machine| machine.why_unreachable().is_some())
    {
        plan.notes.push(
            "warning: no node that answers can give a backup, so none is saved; to keep one, start a control-plane node first"
                .into(),
        );
    }
    plan.stage(saving);
    let mut changes = Vec::new();
    for (zone, found) in &observed.zones {
        let edits = dns::edits(zone, observed.owner, found, &Default::default())?;
        if edits != dns::Edits::default() {
            changes.push((zone, edits.changes(zone)));
        }
    }
    // The DNS records are deleted before the machines, since the machines' addresses then pass to somebody else.
    let clearing = changes.first().map(|(zone, _)| {
        Step::new(Operation::UpdateDns { zone: zone.name.clone(), records: Records::None }, "our records go")
    });
    plan.stage(clearing.map(|step| step.changing(changes.into_iter().flat_map(|(_, own)| own).collect())));
    if !cluster.spec.provider.borrows() {
        // A server that has not been claimed is still the user's.
        let ours = observed.machines.keys().filter(|name| {
            observed.cloud_state.as_ref().is_none_or(|cloud_state| cloud_state.servers.contains_key(*name))
        });
        let deletions = ours.map(|name| Operation::DeleteMachine { node: name.clone(), keeps_volume: false });
        plan.stage(deletions.map(|deletion| step(deletion, "with all data on its disk")));
        plan.stage(
            observed
                .cloud_state
                .iter()
                .flat_map(|cloud_state| &cloud_state.volumes)
                .map(|(node, volume)| volumes::delete(node, volume)),
        );
        plan.stage(observed.owner.map(|_| {
            Step::new(Operation::ReleaseProvider { cluster: cluster.name().clone() }, "what its machines shared")
        }));
        return Ok(plan);
    }
    crate::adoption::spare_kubeadms(observed, forgotten)?;
    let down = observed.machines.iter().filter(|(name, machine)| machine.survey.is_none() && !forgotten.contains(name));
    let down: Vec<String> =
        down.filter_map(|(name, machine)| Some(format!("{name}: {}", machine.why_unreachable()?))).collect();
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
        let host = host_title(cluster, observed, None, name);
        step(
            Operation::WipeHost(name.clone()),
            &format!("its pods, the cluster's data and all our files go; {host} stays"),
        )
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

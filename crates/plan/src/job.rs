//! Supports commands that have a specific job, such as `rotate` or `replace`. They work from the cluster file that was
//! last applied, so they do not carry out edits that are pending in the user's file.

use kubestead_spec::cluster::{Cluster, NodeDecl};
use serde_json::{Value, json};

use crate::{Action, Desired, Observed, Plan, Refusal, safeguards};
use crate::{Job, Recorded, record};

/// Returns whether a restore moves to other machines, because some applied machines are lost and the cluster file names
/// others.
fn moves_to_other_machines(desired: &Desired, observed: &Observed, recorded: &Recorded) -> bool {
    let Some(applied) = recorded.named_like(&desired.cluster) else { return true };
    let machines = |cluster: &Cluster| -> Vec<_> {
        let describe =
            |node: NodeDecl<'_>| json!([node.name, node.host, cluster.machine_type(&node), cluster.image(&node)]);
        cluster.nodes().into_iter().map(describe).collect()
    };
    let members = observed.roster.iter().flat_map(|roster| &roster.members);
    let has_lost = members.filter(|(_, member)| !member.joined).any(|(name, _)| observed.spec(name).is_none());
    has_lost && machines(&applied) != machines(&desired.cluster)
}

/// Returns the cluster file that a job works from, or `None` if it works from the user's current file. `current` is
/// that current file, as written.
pub fn file(desired: &Desired, observed: &Observed, current: &Value) -> Result<Option<Value>, Refusal> {
    let (Some(job), Some(recorded)) = (desired.orders.job, &observed.recorded) else { return Ok(None) };
    crate::ownership(desired, observed)?;
    safeguards::require_own_hosts(&desired.cluster, observed)?;
    safeguards::require_current(desired, observed, None)?;
    // `apply` cannot run without a quorum, so a restore must be able to use an edit that it needs.
    let needs_edits =
        job == Job::Restore && (desired.orders.overwrite || moves_to_other_machines(desired, observed, recorded));
    if needs_edits || desired.cluster.is_pulled() || recorded.is_taken_back_by(&desired.cluster) {
        return Ok(None);
    }
    if recorded.cluster.is_none() {
        let cause = "this release of Kubestead cannot read the cluster file that was last applied";
        return Err(Refusal::new(cause, "nothing was changed; run `kubestead apply` first"));
    }
    let mut file = recorded.applied.file.clone();
    // The fields below say how the user logs in, and which CA comes next. They are no edits to the cluster, so they
    // come from the user's current file.
    if desired.cluster.spec.provider.borrows() {
        file["spec"]["provider"] = current["spec"]["provider"].clone();
    }
    if recorded.cluster.as_ref().is_some_and(|applied| applied.spec.firewall.ssh != desired.cluster.spec.firewall.ssh) {
        file["spec"]["firewall"]["ssh"] = json!(desired.cluster.spec.firewall.ssh);
    }
    match &current["spec"]["pki"]["ca"] {
        Value::Null => {
            if let Some(pki) = file["spec"].get_mut("pki").and_then(Value::as_object_mut) {
                pki.remove("ca");
            }
        }
        authority => file["spec"]["pki"]["ca"] = authority.clone(),
    }
    Ok(Some(file))
}

/// Refuses a job that would also have to carry out a pending edit.
pub(crate) fn require_no_edit(desired: &Desired, observed: &Observed, plan: &Plan) -> Result<(), Refusal> {
    let job = desired.orders.job;
    let revision = observed.recorded.as_ref().and_then(|recorded| recorded.applied.revision.as_ref());
    let has_other_files = revision.is_some_and(|revision| revision.files != record::named_files(desired));
    if has_other_files && matches!(job, Some(Job::Keys | Job::Admins | Job::Nodes)) {
        return Err(Refusal::new(
            "a file that the cluster file names has changed since the last `apply`, and nodes would get it",
            "nothing was changed; run `kubestead apply` first, or put the file back",
        ));
    }
    let is_edit = |action| {
        matches!(action, Action::DeleteMachine | Action::WipeHost | Action::RemoveNode | Action::ResizeMachine)
    };
    let upgrades = observed.versions().any(|running| !desired.cluster.spec.version.admits(running));
    let is_unfinished = match job {
        Some(Job::Keys) => upgrades || plan.steps().any(|step| is_edit(step.action())),
        Some(Job::Admins) => upgrades,
        Some(Job::Nodes | Job::Restore) | None => false,
    };
    if is_unfinished {
        return Err(Refusal::new(
            "the last `apply` has not finished changing the nodes, and keys change only on a settled cluster",
            "nothing was changed; run `kubestead apply` first",
        ));
    }
    Ok(())
}

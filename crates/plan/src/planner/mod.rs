//! The planner. It makes every choice, and the executor makes none.

mod addons;
mod backups;
mod changes;
mod cloud;
mod converge;
mod destroy;
mod dns;
mod draft;
mod forecast;
mod founding;
mod guards;
mod machines;
mod members;
mod moves;
mod operator;
mod prelude;
mod preparations;
mod reboot;
mod restore;
mod rolling;
mod rotation;
mod upgrade;

pub use destroy::{Permits, permit_destroy, plan_destroy, plan_last_start};
pub use founding::founding;
pub use guards::ownership;

use kubestead_spec::Name;

pub use reboot::plan_reboot;

use self::draft::Draft;
use crate::job::Job;
use crate::{Desired, KeyChange, Observed, Plan, Refusal, job, preflight, safeguards};

pub fn plan(desired: &Desired, observed: &Observed) -> Result<Plan, Refusal> {
    let planned = draft_plan(desired, observed);
    // A fault in the user's folder is reported first, since it explains more than the refusals that follow from it.
    if desired.faults.is_empty() && (observed.owner.is_none() || ownership(desired, observed).is_ok()) {
        safeguards::require_found(desired, observed)?;
        safeguards::require_own_hosts(&desired.cluster, observed)?;
        if desired.orders.job.is_none() {
            safeguards::require_current(desired, observed, planned.as_ref().ok())?;
        }
    }
    let plan = planned?;
    job::require_no_edit(desired, observed, &plan)?;
    Ok(plan)
}

fn draft_plan(desired: &Desired, observed: &Observed) -> Result<Plan, Refusal> {
    if let Some(fault) = desired.faults.first() {
        return Err(fault.clone());
    }
    // If no host belongs to the cluster yet, preflight runs first, since it says more about a host that is down.
    observed.owner.map_or(Ok(()), |_| ownership(desired, observed))?;
    if let Some(plan) = crate::adoption::instead_of_plan(desired, observed)? {
        return Ok(plan);
    }
    let notes = preflight::check(desired, observed)?;
    ownership(desired, observed)?;
    cloud::check(desired, observed)?;
    let nodes = observed.nodes(&desired.cluster);
    guards::supported(desired, observed, &nodes)?;

    let mut draft = Draft::new(desired, observed, &nodes);
    draft.plan.notes = notes;
    draft
        .plan
        .notes
        .extend(crate::warnings::all(desired, observed).iter().map(|warning| format!("warning: {warning}")));
    if safeguards::is_protected(desired, observed) && !desired.cluster.spec.protected {
        draft
            .plan
            .notes
            .push("warning: this file lacks `protected: true`, so applying it lifts the cluster's protection".into());
    }
    let orders = &desired.orders;
    if crate::keys::lag(desired, observed)? > 0 {
        draft.plan.stage([rotation::update(KeyChange::Advance, "the nodes are in a later phase of the rotation")]);
        draft.plan.certain = Some(1);
    } else if orders.revoke_admins {
        draft.plan.stage([rotation::update(KeyChange::RevokeAdmins, "the administrators get another group")]);
        draft.plan.certain = Some(1);
    } else if !draft.wake() {
        let drafted = match &orders.restore {
            Some(restoring) => draft.restore(&nodes, restoring),
            None if draft.end_hop(&nodes)? => Ok(()),
            None => draft.converge(&nodes).and_then(|()| draft.keep_operator()),
        };
        match drafted {
            Err(_) if draft.lacks_forecast => draft.plan.stages.clear(),
            other => other?,
        }
        draft.settle_machines()?;
        draft.put_prelude();
        match draft.keep_dns() {
            Err(refusal) if orders.leave_addons => {
                draft.plan.notes.push(format!("warning: DNS is left as it is: {}", refusal.why.cause))
            }
            kept => kept?,
        }
        // A plan that changes only the named nodes is no proof that the others have their keys.
        if orders.restore.is_none() && orders.job != Some(Job::Nodes) && observed.has_served() {
            let reachable: Vec<_> = nodes.iter().filter(|node| draft.why_unreachable(&node.name).is_none()).collect();
            draft.rotate(&reachable)?;
        }
    }
    orders.restore.iter().for_each(|restoring| draft.save_files(restoring));
    draft.plan.cost = crate::cost::of(&draft.plan, &desired.cluster, observed);
    guards::not_paused(observed, &draft.plan).map(|()| draft.plan)
}

/// Plans the steps that remove new nodes again after they have failed.
pub fn plan_rollback(desired: &Desired, observed: &Observed, newcomers: &[Name]) -> Result<Plan, Refusal> {
    let mut draft = Draft::new(desired, observed, &[]);
    for name in observed
        .control_plane_nodes(&desired.cluster)
        .iter()
        .filter(|name| observed.etcd_member(name).is_some_and(|member| member.learner))
    {
        draft.drop_member(name, "it has not caught up")?;
    }
    let (claimed, made): (Vec<Name>, Vec<Name>) = newcomers.iter().cloned().partition(|name| observed.is_claimed(name));
    claimed.iter().try_for_each(|name| draft.drop_member(name, "it was to be added, and that has failed"))?;
    draft.retire(&made, "it was to be added, and that has failed")?;
    draft.record_departures();
    Ok(draft.plan)
}

//! The planner. It makes every choice, and the executor makes none.

mod addons;
mod backups;
mod changes;
mod cloud;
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
mod reboot;
mod restore;
mod rolling;
mod rotation;
mod upgrade;

pub use destroy::{Permits, permit_destroy, plan_destroy, plan_last_start};
pub use founding::founding;
pub use guards::ownership;
use kubestead_protocol::RestoreState;
use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;
pub use reboot::plan_reboot;

use self::draft::Draft;
use crate::job::Job;
use crate::{Action, Desired, KeyChange, Observed, Plan, Refusal, Step, job, objects, preflight, safeguards};

pub fn plan(desired: &Desired, observed: &Observed) -> Result<Plan, Refusal> {
    let planned = draft_plan(desired, observed);
    // What is wrong with the folder explains more than what follows from it.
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
    // Where no host is ours yet, preflight has more to say of one that is down.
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

/// The steps that take new nodes away again, once they have failed.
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

impl<'a> Draft<'a> {
    fn converge(&mut self, nodes: &[NodeDecl<'a>]) -> Result<(), Refusal> {
        let (cluster, observed) = (&self.desired.cluster, self.observed);
        guards::not_half_restored(cluster, observed)?;
        let found = founding::decide(observed, nodes, cluster.name())?;
        let (nodes, mut removed_nodes) = (self.reachable(nodes), self.removed_nodes(nodes)?);
        let (control_plane_nodes, workers): (Vec<_>, Vec<_>) =
            nodes.iter().copied().partition(|node| node.is_control_plane());
        let job = self.desired.orders.job;
        // A rotation is refused while any such edit is unfinished.
        let changes_machines = matches!(job, None | Some(Job::Keys));
        if !changes_machines {
            removed_nodes.retain(|name| self.is_left_by_job(name));
        }
        let replaced = self.clear_the_dead(&nodes, &mut removed_nodes)?;
        let joiners = self.joiners(&control_plane_nodes, &removed_nodes, &replaced)?;

        // A new worker runs the file's version from the start, so it waits until the API servers do.
        let is_new = |node: &&NodeDecl<'a>| !self.is_configured(&node.name);
        let (founders, late): (Vec<_>, Vec<_>) = nodes
            .iter()
            .copied()
            .filter(is_new)
            .filter(|node| !joiners.contains(node))
            .partition(|node| node.is_control_plane() || self.route.is_settled);
        let unenrolled: Vec<_> = joiners.iter().copied().filter(is_new).collect();
        // A node that has a machine learns of its volume with the roster below.
        let with_machine = nodes.iter().filter(|node| self.is_configured(&node.name) && !replaced.contains(&node.name));
        let volumes: Vec<Step> = with_machine.filter_map(|node| self.keep_volume(node)).collect();
        self.plan.stage(volumes);
        let grows = self.provide(&founders.iter().copied().chain(unenrolled).collect::<Vec<_>>());
        self.plan.stage(found);
        let afresh = self.afresh(&nodes)?;
        let first = founders.iter().map(|node| self.first_generation(node)).collect::<Result<Vec<_>, _>>()?;
        self.plan.stage(first.into_iter().chain(afresh));
        self.moves(&nodes)?;

        // An API that is down, or takes no writes, may be what the change is meant to mend.
        let publishes_last = (observed.api.is_err() || observed.is_full()) && self.plan.is_empty();
        let unsettled = !observed.restoring(cluster, RestoreState::Started).is_empty();
        self.plan.stage((unsettled && !publishes_last).then(|| self.settle_restore()));
        let mut publication = self.publish(grows || !self.retired.is_empty())?;
        self.plan.stage(publication.take_if(|_| !publishes_last));
        if !publishes_last {
            self.install_network();
        }
        let (starting, serving): (Vec<_>, Vec<_>) = nodes
            .iter()
            .copied()
            .filter(|node| self.lacks_images(&node.name))
            .partition(|node| self.has_never_served(&node.name));
        self.copy_images(&founders.iter().copied().chain(serving).collect::<Vec<_>>());
        self.unproven.extend(founders.iter().filter(|_| observed.api.is_ok()).map(|node| node.name.clone()));
        let published = self.plan.stages.len();

        self.join(&joiners)?;
        self.replace_members(&control_plane_nodes, &replaced, &removed_nodes)?;
        if changes_machines {
            self.renew_members(&control_plane_nodes, &mut removed_nodes)?;
        }
        self.retire_members(&control_plane_nodes, &mut removed_nodes)?;
        let rolled = if job == Some(Job::Nodes) { Vec::new() } else { control_plane_nodes.clone() };
        if job != Some(Job::Nodes) {
            self.upgrade(&control_plane_nodes, &workers, &mut removed_nodes)?;
        }
        let (own, others): (Vec<_>, Vec<_>) =
            rolled.into_iter().partition(|node| self.desired.orders.last.as_ref() == Some(&node.name));
        self.roll(&others, self.whole())?;
        if changes_machines {
            self.resize(&control_plane_nodes)?;
        }
        self.add_workers(&late)?;
        self.replace_workers(&workers, &replaced)?;
        if changes_machines {
            self.roll_pools(&workers, self.whole(), &mut removed_nodes)?;
        } else if job != Some(Job::Nodes) {
            for pool in workers.chunk_by(|one, other| one.pool == other.pool) {
                self.roll(pool, self.whole())?;
            }
        }
        self.retire_after(&nodes, &removed_nodes)?;
        self.roll(&own, self.whole())?;

        let reshaped = |step: &Step| {
            matches!(step.action(), Action::RemoveNode)
                || step.action() == Action::ReconfigureNode && !self.route.is_settled
        };
        if publication.is_none() && self.plan.stages[published..].iter().flatten().any(reshaped) {
            publication = Some(self.publish_objects("they follow the members and their version"));
        }
        self.plan.stage((unsettled && publishes_last).then(|| self.settle_restore()));
        self.plan.stage(publication);
        if publishes_last {
            self.install_network();
        }
        // What a killed run has configured may need the steps above before its runtime takes images.
        self.copy_images(&starting.into_iter().filter(|node| self.lacks_images(&node.name)).collect::<Vec<_>>());
        self.record_departures();
        self.drop_volumes()?;
        crate::addons::check(self.desired, observed)?;
        self.plan.notes.extend(crate::addons::check_demands(self.desired, observed)?);
        self.keep_addons();
        self.put_preparations(published, &nodes);
        let mut waits = crate::encryption::await_stage(cluster, observed, &self.roster);
        waits.retain(|step| step.node().is_some_and(|node| !self.retired.contains(node)));
        self.plan.stage(waits);
        Ok(())
    }

    /// Whether a node that is not in the file is a job's own to remove: a stand-in for the control plane, a node that
    /// the user has given up, or a member that a restore has stopped.
    fn is_left_by_job(&self, name: &Name) -> bool {
        let orders = &self.desired.orders;
        let is_control_plane = self.roster.members.get(name).is_some_and(|member| member.is_control_plane());
        let stands_in =
            name.stands_in_for().is_some_and(|node| self.desired.cluster.control_plane_nodes().contains(&node));
        stands_in || orders.forget.contains(name) || (orders.job == Some(Job::Restore) && is_control_plane)
    }

    fn publish(&self, reshaped: bool) -> Result<Option<Step>, Refusal> {
        let (desired, observed) = (self.desired, self.observed);
        let step = |reason: String| self.publish_objects(&reason);
        let api = match &observed.api {
            Ok(api) => api,
            Err(_) if !observed.has_served() => {
                return Ok(Some(step("the nodes need their Node objects, DNS and access rules".into())));
            }
            Err(reason) => return Ok(Some(step(format!("they cannot be compared now: {reason}")))),
        };
        let changes: Vec<_> = objects::writes(desired, observed, &self.roster, api)?
            .into_iter()
            .flat_map(|write| write.changes)
            .collect();
        let reason = if reshaped { "the members change" } else { "some differ from the file" };
        Ok((reshaped || !changes.is_empty()).then(|| step(reason.into()).changing(changes)))
    }
}

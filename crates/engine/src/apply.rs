//! Planning and executing until the cluster is as the file says.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use kubestead_plan::job::Job;
use kubestead_plan::{Action, Desired, Disruption, Observed, Orders, Plan, Step, plan_rollback, serving};
use kubestead_protocol::Holder;
use kubestead_spec::{Diagnostic, Name};

use crate::caller::Caller;
use crate::failure;
use crate::lease::{self, Lapsed, Lease};
use crate::link::LeaseHeld;
use crate::{Engine, Event};

/// The most rounds of planning in one run. A cluster needs two or three, and more means that something undoes the
/// steps.
const MAX_ROUNDS: usize = 8;
/// How many times a run that has lost the lease takes it again.
const MAX_RESUMPTIONS: usize = 3;

impl Engine {
    /// Brings the cluster in line with the cluster file. Returns the steps that ran, once the cluster serves.
    pub async fn apply(&mut self, orders: Orders) -> Result<Vec<Step>> {
        self.provider.check()?;
        let command = match self.caller {
            Caller::PullMode(_) => Holder::PULL,
            Caller::Operator(_) => Holder::OPERATOR,
            Caller::CommandLine if self.restoring.is_some() => "restore",
            Caller::CommandLine if !orders.rotate.is_empty() => "rotate",
            Caller::CommandLine if !orders.replace.is_empty() => "replace",
            Caller::CommandLine => "apply",
        };
        let holder = lease::holder(command);
        let _claim = self.provider.claim(&holder)?;
        // Another run may have written the secrets or the lock before this one got its turn.
        let job = Job::of(&orders, self.restoring.is_some());
        // A repair by the operator is not a user's command, so it follows the Cluster resource as the operator's other
        // runs do.
        let orders = Orders {
            leave_addons: job.is_some(),
            job: job.filter(|_| self.caller.is_command_line()),
            last: self.caller.node().cloned(),
            ..orders
        };
        self.desired = Desired { orders, ..self.workspace.desired()? };
        self.settle_restoring()?;
        self.settle_rotation()?;
        // Other jobs cannot tell how far they had come, and the operator and pull mode start their runs again
        // themselves.
        let may_resume = self.caller.is_command_line() && matches!(job, None | Some(Job::Keys | Job::Admins));
        let (mut done, mut resumed) = (Vec::new(), 0);
        loop {
            self.applying = None;
            let lease = Lease::new(lease::holder(&holder.command), self.links.clone());
            let error = match Box::pin(self.run_plans(&lease, &mut done)).await {
                Ok(()) => return Ok(done),
                Err(error) => error,
            };
            // A run that has begun nothing was refused the lease, and has not lost it.
            let has_lost = error.is::<Lapsed>() || (error.is::<LeaseHeld>() && self.applying.is_some());
            if !has_lost || !may_resume || resumed == MAX_RESUMPTIONS {
                return Err(error);
            }
            resumed += 1;
            self.ui.event(Event::Warning("this run may have lost the lease, so it observes and plans again"));
            self.start_afresh()?;
        }
    }

    /// Discards the state that another run may have made stale. The user's files are not read again, since a newer lock
    /// would make the cluster file that this run has read look current.
    fn start_afresh(&mut self) -> Result<()> {
        self.links.start_over(self.provider.clone());
        self.api.disconnect();
        self.has_resumed = true;
        self.given_up = None;
        self.addons = Default::default();
        self.desired.orders.tried.clear();
        self.desired.orders.overwrite = false;
        self.desired.orders.start_over = false;
        self.settle_rotation()
    }

    pub(crate) async fn converge(&mut self, lease: &Lease) -> Result<Vec<Step>> {
        let mut done = Vec::new();
        self.run_plans(lease, &mut done).await.map(|()| done)
    }

    /// Observes and plans until the observation was made under the lease. Only a run with nothing to write needs no
    /// lease.
    async fn next_plan(&mut self, lease: &Lease, is_first: bool) -> Result<(Plan, Observed)> {
        loop {
            let mut observed = self.observe_for_plan().await?;
            if self.follow_applied_file(&observed)? {
                continue;
            }
            self.forget_lost_cluster(&observed);
            if is_first {
                self.settle_orders(&observed)?;
            }
            self.observe_addons(&mut observed).await?;
            let planned = self.plan_for(&observed);
            let only_reads = planned.as_ref().is_ok_and(Plan::is_empty) && !self.is_unrecorded(&observed);
            // If the lease has grown, observe again: what was seen before may be another run's work in progress.
            if only_reads || !lease.extend(self.cluster(), &observed).await? {
                return Ok((planned?, observed));
            }
        }
    }

    /// Plans and executes until the plan is empty, and adds the steps that ran to `done`.
    async fn run_plans(&mut self, lease: &Lease, done: &mut Vec<Step>) -> Result<()> {
        let (mut agreed, mut rounds, before) = (BTreeSet::new(), 0, done.len());
        loop {
            let (mut plan, mut observed) = self.next_plan(lease, rounds == 0).await?;
            if plan.is_empty() {
                if self.is_unrecorded(&observed) {
                    lease.require_majority()?;
                }
                lease.confirm().await?;
                self.finish_record(lease.holder(), &observed).await?;
                return self.finish(observed, done).await;
            }
            rounds += 1;
            if let Some(step) = plan.steps().next().filter(|_| rounds > MAX_ROUNDS) {
                bail!(Diagnostic::new(
                    format!("{} for {} is needed again and again: {}", step.action(), step.target(), step.reason),
                    "`kubestead status` and `kubestead logs` show what undoes it"
                ));
            }
            let only_wakes = plan.certain.is_some()
                && plan.steps().all(|step| {
                    matches!(step.action(), Action::PrepareProvider | Action::StartMachine | Action::InstallAgent)
                });
            // A restore may be the only way back to a majority, so it takes the lease from every agent that answers
            // instead.
            if !only_wakes && self.desired.orders.restore.is_none() {
                lease.require_majority()?;
            }
            if let Some(refusal) = self.missing_consent(&plan, &observed).await {
                return Err(refusal.into());
            }
            self.foresee(&mut plan, &observed).await?;
            self.require_safekeeping(&plan, &observed).await?;
            let terms =
                |step: &Step| (step.action(), step.target().to_string(), step.disruption, step.restarts.clone());
            let trusts_new_keys = |step: &Step| step.action() == Action::PinHostKeys && !step.changes.is_empty();
            let harmless = |step: &Step| {
                step.disruption == Disruption::None && step.action() != Action::FoundCluster && !trusts_new_keys(step)
            };
            let covered =
                done.len() > before && plan.shown().all(|step| harmless(step) || agreed.contains(&terms(step)));
            // The later steps of a rotation have been shown once already, so they are not shown again.
            let later = if covered { std::mem::take(&mut plan.later) } else { plan.later.clone() };
            self.consent(&plan, covered)?;
            // Consent carries over only to steps that have not run yet, so a step that recurs needs consent again.
            let forecast = plan.stages.split_off(plan.certain.unwrap_or(plan.stages.len()));
            agreed = forecast.iter().flatten().chain(&later).map(terms).collect();
            // A plan that only wakes nodes records nothing, since those nodes have not yet reported what was last
            // applied.
            if !only_wakes {
                lease.confirm().await?;
                self.set_secrets_aside(&plan)?;
                self.begin_record(lease.holder(), &observed).await?;
            }
            if let Err(error) = self.execute(&plan, &mut observed, lease).await {
                return Err(self.roll_back(error, lease).await);
            }
            self.desired.orders.strike(&plan, &observed);
            if self.desired.orders.restore.is_some() {
                self.settle_restoring()?;
            }
            // Each phase of a rotation starts the count of rounds again.
            rounds = if plan.has(Action::UpdateSecrets) { 1 } else { rounds };
            done.extend(plan.stages.into_iter().flatten());
            if observed.api.is_err()
                && observed.has_served()
                && !done.iter().any(|step| step.action() == Action::PublishObjects)
                && self.desired.orders.restore.is_none()
            {
                // Machines have just been started. Wait for their API, or the next plan would be a guess.
                self.await_api_briefly(&observed).await;
            }
        }
    }

    /// Reports the remaining problems once no steps are left, and waits until the cluster serves.
    async fn finish(&self, mut observed: Observed, done: &[Step]) -> Result<()> {
        // The operator reports problems instead of waiting, so that it does not hold the lease while they last.
        if self.caller.is_operator() {
            return self.require_addons();
        }
        let warnings = kubestead_plan::warnings::all(&self.desired, &observed);
        warnings.iter().for_each(|warning| self.ui.event(Event::Warning(warning)));
        let secrets = self.desired.secrets.as_ref().filter(|_| self.desired.orders.job != Some(Job::Nodes));
        if let Some(reason) = secrets.and_then(|secrets| kubestead_plan::keys::held_up(secrets, &observed)) {
            bail!(Diagnostic::new(
                reason,
                "commit secrets.sops.yaml; bring that back or remove it, and `kubestead apply` goes on"
            ));
        }
        self.require_reachable(&observed)?;
        for name in observed.machines.keys().filter(|name| observed.is_paused(name)) {
            self.ui.event(Event::Warning(&format!("{name} is paused, so it is not waited for and repairs nothing")));
        }
        self.warn_of_unused_consent(done);
        self.ui.event(Event::Converged);
        self.await_serving(&mut observed).await?;
        // Some warnings appear only once the kubelets have reported.
        for warning in kubestead_plan::warnings::all(&self.desired, &observed) {
            if !warnings.contains(&warning) {
                self.ui.event(Event::Warning(&warning));
            }
        }
        self.require_addons()
    }

    /// Removes the new nodes that a failed step names for rollback. Returns `error` with the outcome appended.
    async fn roll_back(&mut self, error: anyhow::Error, lease: &Lease) -> anyhow::Error {
        let Some(newcomers) = self.given_up.take().filter(|_| !lease::is_lost(&error)) else { return error };
        let undo = async {
            let mut observed = self.observe().await?;
            let plan = self.checked(plan_rollback(&self.desired, &observed, &newcomers), &observed)?;
            self.execute(&plan, &mut observed, lease).await
        };
        match undo.await {
            Ok(()) if newcomers.is_empty() => error,
            Ok(()) => failure::append(&error, "The new nodes have been taken out again, and the old ones stay."),
            Err(second) => failure::append(&error, &format!("The new nodes could not be taken out again: {second:#}")),
        }
    }

    pub(crate) fn consent(&self, plan: &Plan, covered: bool) -> Result<()> {
        tokio::task::block_in_place(|| self.ui.consent(plan, covered))
    }

    fn require_reachable(&self, observed: &Observed) -> Result<()> {
        // Nodes that joined by a token are not checked, since they may also leave by themselves.
        let fault = |name: &Name| match observed.is_revoked(name) {
            true => serving::node_waits(observed, name).pop(),
            false => observed.machines.get(name)?.why_unreachable(),
        };
        let (forgotten, nodes) = (&self.desired.orders.forget, self.cluster().nodes());
        let (dropped, listed): (Vec<_>, Vec<_>) =
            nodes.iter().map(|node| &node.name).partition(|name| forgotten.contains(*name));
        for name in dropped {
            self.ui.event(Event::Warning(&format!(
                "{name} is no node any more: take it out of the file, or wipe it to have it join anew"
            )));
        }
        let mut lost: Vec<String> =
            listed.iter().filter_map(|name| Some(format!("{name}: {}", fault(name)?))).collect();
        let members = observed
            .roster
            .iter()
            .flat_map(|roster| &roster.members)
            .filter(|(_, member)| !member.joined)
            .map(|(name, _)| name);
        for name in members.filter(|name| nodes.iter().all(|node| node.name != **name)) {
            match observed.out_of_reach(self.cluster(), name) {
                None if self.desired.orders.job.is_some() => self.ui.event(Event::Notice(&format!(
                    "{name} has left the file, and stays until `kubestead apply` removes it."
                ))),
                why => lost.push(format!(
                    "{name} has left the file, but {}; if it is gone for good, pass --forget {name}",
                    why.unwrap_or_default()
                )),
            }
        }
        if !lost.is_empty() {
            let cure = if listed.iter().filter(|name| observed.is_barred(name)).count() == lost.len() {
                "the other nodes are as the file says; a revoked one does not come back, so edit the file and run this again"
            } else {
                "nothing was deleted there, and the other nodes are as the file says; run this again once it is back"
            };
            bail!(Diagnostic::new(lost.join("\n"), cure));
        }
        Ok(())
    }
}

//! Planning and executing until the cluster is as the file says.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail};
use kubestead_plan::{Action, Desired, Disruption, Observed, Orders, Plan, Step, plan_retreat, serving};
use kubestead_protocol::Holder;
use kubestead_spec::Name;

use crate::execute::NotHealthy;
use crate::lease::{self, Lease};
use crate::link::Held;
use crate::{Engine, Event};

/// A cluster needs two or three. More means that something undoes our steps.
const MAX_ROUNDS: usize = 8;

impl Engine {
    /// Converges, and returns the steps that it ran once the cluster serves.
    pub async fn apply(&mut self, orders: Orders) -> Result<Vec<Step>> {
        self.provider.check()?;
        let commands = [
            (self.home.is_some() && self.cluster().is_pulled(), Holder::PULL),
            (self.home.is_some(), Holder::OPERATOR),
            (self.restoring.is_some(), "restore"),
            (!orders.rotate.is_empty(), "rotate"),
            (!orders.replace.is_empty(), "replace"),
        ];
        let holder =
            lease::holder(commands.into_iter().find(|(is_it, _)| *is_it).map_or("apply", |(_, command)| command));
        let _claim = self.provider.claim(&holder)?;
        // Another run may have written the secrets or the lock before this one got its turn.
        let is_repair = self.restoring.is_some()
            || orders.revoke_admins
            || !(orders.rotate.is_empty() && orders.replace.is_empty() && orders.rebuild.is_empty());
        let orders = Orders { leave_addons: is_repair, last: self.home.clone(), ..orders };
        self.desired = Desired { orders, ..self.workspace.desired()? };
        self.settle_restoring()?;
        self.settle_rotation()?;
        let (lease, lost) = Lease::new(holder, self.links.clone());
        tokio::select! {
            result = self.converge(&lease) => result,
            Ok(error) = lost => Err(error),
        }
    }

    pub(crate) async fn converge(&mut self, lease: &Lease) -> Result<Vec<Step>> {
        let (mut done, mut agreed, mut rounds) = (Vec::new(), BTreeSet::new(), 0);
        loop {
            let mut observed = self.observe_for_plan().await?;
            if rounds == 0 {
                self.settle_orders(&observed)?;
            }
            self.observe_addons(&mut observed).await?;
            let planned = self.plan_for(&observed);
            // What was seen before the lease was held may be another run's work in progress.
            if !planned.as_ref().is_ok_and(Plan::is_empty) && lease.extend(self.cluster(), &observed).await? {
                continue;
            }
            let mut plan = planned?;
            if plan.is_empty() {
                // The operator reports what is not well, and does not hold the lease while it lasts.
                if self.workspace.mandate.is_some() {
                    return self.require_addons().map(|()| done);
                }
                let warnings = kubestead_plan::warnings::all(&self.desired, &observed);
                warnings.iter().for_each(|warning| self.ui.event(Event::Warning(warning)));
                if let Some(reason) =
                    self.desired.secrets.as_ref().and_then(|secrets| kubestead_plan::keys::held_up(secrets, &observed))
                {
                    bail!(
                        "{reason}\nhelp: commit secrets.sops.yaml; bring that back or remove it, and `kubestead apply` goes on"
                    );
                }
                self.require_reachable(&observed)?;
                for name in observed.machines.keys().filter(|name| observed.is_paused(name)) {
                    self.ui.event(Event::Warning(&format!(
                        "{name} is paused, so it is not waited for and repairs nothing"
                    )));
                }
                self.warn_of_unused_consent(&done);
                self.ui.event(Event::Converged);
                self.await_serving(&mut observed).await?;
                // Some show only once the kubelets have reported.
                let later = kubestead_plan::warnings::all(&self.desired, &observed)
                    .into_iter()
                    .filter(|warning| !warnings.contains(warning));
                later.for_each(|warning| self.ui.event(Event::Warning(&warning)));
                return self.require_addons().map(|()| done);
            }
            rounds += 1;
            if let Some(step) = plan.steps().next().filter(|_| rounds > MAX_ROUNDS) {
                bail!(
                    "{} for {} is needed again and again: {}\nhelp: `kubestead status` and `kubestead logs` show what undoes it",
                    step.action,
                    step.target,
                    step.reason
                );
            }
            let wakes = |step: &Step| {
                matches!(step.action, Action::PrepareProvider | Action::StartMachine | Action::InstallAgent)
            };
            // A restore may be the only way back to a majority, so it takes every agent that answers instead.
            if !plan.steps().all(wakes) && self.desired.orders.restore.is_none() {
                lease.require_majority()?;
            }
            self.foresee(&mut plan, &observed).await?;
            let terms = |step: &Step| (step.action, step.target.clone(), step.disruption, step.restarts.clone());
            let harmless = |step: &Step| step.disruption == Disruption::None && step.action != Action::FoundCluster;
            let covered = !done.is_empty() && plan.shown().all(|step| harmless(step) || agreed.contains(&terms(step)));
            // The rest of a rotation has been shown once.
            let later = if covered { std::mem::take(&mut plan.later) } else { plan.later.clone() };
            self.consent(&plan, covered)?;
            // What has been done once is not agreed to a second time.
            agreed = plan
                .stages
                .split_off(plan.certain.unwrap_or(plan.stages.len()))
                .iter()
                .flatten()
                .chain(&later)
                .map(terms)
                .collect();
            if let Err(error) = self.execute(&plan, &mut observed, lease).await {
                return Err(self.retreat(error, lease).await);
            }
            self.desired.orders.strike(&plan, &observed);
            if self.desired.orders.restore.is_some() {
                self.settle_restoring()?;
            }
            // Each phase of a rotation has rounds of its own.
            rounds = if plan.has(Action::UpdateSecrets) { 1 } else { rounds };
            done.extend(plan.stages.into_iter().flatten());
            if observed.api.is_err()
                && observed.has_served()
                && !done.iter().any(|step| step.action == Action::PublishObjects)
                && self.desired.orders.restore.is_none()
            {
                // Machines that have just been started: their API is worth waiting for, or the next plan would be a guess.
                self.await_api_briefly(&observed).await;
            }
        }
    }

    /// Takes away the new nodes that a failed step names, and says how that went.
    async fn retreat(&mut self, error: anyhow::Error, lease: &Lease) -> anyhow::Error {
        let Some(newcomers) = self.given_up.take().filter(|_| !error.is::<Held>()) else { return error };
        let undo = async {
            let mut observed = self.observe().await?;
            let plan = self.checked(plan_retreat(&self.desired, &observed, &newcomers), &observed)?;
            self.execute(&plan, &mut observed, lease).await
        };
        let said = match undo.await {
            Ok(()) if newcomers.is_empty() => return error,
            Ok(()) => format!("{error:#}\nThe new nodes have been taken out again, and the old ones stay."),
            Err(second) => format!("{error:#}\nThe new nodes could not be taken out again: {second:#}"),
        };
        // By that, the operator knows not to make the same machines again.
        if error.is::<NotHealthy>() { NotHealthy(said).into() } else { anyhow!(said) }
    }

    pub(crate) fn consent(&self, plan: &Plan, covered: bool) -> Result<()> {
        tokio::task::block_in_place(|| self.ui.consent(plan, covered))
    }

    fn require_reachable(&self, observed: &Observed) -> Result<()> {
        // A machine that joined by itself may also go by itself.
        let fault = |name: &Name| match observed.is_revoked(name) {
            true => serving::node_waits(observed, name).pop(),
            false => observed.machines.get(name)?.doubt(),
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
            let why = observed.out_of_reach(self.cluster(), name).unwrap_or_default();
            lost.push(format!("{name} has left the file, but {why}; if it is gone for good, pass --forget {name}"));
        }
        if !lost.is_empty() {
            bail!(
                "{}\nhelp: nothing was deleted there, and the other nodes are as the file says; run this again once it is back",
                lost.join("\n")
            );
        }
        Ok(())
    }
}

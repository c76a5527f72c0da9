//! The two commands that run plans.

use anyhow::{Result, bail};
use kubestead_plan::{Action, Disruption, Observed, Plan, Step, ownership, plan_destroy, serving};
use kubestead_spec::{BadInput, ClusterId, Name};

use crate::lease::{self, Lease};
use crate::{Engine, Event};

/// A cluster needs two or three. More means that something undoes our steps.
const MAX_ROUNDS: usize = 8;

impl Engine {
    /// Converges, and returns the steps that it ran once the cluster serves.
    pub async fn apply(&mut self) -> Result<Vec<Step>> {
        self.provider.check()?;
        let holder = lease::holder("apply");
        let _claim = self.provider.claim(&holder)?;
        // Another run may have written the secrets or the lock before this one got its turn.
        self.desired = self.workspace.desired()?;
        let (lease, lost) = Lease::new(holder, self.links.clone());
        tokio::select! {
            result = self.converge(&lease) => result,
            Ok(error) = lost => Err(error),
        }
    }

    async fn converge(&mut self, lease: &Lease) -> Result<Vec<Step>> {
        let (mut done, mut rounds) = (Vec::new(), 0);
        loop {
            let mut observed = self.observe_for_plan().await?;
            let planned = self.plan_for(&observed);
            // What was seen before the lease was held may be another run's work in progress.
            if !planned.as_ref().is_ok_and(Plan::is_empty) && lease.extend(self.cluster(), &observed).await? {
                continue;
            }
            let plan = planned?;
            if plan.is_empty() {
                self.require_reachable(&observed)?;
                for name in observed.machines.keys().filter(|name| observed.is_paused(name)) {
                    self.ui.event(Event::Warning(&format!(
                        "{name} is paused, so it is not waited for and repairs nothing"
                    )));
                }
                return self.await_serving(&mut observed).await.map(|()| done);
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
            if !plan.steps().all(wakes) {
                lease.require_majority()?;
            }
            let harmless = |step: &Step| step.disruption == Disruption::None && step.action != Action::FoundCluster;
            self.consent(&plan, !done.is_empty() && plan.steps().all(harmless))?;
            self.execute(&plan, &mut observed, lease).await?;
            done.extend(plan.stages.into_iter().flatten());
            if observed.api.is_err()
                && observed.has_served()
                && !done.iter().any(|step| step.action == Action::PublishObjects)
            {
                // Machines that have just been started: their API is worth waiting for, or the next plan would be a guess.
                self.await_api_briefly(&observed).await;
            }
        }
    }

    fn consent(&self, plan: &Plan, covered: bool) -> Result<()> {
        tokio::task::block_in_place(|| self.ui.consent(plan, covered))
    }

    fn require_reachable(&self, observed: &Observed) -> Result<()> {
        // A machine that joined by itself may also go by itself.
        let fault = |name: &Name| match observed.is_revoked(name) {
            true => serving::node_waits(observed, name).pop(),
            false => observed.machines.get(name)?.doubt(),
        };
        let nodes = self.cluster().nodes();
        let lost: Vec<String> =
            nodes.iter().filter_map(|node| Some(format!("{}: {}", node.name, fault(&node.name)?))).collect();
        if !lost.is_empty() {
            bail!(
                "{}\nhelp: nothing was deleted, and the other nodes are as the file says; run this again once it is back",
                lost.join("\n")
            );
        }
        Ok(())
    }

    /// Removes all that bears the cluster's ID. `id` stands in for a lost secrets file.
    /// `forgotten` are borrowed hosts to leave as they are.
    pub async fn destroy(&mut self, id: Option<ClusterId>, forgotten: &[Name]) -> Result<Vec<Step>> {
        let (holder, borrows) = (lease::holder("destroy"), self.cluster().spec.provider.borrows());
        let nodes = self.cluster().nodes();
        if let Some(name) = forgotten.iter().find(|name| !borrows || nodes.iter().all(|node| node.name != **name)) {
            bail!(BadInput::new(
                format!("{name} is not one of the file's hosts"),
                "--forget is for a host of yours that is gone"
            ));
        }
        if !borrows && self.provider.inventory().await?.owner.is_none() {
            return Ok(Vec::new());
        }
        let _claim = self.provider.claim(&holder)?;
        let mut observed = self.observe_provider().await?;
        match (id, observed.owner) {
            (Some(id), Some(owner)) if id != owner => {
                bail!(BadInput::new(
                    format!("the cluster {} has the ID {owner}, not {id}", self.cluster().name()),
                    "check which cluster you mean"
                ))
            }
            (Some(_), _) | (_, None) => {}
            (None, _) => ownership(&self.desired, &observed).map_err(|mut refusal| {
                refusal.why.cure += "; or, to destroy that cluster without its secrets, pass its ID to --cluster-id";
                self.explain(refusal)
            })?,
        }
        if plan_destroy(self.cluster(), &observed, forgotten)?.is_empty() {
            return Ok(Vec::new());
        }
        // A broken cluster must still go, so this needs no majority, only that nobody else is at work.
        let (lease, _lost) = Lease::new(holder, self.links.clone());
        if let Ok(seen) = self.observe_machines().await {
            lease.extend(self.cluster(), &seen).await?;
            observed.roster = seen.roster;
        }
        let plan = plan_destroy(self.cluster(), &observed, forgotten)?;
        self.consent(&plan, false)?;
        self.execute(&plan, &mut observed, &lease).await?;
        self.ui.event(Event::Notice("The cluster file, the secrets and the lock stay."));
        Ok(plan.stages.into_iter().flatten().collect())
    }
}

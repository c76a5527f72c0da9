//! `adopt`: taking over a cluster that kubeadm runs.

use anyhow::Result;
use kubestead_plan::{Action, Disruption, Plan, Step};

use super::Engine;
use crate::adopt::{observe_adoption, plan_takeover};
use crate::checks::plan_for;
use crate::lease;
use crate::lease::Lease;

impl Engine {
    /// Returns the steps that `adopt` would run now. Only the cache is written to.
    pub async fn plan_adoption(&mut self) -> Result<Plan> {
        let observed = observe_adoption(&self.run).await?;
        match plan_takeover(&mut self.run, observed).await? {
            Some((plan, _)) => Ok(plan),
            None => self.plan().await,
        }
    }

    /// Adopts the cluster. Returns the steps that ran, once Kubestead manages the cluster and it serves.
    pub async fn adopt(&mut self) -> Result<Vec<Step>> {
        let holder = lease::holder("adopt");
        let _claim = self.run.provider.claim(&holder)?;
        self.run.desired = self.run.workspace.desired()?;
        let lease = Lease::new(holder, self.run.links.clone());
        Box::pin(self.take_over(&lease)).await
    }

    async fn take_over(&mut self, lease: &Lease) -> Result<Vec<Step>> {
        let mut observed = observe_adoption(&self.run).await?;
        let mut done = Vec::new();
        // Observe again, since what was seen before the lease was held may be another run's work in progress.
        if observed.owner.is_some() && lease::extend(lease, self.run.cluster(), &observed).await? {
            observed = observe_adoption(&self.run).await?;
        }
        if let Some((plan, mut observed)) = plan_takeover(&mut self.run, observed).await? {
            self.run.ask_consent(&plan, false)?;
            if self.run.desired.recipients.is_empty() {
                self.run.desired.recipients = vec![self.run.workspace.own_recipient(self.run.ui.as_ref())?];
            }
            self.executor(lease).execute(&plan, &mut observed).await?;
            done.extend(plan.stages.into_iter().flatten());
            done.extend(self.follow_adoption(&plan.later, lease).await?);
        }
        done.extend(self.converge(lease).await?);
        Ok(done)
    }

    /// Runs the restarts that end an adoption without asking again, since the user agreed to them with the adoption's
    /// plan. Any other plan is left for the normal run, which asks for its own consent.
    async fn follow_adoption(&mut self, agreed: &[Step], lease: &Lease) -> Result<Vec<Step>> {
        let mut observed = self.observe_for_plan().await?;
        let plan = plan_for(&self.run, &observed)?;
        let is_agreed = |step: &Step| {
            agreed.iter().any(|other| {
                other.action() == step.action() && other.target() == step.target() && other.restarts == step.restarts
            })
        };
        let is_harmless = |step: &Step| step.action() == Action::PublishObjects && step.disruption == Disruption::None;
        if !plan.steps().all(|step| is_agreed(step) || is_harmless(step)) {
            return Ok(Vec::new());
        }
        self.executor(lease).execute(&plan, &mut observed).await?;
        Ok(plan.stages.into_iter().flatten().collect())
    }
}

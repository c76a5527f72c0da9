//! Reboots nodes within the limits of a rollout.

use anyhow::{Result, bail};
use kubestead_plan::{Step, plan_reboot, safeguards};
use kubestead_spec::BadInput;
use kubestead_spec::cluster::Provider;

use super::Engine;
use crate::checks::{check_plan, foresee};
use crate::lease;
use crate::lease::Lease;
use crate::observe::{find_node, observe_cluster};

impl Engine {
    /// Drains and reboots nodes and waits for them, within the limits of a rollout.
    pub async fn reboot(&mut self, nodes: &[String]) -> Result<Vec<Step>> {
        if matches!(self.run.cluster().spec.provider, Provider::Host(_)) {
            bail!(BadInput::new(
                "the node is this very machine",
                "run `systemctl reboot`; the cluster comes back by itself"
            ));
        }
        let holder = lease::holder("reboot");
        let _claim = self.run.provider.claim(&holder)?;
        let lease = Lease::new(holder, self.run.links.clone());
        let mut observed = self.observe_for_plan().await?;
        safeguards::require_found(&self.run.desired, &observed)?;
        self.run.require_existing(&observed)?;
        self.run.require_ours(&observed)?;
        safeguards::require_own_hosts(self.run.cluster(), &observed)?;
        safeguards::require_current(&self.run.desired, &observed, None)?;
        let nodes = nodes.iter().map(|node| find_node(&self.run, &observed, node)).collect::<Result<Vec<_>>>()?;
        lease::extend(&lease, self.run.cluster(), &observed).await?;
        lease.require_majority()?;
        observed = observe_cluster(&self.run).await?;
        let mut plan = check_plan(&self.run, plan_reboot(&self.run.desired, &observed, &nodes), &observed)?;
        foresee(&self.run, &mut plan, &observed).await?;
        self.run.ask_consent(&plan, false)?;
        self.executor(&lease).execute(&plan, &mut observed).await?;
        Ok(plan.stages.into_iter().flatten().collect())
    }
}

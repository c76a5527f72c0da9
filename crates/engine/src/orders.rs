//! The commands that name nodes to replace, to forget or to reboot.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use kubestead_plan::{Observed, Step, plan_reboot, safeguards};
use kubestead_spec::cluster::Provider;
use kubestead_spec::{BadInput, Name};

use crate::lease::{self, Lease};
use crate::{Engine, Orders};

impl Engine {
    /// Checks the node names in the orders. A forgotten node that is in the file, and whose machine the provider can
    /// make again, is replaced instead.
    pub(crate) fn settle_orders(&mut self, observed: &Observed) -> Result<()> {
        if self.caller.is_operator() {
            // The operator chose its repairs before it had the lease, and a machine may have come back since.
            self.desired.orders.replace =
                &self.desired.orders.replace & &kubestead_plan::operator::repairs(&self.desired, observed);
        }
        let listed: BTreeSet<Name> = self.cluster().nodes().into_iter().map(|node| node.name).collect();
        let Orders { replace, forget, rebuild, .. } = &self.desired.orders;
        let is_known = |name: &Name| {
            let recorded = observed
                .roster
                .as_ref()
                .is_some_and(|roster| roster.members.contains_key(name) || roster.banned().contains(name));
            recorded || listed.contains(name) || self.desired.lock.hosts.contains_key(name)
        };
        // A restore does not check the forgotten names, since an earlier attempt may have dropped those nodes already.
        for name in replace
            .iter()
            .chain(forget.iter().filter(|_| self.restoring.is_none()))
            .chain(rebuild)
            .filter(|name| !is_known(name))
        {
            self.find(observed, name.as_str())?;
        }
        if let Some(name) = replace.iter().find(|name| !listed.contains(*name)) {
            let cure = if observed.is_joined(name) {
                "revoke it, and let another machine join"
            } else {
                "`kubestead apply` removes it"
            };
            bail!(BadInput::new(format!("{name} is not in the file"), cure));
        }
        let (borrows, orders) = (self.cluster().spec.provider.borrows(), &mut self.desired.orders);
        // A repeated restore finds the machines that it has made in place of the forgotten ones, and must keep them.
        let is_new =
            |name: &Name| observed.report(name).is_some_and(|report| report.restore.is_some() || !report.has_served());
        orders.forget.retain(|name| orders.restore.is_none() || !is_new(name));
        orders.replace.extend(
            orders.forget.extract_if(.., |name| !borrows && listed.contains(name) && observed.report(name).is_none()),
        );
        Ok(())
    }

    /// Drains and reboots nodes and waits for them, within the limits of a rollout.
    pub async fn reboot(&mut self, nodes: &[String]) -> Result<Vec<Step>> {
        if matches!(self.cluster().spec.provider, Provider::Host(_)) {
            bail!(BadInput::new(
                "the node is this very machine",
                "run `systemctl reboot`; the cluster comes back by itself"
            ));
        }
        let holder = lease::holder("reboot");
        let _claim = self.provider.claim(&holder)?;
        let lease = Lease::new(holder, self.links.clone());
        let mut observed = self.observe_for_plan().await?;
        safeguards::require_found(&self.desired, &observed)?;
        self.require_existing(&observed)?;
        self.require_ours(&observed)?;
        safeguards::require_own_hosts(self.cluster(), &observed)?;
        safeguards::require_current(&self.desired, &observed, None)?;
        let nodes = nodes.iter().map(|node| self.find(&observed, node)).collect::<Result<Vec<_>>>()?;
        lease.extend(self.cluster(), &observed).await?;
        lease.require_majority()?;
        observed = self.observe().await?;
        let mut plan = self.checked(plan_reboot(&self.desired, &observed, &nodes), &observed)?;
        self.foresee(&mut plan, &observed).await?;
        self.consent(&plan, false)?;
        self.execute(&plan, &mut observed, &lease).await?;
        Ok(plan.stages.into_iter().flatten().collect())
    }
}

//! The steps that only borrowed hosts have.

use anyhow::{Context, Result};
use kubestead_plan::{Machine, Observed, hosts};
use kubestead_providers::borrowed::place_agent;
use kubestead_spec::lock::Lock;
use kubestead_spec::survey::Owner;
use kubestead_spec::{ClusterId, Name, layout};

use crate::observe::unasked;
use crate::{Engine, Event};

impl Engine {
    pub(super) fn pin_host_keys(&self, observed: &Observed) -> Result<Lock> {
        let lock = hosts::lock(&self.desired, observed);
        self.workspace.write_lock(&lock).map(|()| lock)
    }

    /// Marks a host as this cluster's and sends it the agent. Returns the agent's path on the host.
    pub(super) async fn send_agent(&self, node: &Name, machine: &Machine, cluster: ClusterId) -> Result<String> {
        // Note which shared folders are new, for a later wipe. Only a borrowed host is ever wiped.
        let is_new = |folder: &String| machine.survey.as_ref().is_some_and(|survey| !survey.folders.contains(folder));
        let made = layout::SHARED_FOLDERS.map(String::from).into_iter().filter(is_new).collect();
        let owner = Owner { cluster, name: node.clone(), cluster_name: Some(self.cluster().name().clone()), made };
        let (source, agent) = (self.workspace.agent_file(machine.arch), self.agent(machine.arch)?);
        let announce = |offset| self.announce_upload(node, "the agent", agent, offset);
        place_agent(&self.provider.transport(node).await?, &owner, (&source, agent), self.wait_timeout, announce).await
    }

    /// Wipes a host with this release's agent, so that it also works on a host that a killed run has left half done.
    pub(super) async fn wipe_host(&self, node: &Name, observed: &Observed) -> Result<Machine> {
        let (machine, cluster) =
            observed.machines.get(node).zip(observed.owner).context("nothing bears the cluster's ID")?;
        let program = match self.agent(machine.arch) {
            Ok(_) => self.send_agent(node, machine, cluster).await?,
            Err(_) => layout::AGENT.into(),
        };
        self.links.forget(node);
        let wipe = [&program, "agent", "wipe", "--yes", &cluster.to_string()];
        let said = self.provider.transport(node).await?.run(&wipe, &[], self.wait_timeout).await?;
        for notice in said.lines().filter(|line| line.starts_with('/')) {
            self.ui.event(Event::Notice(&format!("{node}: {notice}")));
        }
        let blank = self.provider.survey(node, None).await.map(unasked).context("the host is not a borrowed one")?;
        Ok(Machine { address: machine.address, ..blank })
    }
}

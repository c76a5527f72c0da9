//! The steps that give a node its machine and its agent, and that reboot it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kubestead_plan::{Machine, MachineState, Observed, Step};
use kubestead_protocol::{Enrolment, Error, Report, Request};
use kubestead_providers::MachineInfo;
use kubestead_spec::{Diagnostic, Name, layout};

use super::Stage;
use crate::Engine;
use crate::link::RESTART;

/// How long a machine may take from power-on to a running agent.
const BOOT: Duration = Duration::from_secs(60);

fn machine<'a>(observed: &'a Observed, node: &Name) -> Result<&'a Machine> {
    observed.machines.get(node).context("the machine does not exist")
}

impl Engine {
    pub(super) async fn create_machine(&self, node: &Name) -> Result<Machine> {
        Ok(Machine::new(Some(self.provider.machines()?.create(node).await?), MachineState::Blank))
    }

    pub(super) async fn start_machine(&self, node: &Name, observed: &Observed) -> Result<Machine> {
        self.links.forget(node);
        self.provider.machines()?.start(node).await?;
        if let Some(rented) = self.provider.rented() {
            rented.await_boot(node, self.wait_timeout).await?;
        }
        Ok(self
            .observe_machine(node, machine(observed, node)?, BOOT.max(self.wait_timeout / 10).min(self.wait_timeout))
            .await)
    }

    pub(super) async fn install_agent(&self, node: &Name, observed: &Observed) -> Result<Machine> {
        let (secrets, machine) = (self.secrets()?, machine(observed, node)?);
        if machine.report().is_none() {
            if let Some(rented) = self.provider.rented() {
                rented.open(node, self.wait_timeout).await?;
                self.links.forget(node);
            }
            let program = match self.provider.seed() {
                Some(seed) => {
                    let name = self.supply_agent(&seed, machine.arch).await?;
                    format!("{}/{}", layout::SEED, layout::stored(&self.agent(machine.arch)?.sha256, name.as_str()))
                }
                None => self.send_agent(node, machine, secrets.cluster_id).await?,
            };
            let installed =
                self.provider.transport(node).await?.run(&[&program, "agent", "install"], &[], self.wait_timeout).await;
            // A machine that Kubestead has made has had no preflight check, so a missing glibc first shows here.
            installed.map_err(|error| match self.desired.agents_glibc.get(&machine.arch) {
                Some((_, minor)) if format!("{error:#}").contains("GLIBC_") => anyhow::anyhow!(Diagnostic::new(
                    format!("this build of kubestead is not static, and the machine lacks glibc 2.{minor}"),
                    kubestead_plan::preflight::STATIC_BUILD
                )),
                _ => error,
            })?;
        }
        let enrolment =
            Enrolment { cluster: secrets.cluster_id, name: node.clone(), signers: secrets.trusted_signers()? };
        self.links.tell(node, Request::Enrol(enrolment)).await?;
        let found = self.observe_machine(node, machine, RESTART).await;
        found.why_unreachable().map_or(Ok(found), |why_unreachable| bail!(why_unreachable))
    }

    pub(super) async fn reboot_node(&self, node: &Name, step: &Step, stage: &Stage<'_>) -> Result<Box<Report>> {
        let observed = stage.observed;
        let boot = observed.report(node).context("the node has not reported")?.boot;
        self.await_others(node, &step.restarts, observed).await?;
        stage.lease.excuse(node);
        // Only a refusal is an error, since the reboot may cut off the answer.
        if let Err(error) = self.links.tell(node, Request::Reboot { boot }).await
            && matches!(error.downcast_ref(), Some(Error::Refused(_)))
        {
            return Err(error);
        }
        let waiting = self.waiting();
        loop {
            match self.links.report(node, Some(u64::MAX)).await {
                Ok(report) if report.boot != boot => break,
                Ok(_) => waiting.on(node.as_str(), "it is shutting down")?,
                Err(error) => waiting.on(node.as_str(), &format!("it has not come back yet: {error:#}"))?,
            }
            // A container stops when it reboots, so it has to be started again.
            if matches!(self.cluster().spec.provider, kubestead_spec::cluster::Provider::Local(_))
                && let Some(MachineInfo::Made { running: false, .. }) =
                    self.provider.inventory().await?.machines.get(node)
            {
                self.links.forget(node);
                self.provider.machines()?.start(node).await?;
            }
            waiting.pause().await;
        }
        let report = self.await_healthy(node).await?;
        self.await_ready(node, &report, observed).await.map(|()| report)
    }
}

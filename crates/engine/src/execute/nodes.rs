//! The steps that act on one node.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kubestead_plan::{Machine, MachineState, Observed, Step, checker, node_spec};
use kubestead_protocol::{Enrolment, Failure, Report, Request};

use kubestead_spec::node::{Component, Generation};
use kubestead_spec::{Name, layout};

use super::Stage;
use crate::link::RESTART;
use crate::wait::runs;
use crate::{Engine, LogOptions};

/// How long a machine may take from power to a running agent.
const BOOT: Duration = Duration::from_secs(60);

fn machine<'a>(observed: &'a Observed, node: &Name) -> Result<&'a Machine> {
    observed.machines.get(node).context("the machine does not exist")
}

impl Engine {
    pub(super) async fn create_machine(&self, node: &Name) -> Result<Machine> {
        Ok(Machine::new(Some(self.provider.create(node).await?), MachineState::Blank))
    }

    pub(super) async fn start_machine(&self, node: &Name, observed: &Observed) -> Result<Machine> {
        self.links.forget(node);
        self.provider.start(node).await?;
        Ok(self.observe_machine(node, machine(observed, node)?, BOOT.max(self.patience / 10).min(self.patience)).await)
    }

    pub(super) async fn install_agent(&self, node: &Name, observed: &Observed) -> Result<Machine> {
        let (secrets, machine) = (self.secrets()?, machine(observed, node)?);
        if machine.report().is_none() {
            let program = match self.provider.seed() {
                Some(seed) => {
                    let name = self.supply_agent(&seed, machine.arch).await?;
                    format!("{}/{}", layout::SEED, layout::stored(&self.agent(machine.arch)?.sha256, name.as_str()))
                }
                None => self.send_agent(node, machine, secrets.cluster_id).await?,
            };
            self.provider.transport(node).await?.run(&[&program, "agent", "install"], &[], self.patience).await?;
        }
        let enrolment =
            Enrolment { cluster: secrets.cluster_id, name: node.clone(), signers: secrets.trusted_signers()? };
        self.links.tell(node, Request::Enrol(enrolment)).await?;
        let found = self.observe_machine(node, machine, RESTART).await;
        found.doubt().map_or(Ok(found), |doubt| bail!(doubt))
    }

    /// Sends a node its next generation, and returns it.
    pub(super) async fn configure(&self, node: &Name, stage: &Stage<'_>) -> Result<Generation> {
        let generation = self.stage_generation(node, stage).await?;
        self.links.tell(node, Request::PutGeneration(self.secrets()?.sign(&generation)?)).await?;
        Ok(generation)
    }

    async fn stage_generation(&self, node: &Name, stage: &Stage<'_>) -> Result<Generation> {
        let (cluster, observed) = (self.cluster(), stage.observed);
        let declared = observed.nodes(cluster).into_iter().find(|declared| declared.name == *node);
        let known = declared.zip(stage.roster.members.get(node)).zip(observed.report(node));
        let ((declared, member), report) = known.context("the node has not reported")?;
        let release =
            self.desired.release(observed, observed.arch(node)).context("cluster.lock has no release for it")?;
        let spec = node_spec(&self.desired, release, &declared, member)?;
        self.stage(&spec, release).await?;
        Ok(Generation {
            number: report.last_generation + 1,
            replaces: report.generation.as_ref().map(|running| running.number),
            health_timeout: cluster.spec.rollout.health_timeout,
            spec,
        })
    }

    pub(super) async fn reconfigure(&self, node: &Name, step: &Step, stage: &Stage<'_>) -> Result<Machine> {
        self.await_turn(node, step, stage.observed).await?;
        let number = self.configure(node, stage).await?.number;
        let report = self.await_trial(node, number).await?;
        Ok(Machine { state: MachineState::Reporting(report), ..machine(stage.observed, node)?.clone() })
    }

    /// It waits only for the control plane, since the rest needs the objects that are published next.
    pub(super) async fn move_node(&self, node: &Name, step: &Step, stage: &Stage<'_>) -> Result<Machine> {
        if checker::takes_a_member_down(step)
            && stage.observed.report(node).is_some_and(|report| runs(report, Component::Etcd))
        {
            for (other, _) in self.control_plane(stage.observed).into_iter().filter(|(other, _)| *other != node) {
                let votes = |report: &Report| runs(report, Component::Etcd) && report.status.address.is_some();
                self.await_node(other, Duration::ZERO, |report| {
                    (!votes(report)).then(|| report.status.waiting.join("; "))
                })
                .await?;
            }
        }
        let number = self.configure(node, stage).await?.number;
        let verdict = |report: &Report| {
            let current = report.generation.as_ref().is_some_and(|running| running.number == number);
            let back = report.status.address == machine(stage.observed, node).ok()?.address
                && runs(report, Component::ApiServer);
            (current && !back && checker::takes_a_member_down(step))
                .then(|| report.status.waiting.first().cloned().unwrap_or_default())
        };
        let report = self.await_node(node, Duration::ZERO, verdict).await?;
        match report.failed.as_ref().filter(|failure| failure.number == number) {
            Some(failure) => Err(self.rolled_back(node, failure).await),
            None => Ok(Machine { state: MachineState::Reporting(report), ..machine(stage.observed, node)?.clone() }),
        }
    }

    /// A change goes no further while an earlier run's is still on trial elsewhere, and takes no
    /// member down while another is not healthy.
    async fn await_turn(&self, node: &Name, step: &Step, observed: &Observed) -> Result<()> {
        for (other, report) in observed.reports().filter(|(other, _)| *other != node) {
            if let Some(trial) = report.generation.as_ref().filter(|running| !running.confirmed && report.proven) {
                self.await_trial(other, trial.number).await?;
            }
        }
        if checker::takes_a_member_down(step) && observed.report(node).is_some_and(Report::is_healthy) {
            for (other, _) in self.control_plane(observed).into_iter().filter(|(other, _)| *other != node) {
                self.await_healthy(other).await?;
            }
        }
        Ok(())
    }

    /// Waits until a generation has been confirmed, and fails if the node gives it up instead.
    async fn await_trial(&self, node: &Name, number: u64) -> Result<Box<Report>> {
        let verdict = |report: &Report| {
            let on_trial =
                report.generation.as_ref().is_some_and(|running| running.number == number && !running.confirmed);
            on_trial.then(|| report.status.waiting.first().cloned().unwrap_or_default())
        };
        let report = self.await_node(node, self.cluster().spec.rollout.health_timeout.duration(), verdict).await?;
        match report.failed.as_ref().filter(|failure| failure.number == number) {
            Some(failure) => Err(self.rolled_back(node, failure).await),
            None => Ok(report),
        }
    }

    async fn rolled_back(&self, node: &Name, failure: &Failure) -> anyhow::Error {
        let mut message = format!(
            "{node} was not healthy in time, and has returned to its previous configuration: {}",
            failure.reason
        );
        if let Some(component) = failure.components.first() {
            let options = LogOptions { component: Some(*component), lines: Some(10), follow: false };
            if let Ok(lines) = self.log_lines(node, &options).await {
                message += &format!("\nthe last lines from {component}:\n{}", lines.trim_end());
            }
        }
        anyhow::anyhow!(
            "{message}\nhelp: no further node was changed; correct the file, or raise rollout.healthTimeout"
        )
    }
}

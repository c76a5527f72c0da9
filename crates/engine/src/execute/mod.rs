//! The executor. It runs each step once, and leaves every choice to the planner.

mod artifacts;
mod hosts;
mod nodes;
mod publish;

use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use futures::future::try_join_all;
use futures::stream::{self, StreamExt};
use kubestead_pki::{Secrets, Signed};
use kubestead_plan::{Action, Machine, Observed, Plan, Step, founding, roster};
use kubestead_protocol::Request;
use kubestead_spec::lock::Lock;
use kubestead_spec::roster::Roster;

use crate::lease::Lease;
use crate::{Engine, Event, PARALLEL};

/// What a step found out, for the steps after it.
enum Outcome {
    Done,
    Secrets(Box<Secrets>),
    Lock(Lock),
    Machine(Machine),
}

/// What the steps of one stage work from.
struct Stage<'a> {
    observed: &'a Observed,
    roster: &'a Roster,
    /// Signed once for all nodes.
    signed_roster: Option<Signed>,
}

impl Engine {
    pub(crate) async fn execute(&mut self, plan: &Plan, observed: &mut Observed, lease: &Lease) -> Result<()> {
        for steps in &plan.stages {
            let has = |action| steps.iter().any(|step| step.action == action);
            let roster = roster::next(self.cluster(), observed);
            let signed_roster = if has(Action::UpdateRoster) { Some(self.secrets()?.sign(&roster)?) } else { None };
            let stage = Stage { observed, roster: &roster, signed_roster };
            // A step that fails stops none beside it, since a half-done step is worse than a done one.
            let outcomes: Vec<_> =
                stream::iter(steps).map(|step| self.run_reporting(step, &stage)).buffered(PARALLEL).collect().await;
            let mut failures = Vec::new();
            for (step, outcome) in steps.iter().zip(outcomes) {
                match outcome {
                    Ok(Outcome::Done) => {}
                    Ok(Outcome::Secrets(secrets)) => self.desired.secrets = Some(*secrets),
                    Ok(Outcome::Lock(lock)) => self.desired.lock = lock,
                    Ok(Outcome::Machine(machine)) => observed.machines.extend(step.node().map(|node| (node, machine))),
                    Err(error) => failures.push(error.context(format!("{} {}", step.action, step.target))),
                }
            }
            summarise(failures)?;
            if has(Action::UpdateRoster) {
                observed.roster = Some(roster);
            }
            if has(Action::InstallAgent) {
                lease.extend(self.cluster(), observed).await?;
            }
        }
        Ok(())
    }

    async fn run_reporting(&self, step: &Step, stage: &Stage<'_>) -> Result<Outcome> {
        self.ui.event(Event::Started(step));
        let started = Instant::now();
        let outcome = self.run(step, stage).await;
        self.ui.event(if outcome.is_ok() { Event::Finished(step, started.elapsed()) } else { Event::Failed(step) });
        outcome
    }

    async fn run(&self, step: &Step, stage: &Stage<'_>) -> Result<Outcome> {
        let (observed, done) = (stage.observed, |()| Outcome::Done);
        let node = || step.node().context("the step names no node");
        let owner = || observed.owner.context("nothing bears the cluster's ID");
        match step.action {
            Action::GenerateSecrets => {
                Ok(Outcome::Secrets(self.workspace.generate_secrets(&self.desired, self.ui.as_ref())?.into()))
            }
            Action::LockArtifacts => self.lock_artifacts(observed).await.map(Outcome::Lock),
            Action::FetchArtifacts => self.fetch_artifacts(observed).await.map(done),
            Action::PinHostKeys => self.pin_host_keys(observed).map(Outcome::Lock),
            Action::PrepareProvider => self.provider.prepare(self.secrets()?.cluster_id).await.map(done),
            Action::CreateMachine => self.create_machine(&node()?).await.map(Outcome::Machine),
            Action::StartMachine => self.start_machine(&node()?, observed).await.map(Outcome::Machine),
            Action::InstallAgent => self.install_agent(&node()?, observed).await.map(Outcome::Machine),
            Action::UpdateRoster => {
                let signed = stage.signed_roster.clone().context("the roster is not signed")?;
                self.links.tell(&node()?, Request::PutRoster(signed)).await.map(done)
            }
            Action::FoundCluster => self.found(observed).await.map(done),
            Action::ConfigureNode => self.configure(&node()?, stage).await.map(|_| Outcome::Done),
            Action::ReconfigureNode => self.reconfigure(&node()?, step, stage).await.map(Outcome::Machine),
            Action::MoveNode => self.move_node(&node()?, step, stage).await.map(Outcome::Machine),
            Action::PublishObjects => self.publish(stage).await.map(done),
            Action::DeleteMachine => {
                self.links.forget(&node()?);
                self.provider.delete(owner()?, &node()?).await.map(done)
            }
            Action::WipeHost => self.wipe_host(&node()?, observed).await.map(done),
            Action::ReleaseProvider => self.provider.release(owner()?).await.map(done),
        }
    }

    async fn found(&self, observed: &Observed) -> Result<()> {
        let token = kubestead_spec::ClusterId(kubestead_pki::random()).to_string();
        let record = founding(self.cluster(), observed, token);
        let signed = &self.secrets()?.sign(&record)?;
        let tell = async |node| {
            self.links.tell(node, Request::Found(signed.clone())).await.with_context(|| format!("on {node}"))
        };
        try_join_all(record.members.keys().map(tell)).await.map(drop)
    }
}

/// One error that keeps the first failure's kind and cure, and counts the rest.
pub(crate) fn summarise(mut failures: Vec<anyhow::Error>) -> Result<()> {
    const LISTED: usize = 5;
    match failures.len() {
        0 => Ok(()),
        1 => Err(failures.remove(0)),
        count => {
            let lines: Vec<String> = failures.iter().take(LISTED).map(|error| format!("{error:#}")).collect();
            Err(anyhow!("{count} steps failed\n{}", lines.join("\n")))
        }
    }
}

//! Running the plan with no user to ask for consent. If two hosts both believe that they should run it, the lease
//! admits only one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kubestead_engine::run::Caller;
use kubestead_engine::workspace::{PullHost, Workspace};
use kubestead_engine::{Engine, Event, Orders, Run, Ui};
use kubestead_plan::{Action, Disruption, Plan};
use kubestead_protocol::call;
use kubestead_spec::{Digest, Locked, Name};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::POLL;
use super::inputs::{self, Inputs};
use super::lock::update_lock;
use super::schedule::{Outcome, Schedule, Situation};
use super::tokens::keep_pull_tokens;

/// A run that every control-plane host has agreed to.
#[derive(Clone)]
pub(super) struct AgreedRun {
    pub situation: Situation,
    pub forget: BTreeSet<Name>,
    pub founds: bool,
    pub own: PullHost,
}

impl AgreedRun {
    /// Returns whether this host is the one that runs the plan.
    pub fn is_ours(&self) -> bool {
        self.situation.driver == self.own.node
    }
}

/// The hash of the files that this host last ran a plan for, and the reason if they are not applied yet.
type Progress = (Digest, Option<String>);

#[derive(Clone, Default)]
pub(super) struct Work(Arc<Mutex<Option<Progress>>>);

impl Work {
    fn set(&self, inputs: Digest, waiting: Option<String>) {
        *self.0.locked() = Some((inputs, waiting));
    }

    pub fn waiting(&self, agreed_run: &AgreedRun) -> Option<String> {
        match &*self.0.locked() {
            _ if !agreed_run.is_ours() => None,
            Some((inputs, waiting)) if *inputs == agreed_run.situation.files => waiting.clone(),
            _ => Some("the cluster is being compared with the files".into()),
        }
    }
}

struct Journal {
    agreed_run: AgreedRun,
    inputs: Arc<Mutex<Inputs>>,
    work: Work,
    /// The last message that was logged for each subject. It is kept across runs, so that a run with no steps logs
    /// nothing new.
    said: Arc<Mutex<BTreeMap<String, String>>>,
    /// The node whose change has failed.
    failed: Mutex<Option<Name>>,
}

impl Journal {
    fn is_news(&self, subject: &str, text: &str) -> bool {
        self.said.locked().insert(subject.into(), text.into()).is_none_or(|last| last != text)
    }
}

impl Ui for Journal {
    fn event(&self, event: Event<'_>) {
        match event {
            Event::Notice(text) | Event::Warning(text) if self.is_news(text, "") => tracing::warn!("{text}"),
            Event::Started(step) => tracing::info!("{} {}: {}", step.action(), step.target(), step.reason),
            Event::Failed(step) if step.action() == Action::ReconfigureNode => {
                *self.failed.locked() = step.node().cloned()
            }
            Event::Waiting { target, reason } if self.is_news(target, reason) => tracing::info!("{target}: {reason}"),
            _ => {}
        }
    }

    fn consent(&self, plan: &Plan, _: bool) -> Result<()> {
        let AgreedRun { situation: Situation { files: agreed, .. }, own, founds, .. } = &self.agreed_run;
        let now = self.inputs.locked().digest(own, &inputs::cluster(&own.file)?)?;
        ensure!(now == *agreed, "this host's files have changed since the others agreed to them");
        ensure!(
            *founds || !plan.has(Action::FoundCluster),
            "the cluster has run, and no other is founded in its place"
        );
        // An add-on loses data only where the file names it in `delete`.
        if let Some(step) = plan.shown().find(|step| step.disruption == Disruption::Destroy && step.addon().is_none()) {
            bail!("{} {} would erase a disk, which pull mode never does", step.action(), step.target());
        }
        for note in &plan.notes {
            self.event(Event::Notice(note));
        }
        self.work.set(*agreed, Some("the files are being applied".into()));
        Ok(())
    }
}

struct Failure {
    error: anyhow::Error,
    outcome: Outcome,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { error, outcome: Outcome::Failed }
    }
}

/// Updates this host's `cluster.lock`, and runs the plan if this host is the driver. The other hosts keep their lock
/// current in case one of them must take over.
async fn run(journal: &Arc<Journal>, wait_timeout: Duration) -> Result<(), Failure> {
    let AgreedRun { own, forget, .. } = &journal.agreed_run;
    let caller = Caller::PullMode(own.node.clone());
    let workspace = Workspace::open(&own.file)?;
    let mut engine = Engine::new(Run::on_pull_host(own.clone(), caller, workspace, journal.clone(), wait_timeout)?);
    let release = journal.inputs.locked().supply.release().cloned();
    update_lock(&mut engine.run, release.as_ref()).await?;
    if !journal.agreed_run.is_ours() {
        return Ok(());
    }
    let delete = engine.cluster().pull().iter().flat_map(|pull| &pull.delete).cloned().collect();
    let applied = engine.apply(Orders { forget: forget.clone(), delete, ..Orders::default() }).await;
    let mut outcome = Outcome::Failed;
    let failed = journal.failed.locked().take();
    if let Some(node) = failed
        && let Ok(report) = engine.run.links.ask(&node, &call::last_report()).await
        && report.failed.is_some()
    {
        outcome = Outcome::RolledBack;
    }
    // The pool tokens are kept up even if the plan has failed, since the failed step may be waiting for a worker to
    // join.
    let tokens = keep_pull_tokens(&engine.run).await;
    applied.and(tokens).map_err(|error| Failure { error, outcome })
}

/// Starts a run whenever the hosts agree and one is due.
pub(super) async fn drive(
    mut agreed_runs: watch::Receiver<Option<AgreedRun>>,
    work: &Work,
    inputs: Arc<Mutex<Inputs>>,
    wait_timeout: Duration,
) {
    let mut schedule = Schedule::new(Instant::now());
    let said = Arc::default();
    loop {
        let latest = agreed_runs.borrow_and_update().clone();
        let Some(agreed_run) = latest.filter(|latest| schedule.is_due(&latest.situation, Instant::now())) else {
            let _ = timeout(POLL, agreed_runs.changed()).await;
            continue;
        };
        let journal = Arc::new(Journal {
            agreed_run: agreed_run.clone(),
            inputs: inputs.clone(),
            work: work.clone(),
            said: Arc::clone(&said),
            failed: Mutex::default(),
        });
        let cancels =
            |new: &Option<AgreedRun>| new.as_ref().is_some_and(|new| new.situation.cancels(&agreed_run.situation));
        let failure = tokio::select! {
            ended = Box::pin(run(&journal, wait_timeout)) => ended.err(),
            _ = agreed_runs.wait_for(cancels) => continue,
        };
        if agreed_run.is_ours() {
            let waiting = failure.as_ref().map(|failure| format!("the files cannot be applied: {:#}", failure.error));
            work.set(agreed_run.situation.files, waiting);
        }
        let outcome = failure.map_or(Outcome::Succeeded, |failure| failure.outcome);
        schedule.record(agreed_run.situation, outcome, Instant::now());
    }
}

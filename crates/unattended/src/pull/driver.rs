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
use kubestead_spec::{Digest, Locked, Name, PublicKey};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::inputs::{self, Inputs};
use super::lock::update_lock;
use super::tokens::keep_pull_tokens;

/// The interval between runs when nothing has changed. These runs catch what no host announces, such as a worker that
/// was off during a change.
const AGAIN: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(2);
/// The delay before a retry after a node has rolled a change back. It is long because each try restarts the node.
const AFTER_ROLLBACK: Duration = Duration::from_secs(3600);

/// A run that every control-plane host has agreed to.
#[derive(Clone)]
pub(super) struct AgreedRun {
    /// The hash of the files, and the identities of the hosts. A run in progress is cancelled when either changes.
    pub task: (Digest, Vec<PublicKey>),
    /// The roster's serial, and which hosts have etcd's data. A change in either triggers a run.
    pub state: (Option<u64>, Vec<bool>),
    pub forget: BTreeSet<Name>,
    pub founds: bool,
    pub driver: Name,
    pub own: PullHost,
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
            _ if agreed_run.driver != agreed_run.own.node => None,
            Some((inputs, waiting)) if *inputs == agreed_run.task.0 => waiting.clone(),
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
    /// Whether the failed node has itself given up on the change and rolled it back.
    has_rolled_back: Mutex<bool>,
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
        let AgreedRun { task: (agreed, _), own, founds, .. } = &self.agreed_run;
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
        plan.notes.iter().for_each(|note| self.event(Event::Notice(note)));
        self.work.set(*agreed, Some("the files are being applied".into()));
        Ok(())
    }
}

/// Updates this host's `cluster.lock`, and runs the plan if this host is the driver. The other hosts keep their lock
/// current in case one of them must take over.
async fn run(journal: &Arc<Journal>, wait_timeout: Duration) -> Result<()> {
    let AgreedRun { own, driver, forget, .. } = &journal.agreed_run;
    let (caller, workspace) = (Caller::PullMode(own.node.clone()), Workspace::open(&own.file)?);
    let mut engine = Engine::new(Run::on_pull_host(own.clone(), caller, workspace, journal.clone(), wait_timeout)?);
    let release = journal.inputs.locked().supply.release().cloned();
    update_lock(&mut engine.run, release.as_ref()).await?;
    if *driver != own.node {
        return Ok(());
    }
    let delete = engine.cluster().pull().iter().flat_map(|pull| &pull.delete).cloned().collect();
    let applied = engine.apply(Orders { forget: forget.clone(), delete, ..Orders::default() }).await;
    let failed = journal.failed.locked().take();
    if let Some(node) = failed {
        let report = engine.run.links.report(&node, Some(u64::MAX)).await;
        *journal.has_rolled_back.locked() = report.is_ok_and(|report| report.failed.is_some());
    }
    // The pool tokens are kept up even if the plan has failed, since the failed step may be waiting for a worker to
    // join.
    let tokens = keep_pull_tokens(&engine.run).await;
    applied.and(tokens)
}

pub(super) async fn drive(
    mut agreed_runs: watch::Receiver<Option<AgreedRun>>,
    work: &Work,
    inputs: Arc<Mutex<Inputs>>,
    wait_timeout: Duration,
) {
    let (mut last, mut next, mut failures, said) = (None::<AgreedRun>, Instant::now(), 0, Arc::default());
    let mut rolled_back = None;
    loop {
        let is_due = |new: &AgreedRun| {
            let is_same =
                |old: &AgreedRun| (&old.task, &old.state, &old.driver) == (&new.task, &new.state, &new.driver);
            Instant::now() >= next || (rolled_back != Some(new.task.0) && !last.as_ref().is_some_and(is_same))
        };
        let Some(agreed_run) = agreed_runs.borrow_and_update().clone().filter(is_due) else {
            let _ = timeout(FIRST_RETRY, agreed_runs.changed()).await;
            continue;
        };
        let (inputs, said, (failed, has_rolled_back)) = (inputs.clone(), Arc::clone(&said), Default::default());
        let journal = Arc::new(Journal {
            agreed_run: agreed_run.clone(),
            inputs,
            work: work.clone(),
            said,
            failed,
            has_rolled_back,
        });
        let outcome = tokio::select! {
            outcome = Box::pin(run(&journal, wait_timeout)) => outcome,
            _ = agreed_runs.wait_for(|new| new.as_ref().is_some_and(|new| new.task != agreed_run.task)) => continue,
        };
        failures = if outcome.is_ok() { 0 } else { (failures + 1).min(6) };
        rolled_back = (outcome.is_err() && *journal.has_rolled_back.locked()).then_some(agreed_run.task.0);
        next = Instant::now()
            + match failures {
                0 => AGAIN,
                _ if rolled_back.is_some() => AFTER_ROLLBACK,
                _ => (FIRST_RETRY * (1 << (failures - 1))).min(AGAIN),
            };
        if agreed_run.driver == agreed_run.own.node {
            work.set(agreed_run.task.0, outcome.err().map(|error| format!("the files cannot be applied: {error:#}")));
        }
        last = Some(agreed_run);
    }
}

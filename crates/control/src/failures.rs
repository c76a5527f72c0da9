//! Puts work that keeps failing into the node's report, and into its journal.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kubestead_node::Agent;
use kubestead_protocol::{Duty, DutyFailure};
use tokio::time::{Instant, sleep};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// A failure counts once it has lasted this long, which is longer than the restart of an API server takes.
const LASTING: Duration = Duration::from_secs(30);

/// The error for work that must wait for its turn, as when another holder has the lease. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Postponed(pub String);

/// The unbroken run of failures of one piece of work. Dropping it takes the failure out of the report.
pub(crate) struct Failures<'a> {
    agent: &'a Agent,
    duty: Duty,
    /// What the work does, as words that follow "cannot".
    doing: String,
    /// When the work first did not succeed, for whatever reason.
    began: Option<Instant>,
    /// Since when the work has failed with no excuse.
    since: Option<(Instant, Timestamp)>,
    logged: Option<String>,
    reported: Option<String>,
}

impl<'a> Failures<'a> {
    pub fn new(agent: &'a Agent, duty: Duty, doing: impl Into<String>) -> Self {
        Self { agent, duty, doing: doing.into(), began: None, since: None, logged: None, reported: None }
    }

    /// Notes how one attempt at the work has ended.
    pub fn note(&mut self, outcome: &Result<()>) {
        match outcome {
            Ok(()) => self.clear(),
            Err(error) => self.fail(error),
        }
    }

    /// Notes that the work has succeeded, or is no longer due.
    pub fn clear(&mut self) {
        self.withdraw();
        self.began = None;
        self.since = None;
        self.logged = None;
    }

    fn withdraw(&mut self) {
        if let Some(reason) = self.reported.take() {
            self.agent.upkeep().failures.retain(|failure| failure.reason != reason);
        }
    }

    /// Reports the failure, unless another piece of the same duty is reported already.
    fn report(&mut self, reason: String, since: Timestamp) {
        self.withdraw();
        let mut upkeep = self.agent.upkeep();
        if upkeep.failures.iter().all(|failure| failure.duty != self.duty) {
            upkeep.failures.push(DutyFailure { duty: self.duty, reason: reason.clone(), since });
            self.reported = Some(reason);
        }
    }

    pub fn fail(&mut self, error: &anyhow::Error) {
        let reason = format!("cannot {}: {error:#}", self.doing);
        let is_postponed = error.is::<Postponed>();
        if self.began.get_or_insert_with(Instant::now).elapsed() >= LASTING && self.logged.as_ref() != Some(&reason) {
            if is_postponed {
                tracing::info!("{reason}");
            } else {
                tracing::warn!("{reason}");
            }
            self.logged = Some(reason.clone());
        }
        // A run stops components and writes the agents' rights, so what begins to fail under it is likely its doing.
        let is_runs_doing = self.reported.is_none() && self.agent.is_leased_to_run();
        if is_runs_doing || self.agent.is_paused() || self.agent.is_held() {
            self.withdraw();
            self.since = None;
        } else if !is_postponed {
            let (first, since) = *self.since.get_or_insert_with(|| (Instant::now(), Timestamp::now()));
            if first.elapsed() >= LASTING {
                self.report(reason, since);
            }
        }
    }

    /// Notes a failure, and waits until it is time to try again.
    pub async fn pause_after(&mut self, error: anyhow::Error) {
        self.fail(&error);
        let lasted = self.began.map(|began| began.elapsed()).unwrap_or_default();
        // Add jitter, so that this agent does not retry in step with the others, which may want the lease too.
        let spread = 1.0 + f64::from(Timestamp::now().subsec_microsecond() % 100) / 200.0;
        sleep((lasted / 4).clamp(FIRST_RETRY, LAST_RETRY).mul_f64(spread)).await;
    }
}

impl Drop for Failures<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use kubestead_node::Root;
    use kubestead_spec::layout;
    use kubestead_sys::files;

    use super::*;

    fn reported(agent: &Agent) -> Vec<String> {
        agent.upkeep().failures.iter().map(|failure| failure.reason.clone()).collect()
    }

    async fn keep_failing(failures: &mut Failures<'_>, error: anyhow::Error) {
        failures.fail(&error);
        sleep(LASTING).await;
        failures.fail(&error);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_reported_once_it_has_lasted_and_until_the_work_succeeds() {
        let folder = tempfile::tempdir().unwrap();
        let agent = Agent::open(Root(folder.path().into()), 0).unwrap();
        let mut first = Failures::new(&agent, Duty::Addons, "keep a");
        let mut second = Failures::new(&agent, Duty::Addons, "keep b");
        first.fail(&anyhow!("no answer"));
        assert_eq!(reported(&agent), [""; 0]);
        keep_failing(&mut first, anyhow!("it is forbidden")).await;
        keep_failing(&mut second, anyhow!("no answer")).await;
        assert_eq!(reported(&agent), ["cannot keep a: it is forbidden"]);

        first.note(&Ok(()));
        second.fail(&anyhow!("no answer"));
        assert_eq!(reported(&agent), ["cannot keep b: no answer"]);
        drop(second);
        assert_eq!(reported(&agent), [""; 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn waiting_for_the_lease_is_no_failure_and_a_paused_node_has_none() {
        let folder = tempfile::tempdir().unwrap();
        let agent = Agent::open(Root(folder.path().into()), 0).unwrap();
        let mut failures = Failures::new(&agent, Duty::Etcd, "look after etcd");
        keep_failing(&mut failures, anyhow!(Postponed("the lease is lost".into())).context("cannot defragment")).await;
        assert_eq!(reported(&agent), [""; 0]);

        keep_failing(&mut failures, anyhow!("no answer")).await;
        assert_eq!(reported(&agent), ["cannot look after etcd: no answer"]);
        files::write(&agent.root().at(layout::PAUSED), "", files::PUBLIC).unwrap();
        keep_failing(&mut failures, anyhow!("no answer")).await;
        assert_eq!(reported(&agent), [""; 0]);
    }
}

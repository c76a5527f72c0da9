//! Work that takes too long for a pass. It runs beside the passes, once for each input.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use super::Findings;
use crate::Agent;
use crate::wait::{Wait, Work};

/// How long a pass waits for a job that it has started, so that a job with nothing to do ends within that pass.
const MOMENT: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_secs(3);
const LAST_RETRY: Duration = Duration::from_secs(60);

enum State {
    Running(AbortHandle, oneshot::Receiver<Result<()>>),
    Failed(Instant),
    Done,
}

pub(super) struct Job<Input> {
    current: Option<(Input, State)>,
    /// The last error with this input, and the number of failures.
    failure: Option<(Wait, u32)>,
    /// After this many failures, the job is reported as blocked, for the user to fix.
    tries: u32,
}

impl<Input: Clone + PartialEq> Job<Input> {
    pub fn new(tries: u32) -> Self {
        Self { current: None, failure: None, tries }
    }

    /// Starts or polls the work, and returns whether it is done for this input. Work on an earlier input is cancelled.
    pub async fn drive<F>(
        &mut self,
        agent: &Arc<Agent>,
        input: &Input,
        doing: Work,
        findings: &mut Findings,
        work: impl FnOnce() -> F,
    ) -> bool
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        if let Some((_, state)) = self.current.take_if(|(old, _)| old != input) {
            if let State::Running(task, _) = state {
                task.abort();
            }
            self.failure = None;
        }
        let failures = self.failure.as_ref().map_or(0, |(_, count)| *count);
        self.current.take_if(
            |(_, state)| matches!(state, State::Failed(at) if at.elapsed() >= (FIRST_RETRY * failures).min(LAST_RETRY)),
        );
        let wait_timeout = if self.current.is_none() { MOMENT } else { Duration::ZERO };
        let (_, state) = self.current.get_or_insert_with(|| {
            let (report, outcome) = oneshot::channel();
            let agent = agent.clone();
            let work = work();
            let task = tokio::spawn(async move {
                let _ = report.send(work.await);
                agent.wake.notify_one();
            });
            (input.clone(), State::Running(task.abort_handle(), outcome))
        });
        if let State::Running(_, outcome) = state
            && let Ok(result) = timeout(wait_timeout, outcome).await
        {
            let result = result.map_err(Into::into).and_then(|result| result);
            self.failure = result.err().map(|error| (Wait::from_error(&error), failures + 1));
            *state = if self.failure.is_some() { State::Failed(Instant::now()) } else { State::Done };
        }
        match (&self.failure, &state) {
            (_, State::Done) => return true,
            (Some((reason, count)), _) if *count >= self.tries => findings.block(reason.clone(), *count),
            (Some((reason, _)), _) => findings.wait(reason.clone()),
            (None, _) => {
                findings.wait(Wait::Working(doing));
                findings.working = true;
            }
        }
        false
    }
}

//! The time between passes. A pass costs far more than a probe, so a node that waits polls only
//! what it waits for.

use std::time::Duration;

use futures::future::select_all;
use tokio::time::{Instant, sleep};

use super::Findings;
use crate::Agent;
use crate::probe::Prober;
use crate::wait::{self, Wait};

const SETTLED: Duration = Duration::from_secs(5);
const UNSETTLED: Duration = Duration::from_secs(2);
const SHORTEST_POLL: Duration = Duration::from_millis(50);
const SHORTEST_RETRY: Duration = Duration::from_millis(100);
/// A wait is logged once it has lasted this long, and after that only when its reason changes.
const WORTH_LOGGING: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Pace {
    epoch: u64,
    /// The time since when the node has been waiting.
    since: Option<Instant>,
    logged: Option<(Instant, Vec<Wait>)>,
}

impl Pace {
    pub fn note(&mut self, waiting: &[Wait], epoch: u64) {
        if waiting.is_empty() || epoch != self.epoch {
            self.since = None;
            self.epoch = epoch;
        }
        if waiting.is_empty() {
            if self.logged.take().is_some() {
                tracing::info!("the node is healthy");
            }
            return;
        }
        let long = self.since.get_or_insert_with(Instant::now).elapsed() >= WORTH_LOGGING;
        if long && self.logged.as_ref().is_none_or(|(at, logged)| logged != waiting && at.elapsed() >= WORTH_LOGGING) {
            tracing::warn!("{}", wait::describe(waiting));
            self.logged = Some((Instant::now(), waiting.to_vec()));
        }
    }

    /// Sleeps until the next pass is due. The longer a node has been waiting, the less often it checks.
    pub async fn rest(&self, agent: &Agent, prober: &Prober, findings: &Findings) {
        let waited = self.since.map(|since| since.elapsed());
        let limit = match waited {
            None => SETTLED,
            Some(waited) if findings.soon => (waited / 40).clamp(SHORTEST_RETRY, SETTLED),
            Some(waited) if findings.retry => (waited / 4).clamp(SHORTEST_RETRY, SETTLED),
            Some(waited) => (waited / 30).clamp(UNSETTLED, SETTLED),
        };
        let poll = (waited.unwrap_or_default() / 100).clamp(SHORTEST_POLL, UNSETTLED);
        let passes = |probe| {
            Box::pin(async move {
                sleep(poll).await;
                while prober.run(probe).await.is_err() {
                    sleep(poll).await;
                }
            })
        };
        tokio::select! {
            () = sleep(limit) => {}
            () = agent.wake.notified() => {}
            _ = async { select_all(findings.pending.iter().map(passes)).await }, if !findings.pending.is_empty() => {}
        }
    }
}

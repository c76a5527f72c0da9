//! Decides when a host in pull mode runs the plan.

use std::time::Duration;

use kubestead_spec::{Digest, Name, PublicKey};
use kubestead_sys::backoff::Backoff;
use tokio::time::Instant;

/// The interval between runs when nothing has changed. These runs catch what no host announces, such as a worker that
/// was off during a change.
const INTERVAL: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(2);
/// The delay before a retry after a node has rolled a change back. It is long because each try restarts the node.
const AFTER_ROLLBACK: Duration = Duration::from_secs(3600);

/// What the control-plane hosts say of themselves. A change in any of it calls for a run.
#[derive(Clone, PartialEq)]
pub(super) struct Situation {
    /// The hash of the files that all hosts have.
    pub files: Digest,
    pub identities: Vec<PublicKey>,
    pub roster_serial: Option<u64>,
    pub have_etcd_data: Vec<bool>,
    /// The host that runs the plan.
    pub driver: Name,
}

impl Situation {
    /// Returns whether a run that began in an earlier situation must be cancelled. The run itself changes the roster
    /// and etcd's data, so those do not count.
    pub fn cancels(&self, earlier: &Self) -> bool {
        self.files != earlier.files || self.identities != earlier.identities
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Succeeded,
    Failed,
    /// A node was not healthy with a change, and has rolled it back.
    RolledBack,
}

pub(super) struct Schedule {
    last: Option<(Situation, Outcome)>,
    next_run: Instant,
    backoff: Backoff,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { last: None, next_run: now, backoff: Backoff::new(FIRST_RETRY, INTERVAL) }
    }

    pub fn is_due(&self, situation: &Situation, now: Instant) -> bool {
        match &self.last {
            Some(_) if now >= self.next_run => true,
            Some((last, Outcome::RolledBack)) => last.files != situation.files,
            Some((last, _)) => last != situation,
            None => true,
        }
    }

    /// Notes that a run which began in this situation has ended now.
    pub fn record(&mut self, situation: Situation, outcome: Outcome, now: Instant) {
        let pause = match outcome {
            Outcome::Succeeded => {
                self.backoff.reset();
                INTERVAL
            }
            Outcome::Failed => self.backoff.after_failure(),
            Outcome::RolledBack => self.backoff.after_failure().max(AFTER_ROLLBACK),
        };
        self.next_run = now + pause;
        self.last = Some((situation, outcome));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn situation(files: &str, roster_serial: u64) -> Situation {
        Situation {
            files: Digest::of(files.as_bytes()),
            identities: Vec::new(),
            roster_serial: Some(roster_serial),
            have_etcd_data: vec![true],
            driver: "cp-1".parse().unwrap(),
        }
    }

    /// Ends a run in the situation ("a", 1), and returns the seconds until another is due in the situation `then`.
    fn pause(schedule: &mut Schedule, outcome: Outcome, then: &Situation) -> u64 {
        let now = Instant::now();
        schedule.record(situation("a", 1), outcome, now);
        (0..).find(|seconds| schedule.is_due(then, now + Duration::from_secs(*seconds))).unwrap()
    }

    #[test]
    fn failures_are_retried_ever_more_slowly_until_a_run_succeeds() {
        let mut schedule = Schedule::new(Instant::now());
        let same = situation("a", 1);
        assert_eq!([(); 7].map(|()| pause(&mut schedule, Outcome::Failed, &same)), [2, 4, 8, 16, 32, 60, 60]);
        assert_eq!(pause(&mut schedule, Outcome::Succeeded, &same), 60);
        assert_eq!(pause(&mut schedule, Outcome::Failed, &same), 2);
    }

    #[test]
    fn only_new_files_cut_the_pause_after_a_rollback_short() {
        let mut schedule = Schedule::new(Instant::now());
        assert_eq!(pause(&mut schedule, Outcome::Succeeded, &situation("a", 2)), 0);
        assert_eq!(pause(&mut schedule, Outcome::RolledBack, &situation("a", 2)), 3600);
        assert_eq!(pause(&mut schedule, Outcome::RolledBack, &situation("b", 1)), 0);
    }
}

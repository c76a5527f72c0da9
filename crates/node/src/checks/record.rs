//! Turns the attempts at one check into its state, so that a moment's failure raises no alarm.

use std::time::Duration;

use kubestead_protocol::CheckState;
use tokio::time::Instant;

/// A check fails once every attempt has failed for this long. A component restarts, and kube-proxy follows it, in less.
const GRACE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Record {
    has_passed: bool,
    /// Since when the attempts have failed, and why the last one has.
    failure: Option<(Instant, String)>,
}

impl Record {
    pub fn note(&mut self, outcome: Result<(), String>, now: Instant) {
        self.has_passed |= outcome.is_ok();
        let since = self.failure.take().map_or(now, |(since, _)| since);
        self.failure = outcome.err().map(|reason| (since, reason));
    }

    /// Ends the grace that an earlier success has earned, because the node has been changed since.
    pub fn forget_success(&mut self) {
        self.has_passed = false;
    }

    /// Returns for how long the attempts have failed, or `None` if the last one has passed.
    pub fn failing_for(&self, now: Instant) -> Option<Duration> {
        self.failure.as_ref().map(|(since, _)| now - *since)
    }

    pub fn state(&self, now: Instant) -> CheckState {
        match &self.failure {
            Some((since, reason)) if now - *since >= GRACE => CheckState::Failing(reason.clone()),
            Some((_, reason)) if !self.has_passed => CheckState::Pending(reason.clone()),
            _ => CheckState::Passing,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn states(attempts: &[(u64, bool)]) -> Vec<CheckState> {
        let start = Instant::now();
        let mut record = Record::default();
        let state = |(second, passes): &(u64, bool)| {
            let now = start + Duration::from_secs(*second);
            record.note(if *passes { Ok(()) } else { Err("no answer".into()) }, now);
            record.state(now)
        };
        attempts.iter().map(state).collect()
    }

    #[test]
    fn a_check_that_has_never_passed_is_never_called_passing() {
        let reason = || "no answer".to_owned();
        let expected = [CheckState::Pending(reason()), CheckState::Failing(reason()), CheckState::Passing];
        assert_eq!(states(&[(0, false), (15, false), (16, true)]), expected);
    }

    #[test]
    fn a_success_from_before_a_change_excuses_no_failure() {
        let now = Instant::now();
        let mut record = Record::default();
        record.note(Ok(()), now);
        record.forget_success();
        record.note(Err("no answer".into()), now);
        assert_eq!(record.state(now), CheckState::Pending("no answer".into()));
    }

    #[test]
    fn only_an_unbroken_run_of_failures_counts() {
        let mut found =
            states(&[(0, true), (10, false), (24, false), (25, true), (26, false), (40, false), (41, false)]);
        assert_eq!(found.pop(), Some(CheckState::Failing("no answer".into())));
        assert_eq!(found, vec![CheckState::Passing; 6]);
    }
}

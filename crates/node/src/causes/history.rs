//! Tells a component that is in trouble from one that merely starts or restarts. These functions do no I/O.

use std::time::{Duration, Instant};

/// A component that has exited twice is in trouble once this much time has passed since its first failure.
const CRASHING: Duration = Duration::from_secs(5);
/// A process that has worked is in trouble after failing for this long.
const BROKEN: Duration = Duration::from_secs(15);
/// A process that has never worked is in trouble after the first of these. Its log counts only after the second, since
/// a slow start logs errors that mean nothing.
const SLOW: Duration = Duration::from_secs(35);
const VERY_SLOW: Duration = Duration::from_secs(180);
/// An episode outlasts shorter recoveries than this, since a component may pass its checks between two crashes.
const RECOVERED: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    Works,
    /// The component has no process, or one that fails its own health check.
    Fails,
    /// The component does not work, for a reason that is known.
    Waits,
    /// The agent restarts the component, so what went before says nothing about it.
    Restarted,
}

/// What one pass has seen of a unit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sighting {
    pub condition: Condition,
    pub pid: Option<u32>,
    /// systemd's count of restarts, which is reset now and then.
    pub restarts: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Symptom {
    Crashes,
    FailsChecks,
    StartsSlowly,
}

/// A time in which a component fails again and again, or without a break.
pub(super) struct Episode {
    pub began: Instant,
    /// The kernel's count of OOM kills when the episode began.
    pub oom_kills: u64,
    last_failed: Instant,
    exits: u32,
}

#[derive(Default)]
pub(super) struct History {
    pid: Option<u32>,
    restarts: u32,
    /// Whether the current process has passed its checks.
    has_worked: bool,
    failing_since: Option<Instant>,
    pub episode: Option<Episode>,
}

impl History {
    pub fn note(&mut self, now: Instant, sighting: Sighting, oom_kills: impl FnOnce() -> u64) {
        let Sighting { condition, pid, restarts } = sighting;
        // A process may come and go between two passes, and then only systemd has counted it.
        let is_new = self.pid.zip(pid).is_some_and(|(old, new)| old != new);
        let exits = restarts.saturating_sub(self.restarts).max(u32::from(is_new));
        self.pid = if exits > 0 { pid } else { pid.or(self.pid) };
        self.restarts = restarts;
        self.has_worked = condition == Condition::Works || (self.has_worked && exits == 0 && pid.is_some());
        self.failing_since = (condition == Condition::Fails).then(|| self.failing_since.unwrap_or(now));
        self.episode.take_if(|episode| now.duration_since(episode.last_failed) >= RECOVERED);
        if condition == Condition::Restarted {
            *self = Self { restarts, ..Self::default() };
        } else if condition == Condition::Fails || exits > 0 {
            let new = || Episode { began: now, oom_kills: oom_kills(), last_failed: now, exits: 0 };
            let episode = self.episode.get_or_insert_with(new);
            episode.last_failed = now;
            episode.exits = episode.exits.saturating_add(exits);
        }
    }

    /// Returns what is wrong, if the component fails now and that is more than an ordinary start or restart.
    pub fn symptom(&self, now: Instant) -> Option<Symptom> {
        let failing = now.duration_since(self.failing_since?);
        let episode = self.episode.as_ref()?;
        if episode.exits >= 2 && now.duration_since(episode.began) >= CRASHING {
            Some(Symptom::Crashes)
        } else if failing >= if self.has_worked { BROKEN } else { VERY_SLOW } {
            Some(Symptom::FailsChecks)
        } else {
            (failing >= SLOW).then_some(Symptom::StartsSlowly)
        }
    }
}

#[cfg(test)]
mod tests {
    use Condition::{Fails, Restarted, Waits, Works};

    use super::*;

    /// Plays sightings of a second, a condition, a PID or 0, and systemd's count. Returns the symptom at the last.
    fn symptom(sightings: &[(u64, Condition, u32, u32)]) -> Option<Symptom> {
        let start = Instant::now();
        let mut history = History::default();
        let mut now = start;
        for &(second, condition, pid, restarts) in sightings {
            now = start + Duration::from_secs(second);
            history.note(now, Sighting { condition, pid: (pid > 0).then_some(pid), restarts }, || 0);
        }
        history.symptom(now)
    }

    #[test]
    fn a_start_and_a_single_restart_are_no_trouble() {
        assert_eq!(symptom(&[(0, Fails, 0, 0), (1, Fails, 7, 0), (30, Fails, 7, 0)]), None);
        assert_eq!(symptom(&[(0, Works, 7, 0), (5, Fails, 0, 0), (7, Fails, 8, 1), (30, Fails, 8, 1)]), None);
        assert_eq!(symptom(&[(0, Waits, 0, 0), (50, Waits, 0, 0), (55, Fails, 7, 0)]), None);
    }

    #[test]
    fn a_lasting_failure_is_trouble_sooner_if_the_process_has_worked() {
        assert_eq!(symptom(&[(0, Works, 7, 0), (5, Fails, 7, 0), (20, Fails, 7, 0)]), Some(Symptom::FailsChecks));
        assert_eq!(symptom(&[(0, Fails, 7, 0), (35, Fails, 7, 0)]), Some(Symptom::StartsSlowly));
        assert_eq!(symptom(&[(0, Fails, 7, 0), (180, Fails, 7, 0)]), Some(Symptom::FailsChecks));
    }

    #[test]
    fn crashes_count_across_short_recoveries_but_not_across_a_new_configuration() {
        let crashes = [(0, Fails, 0, 0), (2, Works, 8, 1), (7, Fails, 9, 1)];
        let then = |next: &[(u64, Condition, u32, u32)]| symptom(&[crashes.as_slice(), next].concat());
        assert_eq!(then(&[]), Some(Symptom::Crashes));
        assert_eq!(symptom(&[(0, Fails, 0, 0), (6, Fails, 0, 3)]), Some(Symptom::Crashes));
        assert_eq!(then(&[(9, Works, 9, 1)]), None);
        assert_eq!(then(&[(9, Works, 9, 0), (70, Works, 9, 0), (75, Fails, 0, 0)]), None);
        assert_eq!(then(&[(9, Restarted, 9, 1), (20, Fails, 10, 0)]), None);
    }
}

//! Whether a process is hung, and whether it may be restarted. These functions touch neither a process nor a probe.
//!
//! Silence alone does not prove a hang, since a host may be overloaded or slow. A process is hung once it is silent
//! while it wants neither a processor nor a disk.

use std::time::{Duration, Instant};

use kubestead_spec::node::Component;
use kubestead_sys::backoff::Backoff;

use crate::probe::Pulse;

/// A stopped or frozen process is restarted after this long, which leaves time for a tool that pauses it briefly.
const HALTED_DEADLINE: Duration = Duration::from_secs(20);
/// A process that is silent and idle is called hung after the first of these, and restarted after the second.
const IDLE_NAMED: Duration = Duration::from_secs(10);
const IDLE_DEADLINE: Duration = Duration::from_secs(30);
/// A process that is silent and busy is named after the first of these, and restarted after the second.
const BUSY_NAMED: Duration = Duration::from_secs(30);
const BUSY_DEADLINE: Duration = Duration::from_secs(300);
/// The most that the time between two samples counts for. The whole host may have stood still in between.
const LONGEST_STEP: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);
/// A restart has helped if the component then stays free of hangs for this long.
const HELPED: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Halt {
    /// A signal such as SIGSTOP has stopped the process.
    Stopped,
    /// The process is in a frozen cgroup.
    Frozen,
}

/// What the kernel says of a process.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Activity {
    pub halt: Option<Halt>,
    /// Whether one of its threads runs, or waits for a processor or a disk.
    pub wants_to_run: bool,
    pub cpu_time: Duration,
}

/// One look at a process that fails its own health check.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sample {
    pub pid: u32,
    pub activity: Activity,
    /// This is `None` if the process was not asked, or has a reason for its silence.
    pub pulse: Option<Pulse>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Hang {
    Halted(Halt),
    Deadlocked,
    /// The process works or waits for a disk, but answers nothing.
    Busy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Remedy {
    /// The deadline has not passed.
    Wait,
    /// The last restart was too recent.
    BackOff,
    Restart,
    /// The process may still contribute, so it restarts only if [`quorum_allows`].
    RestartIfQuorumAllows,
    /// A restart would only make the process begin its work again.
    Leave,
}

/// Returns whether a control-plane node may go without one of its components for a moment. That is so if the other
/// nodes that serve are a majority. It is also so if none serves, as beside a lone node, since nothing is then lost.
pub(super) fn quorum_allows(members: usize, others_serving: usize) -> bool {
    others_serving == 0 || others_serving > members / 2
}

/// Returns whether a component's health check looks only at its own loops, such as the kubelet's sync loop. Its
/// failure then means what silence means.
fn reports_own_deadlock(component: Component) -> bool {
    matches!(component, Component::Kubelet | Component::ControllerManager | Component::Scheduler)
}

/// An unbroken run of samples in which one process did not answer.
struct Silence {
    at: Instant,
    last: Sample,
    total: Duration,
    idle: Duration,
    halted: Duration,
}

impl Silence {
    fn extend(&mut self, now: Instant, sample: Sample) {
        let elapsed = now.duration_since(self.at);
        let step = elapsed.min(LONGEST_STEP);
        let Activity { halt, wants_to_run, cpu_time } = sample.activity;
        // A deadlocked program still runs its timers and its garbage collector.
        let has_worked = cpu_time.saturating_sub(self.last.activity.cpu_time) > elapsed / 10;
        self.total += step;
        if !wants_to_run && !has_worked {
            self.idle += step;
        }
        self.halted =
            if halt.is_some() && self.last.activity.halt.is_some() { self.halted + step } else { Duration::ZERO };
        self.at = now;
        self.last = sample;
    }
}

/// Follows one component.
pub(super) struct Watch {
    component: Component,
    silence: Option<Silence>,
    backoff: Backoff,
    /// The earliest time for the next restart.
    not_before: Option<Instant>,
    last_silent: Option<Instant>,
}

impl Watch {
    pub fn new(component: Component) -> Self {
        let backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        Self { component, silence: None, backoff, not_before: None, last_silent: None }
    }

    /// Takes a sample, or `None` if the component has no process that fails its own check.
    pub fn note(&mut self, now: Instant, sample: Option<Sample>) {
        if self.last_silent.take_if(|last| now.duration_since(*last) >= HELPED).is_some() {
            self.backoff.reset();
            self.not_before = None;
        }
        let earlier = self.silence.take();
        let Some(sample) = sample else { return };
        let earlier = earlier.filter(|silence| silence.last.pid == sample.pid);
        let is_silent = match sample.pulse {
            _ if sample.activity.halt.is_some() => true,
            Some(Pulse::Silent) => true,
            Some(Pulse::Fails) => reports_own_deadlock(self.component),
            // The queue of a process that accepts no connections fills up in the end.
            Some(Pulse::Unreachable) => earlier.is_some(),
            Some(Pulse::Answers) | None => false,
        };
        if is_silent {
            let zero = Duration::ZERO;
            let mut silence =
                earlier.unwrap_or(Silence { at: now, last: sample, total: zero, idle: zero, halted: zero });
            silence.extend(now, sample);
            self.silence = Some(silence);
            self.last_silent = Some(now);
        }
    }

    pub fn hang(&self) -> Option<Hang> {
        let silence = self.silence.as_ref()?;
        match silence.last.activity.halt {
            Some(halt) => Some(Hang::Halted(halt)),
            None if silence.idle >= IDLE_NAMED => Some(Hang::Deadlocked),
            None => (silence.total >= BUSY_NAMED).then_some(Hang::Busy),
        }
    }

    pub fn remedy(&self, now: Instant) -> Remedy {
        let Some(silence) = &self.silence else { return Remedy::Wait };
        let is_etcd = self.component == Component::Etcd;
        let due = if silence.last.activity.halt.is_some() {
            // A process that does not run casts no vote.
            if silence.halted >= HALTED_DEADLINE { Remedy::Restart } else { Remedy::Wait }
        } else if silence.idle >= IDLE_DEADLINE {
            // etcd may still vote while its reads are stuck. No other component has a vote.
            if is_etcd { Remedy::RestartIfQuorumAllows } else { Remedy::Restart }
        } else if silence.total < BUSY_DEADLINE {
            Remedy::Wait
        } else if is_etcd {
            Remedy::Leave
        } else if self.component.is_control_plane() {
            Remedy::RestartIfQuorumAllows
        } else {
            Remedy::Restart
        };
        let is_too_soon = self.not_before.is_some_and(|earliest| now < earliest);
        if is_too_soon && matches!(due, Remedy::Restart | Remedy::RestartIfQuorumAllows) {
            Remedy::BackOff
        } else {
            due
        }
    }

    pub fn note_restart(&mut self, now: Instant) {
        self.silence = None;
        self.not_before = Some(now + self.backoff.after_failure());
    }
}

#[cfg(test)]
mod tests {
    use Component::{ApiServer, Containerd, CoreDns, Etcd, Kubelet};

    use super::*;

    const IDLE: Activity = Activity { halt: None, wants_to_run: false, cpu_time: Duration::ZERO };
    const STOPPED: Activity = Activity { halt: Some(Halt::Stopped), ..IDLE };
    const STARVED: Activity = Activity { wants_to_run: true, ..IDLE };
    const SILENT: Option<Pulse> = Some(Pulse::Silent);

    struct Played {
        watch: Watch,
        now: Instant,
    }

    impl Played {
        fn new(component: Component) -> Self {
            Self { watch: Watch::new(component), now: Instant::now() }
        }

        /// Plays passes that are five seconds apart, and returns what the last one finds.
        fn passes(&mut self, count: u32, activity: Activity, pulse: Option<Pulse>) -> (Option<Hang>, Remedy) {
            for _ in 0..count {
                self.now += Duration::from_secs(5);
                self.watch.note(self.now, Some(Sample { pid: 7, activity, pulse }));
            }
            (self.watch.hang(), self.watch.remedy(self.now))
        }
    }

    #[test]
    fn a_stopped_process_is_named_at_once_and_restarted_whatever_the_quorum() {
        let stopped = Some(Hang::Halted(Halt::Stopped));
        let mut etcd = Played::new(Etcd);
        assert_eq!(etcd.passes(1, STOPPED, None), (stopped, Remedy::Wait));
        assert_eq!(etcd.passes(3, STOPPED, SILENT), (stopped, Remedy::Wait));
        assert_eq!(etcd.passes(1, STOPPED, SILENT), (stopped, Remedy::Restart));
    }

    #[test]
    fn of_the_deadlocked_components_only_etcd_waits_for_a_quorum() {
        let deadlocked = Some(Hang::Deadlocked);
        assert_eq!(Played::new(ApiServer).passes(2, IDLE, SILENT), (None, Remedy::Wait));
        assert_eq!(Played::new(ApiServer).passes(6, IDLE, SILENT), (deadlocked, Remedy::Wait));
        assert_eq!(Played::new(ApiServer).passes(7, IDLE, SILENT), (deadlocked, Remedy::Restart));
        assert_eq!(Played::new(Etcd).passes(7, IDLE, SILENT), (deadlocked, Remedy::RestartIfQuorumAllows));
        assert_eq!(Played::new(Kubelet).passes(7, IDLE, Some(Pulse::Fails)), (deadlocked, Remedy::Restart));
    }

    #[test]
    fn a_member_stays_while_the_others_need_its_vote() {
        let allowed = |members| (0..members).filter(|others| quorum_allows(members, *others)).collect::<Vec<_>>();
        assert_eq!([1, 2, 3, 5].map(allowed), [vec![0], vec![0], vec![0, 2], vec![0, 3, 4]]);
    }

    #[test]
    fn a_process_that_answers_or_is_excused_or_is_behind_a_firewall_is_not_hung() {
        for (component, pulse) in [
            (Etcd, Some(Pulse::Answers)),
            (Etcd, None),
            (ApiServer, Some(Pulse::Fails)),
            (CoreDns, Some(Pulse::Unreachable)),
        ] {
            assert_eq!(Played::new(component).passes(200, IDLE, pulse), (None, Remedy::Wait));
        }
        let mut slow = Played::new(Containerd);
        slow.passes(6, IDLE, SILENT);
        slow.passes(1, IDLE, Some(Pulse::Answers));
        assert_eq!(slow.passes(2, IDLE, SILENT), (None, Remedy::Wait));
    }

    #[test]
    fn an_overloaded_process_gets_five_minutes_and_an_overloaded_etcd_all_the_time() {
        let busy = Some(Hang::Busy);
        assert_eq!(Played::new(Kubelet).passes(60, STARVED, SILENT), (busy, Remedy::Wait));
        assert_eq!(Played::new(Kubelet).passes(61, STARVED, SILENT), (busy, Remedy::Restart));
        assert_eq!(Played::new(ApiServer).passes(61, STARVED, SILENT), (busy, Remedy::RestartIfQuorumAllows));
        let mut etcd = Played::new(Etcd);
        for second in 0..200 {
            etcd.passes(1, Activity { cpu_time: Duration::from_secs(second), ..IDLE }, SILENT);
        }
        assert_eq!((etcd.watch.hang(), etcd.watch.remedy(etcd.now)), (busy, Remedy::Leave));
    }

    #[test]
    fn time_in_which_the_host_stood_still_does_not_count() {
        let mut kubelet = Played::new(Kubelet);
        kubelet.passes(1, IDLE, SILENT);
        kubelet.now += Duration::from_secs(3600);
        assert_eq!(kubelet.passes(1, IDLE, SILENT).1, Remedy::Wait);
    }

    #[test]
    fn restarts_that_do_not_help_come_ever_later() {
        let mut runtime = Played::new(Containerd);
        let seconds_to_restart = |runtime: &mut Played| {
            let passes = (1..).find(|_| runtime.passes(1, STOPPED, None).1 == Remedy::Restart).unwrap();
            runtime.watch.note_restart(runtime.now);
            passes * 5
        };
        assert_eq!([(); 7].map(|()| seconds_to_restart(&mut runtime)), [25, 60, 120, 240, 480, 900, 900]);
        runtime.now += HELPED;
        runtime.watch.note(runtime.now, None);
        assert_eq!([(); 2].map(|()| seconds_to_restart(&mut runtime)), [25, 60]);
    }
}

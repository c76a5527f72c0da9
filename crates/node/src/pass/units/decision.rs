//! Which units to start or restart. These functions call neither systemd nor a probe.

use std::collections::BTreeMap;

use kubestead_protocol::ComponentState;
use kubestead_spec::node::Component;

use crate::systemd::UnitState;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::pass) enum Mode {
    /// The generation is on trial. A unit's first start waits for what it would fail without, and the control plane
    /// restarts from etcd upward, each part once the one below works.
    Start,
    Keep,
    /// Nothing is changed.
    Observe,
}

/// Why a running unit must restart.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Restart {
    NewConfiguration,
    /// The unit needs a restart for the given reason, which its fingerprint does not show.
    Repair(String),
}

/// What a pass has found out about one unit.
#[derive(Debug, Clone, Default)]
pub(super) struct Observation {
    pub state: UnitState,
    pub restart: Option<Restart>,
    /// Whether a file that it needs is missing, or another part of the pass has found that it must not start.
    pub is_blocked: bool,
    /// Whether one of the checks from [`checks_for`] has failed.
    pub fails_a_check: bool,
}

/// One of a rendered unit's lists of checks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Checks {
    /// The checks that must pass before the unit's first start.
    Gates,
    /// The checks that show that a new generation works.
    Proof,
    Health,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Decision {
    /// See [`Observation::is_blocked`].
    Blocked,
    /// The unit's process has exited, and systemd will start it again.
    Exited,
    /// The unit has not started, since what it needs does not work yet.
    AwaitsGate,
    /// The unit runs, but does not pass its checks.
    Unhealthy,
    /// The unit does not run, and this pass changes nothing.
    Stopped,
    /// See [`stops_api_server_first`].
    AwaitsApiServerStop,
    /// systemd is already stopping or starting the unit.
    AwaitsSystemd,
    /// The unit must restart, once the part of the control plane below it works.
    AwaitsTurn,
    Start,
    Restart(Restart),
    Running,
}

impl Decision {
    /// Returns the state that `status` shows.
    pub fn state(&self) -> ComponentState {
        match self {
            Self::Blocked | Self::AwaitsGate | Self::Stopped => ComponentState::Waiting,
            Self::Exited | Self::AwaitsApiServerStop | Self::AwaitsSystemd => ComponentState::Restarting,
            Self::Unhealthy | Self::AwaitsTurn | Self::Start | Self::Restart(_) => ComponentState::Starting,
            Self::Running => ComponentState::Running,
        }
    }
}

/// Returns the checks whose result matters for a unit now, if any do.
pub(super) fn checks_for(mode: Mode, unit: &Observation) -> Option<Checks> {
    if unit.is_blocked {
        None
    } else if !unit.state.started {
        (mode == Mode::Start).then_some(Checks::Gates)
    } else if unit.state.busy || unit.restart.is_some() {
        None
    } else if mode == Mode::Start {
        Some(Checks::Proof)
    } else {
        Some(Checks::Health)
    }
}

/// Returns whether the API server should stop before etcd restarts, provided that etcd works.
///
/// An API server keeps serving for a while as it stops, and needs its etcd for that. Both then start together.
pub(super) fn stops_api_server_first(mode: Mode, units: &BTreeMap<Component, Observation>) -> bool {
    let etcd_restarts = units.get(&Component::Etcd).is_some_and(|etcd| etcd.restart.is_some());
    let api_server_goes = units
        .get(&Component::ApiServer)
        .is_some_and(|server| server.state.pid.is_some() && (server.state.busy || server.restart.is_some()));
    mode == Mode::Start && etcd_restarts && api_server_goes
}

/// Returns the part of the control plane that this one needs on the same node.
fn below(component: Component) -> Option<Component> {
    match component {
        Component::ApiServer => Some(Component::Etcd),
        Component::ControllerManager | Component::Scheduler => Some(Component::ApiServer),
        _ => None,
    }
}

/// Decides what becomes of each unit in this pass.
pub(super) fn decide(
    mode: Mode,
    units: &BTreeMap<Component, Observation>,
    api_server_is_stopping: bool,
) -> BTreeMap<Component, Decision> {
    let mut decisions = BTreeMap::new();
    // Components are ordered from etcd upward, so the one below has been decided already.
    for (component, unit) in units {
        let Observation { state, restart, .. } = unit;
        let is_its_turn = below(*component)
            .and_then(|below| decisions.get(&below))
            .is_none_or(|decision| *decision == Decision::Running);
        let decision = match restart {
            _ if unit.is_blocked => Decision::Blocked,
            _ if unit.fails_a_check && state.resting => Decision::Exited,
            _ if unit.fails_a_check && state.started => Decision::Unhealthy,
            _ if unit.fails_a_check => Decision::AwaitsGate,
            _ if !state.started && mode == Mode::Observe => Decision::Stopped,
            _ if api_server_is_stopping && matches!(component, Component::Etcd | Component::ApiServer) => {
                Decision::AwaitsApiServerStop
            }
            _ if state.busy => Decision::AwaitsSystemd,
            Some(_) if mode == Mode::Start && !is_its_turn => Decision::AwaitsTurn,
            Some(restart) => Decision::Restart(restart.clone()),
            None if !state.started => Decision::Start,
            None if state.pid.is_none() => Decision::AwaitsSystemd,
            None => Decision::Running,
        };
        decisions.insert(*component, decision);
    }
    decisions
}

#[cfg(test)]
mod tests {
    use Component::{ApiServer, Etcd, Kubelet, Scheduler};

    use super::*;

    const RESTART: Decision = Decision::Restart(Restart::NewConfiguration);

    fn running() -> Observation {
        Observation {
            state: UnitState { started: true, pid: Some(7), ..UnitState::default() },
            ..Observation::default()
        }
    }

    fn outdated() -> Observation {
        Observation { restart: Some(Restart::NewConfiguration), ..running() }
    }

    fn failing() -> Observation {
        Observation { fails_a_check: true, ..running() }
    }

    fn stopped() -> Observation {
        Observation::default()
    }

    /// Returns the decisions for etcd, the API server and the scheduler, assuming that etcd answers.
    fn control_plane(mode: Mode, units: [Observation; 3]) -> Vec<Decision> {
        let units = [Etcd, ApiServer, Scheduler].into_iter().zip(units).collect();
        let decisions = decide(mode, &units, stops_api_server_first(mode, &units));
        [Etcd, ApiServer, Scheduler].map(|component| decisions[&component].clone()).into()
    }

    fn kubelet(mode: Mode, unit: Observation) -> Decision {
        decide(mode, &[(Kubelet, unit)].into(), false).remove(&Kubelet).unwrap()
    }

    #[test]
    fn etcd_restarts_only_once_the_api_server_has_stopped_and_the_scheduler_comes_last() {
        use Decision::{AwaitsApiServerStop, AwaitsTurn, Running, Start, Unhealthy};
        let stopping = Observation { state: UnitState { busy: true, ..running().state }, ..running() };
        let passes = [
            ([outdated(), outdated(), outdated()], [AwaitsApiServerStop, AwaitsApiServerStop, AwaitsTurn]),
            ([outdated(), stopping, outdated()], [AwaitsApiServerStop, AwaitsApiServerStop, AwaitsTurn]),
            ([outdated(), stopped(), outdated()], [RESTART, Start, AwaitsTurn]),
            ([running(), failing(), outdated()], [Running, Unhealthy, AwaitsTurn]),
            ([running(), running(), outdated()], [Running, Running, RESTART]),
        ];
        for (units, expected) in passes {
            assert_eq!(control_plane(Mode::Start, units), expected);
        }
    }

    #[test]
    fn a_change_to_etcd_alone_leaves_the_api_server_running() {
        let decisions = control_plane(Mode::Start, [outdated(), running(), running()]);
        assert_eq!(decisions, [RESTART, Decision::Running, Decision::Running]);
    }

    #[test]
    fn a_repair_does_not_wait_for_a_broken_etcd_but_a_new_generation_does() {
        let units = || [failing(), outdated(), running()];
        assert_eq!(control_plane(Mode::Keep, units())[1], RESTART);
        assert_eq!(control_plane(Mode::Start, units())[1], Decision::AwaitsTurn);
    }

    #[test]
    fn a_stopped_unit_starts_unless_it_is_blocked_or_gated_or_the_node_is_paused() {
        assert_eq!(kubelet(Mode::Keep, stopped()), Decision::Start);
        assert_eq!(kubelet(Mode::Keep, Observation { is_blocked: true, ..stopped() }), Decision::Blocked);
        assert_eq!(kubelet(Mode::Start, Observation { fails_a_check: true, ..stopped() }), Decision::AwaitsGate);
        assert_eq!(kubelet(Mode::Observe, stopped()), Decision::Stopped);
        // At boot no unit waits for another.
        assert_eq!(checks_for(Mode::Keep, &stopped()), None);
        assert_eq!(checks_for(Mode::Start, &stopped()), Some(Checks::Gates));
    }

    #[test]
    fn a_unit_between_two_tries_is_left_to_systemd_unless_its_configuration_is_new() {
        let resting = || UnitState { started: true, resting: true, ..UnitState::default() };
        assert_eq!(kubelet(Mode::Keep, Observation { state: resting(), ..failing() }), Decision::Exited);
        assert_eq!(kubelet(Mode::Keep, Observation { state: resting(), ..running() }), Decision::AwaitsSystemd);
        assert_eq!(kubelet(Mode::Keep, Observation { state: resting(), ..outdated() }), RESTART);
    }
}

//! Starting and restarting units, and judging their health.

mod decision;
mod hang;
mod hung;
mod probes;
mod process;
mod trouble;

use std::collections::BTreeMap;

use anyhow::Result;
use kubestead_protocol::{ComponentState, ComponentStatus};
use kubestead_render::{Check, Rendered, Unit};
use kubestead_spec::layout;
use kubestead_spec::node::Component;

pub(super) use self::decision::Mode;
use self::decision::{Checks, Decision, Observation, Restart};
use self::hung::Hung;
use self::probes::{etcd_works, first_failures};
use super::restarts::{self, Witness};
use super::{Drift, Findings};
use crate::causes::Causes;
use crate::probe::Prober;
use crate::systemd::{self, UnitState};
use crate::wait::Wait;
use crate::{Agent, Root};

#[derive(Default)]
pub(super) struct Units {
    /// The units' states, cached while nothing is about to start or stop. Asking systemd costs more than the rest of a
    /// pass.
    settled: Option<BTreeMap<Component, UnitState>>,
    witness: Witness,
    pids: BTreeMap<Component, u32>,
    hung: Hung,
    causes: Causes,
}

fn is_outdated(unit: &Unit, state: &UnitState) -> bool {
    state.pid.and_then(systemd::running_fingerprint).is_some_and(|running| running != unit.fingerprint)
}

/// Notes why a unit is not healthy yet, and when the next pass should come. `failure` is its first failed check.
fn explain(
    name: Component,
    unit: &Unit,
    state: &UnitState,
    decision: &Decision,
    failure: Option<&(&Check, String)>,
    findings: &mut Findings,
) {
    if let Some((check, why)) = failure {
        findings.pending.insert(check.probe.clone());
        if *decision == Decision::Exited {
            findings.wait(Wait::Exited(name));
        } else {
            findings.wait(Wait::FailedCheck { component: name, what: check.what.to_string(), why: why.clone() });
        }
    }
    match decision {
        Decision::Stopped => findings.wait(Wait::Stopped(name)),
        Decision::AwaitsApiServerStop => {
            findings.wait(Wait::Restarting(name));
            findings.soon = true;
        }
        Decision::AwaitsSystemd => {
            findings.wait(Wait::Restarting(name));
            findings.retry = true;
            findings.soon |= state.busy;
        }
        Decision::Start | Decision::Restart(_) => {
            match decision {
                Decision::Restart(Restart::NewConfiguration) => tracing::info!("restarted {name}"),
                Decision::Restart(Restart::Repair(reason)) => {
                    findings.repaired(Drift::Unit, format!("restarted {name}: {reason}"));
                }
                _ => findings.changed(Drift::Unit, format!("started {name}")),
            }
            findings.wait(Wait::Starting(name));
            // The old process of a unit that restarts might still answer the probe.
            match unit.health.first() {
                Some(check) if !state.started => {
                    findings.pending.insert(check.probe.clone());
                }
                _ => findings.soon = true,
            }
        }
        // The reason for each of these has been noted already.
        Decision::Blocked | Decision::AwaitsTurn | Decision::Exited | Decision::AwaitsGate | Decision::Unhealthy => {}
        Decision::Running => {}
    }
}

impl Units {
    async fn states(
        &mut self,
        rendered: &Rendered,
        mode: Mode,
        findings: &Findings,
    ) -> Result<BTreeMap<Component, UnitState>> {
        let written = findings.written.iter().any(|path| path.starts_with(layout::UNITS));
        let is_current = |states: &BTreeMap<Component, UnitState>| {
            let running = |component| states.get(component)?.pid.and_then(systemd::running_fingerprint);
            // A unit that has left the spec must not be enabled again.
            states.keys().eq(rendered.units.keys())
                && rendered.units.iter().all(|(component, unit)| {
                    let state = &states[component];
                    let known = if state.started || mode != Mode::Start { running(component) } else { state.loaded };
                    known == Some(unit.fingerprint)
                })
        };
        if let Some(states) = self.settled.take().filter(|states| !written && is_current(states)) {
            return Ok(states);
        }
        let states = systemd::show(rendered.units.keys().copied()).await?;
        let stale = |(component, unit): (&Component, &Unit)| {
            states.get(component).is_none_or(|state| state.loaded != Some(unit.fingerprint))
        };
        let started = states.values().any(|state| state.started);
        if mode != Mode::Observe && (rendered.units.iter().any(stale) || (written && started)) {
            systemd::reload().await?;
        }
        Ok(states)
    }

    fn count_restarts(&mut self, agent: &Agent, states: &BTreeMap<Component, UnitState>) {
        for (component, pid) in states.iter().filter_map(|(component, state)| Some((*component, state.pid?))) {
            let new = self.pids.insert(component, pid).is_some_and(|old| old != pid);
            *agent.counts().restarts.entry(component).or_default() += u64::from(new);
        }
    }

    /// Returns why a unit must restart, if it must.
    fn restart_of(
        &mut self,
        root: &Root,
        component: Component,
        unit: &Unit,
        state: &UnitState,
        findings: &Findings,
    ) -> Result<Option<Restart>> {
        if self.witness.suspects(root, component, unit, state, findings) {
            restarts::owe(root, component, "it may have read a file that was not right")?;
        }
        if is_outdated(unit, state) {
            return Ok(Some(Restart::NewConfiguration));
        }
        let owed = restarts::owed(root, component);
        Ok(if state.started { owed.map(Restart::Repair) } else { None })
    }

    /// Observes each unit, decides what it needs, and has systemd do that.
    ///
    /// `held_back` are the units that another part of the pass has found must not be started.
    pub async fn keep(
        &mut self,
        agent: &Agent,
        prober: &Prober,
        rendered: &Rendered,
        mode: Mode,
        held_back: &[Component],
        findings: &mut Findings,
    ) -> Result<()> {
        let root = &agent.root;
        let mut states = self.states(rendered, mode, findings).await?;
        self.count_restarts(agent, &states);

        let mut units = BTreeMap::new();
        let mut checks = BTreeMap::<Component, &[Check]>::new();
        for (component, unit) in &rendered.units {
            let state = states.remove(component).unwrap_or_default();
            let restart = match mode {
                Mode::Start | Mode::Keep => self.restart_of(root, *component, unit, &state, findings)?,
                Mode::Observe => None,
            };
            let missing = unit.needs.iter().find(|path| !root.at(path).exists());
            if let Some(path) = missing {
                findings.wait(Wait::MissingFile { component: *component, path: path.clone() });
            }
            let is_blocked = missing.is_some() || held_back.contains(component);
            let observation = Observation { state, restart, is_blocked, fails_a_check: false };
            let due: &[Check] = match decision::checks_for(mode, &observation) {
                Some(Checks::Gates) => &unit.gates,
                Some(Checks::Proof) => &unit.proof,
                Some(Checks::Health) => &unit.health,
                None => &[],
            };
            checks.insert(*component, due);
            units.insert(*component, observation);
        }
        let api_server_is_stopping =
            decision::stops_api_server_first(mode, &units) && etcd_works(prober, rendered).await;
        if api_server_is_stopping {
            systemd::begin_stop(Component::ApiServer).await?;
        }
        // These run together, so that any number of hung components costs the pass one probe's deadline.
        let (failures, evidence) =
            tokio::join!(first_failures(prober, &checks), self.hung.probe(agent, prober, rendered));
        for (component, unit) in &mut units {
            unit.fails_a_check = failures.contains_key(component);
        }

        let decisions = decision::decide(mode, &units, api_server_is_stopping);
        let own =
            ComponentStatus { name: Component::Agent, state: ComponentState::Running, pid: Some(std::process::id()) };
        findings.components.push(own);
        for (name, decision) in &decisions {
            let state = &units[name].state;
            explain(*name, &rendered.units[name], state, decision, failures.get(name), findings);
            findings.components.push(ComponentStatus { name: *name, state: decision.state(), pid: state.pid });
        }
        let signs = trouble::signs(rendered, &units, &decisions, &failures);
        let hangs = self.hung.keep(root, mode, &signs, &evidence, findings).await;
        self.note_trouble(root, &signs, &hangs, &failures);
        if mode == Mode::Observe {
            return Ok(());
        }
        self.carry_out(root, mode, units, &decisions, findings).await
    }

    async fn carry_out(
        &mut self,
        root: &Root,
        mode: Mode,
        mut units: BTreeMap<Component, Observation>,
        decisions: &BTreeMap<Component, Decision>,
        findings: &mut Findings,
    ) -> Result<()> {
        let starts = |component: &Component| matches!(decisions[component], Decision::Start | Decision::Restart(_));
        let starting: Vec<Component> = decisions.keys().copied().filter(starts).collect();
        systemd::restart(starting.iter().copied()).await?;
        for component in &starting {
            restarts::settle(root, *component)?;
        }
        // From its first start on, a unit comes up at boot without the agent.
        for (component, unit) in &units {
            if unit.state.started || starts(component) {
                findings.wrote(&systemd::boot_link(*component), systemd::enable(root, *component));
            }
        }

        let are_running = decisions.values().all(|decision| *decision == Decision::Running);
        if are_running {
            let mut backing_off = Vec::new();
            for (component, unit) in &mut units {
                if std::mem::take(&mut unit.state.restarts) > 0 {
                    backing_off.push(*component);
                }
            }
            systemd::forgive(backing_off).await?;
        }
        let is_still = |unit: &Observation| !unit.state.busy && !unit.state.resting && unit.restart.is_none();
        if starting.is_empty() && units.values().all(is_still) && (are_running || mode == Mode::Start) {
            self.settled = Some(units.into_iter().map(|(component, unit)| (component, unit.state)).collect());
        }
        Ok(())
    }
}

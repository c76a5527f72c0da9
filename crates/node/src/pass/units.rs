//! Starting and restarting units, and judging their health.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::future::join_all;
use kubestead_protocol::{ComponentState, ComponentStatus};
use kubestead_render::{Check, Probe, Rendered, Unit};
use kubestead_spec::layout;
use kubestead_spec::node::Component;

use super::restarts::{self, Witness};
use super::{Drift, Findings};
use crate::Agent;
use crate::probe::Prober;
use crate::systemd::{self, UnitState};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// The generation is on trial. A unit's first start waits for what it would fail without, and the control plane
    /// restarts from etcd upward, each part once the one below works.
    Start,
    Keep,
    /// Nothing is changed.
    Look,
}

#[derive(Default)]
pub(super) struct Units {
    /// What systemd said, while nothing was about to start or stop. Asking it costs more than the rest of a pass.
    settled: Option<BTreeMap<Component, UnitState>>,
    witness: Witness,
    pids: BTreeMap<Component, u32>,
}

/// Runs each list of checks up to its first failure. A probe that several lists share runs once.
async fn first_failures<'a>(
    prober: &Prober,
    lists: &BTreeMap<Component, &'a [Check]>,
) -> BTreeMap<Component, (&'a Check, String)> {
    let (mut results, mut failures) = (BTreeMap::<&Probe, Option<String>>::new(), BTreeMap::new());
    for round in 0..lists.values().map(|checks| checks.len()).max().unwrap_or(0) {
        let open = lists.iter().filter(|(component, _)| !failures.contains_key(*component));
        let due: Vec<(Component, &Check)> =
            open.filter_map(|(component, checks)| Some((*component, checks.get(round)?))).collect();
        let new: BTreeSet<&Probe> =
            due.iter().map(|(_, check)| &check.probe).filter(|probe| !results.contains_key(probe)).collect();
        let run = async |probe| (probe, prober.run(probe).await.err().map(|error| error.root_cause().to_string()));
        results.extend(join_all(new.into_iter().map(run)).await);
        failures.extend(
            due.into_iter().filter_map(|(component, check)| Some((component, (check, results[&check.probe].clone()?)))),
        );
    }
    failures
}

fn is_outdated(unit: &Unit, state: &UnitState) -> bool {
    state.pid.and_then(systemd::running_fingerprint).is_some_and(|running| running != unit.fingerprint)
}

/// Whether the part of the control plane below this one works. Why it does not has been noted already.
fn is_turn(component: Component, findings: &Findings) -> bool {
    let below = match component {
        Component::ApiServer => Component::Etcd,
        Component::ControllerManager | Component::Scheduler => Component::ApiServer,
        _ => return true,
    };
    findings.status.components.iter().all(|unit| unit.name != below || unit.state == ComponentState::Running)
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
        if mode != Mode::Look && (rendered.units.iter().any(stale) || (written && started)) {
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
        let (root, acts) = (&agent.root, mode != Mode::Look);
        let mut states = self.states(rendered, mode, findings).await?;
        self.count_restarts(agent, &states);
        // The running units that must restart, each with the reason unless that is a new configuration.
        let (mut lists, mut due) = (BTreeMap::new(), BTreeMap::<Component, Option<String>>::new());
        for (component, unit) in &rendered.units {
            let state = states.entry(*component).or_default();
            if acts && self.witness.suspects(root, *component, unit, state, findings) {
                restarts::owe(root, *component, "it may have read a file that was not right")?;
            }
            let (outdated, owed) =
                (is_outdated(unit, state), restarts::owed(root, *component).filter(|_| state.started));
            if acts && (outdated || owed.is_some()) {
                due.insert(*component, owed.filter(|_| !outdated));
            }
            let checks: &[Check] = match unit.needs.iter().find(|path| !root.at(path).exists()) {
                Some(path) => {
                    findings.wait(format!("{component} waits for {path}"));
                    continue;
                }
                None if held_back.contains(component) => continue,
                None if !state.started && mode == Mode::Start => &unit.gates,
                None if !state.started || state.busy || due.contains_key(component) => &[],
                None if mode == Mode::Start => &unit.proof,
                None => &unit.health,
            };
            lists.insert(*component, checks);
        }
        // An API server serves on for a while as it stops, and needs its etcd for that. Both then start together.
        let api =
            states.get(&Component::ApiServer).filter(|_| mode == Mode::Start && due.contains_key(&Component::Etcd));
        let mut api_stops =
            api.is_some_and(|api| api.pid.is_some() && (api.busy || due.contains_key(&Component::ApiServer)));
        // Beside an etcd that does not work it would only hang.
        for check in rendered.units.get(&Component::Etcd).iter().flat_map(|etcd| &etcd.health) {
            api_stops = api_stops && prober.run(&check.probe).await.is_ok();
        }
        if api_stops {
            systemd::begin_stop(Component::ApiServer).await?;
        }
        let failures = first_failures(prober, &lists).await;

        let own =
            ComponentStatus { name: Component::Agent, state: ComponentState::Running, pid: Some(std::process::id()) };
        findings.status.components.push(own);
        let mut start = Vec::new();
        for (component, unit) in &rendered.units {
            let (name, found) = (*component, &states[component]);
            let state = match failures.get(component) {
                _ if !lists.contains_key(component) => ComponentState::Waiting,
                Some((check, _)) if found.resting => {
                    findings.wait(format!("{name} has exited; `kubestead logs` shows why"));
                    findings.pending.insert(check.probe.clone());
                    ComponentState::Restarting
                }
                Some((check, why)) => {
                    findings.wait(format!("{name} waits for {}: {why}", check.what));
                    findings.pending.insert(check.probe.clone());
                    if found.started { ComponentState::Starting } else { ComponentState::Waiting }
                }
                None if !found.started && !acts => {
                    findings.wait(format!("{name} is stopped"));
                    ComponentState::Waiting
                }
                None if api_stops && matches!(name, Component::Etcd | Component::ApiServer) => {
                    findings.wait(format!("{name} is restarting"));
                    findings.soon = true;
                    ComponentState::Restarting
                }
                None if found.busy || (found.started && found.pid.is_none() && !due.contains_key(component)) => {
                    findings.wait(format!("{name} is restarting"));
                    (findings.retry, findings.soon) = (true, findings.soon || found.busy);
                    ComponentState::Restarting
                }
                None if mode == Mode::Start && due.contains_key(component) && !is_turn(name, findings) => {
                    ComponentState::Starting
                }
                None if !found.started || due.contains_key(component) => {
                    match due.get(component) {
                        None => findings.changed(Drift::Unit, format!("started {name}")),
                        Some(None) => tracing::info!("restarted {name}"),
                        Some(Some(reason)) => findings.repaired(Drift::Unit, format!("restarted {name}: {reason}")),
                    }
                    findings.wait(format!("{name} is starting"));
                    match unit.health.first().filter(|_| !found.started) {
                        Some(check) => drop(findings.pending.insert(check.probe.clone())),
                        None => findings.soon = true,
                    }
                    start.push(name);
                    ComponentState::Starting
                }
                None => ComponentState::Running,
            };
            findings.status.components.push(ComponentStatus { name, state, pid: found.pid });
        }
        if !acts {
            return Ok(());
        }
        systemd::restart(start.iter().copied()).await?;
        start.iter().try_for_each(|component| restarts::settle(root, *component))?;
        // From its first start on, a unit comes up at boot without the agent.
        for (component, _) in states.iter().filter(|(component, state)| state.started || start.contains(component)) {
            findings.wrote(&systemd::boot_link(*component), systemd::enable(root, *component));
        }
        let are_running = findings.status.components.iter().all(|unit| unit.state == ComponentState::Running);
        if are_running {
            let troubled = states
                .iter_mut()
                .filter_map(|(component, state)| std::mem::take(&mut state.backs_off).then_some(*component));
            systemd::forgive(troubled.collect::<Vec<_>>()).await?;
        }
        let is_still = |state: &UnitState| !state.busy && !state.resting;
        if start.is_empty() && due.is_empty() && states.values().all(is_still) && (are_running || mode == Mode::Start) {
            self.settled = Some(states);
        }
        Ok(())
    }
}

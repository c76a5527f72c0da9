//! Starting and restarting units, and judging their health.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::future::join_all;
use kubestead_protocol::{ComponentState, ComponentStatus};
use kubestead_render::{Check, Probe, Rendered, Unit};
use kubestead_spec::node::Component;

use super::Findings;
use crate::Root;
use crate::probe::Prober;
use crate::systemd::{self, UnitState};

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

/// `held_back` is a unit that another part of the pass has found must not be started.
pub(super) async fn keep(
    root: &Root,
    prober: &Prober,
    rendered: &Rendered,
    files_changed: bool,
    held_back: Option<Component>,
    findings: &mut Findings,
) -> Result<()> {
    let mut states = systemd::show(rendered.units.keys().copied()).await?;
    let stale = |(component, unit): (&Component, &Unit)| {
        states.get(component).is_none_or(|state| state.loaded != Some(unit.fingerprint))
    };
    let started = states.values().any(|state| state.started);
    if rendered.units.iter().any(stale) || (files_changed && started) {
        systemd::reload().await?;
    }

    let mut lists = BTreeMap::new();
    for (component, unit) in &rendered.units {
        let state = states.entry(*component).or_default();
        match unit.needs.iter().find(|path| !root.at(path).exists()) {
            Some(path) => findings.wait(format!("{component} waits for {path}")),
            None if held_back == Some(*component) => {}
            None if !state.started => drop(lists.insert(*component, unit.gates.as_slice())),
            None if state.busy || is_outdated(unit, state) => drop(lists.insert(*component, &[])),
            None => drop(lists.insert(*component, unit.health.as_slice())),
        }
    }
    let failures = first_failures(prober, &lists).await;

    let own = ComponentStatus { name: Component::Agent, state: ComponentState::Running, pid: Some(std::process::id()) };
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
            None if found.busy || (found.started && found.pid.is_none()) => {
                findings.wait(format!("{name} is restarting"));
                findings.retry = true;
                ComponentState::Restarting
            }
            None if !found.started || is_outdated(unit, found) => {
                tracing::info!("{} {name}", if found.started { "restarting" } else { "starting" });
                findings.wait(format!("{name} is starting"));
                match unit.health.first().filter(|_| !found.started) {
                    Some(check) => drop(findings.pending.insert(check.probe.clone())),
                    None => findings.retry = true,
                }
                start.push(name);
                ComponentState::Starting
            }
            None => ComponentState::Running,
        };
        findings.status.components.push(ComponentStatus { name, state, pid: found.pid });
    }
    systemd::restart(start.iter().copied()).await?;
    // From its first start on, a unit comes up at boot without the agent.
    let running = states.iter().filter(|(_, state)| state.started).map(|(component, _)| *component);
    running.chain(start).try_for_each(|component| systemd::enable(root, component).map(drop))
}

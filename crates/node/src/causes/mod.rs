//! Finds out why a component fails, from what its host shows: taken ports, the OOM killer, drop-ins and the journal.
//!
//! The search starts programs, so it runs beside the passes and never holds one up. A pass reports what the last
//! search has found, for as long as the component still fails.

mod drop_ins;
mod evidence;
mod history;
mod journal;
mod lines;
mod ports;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use kubestead_protocol::{ComponentState, ComponentStatus, Fault, FaultKind};
use kubestead_spec::node::{Component, NodeSpec};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::task::spawn_blocking;

use self::evidence::Evidence;
pub(crate) use self::history::{Condition, Sighting};
use self::history::{History, Symptom};
use self::journal::Journal;
pub(crate) use self::lines::steady;
use crate::Root;

/// The time between two searches is a quarter of the time that the trouble has lasted, within these limits.
const SOONEST_AGAIN: Duration = Duration::from_secs(10);
const LATEST_AGAIN: Duration = Duration::from_secs(30);
/// The journal is read from a little before the first failure was seen, but no further back than `OLDEST_LINES`.
const BEFORE: Duration = Duration::from_secs(10);
const OLDEST_LINES: Duration = Duration::from_secs(180);
/// A runtime that is not ours gets this long to restart.
const EXTERNAL_RESTART: Duration = Duration::from_secs(10);

/// All that is known of one component's trouble.
#[derive(Default)]
struct Case {
    history: History,
    searched: Option<Instant>,
    search: Option<oneshot::Receiver<Vec<Fault>>>,
    faults: Vec<Fault>,
}

#[derive(Default)]
pub(crate) struct Causes {
    cases: BTreeMap<Component, Case>,
    /// Since when a runtime that is not ours has failed its check, and its last error.
    external_runtime: Option<(Instant, String)>,
}

/// Returns how many processes the OOM killer has ended since boot, for the host's sake or for a cgroup's limit.
fn oom_kills(root: &Root) -> u64 {
    let counters = root.read("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

/// Returns the components of the same node without which this one cannot work.
pub(crate) fn needs(component: Component) -> &'static [Component] {
    match component {
        Component::ApiServer => &[Component::Etcd],
        Component::ControllerManager | Component::Scheduler => &[Component::ApiServer],
        Component::Kubelet => &[Component::Containerd, Component::Crio],
        Component::KubeProxy | Component::CoreDns => &[Component::ApiBalancer],
        _ => &[],
    }
}

struct Search {
    root: Root,
    component: Component,
    address: Ipv4Addr,
    symptom: Symptom,
    age: Duration,
    earlier_oom_kills: u64,
}

impl Search {
    async fn run(self) -> Vec<Fault> {
        let Self { root, component, address, symptom, age, earlier_oom_kills } = self;
        let evidence = Evidence {
            component,
            symptom,
            // The other causes are still worth finding on a host whose journal cannot be read.
            journal: Journal::read(component, age).await.unwrap_or_default(),
            drop_ins: drop_ins::of(&root, component).await,
            oom_killer_ran: oom_kills(&root) > earlier_oom_kills,
        };
        let mut faults = spawn_blocking(move || ports::taken(&root, component, address)).await.unwrap_or_default();
        faults.extend(evidence.faults());
        faults
    }
}

impl Case {
    /// Returns the faults that are known, and starts a new search if one is due.
    fn faults(&mut self, root: &Root, component: Component, address: Ipv4Addr, now: Instant) -> &[Fault] {
        if let Some(mut search) = self.search.take() {
            match search.try_recv() {
                Ok(faults) => self.faults = faults,
                Err(TryRecvError::Empty) => self.search = Some(search),
                Err(TryRecvError::Closed) => {}
            }
        }
        let Some((symptom, episode)) = self.history.symptom(now).zip(self.history.episode.as_ref()) else { return &[] };
        let lasted = now.duration_since(episode.began);
        let pause = (lasted / 4).clamp(SOONEST_AGAIN, LATEST_AGAIN);
        if self.search.is_none() && self.searched.is_none_or(|searched| now.duration_since(searched) >= pause) {
            let age = (lasted + BEFORE).min(OLDEST_LINES);
            let earlier_oom_kills = episode.oom_kills;
            let search = Search { root: root.clone(), component, address, symptom, age, earlier_oom_kills };
            let (report, outcome) = oneshot::channel();
            tokio::spawn(async move {
                let _ = report.send(search.run().await);
            });
            self.search = Some(outcome);
            self.searched = Some(now);
        }
        &self.faults
    }
}

impl Causes {
    pub fn note(&mut self, root: &Root, now: Instant, component: Component, sighting: Sighting) {
        let case = self.cases.entry(component).or_default();
        case.history.note(now, sighting, || oom_kills(root));
        // What was found before a recovery may not be the cause of the next failure.
        let is_old = case.searched.is_some_and(|searched| now.duration_since(searched) >= LATEST_AGAIN);
        if case.history.episode.is_none() || (is_old && sighting.condition == Condition::Works) {
            *case = Case { history: std::mem::take(&mut case.history), ..Case::default() };
        }
    }

    /// Takes the error of a runtime that is not ours, or `None` if it works or the node has no such runtime.
    pub fn note_external_runtime(&mut self, now: Instant, error: Option<String>) {
        let since = self.external_runtime.take().map_or(now, |(since, _)| since);
        self.external_runtime = error.map(|error| (since, error));
    }

    fn external_runtime_fault(&self, spec: &NodeSpec, now: Instant) -> Option<Fault> {
        let (since, error) = self.external_runtime.as_ref()?;
        let socket = spec.components.external_runtime.as_ref()?;
        (now.duration_since(*since) >= EXTERNAL_RESTART).then(|| Fault {
            kind: FaultKind::ComponentError,
            component: None,
            cause: format!("the container runtime at {socket} does not work: {error}"),
            cure: "restart it; the agent leaves a runtime alone that it does not manage".into(),
        })
    }

    /// Returns the causes for those of this pass's `components` that are in trouble.
    pub fn faults(&mut self, root: &Root, spec: &NodeSpec, components: &[ComponentStatus]) -> Vec<Fault> {
        let now = Instant::now();
        let failing = components.iter().filter(|unit| unit.state != ComponentState::Running);
        let failing: Vec<Component> = failing.map(|unit| unit.name).collect();
        let mut all = Vec::new();
        for &component in &failing {
            if component == Component::Kubelet {
                all.extend(self.external_runtime_fault(spec, now));
            }
            let Some(case) = self.cases.get_mut(&component) else { continue };
            // A component that lacks another would fail without its drop-ins too, and its errors say nothing new.
            let follows = needs(component).iter().any(|needed| failing.contains(needed));
            let counts =
                |fault: &&Fault| !follows || matches!(fault.kind, FaultKind::PortTaken | FaultKind::OutOfMemory);
            all.extend(case.faults(root, component, spec.address, now).iter().filter(counts).cloned());
        }
        all
    }
}

//! A model of a node's systemd units. As on a real node, a process restarts when the fingerprint of its rendered unit
//! changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kubestead_protocol::{ComponentState, ComponentStatus};
use kubestead_sim::world::server_facts;
use kubestead_spec::node::{Component, Generation, NodeSpec};
use kubestead_spec::{Digest, layout, yaml};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::Instant;

/// The time from the start of a process until it can work.
const STARTUP: Duration = Duration::from_secs(1);

struct Process {
    fingerprint: Digest,
    started: Instant,
    works: bool,
    /// The connections that the process serves. They end with it.
    connections: JoinSet<anyhow::Result<()>>,
}

#[derive(Default)]
pub(crate) struct Units {
    /// The generation that the units were last rendered from.
    pub generation: Option<Arc<Generation>>,
    /// The names of the keys with which the API server reads Secrets. It writes with the first.
    pub encryption_keys: Vec<String>,
    wanted: BTreeMap<Component, Digest>,
    processes: BTreeMap<Component, Process>,
}

fn encryption_keys(spec: &NodeSpec) -> Vec<String> {
    let Some(text) = spec.file(layout::ENCRYPTION) else { return Vec::new() };
    let config: Value = yaml::typed(&yaml::parse(text).unwrap()).unwrap();
    let keys = config["resources"][0]["providers"][0]["secretbox"]["keys"].as_array().unwrap();
    keys.iter().map(|key| key["name"].as_str().unwrap().to_owned()).collect()
}

impl Units {
    /// Stops each process that a generation changes, and returns which ones those were.
    pub fn switch_to(&mut self, generation: Arc<Generation>) -> Vec<Component> {
        if self.generation.as_ref().is_some_and(|rendered| rendered.number == generation.number) {
            return Vec::new();
        }
        let rendered = kubestead_render::render(&generation.spec, &server_facts()).unwrap();
        self.wanted = rendered.units.into_iter().map(|(component, unit)| (component, unit.fingerprint)).collect();
        self.encryption_keys = encryption_keys(&generation.spec);
        self.generation = Some(generation);
        let is_outdated =
            |component: &Component, process: &mut Process| self.wanted.get(component) != Some(&process.fingerprint);
        self.processes.extract_if(.., is_outdated).map(|(component, _)| component).collect()
    }

    pub fn spec(&self) -> Option<&NodeSpec> {
        self.generation.as_ref().map(|generation| &generation.spec)
    }

    /// Starts every unit that is not running, and stops those that are held back.
    pub fn start_all_but(&mut self, held_back: &[Component]) {
        for (component, fingerprint) in &self.wanted {
            self.processes.entry(*component).or_insert_with(|| Process {
                fingerprint: *fingerprint,
                started: Instant::now(),
                works: false,
                connections: JoinSet::new(),
            });
        }
        self.stop(held_back);
    }

    pub fn stop(&mut self, components: &[Component]) {
        self.processes.retain(|component, _| !components.contains(component));
    }

    /// Returns whether a process has run for long enough to work, provided that it has what it depends on.
    pub fn has_started(&self, component: Component) -> bool {
        self.processes.get(&component).is_some_and(|process| process.started.elapsed() >= STARTUP)
    }

    pub fn works(&self, component: Component) -> bool {
        self.processes.get(&component).is_some_and(|process| process.works)
    }

    /// Records whether a process has what it depends on.
    pub fn check(&mut self, component: Component, has_dependencies: bool) {
        let works = has_dependencies && self.has_started(component);
        if let Some(process) = self.processes.get_mut(&component) {
            process.works = works;
        }
    }

    pub fn components(&self) -> Vec<Component> {
        self.wanted.keys().copied().collect()
    }

    /// Has a process serve a connection. The connection is closed at once if there is no such process.
    pub fn serve(
        &mut self,
        component: Component,
        connection: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    ) {
        if let Some(process) = self.processes.get_mut(&component) {
            process.connections.spawn(connection);
        }
    }

    pub fn statuses(&self) -> Vec<ComponentStatus> {
        let status = |component: &Component| {
            let state = match self.processes.get(component) {
                None => ComponentState::Waiting,
                Some(process) if process.works => ComponentState::Running,
                Some(_) => ComponentState::Starting,
            };
            ComponentStatus { name: *component, state, pid: None }
        };
        self.wanted.keys().map(status).collect()
    }
}

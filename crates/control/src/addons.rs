//! Reconciles add-ons between runs: it repairs drift in manifests, and retries what has failed.
//!
//! It deletes an object in only one case: to recreate a Job after a run has recorded an edit to that Job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_addons::manifests::{self, Manifests};
use kubestead_addons::{Api, Id, Record, Release, State};
use kubestead_node::{Agent, Event};
use kubestead_plan::Setting;
use kubestead_spec::{Digest, Name};
use serde_json::Value;

use crate::lease::AgentLease;

/// The length of a round, in seconds. The agents take turns by the clock, so one agent checks the add-ons in each
/// round, and an agent that is down costs only its own turn.
const ROUND: i64 = 10;
/// The longest backoff, in rounds, for an add-on that keeps needing work.
const MAX_REST: u32 = 30;
/// The time limit for writing under the lease. It is well below the time that a run waits for the lease, because that
/// run may be the one that fixes the add-on.
const HOLD: Duration = Duration::from_secs(25);
/// How long one turn waits for the pods of a Job that is being recreated. A later turn continues the work.
const JOB_ENDING: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Memory {
    inputs: Option<Digest>,
    seen: Mutex<BTreeMap<Id, Value>>,
    /// `tries` counts the consecutive rounds that wrote to the add-on. `rest` counts the rounds that are still to be
    /// skipped.
    tries: u32,
    rest: u32,
}

struct AddonReconciler<'a> {
    agent: &'a Arc<Agent>,
    api: &'a Api,
    name: &'a Name,
    record: &'a Record,
    memory: &'a mut Memory,
}

impl AddonReconciler<'_> {
    /// Returns the state of an add-on whose objects have been applied, with the reason if it is not ready.
    async fn readiness(&self, objects: &[kubestead_addons::Object]) -> Result<(State, String)> {
        let waits = if self.record.wait && self.record.state != State::Ready {
            manifests::unready(self.api, objects).await?
        } else {
            None
        };
        Ok(waits.map_or((State::Ready, String::new()), |reason| (State::Unready, reason)))
    }

    /// Reconciles the add-on and returns its updated record. If `write` is false, it only compares, and returns `None`
    /// if any object needs to be written.
    async fn keep(&self, write: bool) -> Result<Option<Record>> {
        let Self { api, name, .. } = self;
        let objects = &self.record.objects()?;
        let mut record = self.record.clone();
        // Helm is not available here, so for a chart the agent can only continue the wait for readiness.
        if let Some((id, _)) = &record.release {
            let objects = Release::read(api, id).await?.context("its release is gone")?.objects(true)?;
            let (state, message) = self.readiness(&objects).await?;
            record.set(state, &message);
            return Ok(Some(record));
        }

        let manifests = Manifests {
            api,
            name,
            objects,
            adopt: record.adopt,
            is_repeat: record.is_applied(),
            may_lose_claims: false,
            timeout: JOB_ENDING,
            seen: &self.memory.seen,
        };
        let (effect, faults) =
            if write { manifests.apply(&mut record).await } else { manifests.compare(&record).await };
        let changes = effect.changes;
        if !write && !changes.is_empty() {
            return Ok(None);
        }
        let mut repaired = BTreeSet::new();
        for change in &changes {
            if let Setting::Object { title, .. } = &change.setting {
                repaired.insert(title.as_str());
            }
        }
        if !repaired.is_empty()
            && let Some(node) = self.agent.generation().map(|own| own.spec.name.clone())
        {
            let message = format!("applied {} of the add-on {name}", Vec::from_iter(repaired).join(", "));
            tracing::warn!("repair: {message}");
            self.agent.record(Event { node, reason: "Repaired", message, warning: true });
        }
        let (state, message) = match faults {
            Some(faults) => (State::Failed, faults.to_string()),
            None => self.readiness(objects).await?,
        };
        record.set(state, &message);
        Ok(Some(record))
    }

    /// Runs one round for this add-on. The agent takes the lease only when it has to write, and so never writes during
    /// a run.
    async fn round(&mut self) -> Result<()> {
        if self.memory.inputs != self.record.inputs {
            *self.memory = Memory { inputs: self.record.inputs, ..Memory::default() };
        }
        if let Some(left) = self.memory.rest.checked_sub(1) {
            self.memory.rest = left;
            return Ok(());
        }
        if self.keep(false).await?.as_ref() == Some(self.record) {
            self.memory.tries = 0;
            return Ok(());
        }
        let lease = AgentLease::take(self.agent).await?;
        let write = async {
            // A run may have started and finished since the record was read.
            if self.api.record(self.name).await?.as_ref() == Some(self.record)
                && let Some(new) = self.keep(true).await?.filter(|new| new != self.record)
            {
                self.api.save(self.name, &new).await?;
            }
            anyhow::Ok(())
        };
        let written = lease.during(async { tokio::time::timeout(HOLD, write).await? }).await;
        // Back off from an add-on that a controller keeps changing back, or that keeps failing.
        self.memory.tries += 1;
        self.memory.rest = (self.memory.tries / 3).pow(2).min(MAX_REST);
        written
    }
}

fn is_turn(agent: &Agent) -> bool {
    let (Some(roster), Some(own)) = (agent.roster(), agent.generation()) else { return false };
    let place = Timestamp::now().as_second() / ROUND % roster.control_plane().count().max(1) as i64;
    roster.control_plane().nth(place as usize).is_some_and(|(name, _)| *name == own.spec.name) && !agent.is_paused()
}

pub(crate) async fn watch(agent: &Arc<Agent>) -> Result<()> {
    let api = Api::new(agent.api_as_admin().await?, agent.cluster_id().context("this node is not enrolled")?);
    let mut memories = BTreeMap::<Name, Memory>::new();
    loop {
        tokio::time::sleep(Duration::from_secs((ROUND - Timestamp::now().as_second() % ROUND).unsigned_abs())).await;
        if !is_turn(agent) {
            continue;
        }
        let records: BTreeMap<Name, Record> =
            api.records().await?.into_iter().filter_map(|(name, record)| Some((name, record.ok()?))).collect();
        memories.retain(|name, _| records.contains_key(name));
        for (name, record) in &records {
            let is_ready = |other: &Name| records.get(other).is_some_and(|other| other.state == State::Ready);
            let awaits_dependencies = record.state == State::Pending && !record.depends_on.iter().all(is_ready);
            if awaits_dependencies || !(record.has_objects() || record.state == State::Unready) {
                continue;
            }
            let memory = memories.entry(name.clone()).or_default();
            if let Err(error) = (AddonReconciler { agent, api: &api, name, record, memory }).round().await {
                tracing::debug!("cannot keep the add-on {name}: {error:#}");
            }
        }
    }
}

//! Add-ons between runs: drift in manifests is put right, and what has failed is tried again.
//!
//! The only thing that is ever deleted is a Job whose edit a run has recorded, to make it anew.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_addons::manifests::{self, Manifests};
use kubestead_addons::{Api, Id, Record, Release, State};
use kubestead_node::membership::Turn;
use kubestead_node::{Agent, Event};
use kubestead_plan::Setting;
use kubestead_spec::{Digest, Name};
use serde_json::Value;

/// The agents take turns by the clock, so that one looks this often, and one that is down costs only its turn.
const ROUND: i64 = 10;
/// The longest rest, in rounds, of an add-on that keeps needing work.
const MAX_REST: u32 = 30;
/// Well within the time that a run waits for the lease, since that run may be what mends the add-on.
const HOLD: Duration = Duration::from_secs(25);
/// How long one turn waits for the pods of a Job that is made anew. A later turn goes on from there.
const JOB_ENDING: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Memory {
    inputs: Option<Digest>,
    seen: Mutex<BTreeMap<Id, Value>>,
    /// The rounds in a row in which it was written to, and those that it has yet to sit out.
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
    /// The state of one whose objects are in place.
    async fn readiness(&self, objects: &[kubestead_addons::Object]) -> Result<(State, String)> {
        let waits = if self.record.wait && self.record.state != State::Ready {
            manifests::unready(self.api, objects).await?
        } else {
            None
        };
        Ok(waits.map_or((State::Ready, String::new()), |reason| (State::Unready, reason)))
    }

    /// Without `write`, it returns None where there is something to write.
    async fn keep(&self, write: bool) -> Result<Option<Record>> {
        let Self { api, name, .. } = self;
        let objects = &self.record.objects()?;
        let mut record = self.record.clone();
        // Helm is not here, so of a chart only the wait can be taken up.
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
        if let Some(node) = self.agent.generation().map(|own| own.spec.name.clone()).filter(|_| !repaired.is_empty()) {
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

    /// It takes the lease only to write, and so never while a run is at work.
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
        let mut turn = Turn::take(self.agent).await?;
        let write = async {
            // A run may have come and gone since it was read.
            if self.api.record(self.name).await?.as_ref() == Some(self.record)
                && let Some(new) = self.keep(true).await?.filter(|new| new != self.record)
            {
                self.api.save(self.name, &new).await?;
            }
            anyhow::Ok(())
        };
        let written = turn.during(async { tokio::time::timeout(HOLD, write).await? }).await;
        // One that a controller keeps changing back, or that keeps failing, is not fought at full speed.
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
    let api = &Api::new(agent.api_as_admin().await?, agent.cluster_id().context("this node is not enrolled")?);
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
            let is_held = record.state == State::Pending && !record.depends_on.iter().all(is_ready);
            if is_held || !(record.has_objects() || record.state == State::Unready) {
                continue;
            }
            let memory = memories.entry(name.clone()).or_default();
            if let Err(error) = (AddonReconciler { agent, api, name, record, memory }).round().await {
                tracing::debug!("cannot keep the add-on {name}: {error:#}");
            }
        }
    }
}

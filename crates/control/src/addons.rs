//! Reconciles add-ons between runs: it measures whether they are ready, repairs drift in manifests, and retries what
//! has failed. Only objects that have changed are read, so an idle add-on costs no requests.
//!
//! It deletes an object in only one case: to recreate a Job after a run has recorded an edit to that Job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_addons::manifests::Manifests;
use kubestead_addons::tracker::{Tracker, Trackers};
use kubestead_addons::{Api, Effect, Object, Record, State, health};
use kubestead_kubeapi::{Client, VersionWatches};
use kubestead_node::Agent;
use kubestead_plan::Setting;
use kubestead_protocol::Duty;
use kubestead_spec::{Digest, Name};

use crate::failures::Failures;
use crate::lease::AgentLease;
use crate::{record_repair, require_connection};

/// The length of a round, in seconds. The agents take turns by the clock, so one agent checks the add-ons in each
/// round, and an agent that is down costs only its own turn.
const ROUND: i64 = 10;
/// The longest backoff, in turns, for an add-on that keeps needing work.
const MAX_REST: u32 = 30;
/// How long one turn waits for the pods of a Job that is being recreated. A later turn continues the work.
const JOB_ENDING: Duration = Duration::from_secs(10);

/// The backoff from an add-on that a controller keeps changing back, or that keeps failing.
#[derive(Default)]
struct Rest {
    inputs: Option<Digest>,
    /// The number of consecutive turns that wrote to the add-on.
    tries: u32,
    /// The number of turns that are still to be skipped.
    left: u32,
}

impl Rest {
    /// Counts one turn, and returns whether it is to be skipped. New inputs end the backoff.
    fn skips_turn(&mut self, record: &Record) -> bool {
        if self.inputs != record.inputs {
            *self = Self { inputs: record.inputs, ..Self::default() };
        }
        let skips = self.left > 0;
        self.left = self.left.saturating_sub(1);
        skips
    }

    fn after_write(&mut self) {
        self.tries = self.tries.saturating_add(1);
        self.left = (self.tries / 3).saturating_pow(2).min(MAX_REST);
    }
}

struct AddonReconciler<'a> {
    agent: &'a Arc<Agent>,
    api: &'a Api,
    name: &'a Name,
    tracker: &'a Tracker,
    is_ready: bool,
}

impl AddonReconciler<'_> {
    fn manifests<'b>(&'b self, objects: &'b [Object]) -> Manifests<'b> {
        let record = self.tracker.record();
        Manifests {
            api: self.api,
            name: self.name,
            objects,
            adopt: record.adopt,
            is_repeat: record.is_applied(),
            may_lose_claims: false,
            timeout: JOB_ENDING,
            seen: &self.tracker.seen,
        }
    }

    /// Returns whether an object or the record needs to be written. `status` measures why an add-on is unready, so a
    /// new reason for that is not worth a write.
    async fn needs_write(&self, changed: &[Object]) -> bool {
        let record = self.tracker.record();
        let (effect, faults) = self.manifests(changed).compare(record).await;
        match (faults, record.state) {
            _ if !effect.changes.is_empty() => true,
            (Some(faults), _) => {
                let mut failed = record.clone();
                failed.set(State::Failed, &faults.to_string());
                failed != *record
            }
            (None, State::Ready) => false,
            (None, State::Unready) => self.is_ready,
            (None, _) => true,
        }
    }

    fn record_repairs(&self, effect: &Effect) {
        let mut repaired = BTreeSet::new();
        for change in &effect.changes {
            if let Setting::Object { title, .. } = &change.setting {
                repaired.insert(title.as_str());
            }
        }
        if !repaired.is_empty() {
            let titles = Vec::from_iter(repaired).join(", ");
            record_repair(self.agent, format!("applied {titles} of the add-on {}", self.name));
        }
    }

    /// Applies the changed objects, or all if they have not all been applied yet, and updates the record. Helm is not
    /// available here, so for a chart the agent can only continue the wait for readiness.
    async fn write(&self, changed: Vec<Object>) -> Result<()> {
        let stored = self.tracker.record();
        // A run may have started and finished since the record was read.
        if self.api.record(self.name).await?.as_ref() != Some(stored) {
            return Ok(());
        }
        let objects = if stored.is_applied() { changed } else { stored.objects()? };
        let mut record = stored.clone();
        let (effect, faults) = self.manifests(&objects).apply(&mut record).await;
        self.record_repairs(&effect);
        match faults {
            Some(faults) => record.set(State::Failed, &faults.to_string()),
            None if record.wait && stored.state != State::Ready => {
                record.state = State::Unready;
                match health::measure(self.api, &record).await? {
                    Some(reason) => record.set(State::Unready, &reason),
                    None => record.set(State::Ready, ""),
                }
            }
            None => record.set(State::Ready, ""),
        }
        if record != *stored {
            self.api.save(self.name, &record).await?;
        }
        Ok(())
    }

    /// Takes one turn at this add-on. The agent takes the lease only when it has to write, and so never writes during
    /// a run.
    async fn keep(&self, rest: &mut Rest) -> Result<()> {
        let changed = self.tracker.changed_objects()?;
        if !self.needs_write(&changed).await {
            rest.tries = 0;
            return Ok(());
        }
        let lease = AgentLease::take(self.agent).await?;
        rest.after_write();
        lease.briefly(self.write(changed)).await
    }
}

/// Returns whether an agent has anything to do for an add-on besides measuring it.
fn is_kept(record: &Record, trackers: &Trackers) -> bool {
    let is_ready = |other: &Name| trackers.addons.get(other).is_some_and(|other| other.record().state == State::Ready);
    let awaits_dependencies = record.state == State::Pending && !record.depends_on.iter().all(is_ready);
    !awaits_dependencies && (record.has_objects() || record.state == State::Unready)
}

fn is_turn(agent: &Agent) -> bool {
    let (Some(roster), Some(own)) = (agent.roster(), agent.generation()) else { return false };
    let place = Timestamp::now().as_second() / ROUND % roster.control_plane().count().max(1) as i64;
    roster.control_plane().nth(place as usize).is_some_and(|(name, _)| *name == own.spec.name)
}

/// This agent's turns over one connection.
struct Turns<'a> {
    agent: &'a Arc<Agent>,
    client: Client,
    api: Api,
    watches: VersionWatches,
    trackers: &'a mut Trackers,
    rests: BTreeMap<Name, Rest>,
    failures: BTreeMap<Name, Failures<'a>>,
}

impl Turns<'_> {
    /// Measures the add-ons that are in the file, and puts the results into the node's report.
    async fn measure(&mut self) -> Result<BTreeMap<Name, Result<bool>>> {
        self.trackers.update(&self.api, &mut self.watches).await?;
        let mut measured = BTreeMap::new();
        for (name, tracker) in &mut self.trackers.addons {
            if tracker.record().state != State::Removed {
                measured.insert(name.clone(), tracker.measure(&self.api, &mut self.watches).await);
            }
        }
        self.watches.end_unused();
        if measured.values().any(Result::is_err) {
            require_connection(&self.client).await?;
        }
        let readable = measured.iter().map(|(name, outcome)| (name.clone(), matches!(outcome, Ok(true))));
        let unreadable = self.trackers.unreadable.iter().map(|name| (name.clone(), false));
        self.agent.upkeep().addons = readable.chain(unreadable).collect();
        Ok(measured)
    }

    async fn take_one(&mut self) -> Result<()> {
        let agent = self.agent;
        let mut measured = self.measure().await?;
        self.rests.retain(|name, _| measured.contains_key(name));
        self.failures.retain(|name, _| measured.contains_key(name));
        for (name, tracker) in &self.trackers.addons {
            let Some(measurement) = measured.remove(name) else { continue };
            let mut kept = Ok(());
            if is_kept(tracker.record(), self.trackers) && !agent.is_paused() {
                let rest = self.rests.entry(name.clone()).or_default();
                if rest.skips_turn(tracker.record()) {
                    continue;
                }
                let is_ready = matches!(measurement, Ok(true));
                kept = AddonReconciler { agent, api: &self.api, name, tracker, is_ready }.keep(rest).await;
            }
            if kept.is_err() {
                require_connection(&self.client).await?;
            }
            let new = || Failures::new(agent, Duty::Addons, format!("keep the add-on {name}"));
            self.failures.entry(name.clone()).or_insert_with(new).note(&measurement.and(kept));
        }
        Ok(())
    }
}

async fn take_turns(agent: &Arc<Agent>, trackers: &mut Trackers) -> Result<()> {
    let client = agent.api_as_admin().await?;
    let api = Api::new(client.clone(), agent.cluster_id().context("this node is not enrolled")?);
    let watches = VersionWatches::new(client.clone());
    let mut turns = Turns { agent, client, api, watches, trackers, rests: BTreeMap::new(), failures: BTreeMap::new() };
    // The first turn comes at once, since the last connection may have ended in the middle of one.
    turns.take_one().await?;
    loop {
        tokio::time::sleep(Duration::from_secs((ROUND - Timestamp::now().as_second() % ROUND).unsigned_abs())).await;
        if is_turn(agent) {
            turns.take_one().await?;
        }
    }
}

/// Keeps the add-ons until the connection fails. `trackers` outlasts it, so the next compares only what has changed.
pub(crate) async fn watch(agent: &Arc<Agent>, trackers: &mut Trackers) -> Result<()> {
    let ended = take_turns(agent, trackers).await;
    // An add-on that can no longer be measured must not go on looking ready.
    agent.upkeep().addons.clear();
    ended
}

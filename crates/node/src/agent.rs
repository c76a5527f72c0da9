//! The state that the agent's tasks share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use kubestead_pki::Key;
use kubestead_protocol::{Report, Running, Status, Upkeep};
use kubestead_spec::Locked;
use kubestead_spec::facts::Facts;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, Generation};
use kubestead_spec::roster::Roster;
use kubestead_sys::files;
use tokio::sync::{Notify, watch};

use crate::Root;
use crate::events::Events;
use crate::halt::{self, Halt};
use crate::metrics::Counts;
use crate::serve::Lease;
use crate::state::State;

/// A report waits this long for a fresh pass, and otherwise says that none finished.
const FRESH_PASS: Duration = Duration::from_secs(8);
const LONG_POLL: Duration = Duration::from_secs(1);

/// The outcome of the last pass.
#[derive(Clone)]
pub(crate) struct Outcome {
    /// The `State::epoch` that the pass began with.
    pub epoch: u64,
    /// The number of requests for a fresh pass that had been made when the pass began.
    pub request: u64,
    pub revision: u64,
    pub facts: Facts,
    pub status: Status,
}

pub struct Agent {
    pub(crate) root: Root,
    /// The TLS port, which is the same on every node.
    pub(crate) port: u16,

    state: Mutex<State>,
    pub(crate) lease: Lease,
    pub(crate) halt: Halt,
    pub(crate) boot: u64,
    /// Wakes the agent while it sleeps between two passes.
    pub(crate) wake: Notify,
    pub(crate) requests: watch::Sender<u64>,
    pub(crate) outcome: watch::Sender<Outcome>,
    pub(crate) events: Events,
    /// The gauges of the built-in pod network, for as long as the agent keeps that network itself.
    pub(crate) network: kubestead_network::service::Gauges,
    /// Whether no control-plane agent answered when this worker last asked for the roster.
    pub(crate) lost_control_plane: AtomicBool,
    counts: Mutex<Counts>,
    upkeep: Mutex<Upkeep>,
    /// A backup holds this lock, and so does each part of a restore.
    pub(crate) data_work: tokio::sync::Mutex<()>,
    /// The backup that was last copied to workers in full. The lock is held while copies are sent.
    pub(crate) spread: tokio::sync::Mutex<Option<crate::backup::Spread>>,
}

impl Agent {
    /// Reads the node's state, and makes its identity on first use.
    pub fn open(root: Root, port: u16) -> Result<Arc<Self>> {
        let state = State::load(&root)?;
        let status = Status { waiting: vec!["the agent is starting".into()], ..Status::default() };
        let outcome = Outcome { epoch: 0, request: 0, revision: 0, facts: crate::facts::measure(&root, None), status };
        Ok(Arc::new(Self {
            boot: halt::boot(&root),
            halt: Halt::default(),
            root,
            port,
            state: Mutex::new(state),
            lease: Lease::default(),
            wake: Notify::new(),
            requests: watch::Sender::new(0),
            outcome: watch::Sender::new(outcome),
            events: Events::default(),
            network: Default::default(),
            lost_control_plane: AtomicBool::new(false),
            counts: Mutex::default(),
            upkeep: Mutex::default(),
            data_work: Default::default(),
            spread: Default::default(),
        }))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    pub(crate) fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.locked()
    }

    pub(crate) fn upkeep(&self) -> MutexGuard<'_, Upkeep> {
        self.upkeep.locked()
    }

    pub(crate) fn identity(&self) -> Arc<Key> {
        self.state().identities.shown()
    }

    pub fn cluster_id(&self) -> Option<kubestead_spec::ClusterId> {
        self.state().enrolment().map(|own| own.cluster)
    }

    pub fn is_paused(&self) -> bool {
        self.root.is_paused()
    }

    /// Returns whether this node joined by a token and has lost the control plane. No login reaches such a node, so it
    /// learns a new address of the control plane only if the control plane may connect from that address.
    pub(crate) fn is_stranded(&self) -> bool {
        let state = self.state();
        let own =
            state.enrolment().zip(state.roster()).and_then(|(own, roster)| Some(roster.members.get(&own.name)?.joined));
        own == Some(true) && self.lost_control_plane.load(Ordering::Relaxed)
    }

    /// Returns whether this agent has granted the lease to anyone.
    pub fn is_leased(&self) -> bool {
        self.lease.rival(None).is_some()
    }

    pub fn roster(&self) -> Option<Arc<Roster>> {
        self.state().roster()
    }

    pub fn generation(&self) -> Option<Arc<Generation>> {
        self.state().generations.current()
    }

    /// Returns once a pass has found that a component of this node works.
    pub async fn await_running(&self, component: Component) {
        let _ = self.outcome.subscribe().wait_for(|outcome| outcome.status.runs(component)).await;
    }

    /// Asks for a pass that begins after this call, and returns the `Outcome::request` that the pass will have.
    fn request_pass(&self) -> u64 {
        self.requests.send_modify(|count| *count += 1);
        self.wake.notify_one();
        *self.requests.borrow()
    }

    pub(crate) async fn pause(&self, paused: bool) -> Result<()> {
        let path = self.root.at(layout::PAUSED);
        match paused {
            true => files::ensure(&path, "", files::PUBLIC).map(drop),
            false => files::remove(&path),
        }?;
        self.await_fresh_pass().await
    }

    /// Returns once no pass that began before this call is still running.
    pub(crate) async fn await_fresh_pass(&self) -> Result<()> {
        let wanted = self.request_pass();
        Ok(self.outcome.subscribe().wait_for(|outcome| outcome.request >= wanted).await.map(drop)?)
    }

    /// Changes the state, and has the next pass start at once.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.state();
        let result = change(&mut state)?;
        state.epoch += 1;
        self.wake.notify_one();
        Ok(result)
    }

    pub(crate) async fn report(&self, since: Option<u64>) -> Report {
        let mut outcomes = self.outcome.subscribe();
        let mut wanted = 0;
        if let Some(since) = since {
            let _ = tokio::time::timeout(LONG_POLL, outcomes.wait_for(|outcome| outcome.revision != since)).await;
        } else if self.state().generations.current().is_some() {
            wanted = self.request_pass();
            let _ = tokio::time::timeout(FRESH_PASS, outcomes.wait_for(|outcome| outcome.request >= wanted)).await;
        }
        let Outcome { epoch, request, revision, facts, mut status } = outcomes.borrow().clone();
        let state = self.state();
        // The result of an earlier pass must not count as the health of a later state.
        if (epoch != state.epoch || request < wanted) && status.waiting.is_empty() {
            status.waiting.push("the agent is checking the node".into());
        }
        let generations = &state.generations;
        Report {
            identity: state.identities.shown().public(),
            other_identity: state.identities.other(),
            restore: crate::restore::state(&self.root),
            tunnel_key: Some(state.identities.shown().tunnel_key()),
            stock: crate::stock::digest(&self.root),
            upkeep: Upkeep { last_backup: crate::backup::newest(&self.root), ..self.upkeep().clone() },
            enrolment: state.enrolment().cloned(),
            facts,
            roster: state.roster().map(|roster| (roster.serial, roster.digest())),
            founding: state.founding().cloned(),
            has_etcd_data: self.root.has_etcd_data(),
            had_etcd_data: state.had_etcd_data(),
            generation: generations.current().map(|generation| Running {
                number: generation.number,
                confirmed: generations.is_confirmed(),
                spec: generation.spec.redacted(),
            }),
            last_generation: generations.last(),
            proven: generations.is_proven(),
            failed: generations.failure().cloned(),
            boot: self.boot,
            images: state.images().into(),
            revision,
            status,
        }
    }
}

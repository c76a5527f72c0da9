//! The actions that tasks are waiting for, which the one task that polls updates for all of them.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use kubestead_spec::Locked;
use serde_json::Value;
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Actions {
    /// The awaited actions by ID, each with the time when the wait began and its last known state.
    watched: Mutex<BTreeMap<u64, (Instant, Value)>>,
    /// The task that holds this lock polls.
    pub turn: tokio::sync::Mutex<()>,
}

impl Actions {
    pub fn watched(&self) -> MutexGuard<'_, BTreeMap<u64, (Instant, Value)>> {
        self.watched.locked()
    }

    pub fn running(&self) -> Vec<(u64, Instant)> {
        self.watched()
            .iter()
            .filter(|(_, (_, action))| action["status"] == "running")
            .map(|(id, (since, _))| (*id, *since))
            .collect()
    }
}

//! The queue of Kubernetes Events. They wait in memory while the API is unreachable, and never block the agent.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use jiff::Timestamp;
use kubestead_spec::{Locked, Name};
use tokio::sync::Notify;

/// When more Events than this are queued, the oldest are dropped. The journal still has them all.
const MAX_WAITING: usize = 256;

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub node: Name,
    /// The Event's reason, which is one word such as `Repaired`.
    pub reason: &'static str,
    pub message: String,
    pub warning: bool,
}

/// An Event that has not been written yet, with how often and when it last happened.
pub(crate) struct Queued {
    pub event: Event,
    pub count: u64,
    pub at: Timestamp,
}

#[derive(Default)]
pub(crate) struct EventQueue {
    waiting: Mutex<VecDeque<Queued>>,
    pub added: Notify,
}

impl EventQueue {
    pub fn waiting(&self) -> MutexGuard<'_, VecDeque<Queued>> {
        self.waiting.locked()
    }

    /// Queues an Event. One that is queued already moves to the end, and counts once more.
    pub fn push(&self, event: Event) {
        let mut waiting = self.waiting();
        let earlier = waiting.iter().position(|other| other.event == event).and_then(|index| waiting.remove(index));
        let count = earlier.map_or(0, |earlier| earlier.count) + 1;
        waiting.push_back(Queued { event, count, at: Timestamp::now() });
        if waiting.len() > MAX_WAITING {
            waiting.pop_front();
        }
        self.added.notify_one();
    }
}

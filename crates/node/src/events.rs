//! Kubernetes Events. They are queued in memory while the API is unreachable, and never block the agent.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_kubeapi::{Client, JSON, MERGE, Method, refusal};
use kubestead_spec::Locked;
use kubestead_spec::node::Leaf;
use kubestead_spec::{Digest, Name};
use serde_json::json;
use tokio::sync::Notify;

use crate::Agent;

/// When more Events than this are queued, the oldest are dropped. The journal still has them all.
const MAX_WAITING: usize = 256;
const RETRY: Duration = Duration::from_secs(3);
const EVENTS: &str = "/api/v1/namespaces/default/events";

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub node: Name,
    /// The Event's reason, which is one word such as `Repaired`.
    pub reason: &'static str,
    pub message: String,
    pub warning: bool,
}

struct Waiting {
    event: Event,
    count: u64,
    at: Timestamp,
}

#[derive(Default)]
pub(crate) struct Events {
    waiting: Mutex<VecDeque<Waiting>>,
    added: Notify,
}

impl Events {
    fn waiting(&self) -> MutexGuard<'_, VecDeque<Waiting>> {
        self.waiting.locked()
    }
}

impl Agent {
    /// Logs a warning about this node to the journal, and queues it as an Event.
    pub(crate) fn tell(&self, reason: &'static str, message: String) {
        tracing::warn!("{message}");
        let node = self.state().enrolment().map(|own| own.name.clone());
        node.into_iter().for_each(|node| self.record(Event { node, reason, message: message.clone(), warning: true }));
    }

    pub fn record(&self, event: Event) {
        let mut waiting = self.events.waiting();
        let earlier = waiting.iter().position(|other| other.event == event).and_then(|index| waiting.remove(index));
        waiting.push_back(Waiting {
            event,
            count: earlier.map_or(0, |earlier| earlier.count) + 1,
            at: Timestamp::now(),
        });
        if waiting.len() > MAX_WAITING {
            waiting.pop_front();
        }
        self.events.added.notify_one();
    }
}

/// Writes an Event to the API. A repeated Event raises the count of the existing one, as the kubelet's Events do.
async fn write(client: &Client, own: &Name, Waiting { event, count, at }: &Waiting) -> Result<()> {
    let name = format!("{}.{}", event.node, Digest::of(format!("{own} {}", event.message).as_bytes()).short());
    let (path, at) = (format!("{EVENTS}/{name}"), format!("{at:.0}"));
    let new = json!({
        "metadata": {"name": name},
        // `kubectl describe node` finds Events that have the node's name in place of its UID.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": event.node, "uid": event.node},
        "source": {"component": "kubestead", "host": own},
        "type": if event.warning { "Warning" } else { "Normal" },
        "reason": event.reason,
        "message": event.message,
        "count": count,
        "firstTimestamp": at,
        "lastTimestamp": at,
    });
    match client.send(Method::POST, EVENTS, JSON, &new).await {
        Err(error) if refusal(&error) == Some(409) => {
            // A node may not read Events, but the response to a patch contains the whole object.
            let before =
                client.send(Method::PATCH, &path, MERGE, &json!({"lastTimestamp": at})).await?["count"].as_u64();
            client.send(Method::PATCH, &path, MERGE, &json!({"count": before.unwrap_or(1) + count})).await.map(drop)
        }
        result => result.map(drop),
    }
}

async fn flush(agent: &Agent) -> Result<()> {
    let generation = agent.generation().context("the node has no configuration")?;
    let client = agent.api(Leaf::KubeletClient).await?;
    loop {
        let Some(next) = agent.events.waiting().pop_front() else { return Ok(()) };
        match write(&client, &generation.spec.name, &next).await {
            Err(error) if matches!(refusal(&error), Some(400 | 422)) => tracing::warn!("dropped an Event: {error:#}"),
            Err(error) => {
                agent.events.waiting().push_front(next);
                return Err(error);
            }
            Ok(()) => {}
        }
    }
}

pub(crate) async fn deliver(agent: Arc<Agent>) {
    loop {
        agent.events.added.notified().await;
        let mut failures = 0;
        while !agent.events.waiting().is_empty() && flush(&agent).await.is_err() {
            failures = (failures + 1).min(10);
            tokio::time::sleep(RETRY * failures).await;
        }
    }
}

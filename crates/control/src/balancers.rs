//! Gives the nodes' addresses to Services of the type LoadBalancer.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kubestead_k8s::Service;
use kubestead_kubeapi::{APPLY, Client, Method, Mirror, ObjectKey, key_of, refusal};
use kubestead_node::{Agent, membership};
use kubestead_plan::balancers::{MANAGER, statuses};
use kubestead_protocol::Duty;
use kubestead_spec::node::Leaf;
use serde_json::json;
use tokio::sync::watch::Sender;

use crate::failures::Failures;
use crate::{applied, require_connection};

pub(crate) const DOING: &str = "give Services the nodes' addresses";
/// How soon the Services follow a change to the roster's members or to the cluster file.
const ROUND: Duration = Duration::from_secs(5);

/// Writes the statuses that differ. The inner error is that of the first Service that could not be written.
async fn keep(agent: &Agent, client: &Client, services: &BTreeMap<ObjectKey, Service>) -> Result<Result<()>> {
    let cluster = applied(client).await?;
    let roster = || agent.roster().context("this node has no roster");
    if statuses(&cluster, roster()?.as_ref(), services.values()).is_empty() {
        return Ok(Ok(()));
    }
    // An agent with an older roster would undo what the others write.
    membership::refresh(agent).await;
    let mut outcome: Result<()> = Ok(());
    for (service, status) in statuses(&cluster, roster()?.as_ref(), services.values()) {
        let (namespace, name) = key_of(service);
        // The write fails if the Service has changed since it was read, for example because another agent wrote first.
        // The watch then delivers that change.
        let metadata = json!({"name": name, "resourceVersion": service.metadata.resource_version});
        let body = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "status": status});
        let path = format!("/api/v1/namespaces/{namespace}/services/{name}/status?fieldManager={MANAGER}&force=true");
        if let Err(error) = client.send(Method::PATCH, &path, APPLY, &body).await
            && refusal(&error) != Some(409)
        {
            outcome = outcome.and(Err(anyhow!("{namespace}/{name}: {}", error.root_cause())));
        }
    }
    if outcome.is_err() {
        require_connection(client).await?;
    }
    Ok(outcome)
}

pub(crate) async fn watch(agent: &Agent) -> Result<()> {
    let client = agent.api(Leaf::Agent).await?;
    let known = Sender::new(BTreeMap::new());
    let mut mirror = Mirror::new("/api/v1/services?fieldSelector=spec.type%3DLoadBalancer", |service: &Service| {
        Some(service.clone())
    });
    let follow = mirror.follow(&client, |update| {
        known.send_if_modified(|known| update.put_into(known));
    });
    let rounds = async {
        let mut seen = known.subscribe();
        let mut failures = Failures::new(agent, Duty::Balancers, DOING);
        loop {
            if seen.borrow().is_empty() {
                failures.clear();
            }
            let services = seen.wait_for(|services| !services.is_empty()).await?.clone();
            failures.note(&keep(agent, &client, &services).await?);
            let _ = tokio::time::timeout(ROUND, seen.changed()).await;
        }
    };
    tokio::select! {
        failed = follow => failed.map(drop),
        failed = rounds => failed,
    }
}

//! Finds out what a plan would lose, before the user agrees to it and again before each node is taken away.

use std::sync::OnceLock;

use anyhow::Result;
use kubestead_k8s::Pod;
use kubestead_kubeapi::Client;
use kubestead_plan::safeguards::Storage;
use kubestead_plan::{Action, Observed, Plan, Refusal, Step, safeguards};
use kubestead_spec::Name;

use crate::run::Run;
use crate::wait::await_api;

async fn list(client: &Client) -> Result<Storage> {
    let (volumes, pods) =
        tokio::try_join!(client.list_as("/api/v1/persistentvolumes"), client.list_as("/api/v1/pods"))?;
    Ok(Storage { volumes, pods })
}

/// Lists only the pods of these nodes. A drain loses only pods, and a pool is drained in many stages, so each stage
/// reads no more than it needs.
async fn list_pods(client: &Client, nodes: impl Iterator<Item = &Name>) -> Result<Storage> {
    let mut pods = Vec::new();
    for node in nodes {
        pods.extend(client.list_as::<Pod>(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")).await?);
    }
    Ok(Storage { volumes: Vec::new(), pods })
}

async fn list_storage(run: &Run, observed: &Observed) -> Result<Storage, String> {
    // A restore has not observed the API, so try it anyway: it may well answer.
    if run.restoring.is_none() {
        observed.api.as_ref().map_err(String::clone)?;
    }
    let listed = async { list(&run.api_server(observed).await?.client).await };
    listed.await.map_err(|error| format!("{error:#}"))
}

/// Returns a refusal if the user has not agreed to everything that these steps would lose.
pub async fn missing_consent_to(run: &Run, steps: &[&Step], observed: &Observed) -> Option<Refusal> {
    let storage = if safeguards::nodes_at_stake(observed, steps).is_empty() {
        Ok(Storage::default())
    } else {
        list_storage(run, observed).await
    };
    let losses = safeguards::losses(&run.desired, observed, steps, &storage);
    safeguards::require_consent(&run.desired, observed, steps, &losses).err()
}

pub async fn missing_consent(run: &Run, plan: &Plan, observed: &Observed) -> Option<Refusal> {
    missing_consent_to(run, &plan.shown().collect::<Vec<_>>(), observed).await
}

/// Checks consent again just before a stage takes nodes away, since a volume or a pod may have arrived on one
/// during the run. If the API did not answer for the plan, the user has already named those nodes, and nothing is
/// checked.
pub(crate) async fn require_nothing_new(run: &Run, stage: &[Step], observed: &Observed) -> Result<()> {
    let steps: Vec<&Step> = stage.iter().collect();
    let nodes = safeguards::nodes_at_stake(observed, &steps);
    if observed.api.is_err() {
        return Ok(());
    }
    let Some(node) = nodes.keys().next() else { return Ok(()) };
    let only_drains = stage.iter().all(|step| step.action() == Action::DrainNode);
    let storage = OnceLock::new();
    await_api(run, node, observed, async |client| {
        let listed = if only_drains { list_pods(client, nodes.keys()).await } else { list(client).await };
        let _ = storage.set(listed?);
        Ok(None)
    })
    .await?;
    let losses = safeguards::losses(&run.desired, observed, &steps, &Ok(storage.into_inner().unwrap_or_default()));
    Ok(safeguards::require_consent(&run.desired, observed, &steps, &losses)?)
}

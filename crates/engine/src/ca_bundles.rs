//! Finds the workloads that may have cached a CA which is being replaced.

use std::collections::BTreeSet;

use anyhow::Result;
use kubestead_k8s::ConfigMap;
use kubestead_kubeapi::Client;
use kubestead_plan::bundles::{BUNDLE, Workload};
use kubestead_plan::{Observed, bundles, keys};

use crate::run::Run;

pub(crate) async fn list_bundles(client: &Client) -> Result<Vec<ConfigMap>> {
    client.list_as(&format!("/api/v1/configmaps?fieldSelector=metadata.name%3D{BUNDLE}")).await
}

/// Returns the new CA of a rotation, which is trusted but does not sign yet.
pub(crate) fn next_authority(run: &Run) -> Option<String> {
    Some(keys::pod_query(run.desired.secrets.as_ref()?).ok()??.authorities?.1)
}

pub(crate) async fn with_old_bundle(run: &Run, observed: &Observed) -> Result<BTreeSet<Workload>> {
    let client = run.api_server(observed).await?.client;
    let (pods, bundles) = tokio::try_join!(client.list_as("/api/v1/pods"), list_bundles(&client))?;
    Ok(bundles::with_old_bundle(&pods, &bundles, next_authority(run).as_deref()))
}

pub(crate) fn warning_of_cached(run: &Run, workloads: &BTreeSet<Workload>) -> Option<String> {
    let names = workloads.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let until = if run.cluster().spec.pki.ca.is_some() { "lose the API once the new one signs" } else { "trust it" };
    (!workloads.is_empty())
        .then(|| format!("these may have cached the old CA, and {until} until they are restarted: {names}"))
}

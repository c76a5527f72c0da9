//! Reads what a plan needs of the Kubernetes API.

use anyhow::Result;
use kubestead_k8s::read_metadata;
use kubestead_kubeapi::Client;
use kubestead_plan::pod_security::{Needs, WORKLOAD_LISTS};
use kubestead_plan::{Api, Observed, pod_security};
use serde_json::Value;

use crate::api::Server;
use crate::run::Run;

const PAGE: usize = 500;

/// Judges every workload of the cluster. Only one page of them is in memory at a time.
async fn survey_workloads(client: &Client, minor: u16) -> Result<Needs> {
    let mut needs = Needs::default();
    for (kind, path) in WORKLOAD_LISTS {
        let mut token = String::new();
        loop {
            let page = client.page_as::<Value>(path, PAGE, &token).await?;
            for object in &page.items {
                needs.add(kind, &read_metadata(object).namespace, object, minor);
            }
            token = page.metadata.continue_token;
            if token.is_empty() {
                break;
            }
        }
    }
    Ok(needs)
}

/// Reads all that a plan needs of the API. The workloads are read only while the level of Pod Security rises.
pub(crate) async fn observe_api(run: &Run, server: &Server, observed: &Observed) -> Result<Api> {
    let cluster = run.cluster();
    let mut api = server.observe().await?;
    if pod_security::needs_survey(cluster, observed, &api) {
        api.namespaces.needs = survey_workloads(&server.client, cluster.spec.version.minor).await?;
    }
    for name in pod_security::departed_addons(cluster, observed, &api) {
        let addons = kubestead_addons::Api::new(server.client.clone(), run.secrets()?.cluster_id);
        if addons.has_record(&name).await? {
            api.namespaces.remaining_addons.insert(name);
        }
    }
    Ok(api)
}

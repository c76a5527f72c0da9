//! What an add-on's objects ask for that the API may deny: pods that use the host, and external IPs.

use std::net::IpAddr;

use anyhow::Result;
use kubestead_k8s::{ServiceSpec, read, read_spec};
use kubestead_plan::addons::Demands;
use serde_json::Value;

use crate::{Api, Object};

fn external_ips(service: &Value) -> Vec<IpAddr> {
    read_spec::<ServiceSpec>(service).external_ips.iter().filter_map(|address| address.parse().ok()).collect()
}

/// Judges objects by the standards of one minor of Kubernetes. `api` is None where there is no cluster yet.
pub async fn of(objects: &[&Object], api: Option<&Api>, minor: u16) -> Result<Demands> {
    let mut demands = Demands::default();
    for Object { id, body, .. } in objects {
        if id.runs_pods() {
            demands.pods.needs.add(&id.kind, &id.namespace, body, minor);
        } else if id.is("", "Namespace") {
            demands.pods.add_namespace(&id.name, &read(body));
        } else if id.is("", "Service") {
            let mut addresses = external_ips(body);
            if let Some(api) = api
                && !addresses.is_empty()
                && let Some(found) = api.live(id).await?
            {
                let existing = external_ips(found.live.json());
                addresses.retain(|address| !existing.contains(address));
            }
            demands.new_external_ips.extend(addresses.into_iter().map(|address| (id.to_string(), address)));
        }
    }
    Ok(demands)
}

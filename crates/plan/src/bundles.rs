//! Finds the workloads that may have cached a CA that is being replaced.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::Value;

/// The name of the ConfigMap that holds the cluster's CA in each namespace.
pub const BUNDLE: &str = "kube-root-ca.crt";

pub fn has_authority(bundle: &Value, pem: &str) -> bool {
    bundle["data"]["ca.crt"].as_str().is_some_and(|listed| listed.contains(pem.trim()))
}

/// The object through which a pod is restarted: its Deployment, StatefulSet or DaemonSet, or else the pod itself.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub namespace: String,
    /// The resource's plural name, as it appears in API paths.
    pub plural: &'static str,
    pub name: String,
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}/{}", self.plural.trim_end_matches('s'), self.namespace, self.name)
    }
}

/// Returns the workloads with a running pod that mounts the cluster's CA, and that started before its namespace had the
/// new CA.
pub fn with_old_bundle(pods: &[Value], bundles: &[Value], new: Option<&str>) -> BTreeSet<Workload> {
    let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
    let arrival = |bundle: &Value| {
        let writes = bundle["metadata"]["managedFields"]
            .as_array()
            .filter(|_| new.is_some_and(|new| has_authority(bundle, new)))?;
        Some((
            bundle["metadata"]["namespace"].to_string(),
            writes.iter().filter_map(|entry| time(&entry["time"])).max()?,
        ))
    };
    let arrivals: BTreeMap<String, Timestamp> = bundles.iter().filter_map(arrival).collect();
    let workload = |pod: &Value| {
        let (metadata, text) = (&pod["metadata"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let is_early = arrivals
            .get(&metadata["namespace"].to_string())
            .is_none_or(|arrival| time(&pod["status"]["startTime"]).is_none_or(|start| start <= *arrival));
        let runs = pod["status"]["phase"] == "Running" && metadata["deletionTimestamp"].is_null();
        let owner = metadata["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|owner| owner["controller"] == true)
            .unwrap_or(&Value::Null);
        let (name, hash) = (text(&owner["name"]), format!("-{}", text(&metadata["labels"]["pod-template-hash"])));
        let (plural, name) = match (owner["kind"].as_str(), name.strip_suffix(&hash)) {
            (Some("ReplicaSet"), Some(name)) => ("deployments", name.into()),
            (Some("StatefulSet"), _) => ("statefulsets", name),
            (Some("DaemonSet"), _) => ("daemonsets", name),
            _ => ("pods", text(&metadata["name"])),
        };
        (runs && is_early && pod["spec"]["volumes"].to_string().contains(BUNDLE)).then(|| Workload {
            namespace: text(&metadata["namespace"]),
            plural,
            name,
        })
    };
    pods.iter().filter_map(workload).collect()
}

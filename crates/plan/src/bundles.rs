//! Finds the workloads that may have cached a CA that is being replaced.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kubestead_k8s::{ConfigMap, ObjectMeta, Pod, PodPhase, Volume};

/// The name of the ConfigMap that holds the cluster's CA in each namespace.
pub const BUNDLE: &str = "kube-root-ca.crt";

pub fn has_authority(bundle: &ConfigMap, pem: &str) -> bool {
    bundle.text("ca.crt").is_some_and(|listed| listed.contains(pem.trim()))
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

impl Workload {
    fn of(pod: &ObjectMeta) -> Self {
        let (kind, owner) = pod.controller().map_or(("", ""), |owner| (owner.kind.as_str(), owner.name.as_str()));
        // A Deployment names each ReplicaSet after itself and the hash of the pods' template.
        let deployment = owner.strip_suffix(&format!("-{}", pod.label("pod-template-hash").unwrap_or_default()));
        let (plural, name) = match (kind, deployment) {
            ("ReplicaSet", Some(deployment)) => ("deployments", deployment),
            ("StatefulSet", _) => ("statefulsets", owner),
            ("DaemonSet", _) => ("daemonsets", owner),
            _ => ("pods", pod.name.as_str()),
        };
        Self { namespace: pod.namespace.clone(), plural, name: name.into() }
    }
}

fn parse_time(text: Option<&str>) -> Option<Timestamp> {
    text?.parse().ok()
}

fn last_written(bundle: &ConfigMap) -> Option<Timestamp> {
    bundle.metadata.managed_fields.iter().filter_map(|entry| parse_time(entry.time.as_deref())).max()
}

/// Returns whether a volume's source names the bundle anywhere, as a `configMap` or a `projected` source does.
fn names_bundle(volume: &Volume) -> bool {
    volume.other_sources.values().any(|source| source.to_string().contains(BUNDLE))
        || volume.host_path.as_ref().is_some_and(|source| source.path.contains(BUNDLE))
}

/// Returns the workloads with a running pod that mounts the cluster's CA, and that started before its namespace had the
/// new CA.
pub fn with_old_bundle(pods: &[Pod], bundles: &[ConfigMap], new: Option<&str>) -> BTreeSet<Workload> {
    let renewed = bundles.iter().filter(|bundle| new.is_some_and(|new| has_authority(bundle, new)));
    let arrivals: BTreeMap<&String, Timestamp> =
        renewed.filter_map(|bundle| Some((&bundle.metadata.namespace, last_written(bundle)?))).collect();
    let may_have_cached = |pod: &&Pod| {
        let is_early = match (parse_time(pod.status.start_time.as_deref()), arrivals.get(&pod.metadata.namespace)) {
            (Some(start), Some(arrival)) => start <= *arrival,
            _ => true,
        };
        let runs = pod.status.phase == PodPhase::Running && !pod.metadata.is_terminating();
        runs && is_early && pod.spec.volumes.iter().any(names_bundle)
    };
    pods.iter().filter(may_have_cached).map(|pod| Workload::of(&pod.metadata)).collect()
}

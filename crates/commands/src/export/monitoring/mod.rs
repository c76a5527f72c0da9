//! What Prometheus needs to watch a cluster: its scrape configuration, alert rules and access. All of it follows from
//! the cluster file, and none of it names a node.

mod alerts;
mod chart;
mod scrape;

use kubestead_spec::Name;
use kubestead_spec::cluster::Cluster;
use serde::Serialize;
use serde_json::{Value, json};

/// The configuration expects the rules beside it, in a file with this name.
pub const RULES_FILE: &str = "kubestead-rules.yml";
const ACCOUNT: &str = "prometheus";
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Monitoring {
    /// A whole `prometheus.yml`, for a Prometheus that runs in a pod.
    pub config: Value,
    pub rules: Value,
    /// A list of Kubernetes objects: the pod's service account, its role and its binding.
    pub rbac: Value,
    /// The values for the chart kube-prometheus-stack, which stand in for the other three.
    pub chart_values: Value,
}

fn rbac(cluster: &Cluster, namespace: &Name) -> Value {
    let version = format!("{RBAC}/v1");
    let name = format!("kubestead:prometheus:{namespace}");
    let mut discovered = vec!["nodes"];
    if cluster.spec.network.dns_is_deployment() {
        discovered.push("pods");
    }
    let rules = json!([
        {"apiGroups": [""], "resources": discovered, "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes/metrics"], "verbs": ["get"]},
        {"nonResourceURLs": ["/metrics"], "verbs": ["get"]},
    ]);
    json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": ACCOUNT, "namespace": namespace}},
        {"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules},
        {
            "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": {"name": name},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": namespace}],
        },
    ]})
}

/// Returns the documents for a Prometheus that runs in `namespace`.
pub fn monitoring(cluster: &Cluster, namespace: &Name) -> Monitoring {
    let mut jobs = scrape::direct_jobs();
    jobs.extend(scrape::agent_jobs(cluster));
    if cluster.spec.network.dns_is_deployment() {
        jobs.push(scrape::dns_pods_job());
    }
    let config = json!({
        "global": {"scrape_interval": "30s", "evaluation_interval": "30s"},
        "rule_files": [RULES_FILE],
        "scrape_configs": jobs,
    });
    Monitoring { config, rules: alerts::rules(), rbac: rbac(cluster, namespace), chart_values: chart::values(cluster) }
}

//! Builds the role of the built-in pod network, and its DaemonSet.

use kubestead_spec::cluster::{Plugin, RunAs};
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::BuiltImage;
use serde_json::{Value, json};

use super::object;
use super::rbac::account;
use crate::{Desired, Observed};

pub(super) const ROLE: &str = "kubestead:network";
/// The name of the DaemonSet, and of its service account.
pub(super) const PODS: &str = "kubestead-network";

/// Returns the DaemonSet, which has no settings of its own. Each pod uses its node's settings, so that they change with
/// that node's generation.
fn daemon_set() -> Value {
    let probe = |path: &str| json!({"httpGet": {"host": "127.0.0.1", "port": port::NETWORK_HTTP, "path": path}, "periodSeconds": 5, "timeoutSeconds": 5});
    let labels = json!({"app.kubernetes.io/name": PODS});
    let container = json!({
        "name": "network",
        "image": BuiltImage::Network.name(),
        "imagePullPolicy": "Never",
        // The pod reaches the API through its node's API balancer, which works without kube-proxy.
        "env": [
            {"name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1"},
            {"name": "KUBERNETES_SERVICE_PORT", "value": port::API_BALANCER.to_string()},
        ],
        "ports": [{"name": "metrics", "containerPort": port::NETWORK_HTTP}],
        "readinessProbe": probe("/healthz"),
        "livenessProbe": probe("/livez"),
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN"]},
            "readOnlyRootFilesystem": true,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [
            {"name": "shared", "mountPath": layout::NETWORK_RUN},
            {"name": "records", "mountPath": layout::CNI_RESULTS, "readOnly": true},
        ],
    });
    let pod = json!({
        "serviceAccountName": PODS,
        "hostNetwork": true,
        "priorityClassName": "system-node-critical",
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": [
            {"name": "shared", "hostPath": {"path": layout::NETWORK_RUN, "type": "Directory"}},
            {"name": "records", "hostPath": {"path": layout::CNI_RESULTS, "type": "DirectoryOrCreate"}},
        ],
    });
    let content = json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}});
    object("DaemonSet", Some("kube-system"), PODS, content)
}

pub(super) fn objects(desired: &Desired, observed: &Observed) -> Vec<Value> {
    let network = &desired.cluster.spec.network;
    if network.plugin != Plugin::Builtin {
        return Vec::new();
    }
    let rules = json!({"rules": [
        {"apiGroups": [""], "resources": ["namespaces", "pods"], "verbs": ["list", "watch"]},
        {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["list", "watch"]},
    ]});
    let mut objects = vec![object("ClusterRole", None, ROLE, rules)];
    // The DaemonSet stays until the agent on every node has taken over the network again.
    let running = observed.specs().filter_map(|spec| spec.network).map(|network| network.run_as);
    if running.chain([network.run_as]).any(|run_as| run_as == RunAs::DaemonSet) {
        objects.extend(account(PODS, ROLE).into_iter().chain([daemon_set()]));
    }
    objects
}

//! Access rules, and the cluster's record of its file.

use kubestead_pki::{ADMIN_GROUP, AGENT_GROUP, KUBELET_CALLER, PROXY_GROUP, Secrets};
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::lock::Lock;
use kubestead_spec::pool::TOKEN_GROUP;
use serde_json::{Value, json};

use super::{APPLIED, RBAC, members, object, role};
use crate::Desired;
use crate::admission::Kind;

const LOCK: &str = "cluster.lock";
const SEAL: &str = "cluster.lock.seal";

fn bind(name: &str, role: &str, subject: Value) -> Value {
    let content = json!({"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}, "subjects": [subject]});
    object("ClusterRoleBinding", None, name, content)
}

pub(super) fn binding(name: &str, role: &str, kind: &str, subject: &str) -> Value {
    bind(name, role, json!({"apiGroup": RBAC, "kind": kind, "name": subject}))
}

/// A service account in kube-system, and the binding that gives it a role everywhere.
pub(super) fn account(name: &str, role: &str) -> [Value; 2] {
    let subject = json!({"kind": "ServiceAccount", "name": name, "namespace": "kube-system"});
    [object("ServiceAccount", Some("kube-system"), name, json!({})), bind(name, role, subject)]
}

/// What the control plane's agents need to approve requests, and to keep what follows from the roster.
fn agents() -> Vec<Value> {
    let (certificates, apply) = (["certificates.k8s.io"], ["get", "create", "patch"]);
    let ban = ["validatingadmissionpolicies", "validatingadmissionpolicybindings"];
    let rules = json!({"rules": [
        {"apiGroups": certificates, "resources": ["certificatesigningrequests"], "verbs": ["get", "watch"]},
        {"apiGroups": certificates, "resources": ["certificatesigningrequests/approval"], "verbs": ["update"]},
        {"apiGroups": certificates, "resources": ["signers"], "resourceNames": Kind::ALL.map(Kind::signer), "verbs": ["approve"]},
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "watch", "create", "patch", "delete"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
        {"apiGroups": [""], "resources": ["services"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["services/status"], "verbs": ["patch"]},
        {"apiGroups": ["admissionregistration.k8s.io"], "resources": ban, "resourceNames": [members::BAN], "verbs": apply},
    ]});
    let within = |namespace, group: &str, resource: &str| {
        role(
            namespace,
            AGENT_GROUP,
            json!([{"apiGroups": [group], "resources": [resource], "verbs": apply}]),
            &[AGENT_GROUP],
        )
    };
    let everywhere =
        [object("ClusterRole", None, AGENT_GROUP, rules), binding(AGENT_GROUP, AGENT_GROUP, "Group", AGENT_GROUP)];
    [everywhere, within(NAMESPACE, "", "configmaps"), within("kube-system", "discovery.k8s.io", "endpointslices")]
        .concat()
}

/// The lock in the cluster's record, for a driver on a node. Whoever may only edit ConfigMaps must not choose its binaries.
pub fn sealed_lock(applied: &Value, secrets: &Secrets) -> Option<Lock> {
    let text = applied["data"][LOCK].as_str().filter(|text| applied["data"][SEAL] == secrets.seal(text))?;
    Lock::parse("", text.as_bytes()).ok()
}

pub(super) fn objects(desired: &Desired) -> Vec<Value> {
    let cluster = &desired.cluster;
    // Zones enter and leave the lock at the end of a plan, and the other two say only how a folder stands.
    let lock = Lock { zones: Vec::new(), founded: None, revision: None, ..desired.lock.clone() }.to_yaml();
    let mut applied = json!({"data": {APPLIED.1: json!(cluster).to_string(), LOCK: lock}});
    if let Some(secrets) = desired.secrets.as_ref().filter(|_| cluster.spec.operator.enabled || cluster.is_pulled()) {
        applied["data"][SEAL] = secrets.seal(&lock).into();
    }
    let objects = vec![
        object("Namespace", None, NAMESPACE, json!({})),
        binding(
            "kubestead:admins",
            "cluster-admin",
            "Group",
            &desired.secrets.as_ref().map_or(ADMIN_GROUP.into(), Secrets::admin_group),
        ),
        binding("kubestead:kubelet-caller", "system:kubelet-api-admin", "User", KUBELET_CALLER),
        binding("kubestead:proxies", "system:node-proxier", "Group", PROXY_GROUP),
        // It lets a token ask. Nothing but an agent's verdict approves.
        binding("kubestead:pool-tokens", "system:node-bootstrapper", "Group", TOKEN_GROUP),
        object("ConfigMap", Some(NAMESPACE), "applied", applied),
    ];
    [objects, agents()].concat()
}

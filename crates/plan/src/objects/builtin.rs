//! Access rules, the `kube-dns` Service, and the cluster's record of its file.

use kubestead_pki::{ADMIN_GROUP, AGENT_GROUP, DNS_GROUP, KUBELET_CALLER, PROXY_GROUP, Secrets};
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::pool::TOKEN_GROUP;
use serde_json::{Value, json};

use super::{APPLIED, RBAC, members, object, role};
use crate::Desired;
use crate::admission::Kind;

fn binding(name: &str, role: &str, kind: &str, subject: &str) -> Value {
    let content = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": RBAC, "kind": kind, "name": subject}],
    });
    object("ClusterRoleBinding", None, name, content)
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

pub(super) fn objects(desired: &Desired) -> Vec<Value> {
    let watch = ["list", "watch"];
    let dns_rules = json!({"rules": [
        {"apiGroups": [""], "resources": ["endpoints", "namespaces", "services"], "verbs": watch},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": watch},
    ]});
    let service = json!({
        "metadata": {"labels": {"k8s-app": "kube-dns"}},
        "spec": {"clusterIP": desired.cluster.spec.network.dns_service(), "internalTrafficPolicy": "Local", "ports": members::dns_ports()},
    });
    let applied =
        json!({"data": {APPLIED.1: json!(desired.cluster).to_string(), "cluster.lock": desired.lock.to_yaml()}});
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
        binding("kubestead:dns", "kubestead:dns", "Group", DNS_GROUP),
        // It lets a token ask. Nothing but an agent's verdict approves.
        binding("kubestead:pool-tokens", "system:node-bootstrapper", "Group", TOKEN_GROUP),
        object("ClusterRole", None, "kubestead:dns", dns_rules),
        object("Service", Some("kube-system"), "kube-dns", service),
        object("ConfigMap", Some(NAMESPACE), "applied", applied),
    ];
    [objects, agents()].concat()
}

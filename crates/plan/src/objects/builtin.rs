//! Access rules, the `kube-dns` Service, and the cluster's record of itself.

use std::collections::BTreeMap;

use kubestead_pki::{ADMIN_GROUP, DNS_GROUP, KUBELET_CALLER, PROXY_GROUP};
use kubestead_spec::Name;
use kubestead_spec::layout::port;
use kubestead_spec::roster::{Member, Roster};
use serde_json::{Map, Value, json};

use super::{NAMESPACE, object};
use crate::Desired;

const RBAC: &str = "rbac.authorization.k8s.io";

fn binding(name: &str, role: &str, kind: &str, subject: &str) -> Value {
    let content = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": RBAC, "kind": kind, "name": subject}],
    });
    object("ClusterRoleBinding", None, name, content)
}

pub(super) fn objects(desired: &Desired, roster: &Roster) -> Vec<Value> {
    let watch = ["list", "watch"];
    let dns_rules = json!({"rules": [
        {"apiGroups": [""], "resources": ["endpoints", "namespaces", "services"], "verbs": watch},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": watch},
    ]});
    let ports = json!([
        {"name": "dns", "port": port::DNS, "protocol": "UDP"},
        {"name": "dns-tcp", "port": port::DNS, "protocol": "TCP"},
    ]);
    let service = json!({
        "metadata": {"labels": {"k8s-app": "kube-dns"}},
        "spec": {"clusterIP": desired.cluster.spec.network.dns_service(), "internalTrafficPolicy": "Local", "ports": ports},
    });
    let applied =
        json!({"data": {"cluster.json": json!(desired.cluster).to_string(), "cluster.lock": desired.lock.to_yaml()}});
    let mut objects = vec![
        object("Namespace", None, NAMESPACE, json!({})),
        binding("kubestead:admins", "cluster-admin", "Group", ADMIN_GROUP),
        binding("kubestead:kubelet-caller", "system:kubelet-api-admin", "User", KUBELET_CALLER),
        binding("kubestead:proxies", "system:node-proxier", "Group", PROXY_GROUP),
        binding("kubestead:dns", "kubestead:dns", "Group", DNS_GROUP),
        object("ClusterRole", None, "kubestead:dns", dns_rules),
        object("Service", Some("kube-system"), "kube-dns", service),
        object("ConfigMap", Some(NAMESPACE), "applied", applied),
    ];
    for (number, members) in pages(roster) {
        let endpoint = |(name, member): &(&Name, &Member)| json!({"addresses": [member.address], "nodeName": name, "conditions": {"ready": true}});
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "kube-dns", "endpointslice.kubernetes.io/managed-by": "kubestead.dev"}},
            "addressType": "IPv4",
            "endpoints": members.iter().map(endpoint).collect::<Vec<_>>(),
            "ports": ports,
        });
        objects.push(object("EndpointSlice", Some("kube-system"), &format!("kube-dns-{number}"), slice));
        let data: Map<String, Value> =
            members.iter().map(|(name, member)| (name.to_string(), json!(member).to_string().into())).collect();
        objects.push(object("ConfigMap", Some(NAMESPACE), &format!("roster-{number}"), json!({"data": data})));
    }
    objects
}

/// Up to 256 members to a page, by their pod ranges, so that objects stay small and a member stays on its page.
fn pages(roster: &Roster) -> BTreeMap<u32, Vec<(&Name, &Member)>> {
    let mut pages = BTreeMap::<_, Vec<_>>::new();
    for (name, member) in &roster.members {
        let offset = u32::from(member.pod_range.nth(0)).wrapping_sub(roster.pod_cidr.nth(0).into());
        pages.entry(offset >> 16).or_default().push((name, member));
    }
    pages
}

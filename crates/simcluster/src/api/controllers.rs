//! What kubelets and the controller manager write to the API.

use kubestead_pki::PROXY_USER;
use kubestead_spec::Name;
use kubestead_spec::node::{Authority, NodeSpec};
use serde_json::json;

use super::{BINDINGS, Key, NAMESPACES, NODES, Store};

const CONFIG_MAPS: &str = "/api/v1/configmaps";
const LEASES: &str = "/apis/coordination.k8s.io/v1/leases";
const SERVICE_ACCOUNTS: &str = "/api/v1/serviceaccounts";

/// Creates a kubelet's Node unless it exists. A kubelet does so only when it starts.
pub(crate) fn register_node(store: &mut Store, node: &Name) {
    let labels = json!({"kubernetes.io/hostname": node});
    let patch = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"labels": labels}});
    store.patch(&Key::new(NODES, "", node.as_str()), patch);
}

/// Marks a Node as Ready, with the version of its kubelet.
pub(crate) fn report_node_status(store: &mut Store, spec: &NodeSpec) {
    let key = Key::new(NODES, "", spec.name.as_str());
    let version = format!("v{}", spec.kubernetes);
    if store.get(&key).is_some_and(|node| node["status"]["nodeInfo"]["kubeletVersion"] != version) {
        let ready = json!({"type": "Ready", "status": "True"});
        store.patch(&key, json!({"status": {"conditions": [ready], "nodeInfo": {"kubeletVersion": version}}}));
    }
}

/// Returns whether a node's kube-proxy has been given its role.
pub(crate) fn has_proxy_role(store: &Store, node: &Name) -> bool {
    let user = format!("{PROXY_USER}{node}");
    let mut subjects = store.list(BINDINGS).filter_map(|binding| binding["subjects"].as_array()).flatten();
    subjects.any(|subject| subject["name"] == user)
}

/// Does one round of the work of the controller manager that runs with this spec: it renews its lease, and gives each
/// namespace its service account and the bundle of authorities.
pub(crate) fn run_controller_manager(store: &mut Store, spec: &NodeSpec) {
    let renewed = format!("{:.6}", jiff::Timestamp::now());
    let lease = json!({"spec": {"holderIdentity": spec.name, "renewTime": renewed}});
    store.put(&Key::new(LEASES, "kube-system", "kube-controller-manager"), lease);

    let authorities = spec.file(&Authority::Kubernetes.trust_path()).unwrap();
    let namespaces: Vec<Key> = store.list(NAMESPACES).map(|namespace| Key::of(NAMESPACES, namespace)).collect();
    for namespace in namespaces {
        let bundle = Key::new(CONFIG_MAPS, &namespace.name, "kube-root-ca.crt");
        if store.get(&bundle).is_none_or(|bundle| bundle["data"]["ca.crt"] != authorities) {
            store.put(&bundle, json!({"data": {"ca.crt": authorities}}));
            store.put(&Key::new(SERVICE_ACCOUNTS, &namespace.name, "default"), json!({}));
        }
    }
}

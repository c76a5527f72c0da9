//! Sets and lifts cordons. The API records which field manager has set a cordon, so we can recognize ours without a
//! mark of our own.

use kubestead_k8s::Node;
use serde_json::{Value, json};

const MANAGER: &str = "kubestead-drain";

pub fn is_set(node: &Node) -> bool {
    node.spec.unschedulable
}

pub fn is_ours(node: &Node) -> bool {
    let managers = node.metadata.managers_of(&["spec", "unschedulable"]);
    is_set(node) && !managers.is_empty() && managers.iter().all(|manager| *manager == MANAGER)
}

/// Returns the request that cordons an uncordoned Node or lifts a cordon of ours, or `None` if none is needed. The
/// request fails if the Node has changed since it was read.
pub fn request(node: &Node, set: bool) -> Option<(&'static str, String, &'static str, Value)> {
    let path = format!("/api/v1/nodes/{}?fieldManager={MANAGER}", node.metadata.name);
    let version = &node.metadata.resource_version;
    let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"unschedulable": set.then_some(true)}});
    let needed = if set { !is_set(node) } else { is_ours(node) };
    needed.then_some(("PATCH", path, "application/merge-patch+json", patch))
}

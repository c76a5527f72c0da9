//! Sets and lifts cordons. The API records which field manager has set a cordon, so we can recognize ours without a
//! mark of our own.

use serde_json::{Value, json};

const MANAGER: &str = "kubestead-drain";

pub fn is_set(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true
}

pub fn is_ours(node: &Value) -> bool {
    let entries = node["metadata"]["managedFields"].as_array().into_iter().flatten();
    let mut owners = entries.filter(|entry| entry["fieldsV1"]["f:spec"]["f:unschedulable"].is_object()).peekable();
    is_set(node) && owners.peek().is_some() && owners.all(|entry| entry["manager"] == MANAGER)
}

/// Returns the request that cordons an uncordoned Node or lifts a cordon of ours, or `None` if none is needed. The
/// request fails if the Node has changed since it was read.
pub fn request(node: &Value, set: bool) -> Option<(&'static str, String, &'static str, Value)> {
    let path = format!("/api/v1/nodes/{}?fieldManager={MANAGER}", node["metadata"]["name"].as_str()?);
    let version = &node["metadata"]["resourceVersion"];
    let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"unschedulable": set.then_some(true)}});
    let needed = if set { !is_set(node) } else { is_ours(node) };
    needed.then_some(("PATCH", path, "application/merge-patch+json", patch))
}

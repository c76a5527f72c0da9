//! Kubernetes objects that the models and the real clusters share.

use serde_json::{Value, json};

/// The image that test pods run. The harness builds it from busybox.
pub const IMAGE: &str = "localhost/busybox:1";

/// Returns a pod that runs a shell script. If `node` is `None`, the scheduler picks the node.
pub fn pod(name: &str, node: Option<&str>, script: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [
            {"name": "main", "image": IMAGE, "imagePullPolicy": "Never", "command": ["busybox", "sh", "-c", script]},
        ]},
    })
}

/// Applies a JSON merge patch to `target`. A null in the patch removes the key.
pub fn merge(target: &mut Value, patch: Value) {
    let (Some(map), Value::Object(patch)) = (target.as_object_mut(), &patch) else { return *target = patch };
    for (key, value) in patch {
        match value {
            Value::Null => drop(map.remove(key)),
            value => merge(map.entry(key).or_insert(Value::Null), value.clone()),
        }
    }
}

//! Changes to the JSON of an object of any kind. They keep every other field, and the order of the keys.

use serde_json::Value;

pub fn set_kind(object: &mut Value, api_version: &str, kind: &str) {
    object["apiVersion"] = api_version.into();
    object["kind"] = kind.into();
}

pub fn set_name(object: &mut Value, name: &str) {
    object["metadata"]["name"] = name.into();
}

/// Sets the object's namespace. An empty namespace removes the field, as a cluster-scoped object requires.
pub fn set_namespace(object: &mut Value, namespace: &str) {
    if !namespace.is_empty() {
        object["metadata"]["namespace"] = namespace.into();
    } else if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.shift_remove("namespace");
    }
}

/// Makes a write of this object fail unless the object in the cluster has this UID.
pub fn require_uid(object: &mut Value, uid: Option<&str>) {
    object["metadata"]["uid"] = uid.into();
}

/// Makes a write of this object fail unless the object in the cluster has this `resourceVersion`.
pub fn require_version(object: &mut Value, resource_version: Option<&str>) {
    object["metadata"]["resourceVersion"] = resource_version.into();
}

/// Sets a label. In a merge patch, a null removes the label.
pub fn set_label(object: &mut Value, key: &str, value: impl Into<Value>) {
    object["metadata"]["labels"][key] = value.into();
}

pub fn set_annotation(object: &mut Value, key: &str, value: impl Into<Value>) {
    object["metadata"]["annotations"][key] = value.into();
}

pub fn remove_annotation(object: &mut Value, key: &str) {
    if let Some(annotations) = object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
        annotations.shift_remove(key);
    }
}

/// Sets one entry in the `data` of a ConfigMap or a Secret. A Secret's value must be in base64 already.
pub fn set_data(object: &mut Value, key: &str, value: impl Into<Value>) {
    object["data"][key] = value.into();
}

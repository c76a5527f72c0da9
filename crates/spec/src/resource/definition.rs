//! The CustomResourceDefinition. Its structural schema is made from the types of the cluster file.

use serde_json::{Map, Value, json};

use super::{DEFINITION, SWITCHES};
use crate::cluster::Spec;
use crate::{Digest, Name};

/// Returns a schema that accepts any value. A structural schema cannot give a field several types, so such a field gets
/// none.
fn anything() -> Value {
    json!({"x-kubernetes-preserve-unknown-fields": true})
}

fn list(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().collect(),
        Value::Null => Vec::new(),
        single => vec![single],
    }
}

/// Merges alternatives into one schema. Strings become one `enum`, and objects of one key each become one object that
/// takes exactly one key.
fn one_of(mut choices: Vec<Value>) -> Value {
    if choices.len() == 1 {
        return choices.remove(0);
    }
    if choices.iter().all(|choice| choice["enum"].is_array()) {
        return json!({"type": "string", "enum": choices.iter().flat_map(|choice| list(&choice["enum"])).collect::<Vec<_>>()});
    }
    let blocks: Option<Vec<&Map<String, Value>>> =
        choices.iter().map(|choice| choice["properties"].as_object()).collect();
    blocks.map_or_else(anything, |blocks| {
        let properties: Map<String, Value> =
            blocks.into_iter().flatten().map(|(name, field)| (name.clone(), field.clone())).collect();
        json!({"type": "object", "properties": properties, "minProperties": 1, "maxProperties": 1})
    })
}

fn plain(schema: &Value) -> Value {
    let types: Vec<&Value> = list(&schema["type"]).into_iter().filter(|kind| *kind != "null").collect();
    let [kind] = types[..] else { return anything() };
    let mut out = json!({"type": kind});
    for key in ["required", "enum", "pattern", "maxLength", "minimum", "maximum"] {
        if let Some(value) = schema.get(key) {
            out[key] = value.clone();
        }
    }
    if let Some(word) = schema.get("const") {
        out["enum"] = json!([word]);
    }
    if let Some(item) = schema.get("items") {
        out["items"] = structural(item);
    }
    let values = schema["patternProperties"].as_object().and_then(|patterns| patterns.values().next());
    match (schema["properties"].as_object(), values.unwrap_or(&schema["additionalProperties"])) {
        (Some(fields), _) => out["properties"] = fields.iter().map(|(name, field)| (name, structural(field))).collect(),
        (None, Value::Bool(true)) => out["x-kubernetes-preserve-unknown-fields"] = true.into(),
        (None, value @ Value::Object(_)) => out["additionalProperties"] = structural(value),
        _ => {}
    }
    out
}

fn structural(schema: &Value) -> Value {
    let mut out = match ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].as_array()) {
        Some(choices) => one_of(choices.iter().filter(|choice| choice["type"] != "null").map(structural).collect()),
        None => plain(schema),
    };
    if let Some(text) = schema.get("description") {
        out["description"] = text.clone();
    }
    out
}

fn spec() -> Value {
    let settings = schemars::generate::SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut spec = structural(&settings.into_generator().into_root_schema_for::<Spec>().to_value());
    for pointer in SWITCHES {
        if let Some(switch) = spec.pointer_mut(&pointer.replace('/', "/properties/")) {
            *switch = json!({"description": switch["description"], "x-kubernetes-preserve-unknown-fields": true});
        }
    }
    spec
}

fn status() -> Value {
    let text = json!({"type": "string"});
    let number = json!({"type": "integer"});
    let said = |description: &str| json!({"type": "string", "description": description});
    let of = |item: Value| json!({"type": "array", "items": item});
    let step =
        json!({"type": "object", "properties": {"action": text, "target": text, "reason": text, "disruption": text}});
    let condition = json!({"type": "object", "required": ["type", "status"], "properties": {
        "type": text, "status": text, "reason": text, "message": text, "lastTransitionTime": text, "observedGeneration": number,
    }});
    json!({"type": "object", "default": {"observedGeneration": -1}, "properties": {
        "observedGeneration": number,
        "conditions": of(condition),
        "leader": said("The control-plane node that runs the operator."),
        "version": said("That of the oldest kubelet."),
        "nodes": said("How many are healthy, of how many."),
        "plan": {"type": "object", "description": "The pending steps: their number, and the first hundred.", "properties": {
            "id": said("To approve them, put this into the annotation kubestead.dev/approve."), "count": number, "steps": of(step),
        }},
        "approved": {"type": "object", "description": "What a new leader may go on with.", "properties": {"edition": text, "steps": of(text.clone())}},
        "spent": said("The last approval whose plan has been run."),
        "givenUp": said("The edition of this resource that a node has rolled back."),
    }})
}

/// Returns the CustomResourceDefinition, which accepts only a resource with the cluster's own name. The API server
/// rewrites a schema, so an annotation holds the hash of the original.
pub fn definition(cluster: &Name) -> Value {
    let column = |name: &str, kind: &str, path: &str, priority: u8| json!({"name": name, "type": kind, "jsonPath": path, "priority": priority});
    let ready = |field: &str| format!(r#".status.conditions[?(@.type=="Ready")].{field}"#);
    let columns = [
        column("Ready", "string", &ready("status"), 0),
        column("State", "string", &ready("reason"), 0),
        column("Version", "string", ".status.version", 0),
        column("Nodes", "string", ".status.nodes", 0),
        column("Steps", "integer", ".status.plan.count", 0),
        column("Leader", "string", ".status.leader", 0),
        column("Age", "date", ".metadata.creationTimestamp", 0),
        column("Plan", "string", ".status.plan.id", 1),
        column("Message", "string", &ready("message"), 1),
    ];
    let schema = json!({
        "type": "object",
        "description": "This cluster, as its cluster file describes it.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}, "spec": spec(), "status": status(),
        },
        "x-kubernetes-validations": [{"rule": format!("self.metadata.name == {}", json!(cluster)), "message": format!("this cluster is named {cluster}")}],
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": DEFINITION, "annotations": {"kubestead.dev/schema": Digest::of(json!([schema, columns]).to_string().as_bytes())}},
        "spec": {
            "group": "kubestead.dev",
            "scope": "Cluster",
            "names": {"kind": "Cluster", "singular": "cluster", "plural": "clusters"},
            "versions": [{
                "name": "v1", "served": true, "storage": true, "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": schema}, "additionalPrinterColumns": columns,
            }],
        },
    })
}

//! What differs between two specs of a node, and what that restarts.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_render::render;
use kubestead_spec::Digest;
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{Component, File, NodeSpec};
use serde_json::Value;

use crate::Change;

fn flatten(path: String, value: &Value, out: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(map) => {
            let prefix = if path.is_empty() { path } else { path + "." };
            map.iter().for_each(|(key, value)| flatten(format!("{prefix}{key}"), value, out));
        }
        Value::Null => {}
        // People put tokens into such commands.
        Value::Array(items) if items.is_empty() || path == "host.prepare" => {
            let hash = |item: &Value| format!("text {}", Digest::of(item.to_string().as_bytes()).short());
            out.extend((1..).zip(items).map(|(number, item)| (format!("{path}.{number}"), hash(item))));
        }
        Value::String(text) => drop(out.insert(path, text.clone())),
        other => drop(out.insert(path, other.to_string())),
    }
}

/// A redacted spec as one line for each setting.
fn settings(spec: &NodeSpec) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    flatten(String::new(), &serde_json::json!(spec.components), &mut settings);
    flatten(
        String::new(),
        &serde_json::json!({
            "address": spec.address, "kubernetes": spec.kubernetes, "certificates": spec.certificates, "network": spec.network,
            "host": spec.host,
        }),
        &mut settings,
    );
    for (name, binary) in &spec.binaries {
        settings.insert(format!("binary {name}"), format!("{} ({})", binary.version, binary.file.sha256.short()));
    }
    for (path, file) in &spec.files {
        let kind = if matches!(file, File::Secret(_)) { "secret" } else { "content" };
        settings.insert(format!("file {path}"), format!("{kind} {}", Digest::of(file.content().as_bytes()).short()));
    }
    settings
}

pub(crate) fn between(old: &BTreeMap<String, String>, new: &BTreeMap<String, String>) -> Vec<Change> {
    let names: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    let change =
        |name: &String| Change { setting: name.clone(), old: old.get(name).cloned(), new: new.get(name).cloned() };
    names.into_iter().filter(|name| old.get(*name) != new.get(*name)).map(change).collect()
}

/// Both specs must be redacted.
pub(crate) fn changes(old: &NodeSpec, new: &NodeSpec) -> Vec<Change> {
    let mut changes = between(&settings(old), &settings(new));
    // Even a hash would let a reader of the plan try passwords.
    for change in changes.iter_mut().filter(|change| change.setting.ends_with(".login.password")) {
        change.old = change.old.take().map(|_| "a secret".into());
        change.new = change.new.take().map(|_| "a new secret".into());
    }
    changes
}

/// The running components that the node will restart, by the same rendering that it uses itself.
pub(crate) fn restarts(old: &NodeSpec, new: &NodeSpec, facts: &Facts) -> Vec<Component> {
    let agent = |spec: &NodeSpec| spec.binary(Component::Agent.binary()).map(|binary| binary.file);
    let (Ok(before), Ok(after)) = (render(old, facts), render(new, facts)) else { return Component::ALL.into() };
    let changed = before
        .units
        .iter()
        .filter(|(component, unit)| after.units.get(component).is_none_or(|new| new.fingerprint != unit.fingerprint));
    (agent(old) != agent(new))
        .then_some(Component::Agent)
        .into_iter()
        .chain(changed.map(|(component, _)| *component))
        .collect()
}

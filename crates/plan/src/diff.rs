//! What differs between two specs of a node, and what that restarts.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_render::{Rendered, render};
use kubestead_spec::cluster::tuning_field;
use kubestead_spec::facts::Facts;
use kubestead_spec::node::settings::{self as table, Setting};
use kubestead_spec::node::{Component, File, NodeSpec};
use kubestead_spec::{Digest, layout};
use serde_json::Value;

use crate::{Change, Class};

pub(crate) fn flatten(path: String, value: &Value, out: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(map) => {
            let prefix = if path.is_empty() { path } else { path + "." };
            map.iter().for_each(|(key, value)| flatten(format!("{prefix}{key}"), value, out));
        }
        Value::Null => {}
        Value::Array(keys) if path == "host.sshKeys" => {
            out.extend(
                keys.iter()
                    .filter_map(Value::as_str)
                    .map(|key| (format!("{path} ...{}", &key[key.len().saturating_sub(12)..]), "opens root".into())),
            );
        }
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
pub(crate) fn settings(spec: &NodeSpec) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    flatten(String::new(), &serde_json::json!(spec.components), &mut settings);
    flatten(
        String::new(),
        &serde_json::json!({
            "address": spec.address, "kubernetes": spec.kubernetes, "certificates": spec.certificates, "network": spec.network,
            "host": spec.host,
            "firewall": spec.firewall,
            "backup": spec.backup,
            "builtImages": spec.built_images,
        }),
        &mut settings,
    );
    let signers = spec.keys.iter().flat_map(|keys| &keys.signers).map(|key| Digest::of(key.0.as_bytes()).short());
    settings.insert("signing keys".into(), signers.collect::<Vec<_>>().join(", "));
    settings
        .entry("backup.s3.trust".into())
        .and_modify(|pem| *pem = format!("content {}", Digest::of(pem.as_bytes()).short()));
    for (name, binary) in &spec.binaries {
        settings.insert(format!("binary {name}"), format!("{} ({})", binary.version, binary.file.sha256.short()));
    }
    for (path, file) in &spec.files {
        let kind = if matches!(file, File::Secret(_)) { "secret" } else { "content" };
        settings.insert(format!("file {path}"), format!("{kind} {}", Digest::of(file.content().as_bytes()).short()));
    }
    settings
}

pub fn between(old: &BTreeMap<String, String>, new: &BTreeMap<String, String>) -> Vec<Change> {
    let names: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    let change = |name: &String| Change::live(name.clone(), old.get(name).cloned(), new.get(name).cloned());
    names.into_iter().filter(|name| old.get(*name) != new.get(*name)).map(change).collect()
}

/// Finds the row of the table for a line of [`settings`], whether that names a flag or a field.
pub(crate) fn row_of(setting: &str) -> Option<(Component, &'static Setting)> {
    let (block, rest) = setting.split_once('.')?;
    let component = Component::ALL.into_iter().find(|component| tuning_field(*component) == block)?;
    let row = match rest.split_once('.')? {
        ("flags", name) => table::by_flag(component, name),
        ("config", path) => table::by_field(component, path),
        _ => None,
    };
    Some((component, row?))
}

fn owners(setting: &str) -> &'static [Component] {
    use Component::*;
    if row_of(setting).is_some_and(|(_, row)| row.class == table::Class::Live) {
        return &[];
    }
    let (head, rest) = setting.split_once(['.', ' ']).unwrap_or((setting, ""));
    match (head, rest.split('.').next().unwrap_or_default()) {
        ("apiServer", _) => &[ApiServer],
        ("controllerManager", _) => &[ControllerManager],
        ("scheduler", _) => &[Scheduler],
        ("etcd", _) => &[Etcd],
        ("kubelet" | "kubernetes", _) | ("certificates", "lifetime") | ("host", "swapOff") => &[Kubelet],
        ("kubeProxy", _) => &[KubeProxy],
        ("containerd", "registries") if !rest.contains(".login.") => &[],
        ("containerd" | "crio", _) | ("host", "proxy") => &[Containerd, Crio],
        ("coredns", _) | ("host", "resolvers") => &[CoreDns],
        ("address", _) => &Component::ALL,
        _ => &[],
    }
}

/// Returns the kubelet's configuration file as the node writes it, with what the host's facts fill in.
pub(crate) fn kubelet_config(rendered: &Rendered) -> Value {
    let file = rendered.files.get(&format!("{}/{}.json", layout::CONFIG, Component::Kubelet));
    file.and_then(|file| serde_json::from_str(file.content()).ok()).unwrap_or_default()
}

/// Writes the value of a field as its flag would have it.
fn as_flag(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_flag).collect::<Vec<_>>().join(","),
        Value::Object(block) => {
            block.iter().map(|(key, value)| format!("{key}={}", as_flag(value))).collect::<Vec<_>>().join(",")
        }
        other => other.to_string(),
    }
}

/// One side of a comparison: a spec, and the files and units that a node makes of it.
struct Side<'a> {
    spec: &'a NodeSpec,
    rendered: Option<Rendered>,
}

impl Side<'_> {
    /// Returns the value that the kubelet runs with: that of the flag, or else that of the field.
    fn kubelet_value(&self, row: &Setting) -> Option<String> {
        let kubelet = &self.spec.components.kubelet.as_ref()?.process;
        if let Some(given) = row.flag.and_then(|flag| kubelet.flags.get(flag)) {
            return Some(given.joined());
        }
        let config = self.rendered.as_ref().map_or_else(|| kubelet.config.clone(), kubelet_config);
        config.get(row.field?).map(as_flag)
    }
}

/// Whether running pods must leave before a setting goes from one value to another.
fn disturbs_pods(class: table::Class, old: Option<&str>, new: Option<&str>) -> bool {
    match class {
        table::Class::Live | table::Class::Restart | table::Class::RestartAndKeep => false,
        table::Class::Drain => old != new,
        table::Class::DrainIfLower { unset } => {
            // The last value of a flag counts, and the kubelet takes 0 for not set.
            let number = |value: Option<&str>| value?.rsplit(',').next()?.parse::<u32>().ok().filter(|own| *own > 0);
            number(new).unwrap_or(unset) < number(old).unwrap_or(unset)
        }
        table::Class::DrainIfShorter => {
            let kept: Vec<&str> = new.unwrap_or_default().split(',').collect();
            old.unwrap_or_default().split(',').any(|item| !item.is_empty() && !kept.contains(&item))
        }
    }
}

fn needs_a_drain(change: &Change, old: &Side<'_>, new: &Side<'_>) -> bool {
    match (change.setting.as_str(), row_of(&change.setting)) {
        // A value may only move between a flag and its field, or be hidden by the flag.
        (_, Some((Component::Kubelet, row))) => {
            disturbs_pods(row.class, old.kubelet_value(row).as_deref(), new.kubelet_value(row).as_deref())
        }
        (_, Some((_, row))) => disturbs_pods(row.class, change.old.as_deref(), change.new.as_deref()),
        ("host.volume.path", None) => change.old.is_some(),
        ("kubernetes" | "binary kubelet", None) => old.spec.kubernetes.minor != new.spec.kubernetes.minor,
        _ => false,
    }
}

/// Each setting that differs, and the running components that the node will restart, by the same rendering that it
/// uses itself. Both specs must be redacted.
pub(crate) fn compare(old: &NodeSpec, new: &NodeSpec, facts: &Facts) -> (Vec<Change>, Vec<Component>) {
    let [before, after] = [old, new].map(|spec| Side { spec, rendered: render(spec, facts).ok() });
    let (restarts, read) = restarts(&before, &after);
    let mut changes = between(&settings(old), &settings(new));
    for change in &mut changes {
        let restarted = match change.setting.split_once(' ') {
            Some(("binary", name)) => restarts.iter().any(|component| component.binary() == name),
            Some(("file", path)) => read.contains(path),
            _ => owners(&change.setting).iter().any(|owner| restarts.contains(owner)),
        };
        change.class = match restarted {
            _ if needs_a_drain(change, &before, &after) => Class::Drain,
            true => Class::Restart,
            false => Class::Live,
        };
        // Even a hash would let a reader of the plan try passwords.
        let is_users = |value: &Option<String>| {
            [layout::FILES, layout::POOLS].iter().any(|folder| change.setting.contains(folder))
                && value.as_ref().is_some_and(|value| value.starts_with("secret"))
        };
        if change.setting.ends_with(".login.password") || is_users(&change.old) || is_users(&change.new) {
            change.old = change.old.take().map(|_| "a secret".into());
            change.new = change.new.take().map(|_| "a new secret".into());
        }
    }
    (changes, restarts)
}

/// With the files that these read when they start.
fn restarts(old: &Side<'_>, new: &Side<'_>) -> (Vec<Component>, BTreeSet<String>) {
    let agent = |spec: &NodeSpec| spec.binary(Component::Agent.binary()).map(|binary| binary.file);
    let (Some(before), Some(after)) = (&old.rendered, &new.rendered) else {
        return (Component::ALL.into(), BTreeSet::new());
    };
    let differs = |component: &Component| {
        after.units.get(component).is_none_or(|new| new.fingerprint != before.units[component].fingerprint)
    };
    let changed: Vec<Component> = before.units.keys().copied().filter(differs).collect();
    let units = before.units.iter().chain(&after.units).filter(|(component, _)| changed.contains(component));
    let read = units.flat_map(|(_, unit)| unit.reads_once.clone()).collect();
    ((agent(old.spec) != agent(new.spec)).then_some(Component::Agent).into_iter().chain(changed).collect(), read)
}

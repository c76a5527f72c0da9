//! Lists every setting in which a node's first generation differs from what kubeadm runs on that node.

use kubestead_render::render;
use kubestead_spec::cluster::tuning_field;
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{Component, NodeSpec};
use serde_json::json;

use super::Host;
use crate::etcd_version::release_of;
use crate::{Change, Class, Machine, Refusal, Setting, Values, changes_between, diff};

/// Returns the facts that a host's agent reports. If there is no agent yet, predicts what it will measure.
pub(super) fn facts(host: &Host, machine: &Machine) -> Facts {
    let survey = machine.survey.as_deref().cloned().unwrap_or_default();
    machine.report().map(|report| report.facts.clone()).unwrap_or(Facts {
        arch: machine.arch,
        cgroup_v2: host.reading.cgroup_v2,
        may_raise_limits: !survey.shared_kernel,
        max_open_files: host.reading.max_open_files,
        shared_kernel: survey.shared_kernel,
        cpus: host.reading.cpus,
        memory_mib: survey.memory_mib.unwrap_or_default(),
        mtu: None,
        resolvers: Vec::new(),
    })
}

fn etcd_binary() -> Option<Setting> {
    Component::Etcd.binary().parse().ok().map(Setting::Binary)
}

/// Returns the settings that kubeadm runs on a host.
fn theirs(host: &Host) -> Values {
    let mut values = Values::new();
    for (component, flags) in &host.flags {
        diff::flatten(&[tuning_field(*component), "flags"], &json!(flags), &mut values);
    }
    diff::flatten(&["kubelet", "config"], &host.config, &mut values);
    for (component, name) in &host.variables {
        // The value is not shown, since a proxy variable may hold a password.
        values.insert(Setting::Other(format!("{} variable {name}", tuning_field(*component))), "set".into());
    }
    values.extend(etcd_binary().zip(host.etcd_version.clone()));
    values
}

/// Returns the settings of a redacted spec that are worth comparing with kubeadm's.
fn ours(spec: &NodeSpec, facts: &Facts) -> Result<Values, Refusal> {
    let rendered = render(spec, facts).map_err(|error| Refusal::new(error.to_string(), "correct the cluster file"))?;
    let mut values = diff::settings(spec);
    values.retain(|setting, _| {
        matches!(
            setting.keys().as_slice(),
            [_, "flags", _]
                | ["host", "sysctls" | "modules" | "packages" | "prepare", ..]
                | ["backup", "schedule"]
                | ["certificates", "lifetime"]
        )
    });
    diff::flatten(&["kubelet", "config"], &diff::kubelet_config(&rendered), &mut values);
    values.insert(Setting::field(&["kubelet", "flags", "hostname-override"]), spec.name.to_string());
    values.insert(Setting::field(&["kubelet", "flags", "node-ip"]), spec.address.to_string());
    let dotted = |version: &str| release_of(version).iter().map(u32::to_string).collect::<Vec<_>>().join(".");
    values.extend(etcd_binary().zip(spec.binary("etcd").map(|etcd| dotted(&etcd.version))));
    if spec.host.swap_off {
        values.insert(Setting::field(&["host", "swapOff"]), "true".into());
    }
    Ok(values)
}

pub(super) fn between(host: &Host, spec: &NodeSpec, facts: &Facts) -> Result<Vec<Change>, Refusal> {
    let mut changes = changes_between(&theirs(host), &ours(&spec.redacted(), facts)?);
    for change in &mut changes {
        if !matches!(change.setting.keys().as_slice(), ["host" | "backup", ..]) {
            change.class = Class::Restart;
        }
    }
    Ok(changes)
}

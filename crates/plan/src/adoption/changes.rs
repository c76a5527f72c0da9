//! Every setting in which a node's first generation differs from what kubeadm runs there.

use std::collections::BTreeMap;

use kubestead_render::render;
use kubestead_spec::cluster::tuning_field;
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{Component, NodeSpec};
use serde_json::json;

use super::Host;
use crate::etcd_version::release_of;
use crate::{Change, Class, Machine, Refusal, diff};

/// As the agent will measure them, where there is none yet.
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

fn theirs(host: &Host) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    for (component, flags) in &host.flags {
        diff::flatten(format!("{}.flags", tuning_field(*component)), &json!(flags), &mut settings);
    }
    diff::flatten("kubelet.config".into(), &host.config, &mut settings);
    // A proxy's may hold a password.
    let variable = |(component, name): &(Component, String)| {
        (format!("{} variable {name}", tuning_field(*component)), "set".into())
    };
    settings.extend(host.variables.iter().map(variable));
    settings.extend(host.etcd_version.clone().map(|version| ("binary etcd".into(), version)));
    settings
}

/// The spec must be redacted.
fn ours(spec: &NodeSpec, facts: &Facts) -> Result<BTreeMap<String, String>, Refusal> {
    let rendered = render(spec, facts).map_err(|error| Refusal::new(error.to_string(), "correct the cluster file"))?;
    let mut settings = diff::settings(spec);
    let shown =
        ["host.sysctls.", "host.modules", "host.packages", "host.prepare", "backup.schedule", "certificates.lifetime"];
    settings.retain(|name, _| name.contains(".flags.") || shown.iter().any(|start| name.starts_with(start)));
    diff::flatten("kubelet.config".into(), &diff::kubelet_config(&rendered), &mut settings);
    for (flag, value) in [("hostname-override", spec.name.to_string()), ("node-ip", spec.address.to_string())] {
        settings.insert(format!("kubelet.flags.{flag}"), value);
    }
    let dotted = |version: &str| release_of(version).iter().map(u32::to_string).collect::<Vec<_>>().join(".");
    settings.extend(spec.binary("etcd").map(|etcd| ("binary etcd".into(), dotted(&etcd.version))));
    settings.extend(spec.host.swap_off.then(|| ("host.swapOff".into(), "true".into())));
    Ok(settings)
}

pub(super) fn between(host: &Host, spec: &NodeSpec, facts: &Facts) -> Result<Vec<Change>, Refusal> {
    let class = |change: &Change| match ["host.", "backup."].iter().any(|start| change.setting.starts_with(start)) {
        true => Class::Live,
        false => Class::Restart,
    };
    let changes = diff::between(&theirs(host), &ours(&spec.redacted(), facts)?);
    Ok(changes.into_iter().map(|change| Change { class: class(&change), ..change }).collect())
}

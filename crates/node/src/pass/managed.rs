//! The rendered files and links.

use std::sync::Arc;

use anyhow::Result;
use kubestead_render::{Rendered, agent_unit, render, unit_path};
use kubestead_spec::facts::Facts;

use kubestead_spec::node::{Component, File, Generation};
use kubestead_sys::files;

use super::Findings;
use crate::{Root, systemd};

/// With the agent's own unit.
pub(super) fn keep(root: &Root, rendered: &Rendered, findings: &mut Findings) {
    keep_files(root, rendered, findings);
    let own = unit_path(Component::Agent);
    findings.wrote(&own, files::ensure(&root.at(&own), agent_unit(), files::PUBLIC));
    findings.wrote(&systemd::boot_link(Component::Agent), systemd::enable(root, Component::Agent));
}

pub(super) fn keep_files(root: &Root, rendered: &Rendered, findings: &mut Findings) {
    let mode = |file: &File| if matches!(file, File::Secret(_)) { files::PRIVATE } else { files::PUBLIC };
    let plain = rendered.files.iter().map(|(path, file)| (path, file.content(), mode(file)));
    let tools = rendered.tools.iter().filter(|(path, _)| root.may_write_tool(path));
    let tools = tools.map(|(path, script)| (path, script.as_str(), files::EXECUTABLE));

    for (path, content, mode) in plain.chain(tools) {
        findings.wrote(path, files::ensure(&root.at(path), content, mode));
    }
    // A link to a binary that is not here would leave the node without the one that it has.
    for (link, target) in rendered.links.iter().filter(|(_, target)| root.at(target).exists()) {
        findings.wrote(link, files::ensure_link(&root.at(link), target.as_ref()));
    }
}

/// Removes what only other generations have. Data stays.
pub(super) async fn sweep(root: &Root, current: &Rendered, kept: &[Arc<Generation>], facts: &Facts) -> Result<()> {
    for old in kept.iter().filter_map(|generation| render(&generation.spec, facts).ok()) {
        let gone =
            |component: &Component| !current.units.contains_key(component) && root.at(unit_path(*component)).exists();
        let units: Vec<Component> = old.units.into_keys().filter(gone).collect();
        systemd::stop(units.clone()).await?;
        if units.contains(&Component::KubeProxy) {
            crate::packet_rules::remove_service_rules().await?;
        }
        let plain = old.files.into_keys().filter(|path| !current.files.contains_key(path));
        let links = old.links.into_keys().filter(|path| !current.links.contains_key(path));
        let tools = old.tools.into_keys().filter(|path| !current.tools.contains_key(path) && root.may_write_tool(path));
        for path in units.iter().copied().map(systemd::boot_link).chain(plain).chain(links).chain(tools) {
            if files::optional(std::fs::remove_file(root.at(&path)))?.is_some() {
                tracing::info!("removed {path}");
            }
        }
        if !units.is_empty() {
            systemd::reload().await?;
        }
    }
    Ok(())
}

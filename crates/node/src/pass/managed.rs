//! The rendered files and links.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kubestead_render::{Rendered, agent_unit, render, unit_path};
use kubestead_spec::facts::Facts;

use kubestead_spec::node::{Component, File, Generation};
use kubestead_sys::files;

use super::{Expected, Findings};
use crate::{Root, systemd};

/// Writes the rendered files and links, and the agent's own unit.
pub(super) fn keep(root: &Root, rendered: &Rendered, findings: &mut Findings) {
    keep_files(root, rendered, findings);
    let own = unit_path(Component::Agent);
    findings.wrote(&own, files::ensure(&root.at(&own), agent_unit(), files::PUBLIC));
    findings.wrote(&systemd::boot_link(Component::Agent), systemd::enable(root, Component::Agent));
}

/// Changes only the mode of a file. Writing it anew would count as a repair, and would restart its readers.
fn make_private(path: &Path) -> Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(files::PRIVATE))
        .with_context(|| format!("cannot change the mode of {}", path.display()))?;
    tracing::info!("made {} readable by root alone", path.display());
    Ok(())
}

pub(super) fn keep_files(root: &Root, rendered: &Rendered, findings: &mut Findings) {
    let mut plain = Vec::new();
    for (path, file) in &rendered.files {
        let is_secret = matches!(file, File::Secret(_));
        if is_secret || !rendered.root_only.contains(path) {
            plain.push((path, file.content(), if is_secret { files::PRIVATE } else { files::PUBLIC }));
        } else if !files::holds(&root.at(path), file.content().as_bytes(), files::PUBLIC) {
            plain.push((path, file.content(), files::PRIVATE));
        } else if findings.expected != Expected::Nothing {
            // An earlier release has left the file readable by everyone. The mode stays during a trial, because a
            // rollback may bring that release back, and it would treat the new mode as damage.
            findings.attempt(make_private(&root.at(path)));
        }
    }
    let tools = rendered.tools.iter().filter(|(path, _)| root.may_write_tool(path));
    let tools = tools.map(|(path, script)| (path, script.as_str(), files::EXECUTABLE));

    for (path, content, mode) in plain.into_iter().chain(tools) {
        findings.wrote(path, files::ensure(&root.at(path), content, mode));
    }
    // A link is not pointed at a missing binary, since the node would then lose the binary that it has.
    for (link, target) in rendered.links.iter().filter(|(_, target)| root.at(target).exists()) {
        findings.wrote(link, files::ensure_link(&root.at(link), target.as_ref()));
    }
}

/// Removes the units, files and links that only other generations have. Data is not removed.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_an_earlier_release_is_closed_without_being_written() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(folder.path().into());
        let paths = ["/etc/damaged", "/etc/earlier", "/etc/new"].map(String::from);
        files::write(&root.at("/etc/damaged"), "wrong", files::PUBLIC).unwrap();
        files::write(&root.at("/etc/earlier"), "right", files::PUBLIC).unwrap();
        let rendered = Rendered {
            files: paths.clone().map(|path| (path, File::Text("right".into()))).into(),
            root_only: paths.clone().into(),
            ..Rendered::default()
        };
        let are_private = || paths.each_ref().map(|path| files::holds(&root.at(path), b"right", files::PRIVATE));

        let mut on_trial = Findings::default();
        keep_files(&root, &rendered, &mut on_trial);
        assert_eq!(are_private(), [true, false, true]);

        let mut confirmed = Findings { expected: Expected::Everything, ..Findings::default() };
        keep_files(&root, &rendered, &mut confirmed);
        assert_eq!(are_private(), [true; 3]);
        assert!(confirmed.written.is_empty() && confirmed.repairs.is_empty());
    }
}

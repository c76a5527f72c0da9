//! Support for hosts that bring their own, read-only systemd units. The agent renders our units into its state folder.
//! Each of the host's units runs `kubestead agent exec`, which executes the command of the rendered unit.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kubestead_render::{FINGERPRINT_VARIABLE, Launch, unit_path};
use kubestead_spec::node::Component;
use kubestead_spec::{Digest, layout};
use kubestead_sys::{files, process};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Root, systemd};

/// The folders that are read-only on such a host, each with its replacement below `layout::RENDERED_UNITS`.
const MOVED: [(&str, &str); 2] = [(layout::UNITS, ""), ("/usr/local/bin", "bin")];

impl Root {
    fn rendered_units(&self) -> PathBuf {
        self.0.join(&layout::RENDERED_UNITS[1..])
    }

    pub(crate) fn has_own_units(&self) -> bool {
        self.rendered_units().is_dir()
    }

    pub(crate) fn moved(&self, path: &Path) -> Option<PathBuf> {
        let (rest, to) = MOVED.into_iter().find_map(|(from, to)| Some((path.strip_prefix(from).ok()?, to)))?;
        self.has_own_units().then(|| self.rendered_units().join(to).join(rest))
    }
}

fn read(root: &Root, component: Component) -> Result<Launch> {
    let path = root.at(unit_path(component));
    let text = std::fs::read_to_string(&path).with_context(|| format!("this node does not run {component}"))?;
    Launch::read(&text).with_context(|| format!("{} is damaged", path.display()))
}

/// Returns the fingerprint that the component's process would have if it started now.
pub(crate) fn fingerprint(root: &Root, component: Component) -> Option<Digest> {
    let variables = read(root, component).ok()?.variables;
    variables.into_iter().find(|(name, _)| name == FINGERPRINT_VARIABLE)?.1.parse().ok()
}

/// Starts the enabled units, once per boot. systemd does not start them, because their links are not in its folder.
pub(crate) async fn boot(root: &Root) -> Result<()> {
    let mark = root.at(layout::RUN).join("units-started");
    if !root.has_own_units() || mark.exists() {
        return Ok(());
    }
    let enabled = Component::ALL.into_iter().filter(|component| root.at(systemd::boot_link(*component)).is_symlink());
    let units: Vec<String> = enabled.map(Component::unit).collect();
    if !units.is_empty() {
        process::run("systemctl", ["start", "--no-block"].into_iter().chain(units.iter().map(String::as_str))).await?;
    }
    files::write(&mark, "", files::PUBLIC)
}

/// Appends this process's `PATH` to a search path of ours, so that programs are found on a host with no `/usr/bin`.
pub(crate) fn with_host_path(ours: &str) -> String {
    std::env::var("PATH").map_or(ours.into(), |hosts| format!("{ours}:{hosts}"))
}

/// Replaces this process with the command of the component's rendered unit. Returns only on failure.
pub fn exec(component: Component) -> Result<()> {
    let mut launch = read(&Root::host(), component)?;
    for path in std::mem::take(&mut launch.variable_files) {
        launch.add_variables(&std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?);
    }
    // Like systemd, fall back to the highest limit that the host allows.
    if let Some(wanted) = launch.open_files {
        let set = |limit| setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
        set(Some(wanted)).or_else(|_| set(getrlimit(Resource::Nofile).maximum))?;
    }
    if let Some(score) = launch.oom_score {
        let _ = std::fs::write("/proc/self/oom_score_adj", score.to_string());
    }
    let mut command = std::process::Command::new(&launch.command[0]);
    command.args(&launch.command[1..]);
    for (name, value) in launch.variables {
        command.env(&name, if name == "PATH" { with_host_path(&value) } else { value });
    }
    for name in launch.unset {
        command.env_remove(name);
    }
    Err(command.exec()).with_context(|| format!("cannot run {}", launch.command[0]))
}

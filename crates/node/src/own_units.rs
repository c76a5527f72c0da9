//! Support for hosts that bring their own, read-only systemd units. The agent renders our units into its state folder.
//! Each of the host's units runs `kubestead agent exec`, which executes the command of the rendered unit.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use kubestead_render::{FINGERPRINT_VARIABLE, Launch, unit_path};
use kubestead_spec::Digest;
use kubestead_spec::node::Component;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Root;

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

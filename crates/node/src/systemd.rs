//! Queries and commands for systemd.

use std::collections::BTreeMap;

use anyhow::Result;
use kubestead_render::FINGERPRINT_VARIABLE;
use kubestead_spec::node::Component;
use kubestead_spec::{Digest, layout};
use kubestead_sys::{files, process};

use crate::Root;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct UnitState {
    /// Whether systemd runs the unit, or is about to start it again.
    pub started: bool,
    /// Whether the unit's process has exited and systemd is waiting to restart it.
    pub resting: bool,
    /// Whether systemd is already stopping or restarting the unit.
    pub busy: bool,
    pub pid: Option<u32>,
    /// Whether the unit's process has yet to tell systemd that it is ready.
    pub starting: bool,
    /// How often systemd has restarted the unit. It waits longer before each further restart.
    pub restarts: u32,
    /// The fingerprint in the unit as systemd has loaded it.
    pub loaded: Option<Digest>,
}

fn fingerprint<'a>(mut variables: impl Iterator<Item = &'a str>) -> Option<Digest> {
    variables.find_map(|variable| variable.strip_prefix(FINGERPRINT_VARIABLE)?.strip_prefix('=')?.parse().ok())
}

/// Returns the fingerprint that a process was started with, or `None` in the moment before it has been executed.
pub(crate) fn running_fingerprint(pid: u32) -> Option<Digest> {
    fingerprint(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/environ")).ok()?).split('\0'))
}

fn parse(shown: &str) -> BTreeMap<Component, UnitState> {
    let unit = |block: &str| {
        let value =
            |key: &str| block.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default();
        let state = UnitState {
            started: !matches!(value("ActiveState"), "inactive" | "failed") || !matches!(value("Job"), "" | "0"),
            starting: value("ActiveState") == "activating",
            restarts: value("NRestarts").parse().unwrap_or(0),
            resting: value("SubState").starts_with("auto-restart"),
            busy: value("ActiveState") == "deactivating",
            pid: value("MainPID").parse().ok().filter(|pid| *pid != 0),
            loaded: fingerprint(value("Environment").split(' ')),
        };
        Some((Component::ALL.into_iter().find(|component| component.unit() == value("Id"))?, state))
    };
    shown.split("\n\n").filter_map(unit).collect()
}

async fn systemctl(verb: &[&str], components: impl IntoIterator<Item = Component>) -> Result<String> {
    let units: Vec<String> = components.into_iter().map(Component::unit).collect();
    if units.is_empty() {
        return Ok(String::new());
    }
    process::run("systemctl", verb.iter().copied().chain(units.iter().map(String::as_str))).await
}

pub(crate) async fn show(components: impl IntoIterator<Item = Component>) -> Result<BTreeMap<Component, UnitState>> {
    let shown =
        systemctl(&["show", "--property=Id,ActiveState,SubState,Job,MainPID,NRestarts,Environment"], components);
    let mut states = parse(&shown.await?);
    let root = Root::host();
    if root.has_own_units() {
        for (component, state) in states.iter_mut() {
            state.loaded = crate::own_units::fingerprint(&root, *component);
        }
    }
    Ok(states)
}

/// Returns the paths of the drop-ins that systemd has loaded for a unit, in the order in which they apply.
pub(crate) async fn drop_ins(component: Component) -> Result<Vec<String>> {
    let shown = systemctl(&["show", "--value", "--property=DropInPaths"], [component]).await?;
    Ok(shown.split_whitespace().map(String::from).collect())
}

pub(crate) async fn thaw(component: Component) -> Result<()> {
    systemctl(&["thaw"], [component]).await.map(drop)
}

pub(crate) async fn reload() -> Result<()> {
    if Root::host().has_own_units() {
        return Ok(());
    }
    process::run("systemctl", ["daemon-reload"]).await.map(drop)
}

/// Starts units, stopping first those that run. It does not wait for them to be ready.
pub(crate) async fn restart(components: impl IntoIterator<Item = Component>) -> Result<()> {
    systemctl(&["restart", "--no-block"], components).await.map(drop)
}

/// Resets systemd's restart backoff for these units, so that their next restart comes at once.
pub(crate) async fn forgive(components: impl IntoIterator<Item = Component>) -> Result<()> {
    systemctl(&["reset-failed"], components).await.map(drop)
}

pub(crate) async fn begin_stop(component: Component) -> Result<()> {
    systemctl(&["stop", "--no-block"], [component]).await.map(drop)
}

pub(crate) async fn stop(components: impl IntoIterator<Item = Component>) -> Result<()> {
    systemctl(&["stop"], components).await.map(drop)
}

/// Kills units and all that they started. In a graceful stop, an API server would wait for an etcd that is gone.
pub(crate) async fn kill(components: Vec<Component>) -> Result<()> {
    systemctl(&["stop", "--no-block"], components.clone()).await?;
    for component in &components {
        // The error is ignored, because the command fails for a unit that has no process left.
        let _ = systemctl(&["kill", "--signal=KILL"], [*component]).await;
    }
    stop(components).await
}

pub(crate) fn boot_link(component: Component) -> String {
    format!("{}/multi-user.target.wants/{}", layout::UNITS, component.unit())
}

/// Has a unit start at boot, as `systemctl enable` would, but with no reload.
pub(crate) fn enable(root: &Root, component: Component) -> Result<bool> {
    files::ensure_link(&root.at(boot_link(component)), kubestead_render::unit_path(component).as_ref())
}

/// On a host with its own units, starts the enabled ones once per boot. systemd does not start them, because their
/// links are not in its folder.
pub(crate) async fn start_own_units(root: &Root) -> Result<()> {
    let mark = root.at(layout::RUN).join("units-started");
    if !root.has_own_units() || mark.exists() {
        return Ok(());
    }
    let enabled = Component::ALL.into_iter().filter(|component| root.at(boot_link(*component)).is_symlink());
    let units: Vec<String> = enabled.map(Component::unit).collect();
    if !units.is_empty() {
        process::run("systemctl", ["start", "--no-block"].into_iter().chain(units.iter().map(String::as_str))).await?;
    }
    files::write(&mark, "", files::PUBLIC)
}

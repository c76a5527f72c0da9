//! The agent for a `NodeSpec` in a file. It keeps files and units, and has no part in any cluster.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kubestead_render::{Rendered, render_written};
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{Component, Written};
use kubestead_spec::{BadInput, Diagnostic, layout, yaml};
use kubestead_sys::files::{self, Record};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use super::findings::{Expected, Findings};
use super::managed;
use super::units::{Mode, Units};
use crate::probe::Prober;
use crate::{Agent, Root, facts, systemd, wait};

const RECORD: &str = "written.json";
const REST: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(500);

/// The paths and units that the agent may have written. Each is recorded here before it is written.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Made {
    paths: BTreeSet<String>,
    units: BTreeSet<Component>,
}

impl Record for Made {
    const FORMAT: u32 = 1;
}

pub fn read_spec(path: &Path) -> Result<Written> {
    let bytes = files::read_up_to(path, yaml::MAX_FILE_BYTES).map_err(|error| {
        BadInput::new(format!("cannot read {}: {error}", path.display()), "name a file of the kind NodeSpec")
    })?;
    Ok(Written::load(&path.display().to_string(), &bytes)?)
}

pub fn host_facts() -> Facts {
    facts::measure(&Root::host(), None)
}

/// Removes the files and units that have left the spec, and records the new ones. Data is not removed. Fails if a new
/// path already exists on the host.
async fn account(root: &Root, rendered: &Rendered) -> Result<()> {
    let path = root.state(RECORD);
    let paths = rendered.files.keys().chain(rendered.links.keys()).cloned().collect();
    let before = Made::load(&path)?.unwrap_or_default();
    let now = Made { paths, units: rendered.units.keys().copied().collect() };
    if let Some(theirs) = now.paths.difference(&before.paths).find(|new| root.at(new).symlink_metadata().is_ok()) {
        bail!(BadInput::new(
            format!("{theirs} exists, and Kubestead has not written it"),
            "move it away, or take it out of the spec"
        ));
    }
    let gone: Vec<Component> = before.units.difference(&now.units).copied().collect();
    let loaded = gone.iter().copied().filter(|component| root.at(kubestead_render::unit_path(*component)).exists());
    systemd::stop(loaded.collect::<Vec<_>>()).await?;
    for old in gone.iter().copied().map(systemd::boot_link).chain(before.paths.difference(&now.paths).cloned()) {
        files::optional(std::fs::remove_file(root.at(&old)))?.inspect(|()| tracing::info!("removed {old}"));
    }
    if !gone.is_empty() {
        systemd::reload().await?;
    }
    now.save(&path).map(drop)
}

async fn take(root: &Root, path: &Path) -> Result<Rendered> {
    let rendered = render_written(&read_spec(path)?, &host_facts())?;
    account(root, &rendered).await.map(|()| rendered)
}

/// Keeps the host equal to the spec file until SIGTERM arrives. The components keep running afterwards. While the file
/// is invalid, the last good spec stays in force.
pub async fn keep_alone(path: &Path) -> Result<()> {
    let root = Root::host();
    read_spec(path)?;
    if [layout::ENROLMENT, layout::OWNER].iter().any(|stamp| root.at(stamp).exists()) {
        bail!(BadInput::new(
            "this host is a node of a Kubestead cluster",
            "change it through its cluster file, or use another host"
        ));
    }
    files::make_folder(&root.at(layout::STATE)).context("the agent needs root")?;
    let turn = std::fs::File::create(root.state("written.lock")).context("the agent needs root")?;
    turn.try_lock()
        .ok()
        .with_context(|| Diagnostic::new("another agent keeps this host already", "stop that one first"))?;
    let mut rendered = take(&root, path).await?;
    let agent = Agent::open(root.clone(), 0)?;
    let prober = Prober::new(root.clone());
    let mut units = Units::default();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut said = None;
    let mut expected = Expected::Nothing;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    loop {
        let mut findings = Findings::default();
        if let Some(new) =
            findings.attempt(take(&root, path).await.context("the spec stays as it was")).filter(|new| *new != rendered)
        {
            rendered = new;
            expected = Expected::Nothing;
        }
        findings.expected = expected;
        let mode = if root.is_paused() { Mode::Observe } else { Mode::Keep };
        if mode == Mode::Keep {
            managed::keep_files(&root, &rendered, &mut findings);
        }
        let kept = units.keep(&agent, &prober, &rendered, mode, &[], &mut findings).await;
        findings.attempt(kept);
        let is_settled = findings.waiting.is_empty();
        let state = if is_settled {
            "every component runs".into()
        } else {
            wait::describe(&findings.waiting).replace('\n', " ")
        };
        if said.replace(state.clone()).as_ref() != Some(&state) {
            tracing::info!("{state}");
            sd_notify::notify(&[sd_notify::NotifyState::Status(&state)])?;
        }
        expected = if is_settled { Expected::Everything } else { expected };
        tokio::select! {
            () = tokio::time::sleep(if is_settled { REST } else { RETRY }) => {}
            _ = terminate.recv() => return Ok(()),
        }
    }
}

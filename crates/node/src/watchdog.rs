//! Repairs the agent itself. systemd restarts an agent that hangs or exits, and the API balancer restarts one that was
//! stopped or masked.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kubestead_spec::layout;
use kubestead_spec::node::Component;
use kubestead_sys::{files, process};
use tokio::time::sleep;

use crate::{Agent, Root, install, systemd};

/// The agent counts as stuck if no pass ends for this long. The timeouts of a pass's parts add up to far less.
const STUCK: Duration = Duration::from_secs(15 * 60);
const POLL: Duration = Duration::from_secs(4);

pub(crate) fn is_live(agent: &Agent) -> bool {
    agent.counts().last_pass.elapsed() < STUCK
}

pub(crate) async fn feed(agent: Arc<Agent>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    while is_live(&agent) {
        let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
        sleep(limit / 3).await;
    }
    tracing::error!("no pass has ended for {} minutes; leaving it to systemd's watchdog", STUCK.as_secs() / 60);
}

fn mark(root: &Root) -> std::path::PathBuf {
    root.at(layout::RUN).join("revived")
}

/// Returns whether the API balancer has started this agent. It returns `true` only once for each such start.
pub(crate) fn was_revived(root: &Root) -> bool {
    std::fs::remove_file(mark(root)).is_ok()
}

async fn revive(root: &Root) -> Result<()> {
    let started = systemd::show([Component::Agent]).await?.values().any(|state| state.started);
    if !started || process::run(layout::AGENT, ["--version"]).await.is_err() {
        files::write(&mark(root), "", files::PUBLIC)?;
        install::install().await?;
    }
    Ok(())
}

/// Starts the agent again if it stays away. This runs in the API balancer, which is the same binary in another unit.
pub(crate) async fn guard(root: Root) {
    let mut absent = 0;
    let mut said = String::new();
    loop {
        sleep(POLL).await;
        // The agent must be absent twice in a row, so that a restart is not mistaken for a stop.
        absent =
            if root.is_paused() || UnixStream::connect(root.at(layout::AGENT_SOCKET)).is_ok() { 0 } else { absent + 1 };
        if absent >= 2
            && let Err(error) = revive(&root).await
            && std::mem::replace(&mut said, format!("{error:#}")) != said
        {
            tracing::warn!("cannot start the agent: {said}");
        }
    }
}

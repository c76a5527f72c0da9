//! Who repairs the agent. systemd restarts one that hangs or exits, and the balancer one that was stopped or masked.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kubestead_spec::layout;
use kubestead_spec::node::Component;
use kubestead_sys::{files, process};
use tokio::time::sleep;

use crate::{Agent, Root, install, systemd};

/// Each part of a pass has a deadline, and together they are far less than this.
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

/// Whether the balancer has started this agent. It says so only once.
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

/// For the balancer, which is the same binary in another unit.
pub(crate) async fn guard(root: Root) {
    let (mut absent, mut said) = (0, String::new());
    loop {
        sleep(POLL).await;
        // Twice, so that a restart is not taken for a stop.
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

//! Stops a node's control plane gracefully, before a reboot or before its member is removed from etcd.

use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use kubestead_spec::Locked;
use kubestead_spec::layout;
use kubestead_spec::node::Component;
use kubestead_sys::{files, process};

use crate::{Agent, Root, etcdctl, systemd};

/// A guard that keeps the agent from starting anything for as long as the guard exists.
pub(crate) type Hold = Arc<()>;

#[derive(Default)]
pub(crate) struct Halt(Mutex<Weak<()>>);

impl Halt {
    fn hold(&self) -> Hold {
        let mut held = self.0.locked();
        let hold = held.upgrade().unwrap_or_default();
        *held = Arc::downgrade(&hold);
        hold
    }

    pub fn is_held(&self) -> bool {
        self.0.locked().strong_count() > 0
    }
}

/// Returns a random ID of the current boot, or zero if it cannot be recorded. The kernel's own boot ID would not work
/// in a container.
pub(crate) fn boot(root: &Root) -> u64 {
    let path = root.at(layout::RUN).join("boot");
    let read = || std::fs::read_to_string(&path).ok()?.parse().ok();
    let make = || files::write(&path, u64::from_be_bytes(kubestead_pki::random()).to_string(), files::PUBLIC);
    read().or_else(|| make().ok().and_then(|()| read())).unwrap_or(0)
}

/// Takes a `Hold`, and returns once no pass can start anything.
pub(crate) async fn hold(agent: &Agent) -> Result<Hold> {
    let hold = agent.halt.hold();
    agent.await_fresh_pass().await.map(|()| hold)
}

/// Kills the control plane's units on a node whose etcd member is no longer of use. In a graceful stop, the API server
/// would only wait for that member.
pub(crate) async fn kill_control_plane(root: &Root) -> Result<()> {
    let present = |unit: &Component| root.at(kubestead_render::unit_path(*unit)).exists();
    systemd::kill(Component::CONTROL_PLANE.into_iter().filter(present).collect()).await
}

/// Stops the control plane except etcd, and moves etcd's leadership away. The API server goes on serving while it tells
/// the balancers that it is not ready, and needs etcd until it has stopped.
pub(crate) async fn step_down(agent: &Agent) -> Result<Hold> {
    let hold = hold(agent).await?;
    if agent.generation().is_some_and(|generation| generation.spec.components.etcd.is_some()) {
        // The units stop one at a time, so that the scheduler can release its lease. Errors are ignored, because
        // stopping fails for a unit that was never installed.
        for component in [Component::Scheduler, Component::ControllerManager, Component::ApiServer] {
            let _ = systemd::stop([component]).await;
        }
        // If this fails, the other members only have to hold an election.
        etcdctl::hand_on_leadership().await.unwrap_or_else(|error| tracing::warn!("etcd still leads: {error:#}"));
    }
    Ok(hold)
}

pub(crate) async fn reboot(agent: &Agent, since: u64) -> Result<Option<Hold>> {
    if agent.boot != since {
        return Ok(None);
    }
    let hold = step_down(agent).await?;
    tracing::info!("rebooting");
    process::run("systemctl", ["reboot", "--no-block"]).await.map(|_| Some(hold))
}

//! The node's side of pull mode: what `kubestead agent pull` does to its own host, and what the agent reads from it.

use std::fs::File;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use kubestead_protocol::{Channel, Enrolment, PullStatus, Report, call};
use kubestead_spec::node::Component;
use kubestead_spec::pool::{PoolToken, config_name};
use kubestead_spec::{BadInput, Diagnostic, Name, PublicKey, layout};
use kubestead_sys::files::{self, Record};
use kubestead_sys::process;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

pub use crate::join::{host_name, own_address};
use crate::{Agent, Root, install, join, systemd};

const PULL_STATUS: &str = "pull/standing.json";
/// While this exists, binaries come from the host's own paths alone.
const BY_PATH: &str = "pull/by-path";
const TURN: &str = "pull/turn";

#[derive(Serialize, Deserialize)]
struct Stored {
    pull_status: PullStatus,
}

impl Record for Stored {
    const FORMAT: u32 = 1;
}

impl Root {
    /// Refuses a binary from another node if this host uses only its own, since it may lack that binary's libraries.
    pub(crate) fn may_receive(&self, name: &Name) -> Result<()> {
        ensure!(
            name.as_str() == "image" || !self.state(BY_PATH).exists(),
            "this host's {name} is not the control plane's, and it takes binaries from its own paths only; give it the same packages"
        );
        Ok(())
    }

    /// Takes the lock that keeps `agent pull` from running beside a wipe or beside another `agent pull`.
    pub(crate) fn pull_turn(&self) -> Result<Option<File>> {
        let Some(file) = files::optional(File::create(self.state(TURN)))? else { return Ok(None) };
        file.try_lock()
            .ok()
            .with_context(|| Diagnostic::new("`kubestead agent pull` runs on this host", "stop its unit first"))?;
        Ok(Some(file))
    }
}

impl Agent {
    pub(crate) fn pull_status(&self) -> Result<PullStatus> {
        Ok(Stored::load(&self.root.state(PULL_STATUS))?
            .context("this is no control-plane host in pull mode")?
            .pull_status)
    }

    /// Returns whether `key` is the cluster's signing key and this is a control-plane host in pull mode. Such a host
    /// treats whoever holds that key as part of the control plane.
    pub(crate) fn is_signer(&self, key: &PublicKey) -> bool {
        self.state().enrolment().is_some_and(|own| own.signers.contains(key)) && self.root.state(PULL_STATUS).exists()
    }
}

/// This host, with the lock that `agent pull` holds for as long as it runs.
pub struct Host {
    root: Root,
    _turn: Option<File>,
}

impl Host {
    pub async fn take(has_own_units: bool) -> Result<Self> {
        let root = Root::host();
        ensure!(
            rustix::process::geteuid().is_root(),
            Diagnostic::new("pull mode needs root", "run this in a system unit")
        );
        ensure!(
            root.at("/run/systemd/system").exists(),
            Diagnostic::new("a node needs systemd", "use a host that boots with it")
        );
        let host = Self { root: root.clone(), _turn: None };
        if !host.is_blank() && root.pull_store().is_none() {
            bail!(BadInput::new(
                "this host is a node that `kubestead apply` looks after",
                "use another host, or wipe this one"
            ));
        }
        if !host.is_blank() && root.has_own_units() != has_own_units {
            let cure = if has_own_units { "leave it out" } else { "give it again" };
            bail!(BadInput::new("--own-units cannot change once the host is a node", cure));
        }
        files::make_private_folder(&root.at(layout::PULL))?;
        let turn = root.pull_turn()?;
        if has_own_units {
            files::make_folder(&root.at(layout::RENDERED_UNITS))?;
        } else {
            files::remove(&root.at(layout::RENDERED_UNITS))?;
        }
        systemd::start_own_units(&root).await.map(|()| Self { _turn: turn, ..host })
    }

    /// Returns whether the host bears no cluster's ID. If that cannot be checked, the host does not count as blank.
    pub fn is_blank(&self) -> bool {
        [layout::OWNER, layout::ENROLMENT].iter().all(|stamp| matches!(self.root.at(stamp).try_exists(), Ok(false)))
    }

    /// Fails if the host has anything that a node would overwrite.
    pub async fn require_unused(&self) -> Result<()> {
        join::require_unused(&self.root).await
    }

    pub fn take_binaries_by_path(&self, only: bool) -> Result<()> {
        let mark = self.root.state(BY_PATH);
        if only { files::ensure(&mark, "", files::PUBLIC).map(drop) } else { files::remove(&mark) }
    }

    /// Returns the agent's report, or `None` on a blank host. A stopped agent is started first, unless the node is
    /// paused.
    pub async fn report(&self) -> Result<Option<Box<Report>>> {
        if self.is_blank() {
            return Ok(None);
        }
        if let Ok(report) = join::report(&self.root, u64::MAX).await {
            return Ok(Some(report));
        }
        self.start_agent().await?;
        join::report(&self.root, u64::MAX).await.map(Some).context("this host's agent does not answer")
    }

    async fn start_agent(&self) -> Result<()> {
        let started = systemd::show([Component::Agent]).await?.values().any(|state| state.started);
        if started || self.root.is_paused() { Ok(()) } else { install().await }
    }

    /// Enrols the host as a control-plane node, which has no configuration yet.
    pub async fn enrol(&self, enrolment: Enrolment) -> Result<()> {
        join::claim(&self.root, enrolment.cluster, &enrolment.name).await?;
        self.start_agent().await?;
        let mut channel = Channel::open(UnixStream::connect(self.root.at(layout::AGENT_SOCKET)).await?).await?;
        Ok(channel.ask(&call::enrol(enrolment), process::QUICK).await?)
    }

    pub fn pull_status(&self) -> Option<PullStatus> {
        Some(Stored::load(&self.root.state(PULL_STATUS)).ok()??.pull_status)
    }

    /// Saves the status that the agent gives the other control-plane hosts from now on.
    pub fn update_status(&self, pull_status: PullStatus) -> Result<()> {
        Stored { pull_status }.save(&self.root.state(PULL_STATUS)).map(drop)
    }

    /// Records a request to join a pool and starts the agent, which retries until it has joined.
    pub async fn join(&self, token: PoolToken, name: Name, address: Ipv4Addr) -> Result<()> {
        let config = config_name(&token.pool);
        let namespace = layout::NAMESPACE.parse()?;
        let wish = join::Wish { invitation: token.invitation, config, namespace, name, address };
        wish.make(&self.root).await?;
        self.start_agent().await
    }
}

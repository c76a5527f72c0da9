//! The provider `pull`: runs by the hosts themselves, and commands that reach them with no login.

mod lock;
mod secrets;
mod tokens;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kubestead_pki::Secrets;
use kubestead_plan::Observed;
use kubestead_protocol::{Request, Response};
use kubestead_providers::artifacts::Cache;
use kubestead_providers::pull::Pulled;
use kubestead_spec::{Name, layout};
use kubestead_sys::files::Record;
use serde::{Deserialize, Serialize};

pub use self::secrets::open_secrets;
use crate::caller::Caller;
use crate::{Engine, OnNode, Status, Ui, Workspace};

/// The state that `agent pull` works from on a control-plane host. It is also saved to disk, so that root's commands on
/// that host need no options.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PullHost {
    pub file: PathBuf,
    pub node: Name,
    pub address: Ipv4Addr,
    pub secrets: Secrets,
    pub recipients: Vec<String>,
}

impl Record for PullHost {
    const FORMAT: u32 = 1;
}

impl PullHost {
    pub fn path() -> PathBuf {
        Path::new(layout::PULL).join("host.json")
    }

    /// Returns the path of the lock in force. It is not beside the cluster file, whose folder may be read-only.
    pub fn lock_path() -> PathBuf {
        Path::new(layout::PULL).join("cluster.lock")
    }

    pub fn cache() -> Cache {
        Cache::at(layout::PULL.into())
    }

    /// Loads this host's state. Returns `None` unless this is a control-plane host in pull mode and the user is root.
    pub fn here() -> Option<Self> {
        Self::load(&Self::path()).ok().flatten()
    }

    /// Returns this host's state, if it is a control-plane host of the workspace's cluster and replaces the secrets
    /// file.
    pub(crate) fn of(workspace: &Workspace) -> Option<Self> {
        let cluster = &workspace.file.cluster;
        let host = Self::here().filter(|host| cluster.is_pulled() && host.secrets.cluster_name == *cluster.name())?;
        let is_its_file = std::path::absolute(&workspace.path).is_ok_and(|path| path == host.file);
        (is_its_file || !workspace.secrets_path().exists()).then_some(host)
    }

    fn on(self, workspace: Workspace, ui: Arc<dyn Ui>, wait_timeout: Duration) -> Result<Engine> {
        let provider = Arc::new(Pulled::new(&workspace.file.cluster, Some(self.secrets.clone()), Some(self.address)));
        let on = OnNode {
            caller: Caller::PullMode(self.node),
            secrets: self.secrets,
            recipients: self.recipients,
            provider,
            cache: Self::cache(),
        };
        Engine::on_node(Workspace { lock: Some(Self::lock_path()), ..workspace }, on, ui, wait_timeout)
    }

    /// Makes the engine for a run that this host drives itself.
    pub fn engine(&self, ui: Arc<dyn Ui>, wait_timeout: Duration) -> Result<Engine> {
        self.clone().on(Workspace::open(&self.file)?, ui, wait_timeout)
    }
}

impl Engine {
    /// Makes the engine for a user's command in pull mode, on a control-plane host or wherever the secrets file opens.
    pub(crate) fn open_pulled(workspace: Workspace, ui: Arc<dyn Ui>, wait_timeout: Duration) -> Result<Self> {
        if let Some(host) = PullHost::of(&workspace) {
            return Ok(Self { caller: Caller::CommandLine, ..host.on(workspace, ui, wait_timeout)? });
        }
        let desired = workspace.desired()?;
        let provider = Arc::new(Pulled::new(&desired.cluster, desired.secrets.clone(), None));
        Ok(Self {
            hosts_are_named: true,
            ..Self::new(workspace, desired, Cache::from_environment()?, provider, ui, wait_timeout)
        })
    }

    /// Whether a node that this run has called says that its last generation was not healthy in time.
    pub async fn has_given_up(&self, node: &Name) -> bool {
        self.links.report(node, Some(u64::MAX)).await.is_ok_and(|report| report.failed.is_some())
    }

    /// Adds the listed workers that are still to join, and why the hosts' files are not in force.
    pub(crate) async fn add_pull_status(&self, observed: &Observed, status: &mut Status) {
        let absent = self.cluster().listed().filter(|host| host.pool.is_some() && !observed.is_joined(host.name));
        status.waiting.extend(absent.map(|host| format!("{} has not joined yet", host.name)));
        status.healthy &= status.waiting.is_empty();
        for node in self
            .cluster()
            .control_plane_nodes()
            .iter()
            .filter(|node| self.cluster().is_pulled() && observed.report(node).is_some())
        {
            if let Ok(Response::Standing(pull_status)) = self.links.call(node, &Request::Introduce, &[]).await {
                status.warnings.extend(pull_status.waiting.map(|reason| format!("on {node}, {reason}")));
            }
        }
    }
}

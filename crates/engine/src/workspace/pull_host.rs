//! What a control-plane host in pull mode has in place of the user's folder.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use kubestead_pki::Secrets;
use kubestead_providers::artifacts::Cache;
use kubestead_spec::{Name, layout};
use kubestead_sys::files::Record;
use serde::{Deserialize, Serialize};

use super::Workspace;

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
    pub fn of(workspace: &Workspace) -> Option<Self> {
        let cluster = &workspace.file.cluster;
        let host = Self::here().filter(|host| cluster.is_pulled() && host.secrets.cluster_name == *cluster.name())?;
        let is_its_file = std::path::absolute(&workspace.path).is_ok_and(|path| path == host.file);
        (is_its_file || !workspace.secrets_path().exists()).then_some(host)
    }
}

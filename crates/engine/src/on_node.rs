//! A run on a control-plane node, in the place of the command line.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kubestead_pki::Secrets;
use kubestead_providers::Provider;
use kubestead_providers::artifacts::Cache;

use crate::caller::Caller;
use crate::{Engine, Ui, Workspace};

/// What a run on a node uses in place of the user's secrets file, login and cache.
pub(crate) struct OnNode {
    pub caller: Caller,
    pub secrets: Secrets,
    pub recipients: Vec<String>,
    /// The provider, which lists each host as `MachineInfo::Made` and connects to its agent by `reach`.
    pub provider: Arc<dyn Provider>,
    pub cache: Cache,
}

impl Engine {
    /// Makes an engine for a run on a control-plane node. Such a run changes its own node last, and never changes a
    /// key.
    pub(crate) fn on_node(workspace: Workspace, on: OnNode, ui: Arc<dyn Ui>, wait_timeout: Duration) -> Result<Self> {
        let workspace = Workspace { held: Some((on.secrets, on.recipients)), ..workspace };
        let desired = workspace.desired()?;
        Ok(Self {
            caller: on.caller,
            hosts_are_named: true,
            ..Self::new(workspace, desired, on.cache, on.provider, ui, wait_timeout)
        })
    }
}

//! The ways to begin a run. None of them changes anything.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kubestead_plan::Desired;
use kubestead_providers::Provider;
use kubestead_providers::artifacts::Cache;
use kubestead_providers::pull::Pulled;

use super::Run;
use super::caller::Caller;
use crate::api::Servers;
use crate::git::History;
use crate::link::Links;
use crate::ui::{Event, Ui};
use crate::workspace::{Home, PullHost, Workspace};

/// What a run takes from this machine, for a program that has machines and folders of its own, such as a test.
pub struct Surroundings {
    pub home: Home,
    pub cache: Cache,
    /// The binary that nodes get as their agent.
    pub agent: PathBuf,
    pub provider: Arc<dyn Provider>,
}

impl Run {
    /// Begins a user's command, from the user's files.
    pub fn open(file: &Path, ui: Arc<dyn Ui>, wait_timeout: Duration) -> Result<Self> {
        let workspace = Workspace::open(file)?;
        for warning in &workspace.file.warnings {
            ui.event(Event::Warning(warning));
        }
        if let Some(host) = PullHost::of(&workspace) {
            return Self::on_pull_host(host, Caller::CommandLine, workspace, ui, wait_timeout);
        }
        let desired = workspace.desired()?;
        let cache = Cache::from_environment()?;
        let provider: Arc<dyn Provider> = if desired.cluster.is_pulled() {
            Arc::new(Pulled::new(&desired.cluster, desired.secrets.clone(), None))
        } else {
            kubestead_providers::for_cluster(&desired.cluster, file, &desired.lock, &cache)
        };
        Ok(Self::new(workspace, desired, Caller::CommandLine, cache, provider, ui, wait_timeout))
    }

    /// Begins a user's command like [`Self::open`], but takes nothing from this process's environment.
    pub fn open_with(file: &Path, ui: Arc<dyn Ui>, wait_timeout: Duration, surroundings: Surroundings) -> Result<Self> {
        let Surroundings { home, cache, agent, provider } = surroundings;
        let workspace = Workspace { home, agent, ..Workspace::open(file)? };
        let desired = workspace.desired()?;
        let run = Self::new(workspace, desired, Caller::CommandLine, cache, provider.clone(), ui, wait_timeout);
        Ok(Self { choose_provider: Box::new(move |_, _, _, _| provider.clone()), history: None, ..run })
    }

    /// Begins a run on a control-plane host in pull mode, with the secrets and the lock that the host keeps.
    pub fn on_pull_host(
        host: PullHost,
        caller: Caller,
        workspace: Workspace,
        ui: Arc<dyn Ui>,
        wait_timeout: Duration,
    ) -> Result<Self> {
        let provider = Arc::new(Pulled::new(&workspace.file.cluster, Some(host.secrets.clone()), Some(host.address)));
        let workspace = Workspace {
            lock: Some(PullHost::lock_path()),
            node_secrets: Some((host.secrets, host.recipients)),
            ..workspace
        };
        let desired = workspace.desired()?;
        Ok(Self::new(workspace, desired, caller, PullHost::cache(), provider, ui, wait_timeout))
    }

    pub fn new(
        workspace: Workspace,
        desired: Desired,
        caller: Caller,
        cache: Cache,
        provider: Arc<dyn Provider>,
        ui: Arc<dyn Ui>,
        wait_timeout: Duration,
    ) -> Self {
        Self {
            history: Some(History::of(&workspace.path)),
            workspace,
            desired,
            caller,
            cache,
            links: Arc::new(Links::new(provider.clone(), wait_timeout)),
            provider,
            api: Servers::new(wait_timeout),
            ui,
            wait_timeout,
            choose_provider: Box::new(kubestead_providers::for_cluster),
            supply: Default::default(),
            restoring: None,
            unwakeable: BTreeMap::new(),
            has_resumed: false,
        }
    }
}

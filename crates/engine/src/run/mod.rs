//! What every command works with: the user's files, and the connections to the provider, the agents and the API.

mod caller;
mod cloud;
mod open;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_pki::Secrets;
use kubestead_plan::{Desired, Machine, MachineState, Observed, Plan, Refusal};
use kubestead_providers::Provider;
use kubestead_providers::artifacts::Cache;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::lock::Lock;
use kubestead_spec::{Diagnostic, Name};

pub use self::caller::Caller;
pub use self::open::Surroundings;
use crate::api::{Server, Servers};
use crate::blocking::blocking;
use crate::git::History;
use crate::link::Links;
use crate::ui::Ui;
use crate::workspace::uploaded::Content;
use crate::workspace::{Unpacked, Workspace};

type ChooseProvider = Box<dyn Fn(&Cluster, &Path, &Lock, &Cache) -> Arc<dyn Provider> + Send + Sync>;

/// One command's hold on one cluster.
pub struct Run {
    pub workspace: Workspace,
    /// What the workspace's files ask for. Steps that write the secrets or the lock keep it current.
    pub desired: Desired,
    pub caller: Caller,
    pub cache: Cache,
    pub provider: Arc<dyn Provider>,
    /// The connections to the agents.
    pub links: Arc<Links>,
    pub api: Servers,
    pub ui: Arc<dyn Ui>,
    /// The limit on each wait for nodes or the API.
    pub wait_timeout: Duration,
    /// Chooses the provider anew, after the run has learned of other hosts.
    choose_provider: ChooseProvider,
    /// Where git is asked about the folder's history. It is `None` if git is not to be asked.
    pub(crate) history: Option<History>,
    /// Serializes fetching and copying binaries. Nodes are staged concurrently, and one fetch or copy serves them all.
    pub(crate) supply: tokio::sync::Mutex<()>,
    /// The backup that this run restores.
    pub(crate) restoring: Option<Arc<Unpacked>>,
    /// The workers that this run has tried to wake, and why that failed.
    pub(crate) unwakeable: BTreeMap<Name, String>,
    /// Whether this run has lost the lease and resumed. Git's history then says nothing about the files that it has
    /// read.
    pub(crate) has_resumed: bool,
}

impl Run {
    /// Switches to the provider for these hosts, and drops every connection that the former one has made.
    pub(crate) fn reconnect(&mut self, lock: &Lock) {
        self.provider = (self.choose_provider)(&self.desired.cluster, &self.workspace.path, lock, &self.cache);
        self.links.start_over(self.provider.clone());
        self.api.disconnect();
    }

    pub fn cluster(&self) -> &Cluster {
        &self.desired.cluster
    }

    /// Refuses machines that are not provably this cluster's.
    pub fn require_ours(&self, observed: &Observed) -> Result<()> {
        kubestead_plan::ownership(&self.desired, observed).map_err(|refusal| self.explain(refusal))
    }

    pub fn require_existing(&self, observed: &Observed) -> Result<()> {
        let name = self.cluster().name();
        anyhow::ensure!(
            observed.owner.is_some(),
            Diagnostic::new(format!("the cluster {name} does not exist"), "run `kubestead apply`")
        );
        Ok(())
    }

    /// Turns a refusal into an error. If the refusal names a field, the error points at that field in the cluster file.
    pub(crate) fn explain(&self, refusal: Refusal) -> anyhow::Error {
        match &refusal.field {
            Some(field) => self.workspace.file.problem_at(field, refusal.why).into(),
            None => refusal.into(),
        }
    }

    pub(crate) fn uploaded(&self) -> Option<&Content> {
        self.workspace.operator_inputs.as_ref().map(|inputs| &inputs.addons)
    }

    pub(crate) fn ask_consent(&self, plan: &Plan, covered: bool) -> Result<()> {
        blocking(|| self.ui.consent(plan, covered))
    }

    pub fn recipients(&self) -> Result<&[String]> {
        self.secrets().map(|_| self.desired.recipients.as_slice())
    }

    pub fn secrets(&self) -> Result<&Secrets> {
        let cure = "run `kubestead apply` to make the cluster; if it exists, get the file back from git or by `kubestead secrets recover`";
        self.desired.secrets.as_ref().with_context(|| Diagnostic::new("secrets.sops.yaml does not exist", cure))
    }

    /// The control-plane machines that exist, running or not.
    pub fn control_plane<'a>(&self, observed: &'a Observed) -> Vec<(&'a Name, &'a Machine)> {
        let control_plane_nodes = observed.control_plane_nodes(self.cluster());
        let exists = |(_, machine): &(&Name, &Machine)| !matches!(machine.state, MachineState::Blank);
        control_plane_nodes.iter().filter_map(|name| observed.machines.get_key_value(name)).filter(exists).collect()
    }

    pub async fn api_server(&self, observed: &Observed) -> Result<Server> {
        let running = self
            .control_plane(observed)
            .into_iter()
            .filter(|(_, machine)| !matches!(machine.state, MachineState::Stopped));
        self.api_server_among(running.map(|(name, _)| name)).await
    }

    pub async fn api_server_among(&self, nodes: impl Iterator<Item = &Name>) -> Result<Server> {
        let route = |node: &str| {
            let node = node.parse::<Name>();
            async move { self.provider.api(&node?).await }
        };
        self.api.ready(&nodes.map(Name::to_string).collect::<Vec<_>>(), route, self.secrets()?).await
    }
}

//! The engine, which observes, plans and executes in a loop until there is nothing left to do.

pub mod access;
mod addons;
mod adopt;
mod api;
mod apply;
mod backups;
mod bundle;
mod by_hand;
mod caller;
mod cloud_state;
mod consent;
mod credentials;
mod destroy;
mod dns;
mod doctor;
mod execute;
mod export;
mod failure;
mod foresee;
mod git;
mod hosts;
mod images;
mod job;
mod keys;
mod lease;
mod link;
mod mandate;
mod members;
mod named;
mod observe;
mod on_node;
pub mod operator;
mod orders;
mod plain_keys;
mod pull;
mod quorum;
mod record;
mod restore;
mod secrets_file;
mod start_over;
mod status;
mod tokens;
mod tools;
mod ui;
mod unpacked;
mod wait;
mod workspace;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use addons::AddonStatus;
pub use adopt::Discovery;
use anyhow::Result;
pub use backups::{Listed, Verified};
pub use bundle::{BundleOptions, Bundled};
pub use by_hand::{Handover, LogOptions, Logs};
pub use export::{Export, ExportedNode};
pub use failure::diagnose;
pub use kubestead_kubeapi::requests as api_requests;
pub use kubestead_pki::KeyKind;
use kubestead_plan::{Desired, Observed, Plan, Refusal};
pub use kubestead_plan::{Orders, Permits};
use kubestead_providers::Provider;
use kubestead_providers::artifacts::Cache;
use kubestead_spec::applied::Applied;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::{Diagnostic, Name};

pub use pull::{PullHost, open_secrets};
pub use status::{CertificateEntry, LastBackup, NodeStatus, Revocation, Status};
pub use tokens::Token;
pub use ui::{Event, Ui};
pub use unpacked::{Unpacked, recover_files};
pub use workspace::{Workspace, read_cluster};

use crate::caller::Caller;
use crate::link::Links;
use crate::on_node::OnNode;

/// The number of nodes that are worked on at once.
const PARALLEL: usize = 64;

/// One command's view of one cluster.
pub struct Engine {
    workspace: Workspace,
    desired: Desired,
    cache: Cache,
    provider: Arc<dyn Provider>,
    links: Arc<Links>,
    api: api::Servers,
    ui: Arc<dyn Ui>,
    /// The limit on each wait for nodes or the API.
    wait_timeout: Duration,
    caller: Caller,
    hosts_are_named: bool,
    /// The new nodes to remove again, as listed in the rollback of a step that has failed.
    given_up: Option<Vec<Name>>,
    /// The backup that this run restores.
    restoring: Option<Arc<Unpacked>>,
    /// The workers that this run has tried to wake, and why that failed.
    unwakeable: BTreeMap<Name, String>,
    addons: addons::Addons,
    /// The record of what this run applies. It is set once the user has agreed to the plan.
    applying: Option<Applied>,
    /// Whether this run has lost the lease and resumed. Git's history then says nothing about the files that it has
    /// read.
    has_resumed: bool,
    /// Whether this run removes the whole cluster, with all that its nodes hold.
    destroys: bool,
}

impl Engine {
    /// Makes an engine from the user's files, and changes nothing.
    pub fn open(file: &Path, ui: Arc<dyn Ui>, wait_timeout: Duration) -> Result<Self> {
        let workspace = Workspace::open(file)?;
        workspace.file.warnings.iter().for_each(|warning| ui.event(Event::Warning(warning)));
        if workspace.file.cluster.is_pulled() {
            return Self::open_pulled(workspace, ui, wait_timeout);
        }
        let (desired, cache) = (workspace.desired()?, Cache::from_environment()?);
        let provider = kubestead_providers::for_cluster(&desired.cluster, file, &desired.lock, &cache);
        Ok(Self::new(workspace, desired, cache, provider, ui, wait_timeout))
    }

    /// Replaces the agent's binary and the provider, for a program that is not the agent itself and has machines of its
    /// own. `machines` receives the provider that the cluster file names.
    pub fn with_machines(
        mut self,
        agent: &Path,
        machines: impl FnOnce(Arc<dyn Provider>) -> Arc<dyn Provider>,
    ) -> Result<Self> {
        self.workspace.agent = agent.into();
        let desired = self.workspace.desired()?;
        Ok(Self::new(self.workspace, desired, self.cache, machines(self.provider), self.ui, self.wait_timeout))
    }

    fn new(
        workspace: Workspace,
        desired: Desired,
        cache: Cache,
        provider: Arc<dyn Provider>,
        ui: Arc<dyn Ui>,
        wait_timeout: Duration,
    ) -> Self {
        let links = Arc::new(Links::new(provider.clone(), wait_timeout));
        Self {
            caller: Caller::CommandLine,
            workspace,
            desired,
            cache,
            provider,
            links,
            api: api::Servers::new(wait_timeout),
            ui,
            wait_timeout,
            hosts_are_named: false,
            given_up: None,
            restoring: None,
            unwakeable: BTreeMap::new(),
            addons: Default::default(),
            applying: None,
            has_resumed: false,
            destroys: false,
        }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.desired.cluster
    }

    /// Returns the steps that `apply` would run now.
    pub async fn plan(&mut self) -> Result<Plan> {
        self.plan_with(Orders::default()).await
    }

    /// Returns the steps that `apply` would run now with these orders.
    pub async fn plan_with(&mut self, orders: Orders) -> Result<Plan> {
        self.desired.orders = Orders { last: self.caller.node().cloned(), ..orders };
        let mut observed = self.observe_for_plan().await?;
        self.forget_lost_cluster(&observed);
        self.observe_addons(&mut observed).await?;
        let mut plan = self.plan_for(&observed)?;
        if let Some(refusal) = self.missing_consent(&plan, &observed).await {
            plan.notes.push(format!("warning: `apply` refuses this as it is, since {refusal}"));
        }
        self.foresee(&mut plan, &observed).await.map(|()| plan)
    }

    fn plan_for(&self, observed: &Observed) -> Result<Plan> {
        self.checked(kubestead_plan::plan(&self.desired, observed), observed)
    }

    fn checked(&self, plan: Result<Plan, Refusal>, observed: &Observed) -> Result<Plan> {
        let plan = plan.map_err(|refusal| self.explain(refusal))?;
        let unsafe_plan = |violation| {
            anyhow::anyhow!(Diagnostic::new(
                format!("the plan is not safe: {violation}"),
                "nothing was done; please report this as a bug"
            ))
        };
        kubestead_plan::checker::check(&plan, self.cluster(), observed).map_err(unsafe_plan)?;
        Ok(plan)
    }

    /// Refuses machines that are not provably this cluster's.
    fn require_ours(&self, observed: &Observed) -> Result<()> {
        kubestead_plan::ownership(&self.desired, observed).map_err(|refusal| self.explain(refusal))
    }

    fn require_existing(&self, observed: &Observed) -> Result<()> {
        let name = self.cluster().name();
        anyhow::ensure!(
            observed.owner.is_some(),
            Diagnostic::new(format!("the cluster {name} does not exist"), "run `kubestead apply`")
        );
        Ok(())
    }

    /// Turns a refusal into an error. If the refusal names a field, the error points at that field in the cluster file.
    fn explain(&self, refusal: Refusal) -> anyhow::Error {
        match &refusal.field {
            Some(field) => self.workspace.file.problem_at(field, refusal.why).into(),
            None => refusal.into(),
        }
    }
}

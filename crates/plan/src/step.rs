//! The steps of a plan. They say what is done to which thing; the content follows from the desired
//! state and from what earlier steps find, such as a new machine's address.

use std::fmt;

use kubestead_spec::Name;
use kubestead_spec::node::Component;
use serde::Serialize;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    /// Stages run one after another, and the steps of a stage together.
    pub stages: Vec<Vec<Step>>,
    /// What this plan leaves out, and why.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Step {
    pub action: Action,
    /// A node, the cluster, or one of the user's files.
    pub target: String,
    pub reason: String,
    pub disruption: Disruption,
    pub restarts: Vec<Component>,
    pub changes: Vec<Change>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    GenerateSecrets,
    LockArtifacts,
    FetchArtifacts,
    PinHostKeys,
    PrepareProvider,
    CreateMachine,
    StartMachine,
    InstallAgent,
    UpdateRoster,
    FoundCluster,
    /// A node's first generation.
    ConfigureNode,
    /// A later generation. The step lasts until it is healthy or has been rolled back.
    ReconfigureNode,
    /// A generation with another address. The node is healthy only once our objects name it too.
    MoveNode,
    PublishObjects,
    DeleteMachine,
    /// Takes all that is ours off a borrowed host.
    WipeHost,
    ReleaseProvider,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Disruption {
    None,
    /// Components restart. Pods keep running.
    Restart,
    /// The node's pods restart too.
    Pods,
    /// Data is lost for good.
    Destroy,
}

/// One setting's old and new value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Change {
    pub setting: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    pub(crate) fn stage(&mut self, steps: impl IntoIterator<Item = Step>) {
        let steps: Vec<Step> = steps.into_iter().collect();
        if !steps.is_empty() {
            self.stages.push(steps);
        }
    }
}

impl Step {
    pub(crate) fn new(action: Action, target: impl ToString, reason: impl Into<String>) -> Self {
        let (target, reason) = (target.to_string(), reason.into());
        Self { action, target, reason, disruption: Disruption::None, restarts: Vec::new(), changes: Vec::new() }
    }

    pub(crate) fn restarting(self, restarts: Vec<Component>) -> Self {
        Self { disruption: if restarts.is_empty() { self.disruption } else { Disruption::Restart }, restarts, ..self }
    }

    pub(crate) fn changing(self, changes: Vec<Change>) -> Self {
        Self { changes, ..self }
    }

    /// The node that the step acts on, if it acts on one.
    pub fn node(&self) -> Option<Name> {
        use Action::*;
        let on_node = matches!(
            self.action,
            CreateMachine
                | StartMachine
                | InstallAgent
                | UpdateRoster
                | ConfigureNode
                | ReconfigureNode
                | MoveNode
                | DeleteMachine
                | WipeHost
        );
        self.target.parse().ok().filter(|_| on_node)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::GenerateSecrets => "generate-secrets",
            Self::LockArtifacts => "lock-artifacts",
            Self::FetchArtifacts => "fetch-artifacts",
            Self::PinHostKeys => "pin-host-keys",
            Self::PrepareProvider => "prepare-provider",
            Self::CreateMachine => "create-machine",
            Self::StartMachine => "start-machine",
            Self::InstallAgent => "install-agent",
            Self::UpdateRoster => "update-roster",
            Self::FoundCluster => "found-cluster",
            Self::ConfigureNode => "configure-node",
            Self::ReconfigureNode => "reconfigure-node",
            Self::MoveNode => "move-node",
            Self::PublishObjects => "publish-objects",
            Self::DeleteMachine => "delete-machine",
            Self::WipeHost => "wipe-host",
            Self::ReleaseProvider => "release-provider",
        })
    }
}

impl Serialize for Action {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

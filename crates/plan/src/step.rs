//! The steps of a plan. They say what is done to which thing; the content follows from the desired
//! state and from what earlier steps find, such as a new machine's address.

use std::collections::BTreeSet;
use std::fmt;

use kubestead_spec::lock::Arch;
use kubestead_spec::node::Component;
use kubestead_spec::{Name, VersionRequest};
use serde::Serialize;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    /// Stages run one after another, and the steps of a stage together.
    pub stages: Vec<Vec<Step>>,
    /// What this plan leaves out, and why.
    pub notes: Vec<String>,
    /// The releases that its steps take binaries from.
    pub releases: BTreeSet<(VersionRequest, Arch)>,
    /// Only this many stages run, if some. The others are a forecast, and are planned anew by then.
    pub certain: Option<usize>,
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
    #[serde(skip)]
    pub detail: Detail,
    /// Set where a failure is to be undone, so that the cluster is as before: any learner is dropped, and these nodes,
    /// which have never served, go with their machines.
    #[serde(skip)]
    pub retreat: Option<Vec<Name>>,
}

/// What the executor must know of a step beyond its action and its target.
#[derive(Debug, Clone, PartialEq)]
pub enum Detail {
    None,
    Aim(Aim),
    Staged(Vec<Aim>),
    Snapshot(String),
    /// The drain of a node that will not come back.
    Leaving,
}

/// Which generation a node gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Aim {
    pub release: VersionRequest,
    pub part: Part,
}

/// How much of a node takes a release's binaries. Each part includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Agent,
    Etcd,
    ControlPlane,
    Whole,
}

/// What it takes to change a setting. One that is immutable is refused, and so is in no plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    Live,
    Restart,
    Drain,
    Replace,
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
    /// Sends a node the binaries of all that the plan has in store for it.
    StageNode,
    SnapshotEtcd,
    CordonNode,
    /// Cordons a node, and evicts its pods.
    DrainNode,
    /// Lifts a cordon of ours.
    UncordonNode,
    /// Waits until a node serves.
    AwaitNode,
    /// Waits until a new node serves, for no longer than the health timeout.
    ProveNode,
    /// Gives a new node the images that the user has loaded onto the others.
    CopyImages,
    AddLearner,
    PromoteMember,
    /// Takes a member out of etcd.
    RemoveMember,
    /// Revokes a node, and deletes its Node object.
    RemoveNode,
    RebootNode,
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
    /// The node's pods are evicted.
    Drain,
    /// Data is lost for good.
    Destroy,
}

/// One setting's old and new value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Change {
    pub setting: String,
    pub old: Option<String>,
    pub new: Option<String>,
    pub class: Class,
}

impl Change {
    pub(crate) fn live(setting: String, old: Option<String>, new: Option<String>) -> Self {
        Self { setting, old, new, class: Class::Live }
    }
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
        let (restarts, changes, retreat) = Default::default();
        Self { action, target, reason, disruption: Disruption::None, restarts, changes, detail: Detail::None, retreat }
    }

    pub(crate) fn restarting(self, restarts: Vec<Component>) -> Self {
        Self { disruption: if restarts.is_empty() { self.disruption } else { Disruption::Restart }, restarts, ..self }
    }

    pub(crate) fn changing(self, changes: Vec<Change>) -> Self {
        Self { changes, ..self }
    }

    pub(crate) fn with(self, detail: Detail) -> Self {
        Self { detail, ..self }
    }

    pub(crate) fn disrupting(self, disruption: Disruption) -> Self {
        Self { disruption, ..self }
    }

    pub(crate) fn or_give_up(self, retreat: &[Name]) -> Self {
        Self { retreat: Some(retreat.into()), ..self }
    }

    pub fn aim(&self) -> Option<Aim> {
        match self.detail {
            Detail::Aim(aim) => Some(aim),
            _ => None,
        }
    }

    /// Whether etcd or the API server on its node stops for a while.
    pub fn takes_a_member_down(&self) -> bool {
        self.restarts.iter().any(|component| matches!(component, Component::Etcd | Component::ApiServer))
    }

    /// The node that the step acts on, if it acts on one.
    pub fn node(&self) -> Option<Name> {
        use Action::*;
        let on_files = matches!(self.action, GenerateSecrets | LockArtifacts | FetchArtifacts | PinHostKeys);
        let on_cluster = matches!(self.action, PrepareProvider | FoundCluster | PublishObjects | ReleaseProvider);
        self.target.parse().ok().filter(|_| !on_files && !on_cluster)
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
            Self::StageNode => "stage-node",
            Self::SnapshotEtcd => "snapshot-etcd",
            Self::CordonNode => "cordon-node",
            Self::DrainNode => "drain-node",
            Self::UncordonNode => "uncordon-node",
            Self::AwaitNode => "await-node",
            Self::ProveNode => "prove-node",
            Self::CopyImages => "copy-images",
            Self::AddLearner => "add-learner",
            Self::PromoteMember => "promote-member",
            Self::RemoveMember => "remove-member",
            Self::RemoveNode => "remove-node",
            Self::RebootNode => "reboot-node",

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

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

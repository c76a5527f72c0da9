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
    /// What a rotation goes on to, once every node has acknowledged all stages. It is planned anew phase by phase.
    pub later: Vec<Step>,
    pub cost: Option<crate::Cost>,
}

/// The setting of a change by which a machine or the balancer loses its address.
pub const PUBLIC_ADDRESS: &str = "public address";

/// As `--delete` takes it.
pub fn volume_title(node: &Name) -> String {
    format!("Volume/{node}")
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Step {
    pub action: Action,
    /// A node, the cluster, an add-on, or one of the user's files.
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
    /// `upload` is for the one node whose copy goes to the bucket.
    Backup {
        reason: String,
        upload: bool,
    },
    /// The node that gets the backups of one that goes.
    Heir(Name),
    Save(Saving),
    Keys(KeyChange),
    /// The cluster file's new text.
    File(String),
    /// The drain of a node that will not come back, or the DNS of a cluster that goes.
    Leaving,
    /// The objects and releases of an add-on that may go. No other does.
    Deletions(Vec<String>),
    /// The nodes whose addresses leave DNS.
    Without(Vec<Name>),
}

/// Where the backup comes from that is saved on the caller's machine. The first source that gives one is taken.
#[derive(Debug, Clone, PartialEq)]
pub struct Saving {
    pub reason: String,
    /// The healthy members, which can take a fresh backup.
    pub healthy: Vec<Name>,
    /// The members whose files a fresh backup may be salvaged from.
    pub salvageable: Vec<Name>,
    /// The nodes that hold an earlier backup.
    pub holders: Vec<Name>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyChange {
    Begin,
    Advance,
    RevokeAdmins,
    /// No node is kubeadm's any more.
    FinishAdoption,
    /// Writes the desired secrets as they are.
    Save,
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
    UpdateSecrets,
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
    /// Sends a control-plane node the binaries that the operator may need.
    StockNode,
    /// Writes the Cluster resource, and all else that the operator works from.
    UpdateResource,
    BackUp,
    /// Copies the backups of a node that goes to one that stays.
    HandOnBackups,
    /// Puts a backup into the caller's state folder.
    SaveBackup,
    /// Waits until every namespace has the new CA.
    AwaitBundles,
    /// Waits until no pod on a node has a bundle without the new CA, or a token from the old key.
    RefreshPods,
    /// Gives pods the time to read their new tokens.
    AwaitClients,
    RestartWorkloads,
    ReissueTokens,
    DeleteTokens,
    RewriteSecrets,
    /// Sends a node a snapshot, and has it build a member's data from that.
    PrepareMember,
    StopMember,
    StartMember,
    /// Puts right the objects that a restore has brought back from another time.
    SettleRestore,
    CordonNode,
    /// Cordons a node, and evicts its pods.
    DrainNode,
    /// Lifts a cordon of ours.
    UncordonNode,
    /// Waits until a node serves.
    AwaitNode,
    /// Waits until a node has the roster's stage of encryption, and its new tunnels answer.
    AwaitTunnels,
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
    ApplyAddon,
    /// Deletes what has left an add-on.
    PruneAddon,
    /// Deletes what an add-on that has left the file has brought.
    RemoveAddon,
    /// Completes the cluster file with what an adoption must keep.
    UpdateFile,
    /// Takes a node from kubeadm's files to its first generation, or back if that fails.
    AdoptNode,
    /// Makes a server of the user's one of the cluster's.
    ClaimMachine,
    ResizeMachine,
    /// Makes, attaches or grows a node's volume.
    UpdateVolume,
    DeleteVolume,
    /// Makes, changes or deletes the cloud's load balancer.
    UpdateBalancer,
    UpdateDns,
}

impl Action {
    pub fn is_for_addon(self) -> bool {
        matches!(self, Self::ApplyAddon | Self::PruneAddon | Self::RemoveAddon)
    }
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
    /// Objects of an add-on, or the balancer, are deleted.
    Delete,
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
    pub fn live(setting: String, old: Option<String>, new: Option<String>) -> Self {
        Self { setting, old, new, class: Class::Live }
    }
}

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flatten()
    }

    /// All that a user is shown.
    pub fn shown(&self) -> impl Iterator<Item = &Step> {
        self.steps().chain(&self.later)
    }

    pub fn has(&self, action: Action) -> bool {
        self.steps().any(|step| step.action == action)
    }

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    /// Whether, before this stage, a machine has gone whose successor does not serve yet, or a member still lacks its vote.
    pub fn is_halfway(&self, stage: usize) -> bool {
        use Action::*;
        let (done, rest) = self.stages.split_at(stage);
        let last =
            |actions: &[Action]| done.iter().rposition(|steps| steps.iter().any(|step| actions.contains(&step.action)));
        let is_open =
            |begin: &[Action], end| last(begin) > last(&[end]) && rest.iter().flatten().any(|step| step.action == end);
        is_open(&[RemoveMember, AddLearner], PromoteMember) || is_open(&[RemoveNode, DeleteMachine], ConfigureNode)
    }

    pub(crate) fn stage(&mut self, steps: impl IntoIterator<Item = Step>) {
        let steps: Vec<Step> = steps.into_iter().collect();
        if !steps.is_empty() {
            self.stages.push(steps);
        }
    }
}

impl Step {
    pub fn new(action: Action, target: impl ToString, reason: impl Into<String>) -> Self {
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
        let on_files = matches!(
            self.action,
            UpdateFile | GenerateSecrets | UpdateSecrets | LockArtifacts | FetchArtifacts | PinHostKeys
        );
        let on_cluster = matches!(
            self.action,
            UpdateResource
                | PrepareProvider
                | FoundCluster
                | PublishObjects
                | ReleaseProvider
                | SettleRestore
                | SaveBackup
                | UpdateBalancer
                | UpdateDns
        );
        let on_objects = matches!(
            self.action,
            AwaitBundles | AwaitClients | RestartWorkloads | ReissueTokens | DeleteTokens | RewriteSecrets
        );
        self.target.parse().ok().filter(|_| !on_files && !on_cluster && !on_objects && !self.action.is_for_addon())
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
            Self::StockNode => "stock-node",
            Self::UpdateResource => "update-resource",
            Self::UpdateSecrets => "update-secrets",
            Self::BackUp => "back-up",
            Self::HandOnBackups => "hand-on-backups",
            Self::SaveBackup => "save-backup",
            Self::AwaitBundles => "await-bundles",
            Self::RefreshPods => "refresh-pods",
            Self::AwaitClients => "await-clients",
            Self::RestartWorkloads => "restart-workloads",
            Self::ReissueTokens => "reissue-tokens",
            Self::DeleteTokens => "delete-tokens",
            Self::RewriteSecrets => "rewrite-secrets",
            Self::PrepareMember => "prepare-member",
            Self::StopMember => "stop-member",
            Self::StartMember => "start-member",
            Self::SettleRestore => "settle-restore",

            Self::CordonNode => "cordon-node",
            Self::DrainNode => "drain-node",
            Self::UncordonNode => "uncordon-node",
            Self::AwaitNode => "await-node",
            Self::AwaitTunnels => "await-tunnels",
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
            Self::ApplyAddon => "apply-addon",
            Self::PruneAddon => "prune-addon",
            Self::RemoveAddon => "remove-addon",
            Self::UpdateFile => "update-file",
            Self::AdoptNode => "adopt-node",
            Self::ClaimMachine => "claim-machine",
            Self::ResizeMachine => "resize-machine",
            Self::UpdateVolume => "update-volume",
            Self::DeleteVolume => "delete-volume",
            Self::UpdateBalancer => "update-balancer",
            Self::UpdateDns => "update-dns",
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

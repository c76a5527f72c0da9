//! Requests and their responses. Either may carry a body of raw bytes.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use jiff::Timestamp;
use kubestead_pki::Signed;
use kubestead_spec::applied::Applied;
use kubestead_spec::backup::BackupFile;
use kubestead_spec::lock::Artifact;
use kubestead_spec::node::{Component, Leaf};
use kubestead_spec::roster::Founding;
use kubestead_spec::{ClusterId, Digest, Interval, Name, PublicKey};
use serde::{Deserialize, Serialize};

use crate::{BackupCall, Made, Report};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Without `since`, the agent checks the node afresh. With it, the agent waits up to a second
    /// for its status to differ from that revision.
    Report {
        since: Option<u64>,
    },
    /// Binds a blank node to a cluster. Only over standard input and output.
    Enrol(Enrolment),
    GetRoster,
    PutRoster(Signed),
    /// Records the founding. It starts nothing.
    Found(Signed),
    PutGeneration(Signed),
    /// Asks which of these binaries the node lacks, and how much of each it has.
    Stage(BTreeMap<Name, Artifact>),
    /// The body is the piece.
    PutArtifact {
        name: Name,
        artifact: Artifact,
        offset: u64,
    },
    GetArtifact {
        name: Name,
        artifact: Artifact,
        offset: u64,
    },
    /// Takes or renews this agent's part of the lease, for as long as the connection lasts. The body of the
    /// answer is the `Term`.
    Lease(Holder),
    /// Asks a control-plane node what was last applied to the cluster.
    GetApplied,
    PutApplied(Box<Applied>),
    /// A worker asks for its certificates. The roster decides what they say.
    Sign(BTreeMap<Leaf, PublicKey>),
    /// The same, for a worker that has taken a shorter lifetime before this node has.
    SignWithin(BTreeMap<Leaf, PublicKey>, Interval),
    /// After `Done`, the connection leads to that node's agent, starting with its greeting.
    Relay(Name),
    /// Passes one request on to that node's agent, and brings back the response.
    Forward(Name, Box<Request>),
    /// Asks all these nodes at once for their reports.
    Reports(Vec<Name>),
    /// The roster, if its serial is above this one.
    RosterAfter(u64),
    /// A node that has joined asks for its first generation, and shows the template that it has read.
    Welcome(Signed),
    /// Asks a control-plane host in pull mode who it is, and which files it has.
    Introduce,
    /// Pauses or resumes repairs. The answer comes once no pass that began before is under way.
    Pause(bool),
    /// The last lines of the journal come in the body.
    Logs {
        component: Option<Component>,
        lines: u32,
    },
    /// Imports an image archive that has been sent as an artifact, and drops the archive.
    ImportImage {
        name: Name,
        artifact: Artifact,
    },
    /// Records that the user has loaded images of these names, for new nodes to copy.
    NoteImages(Vec<String>),
    /// Has the operator's cache hold these binaries, which have been staged, and no others.
    Stock(Vec<(Name, Artifact)>),
    /// For the etcd member on this node.
    Etcd(EtcdCall),
    Backup(BackupCall),
    Restore(RestoreCall),
    TakeOver(TakeOverCall),
    /// The content of the secrets file comes in the body. Only over standard input and output.
    GetSecrets,
    Pods(PodQuery),
    /// How many Secrets etcd has under each encryption key.
    CountSecrets,
    /// Stops the API server and its controllers gently, and hands etcd's leadership on. Nothing is started again for as
    /// long as the connection lasts, or until it brings a call to join.
    StepDown,
    /// Steps down, and reboots the machine unless it has booted since the report that said this.
    Reboot {
        boot: u64,
    },
}

impl Request {
    /// Whether an agent takes this only from the run that has its vote, if any run has.
    pub fn needs_lease(&self) -> bool {
        match self {
            Self::Etcd(call) => !matches!(call, EtcdCall::List),
            Self::PutRoster(_)
            | Self::PutApplied(_)
            | Self::Found(_)
            | Self::PutGeneration(_)
            | Self::Restore(_)
            | Self::TakeOver(_)
            | Self::StepDown
            | Self::Reboot { .. } => true,
            _ => false,
        }
    }
}

/// Each is answered with the members as they are afterwards, and can be repeated.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum EtcdCall {
    List,
    AddLearner(Ipv4Addr),
    /// Refused until that learner has caught up, and its port answers.
    Promote(Ipv4Addr),
    Remove(u64),
}

/// In their order. Each can be repeated.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RestoreCall {
    /// The body is a piece of the snapshot.
    Put {
        snapshot: Artifact,
        offset: u64,
    },
    /// Builds a member's data from it, beside that which runs.
    Prepare {
        snapshot: Artifact,
        etcdutl: Artifact,
        founding: Founding,
        bump: u64,
    },
    /// Stops the control plane and moves etcd's data aside, so that not even a reboot brings the old member back.
    Stop {
        returns: bool,
    },
    Start,
    /// The cluster's objects have been put right too.
    Settle,
}

/// For a host that kubeadm runs. Each brings the node's first generation, whose binaries have been staged.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TakeOverCall {
    /// Backs up kubeadm's etcd, with the user's files as they are now. It starts nothing.
    BackUp { generation: Signed, reason: String, cluster: String, lock: String },
    /// Puts it in the place of kubeadm's files. If it is not healthy in time, those come back.
    Switch(Signed),
}

/// Which pods have files from keys that are on their way out.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodQuery {
    /// The old CA and the new, in PEM. A bundle with the one must have the other.
    pub authorities: Option<(String, String)>,
    /// The keys that no token may be from.
    pub old_key_ids: Vec<String>,
    /// Whether to restart the kubelet if there are any, which has it write those files anew.
    pub refresh: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdMember {
    pub id: u64,
    /// Empty for one that was added later, until it has started.
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub learner: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Response {
    Done,
    Refused(String),
    Report(Box<Report>),
    Roster(Option<Signed>),
    /// Each missing binary, with the offset that its upload resumes from.
    Missing(BTreeMap<Name, u64>),
    Applied(Option<Box<Applied>>),
    /// Another run has the lease, or has had it since the caller did.
    Held(Holder),
    Certificates(BTreeMap<Leaf, String>),
    Reports(BTreeMap<Name, Result<Report, String>>),
    Welcome {
        roster: Signed,
        generation: Signed,
    },
    Standing(PullStatus),
    Members(Vec<EtcdMember>),
    Made(Made),
    Counts(BTreeMap<String, u64>),
    Backups(Vec<BackupFile>),
    /// By their UIDs.
    Pods(Vec<String>),
}

/// What a control-plane host in pull mode says of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullStatus {
    pub introduction: Signed,
    /// The hash of all that it would make the cluster from. None while it cannot read that.
    pub inputs: Option<Digest>,
    /// Why the cluster is not as those say, if it knows of a reason.
    pub waiting: Option<String>,
}

/// The cluster that a node belongs to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    pub cluster: ClusterId,
    pub name: Name,
    /// The keys whose generations and rosters the node takes.
    pub signers: Vec<PublicKey>,
}

/// One run of a command that changes the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// Random, so that a run that reconnects is known again.
    pub run: u64,
    pub command: String,
    pub user: String,
    pub host: String,
    pub pid: u32,
    pub since: Timestamp,
}

impl Holder {
    /// The command of a control-plane agent that changes the roster, or finishes the last request of a run that has
    /// died. It holds the lease only for a moment.
    pub const AGENT: &str = "agent";
    /// The command of a run by a host in pull mode.
    pub const PULL: &str = "agent pull";
    /// The command of a run on a control-plane node.
    pub const OPERATOR: &str = "agent operate";
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, user, host, pid, since, .. } = self;
        write!(f, "`kubestead {command}`, run by {user} on {host} (process {pid}) since {since:.0}")
    }
}

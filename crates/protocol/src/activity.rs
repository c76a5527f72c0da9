//! What is being done on a node: the run that holds its vote, and the agent's recent repairs.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kubestead_spec::Name;
use serde::{Deserialize, Serialize};

use crate::holder::Holder;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Activity {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<ActiveRun>,
    /// The last few repairs since the agent started, with the newest last.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub repairs: Vec<Repair>,
}

/// A run that has an agent's vote for the lease.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ActiveRun {
    pub holder: Holder,
    pub progress: Progress,
}

/// How far a run has come. The run sends this with each renewal of the lease, so it costs no request of its own. It is
/// empty until the user has agreed to a plan, and for a run of an earlier release.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Progress {
    pub done: usize,
    /// The number of steps that are known so far. It rises when a later round of planning finds more.
    pub total: usize,
    /// Some steps of the current stage, followed by the next few.
    pub steps: Vec<StepProgress>,
    /// What the run waits for outside its steps, such as a node that is not Ready yet.
    pub waiting: Vec<String>,
    /// The nodes that may be unhealthy because of the run.
    pub nodes: BTreeSet<Name>,
    /// Whether the run founds or restores the cluster, which therefore does not serve yet.
    pub starts_cluster: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepProgress {
    pub action: String,
    pub target: String,
    pub state: StepState,
    /// What a running step waits for.
    pub waiting: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StepState {
    Failed,
    Running,
    Done,
    #[serde(other)]
    Pending,
}

/// Something that an agent has put right by itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    /// When the repair was last made.
    pub at: Timestamp,
    pub node: Name,
    pub message: String,
    pub count: u64,
}

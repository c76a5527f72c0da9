//! The cluster layer's decisions: desired and observed state to steps. No I/O.

pub mod checker;
mod diff;
mod nodespec;
pub mod objects;
mod observed;
mod planner;
pub mod roster;
pub mod serving;
mod step;

use kubestead_pki::Secrets;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::lock::{Arch, Lock, Release};
use kubestead_spec::node::Binary;
use kubestead_spec::{Invalid, VersionRequest};

pub use nodespec::node_spec;
pub use observed::{Api, Machine, MachineState, Observed};
pub use planner::{founding, ownership, plan, plan_destroy};
pub use step::{Action, Change, Disruption, Plan, Step};

/// The user's three files, and the agent that this program would install.
#[derive(Debug, Clone)]
pub struct Desired {
    pub cluster: Cluster,
    /// None while the secrets file does not exist.
    pub secrets: Option<Secrets>,
    pub lock: Lock,
    pub agent: Binary,
}

impl Desired {
    /// What the file asks for, narrowed to the patch that runs already, so that `1.34` stays put.
    pub fn version(&self, observed: &Observed) -> VersionRequest {
        let running =
            observed.specs().map(|spec| spec.kubernetes).find(|running| self.cluster.spec.version.admits(*running));
        running.map_or(self.cluster.spec.version, Into::into)
    }

    pub fn release(&self, observed: &Observed, arch: Arch) -> Option<&Release> {
        self.lock.release(self.version(observed), self.cluster.spec.artifacts.source, arch)
    }
}

/// Why there is no plan. Nothing has been changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}\nhelp: {}", .why.cause, .why.cure)]
pub struct Refusal {
    pub why: Invalid,
    /// The dotted path of the field at fault, where the cluster file is.
    pub field: Option<String>,
}

impl Refusal {
    fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { why: Invalid::new(cause, cure), field: None }
    }

    fn at(self, field: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..self }
    }
}

impl From<kubestead_pki::Error> for Refusal {
    fn from(error: kubestead_pki::Error) -> Self {
        Self::new(error.to_string(), "restore secrets.sops.yaml from git")
    }
}

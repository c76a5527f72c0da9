//! The cluster layer's decisions: desired and observed state to steps. No I/O.

pub mod admission;
pub mod checker;
mod diff;
pub mod foresight;
pub mod hosts;
mod nodespec;
pub mod objects;
mod observed;
mod planner;
pub mod preflight;
pub mod roster;
mod route;
pub mod serving;
pub mod settings;
mod step;

use std::collections::{BTreeMap, BTreeSet};

use kubestead_pki::{Certificate, Secrets};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::lock::{Arch, Lock, Release};
use kubestead_spec::node::Binary;
use kubestead_spec::{Invalid, Name, Secret, VersionRequest};

pub use nodespec::{node_spec, partial_spec, template};
pub use observed::{Api, Machine, MachineState, Observed};
pub use planner::{founding, ownership, plan, plan_destroy, plan_reboot, plan_retreat};
pub use route::Route;
pub use step::{Action, Aim, Change, Class, Detail, Disruption, Part, Plan, Step};

/// The user's files, and the agents that this program would install.
#[derive(Debug, Clone)]
pub struct Desired {
    pub cluster: Cluster,
    /// None while the secrets file does not exist.
    pub secrets: Option<Secrets>,
    pub lock: Lock,
    /// What the bundle offers, with source `bundle`.
    pub bundled: Vec<Release>,
    pub agents: BTreeMap<Arch, Binary>,
    /// The content of the files that the cluster file names, by those names.
    pub files: BTreeMap<String, Secret>,
    /// What is wrong with them. It stops a plan, but not `status` or `destroy`.
    pub faults: Vec<Refusal>,
    pub orders: Orders,
}

/// What the command line asks for beyond the file.
#[derive(Debug, Clone, Default)]
pub struct Orders {
    /// Nodes to give a new machine and a new identity.
    pub replace: BTreeSet<Name>,
    /// Nodes that do not answer, and are to be dropped as they are.
    pub forget: BTreeSet<Name>,
}

impl Desired {
    /// What the file asks for, narrowed to the patch that runs already, so that `1.34` stays put.
    pub fn version(&self, observed: &Observed) -> VersionRequest {
        let running = observed.versions().filter(|running| self.cluster.spec.version.admits(*running)).max();
        running.map_or(self.cluster.spec.version, Into::into)
    }

    pub fn release(&self, observed: &Observed, arch: Arch) -> Option<&Release> {
        self.locked(self.version(observed), arch)
    }

    pub fn locked(&self, version: VersionRequest, arch: Arch) -> Option<&Release> {
        self.lock.release(version, self.cluster.spec.artifacts.source, arch)
    }

    pub fn file(&self, name: &str) -> Result<&Secret, Refusal> {
        self.files.get(name).ok_or_else(|| Refusal::new(format!("cannot read {name}"), "put the file back"))
    }

    /// The API's names for which the user's own certificate is served. Pods and nodes ask for none of them.
    pub fn own_names(&self) -> Vec<String> {
        let api = &self.cluster.spec.api;
        let own =
            api.certificate.as_ref().and_then(|own| Certificate::parse(self.files.get(&own.cert_file)?.expose()).ok());
        let internal = |name: &str| {
            ["localhost", "kubernetes"].contains(&name)
                || name.starts_with("kubernetes.default")
                || name.parse::<std::net::IpAddr>().is_ok()
        };
        api.all_names()
            .into_iter()
            .filter(|name| !internal(name) && own.as_ref().is_some_and(|own| own.covers(name)))
            .collect()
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
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { why: Invalid::new(cause, cure), field: None }
    }

    pub fn at(self, field: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..self }
    }
}

impl From<kubestead_pki::Error> for Refusal {
    fn from(error: kubestead_pki::Error) -> Self {
        Self::new(error.to_string(), "restore secrets.sops.yaml from git")
    }
}

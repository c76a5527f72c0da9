//! Makes the cluster layer's decisions, by turning desired and observed state into steps. This crate does no I/O.

pub mod addons;
pub mod admission;
pub mod adoption;
pub mod balancers;
pub mod bundles;
pub mod checker;
mod cost;
mod diff;
pub mod dns;
pub mod encryption;
mod etcd_version;
pub mod foresight;
pub mod hosts;
pub mod job;
pub mod keys;
mod nodespec;
pub mod objects;
mod observed;
pub mod operator;
mod planner;
pub mod pod_security;
pub mod preflight;
pub mod record;
pub mod restored;
pub mod roster;
mod route;
pub mod safeguards;
pub mod serving;
pub mod settings;
mod step;
pub mod warnings;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kubestead_pki::{Certificate, KeyKind, NewKeys, Secrets};
use kubestead_spec::backup::BucketSpec;
use kubestead_spec::cluster::{Cluster, Runtime};
use kubestead_spec::lock::{self, Arch, Lock, Release};
use kubestead_spec::node::{Binary, Login};
use kubestead_spec::{Diagnostic, Name, Secret, VersionRequest};
pub use nodespec::{next_spec, node_spec, template};
pub use observed::{Api, Machine, MachineState, Observed};
pub use planner::{
    Permits, founding, ownership, permit_destroy, plan, plan_destroy, plan_last_start, plan_reboot, plan_rollback,
};
pub use route::Route;
pub use step::{
    Action, BackupReason, BackupSources, Binaries, Change, Class, Cost, Disruption, KeyChange, Operation, Part,
    Payload, Plan, PlannedRoster, PlannedSpec, Records, Setting, Step, Target, Values, changes_between, nodes_of,
};

/// The reason given for the API and etcd being unavailable before the cluster has been founded.
pub const NO_CLUSTER: &str = "the cluster does not exist";

/// The desired state: the user's files, and the agents that this program would install.
#[derive(Debug, Clone)]
pub struct Desired {
    pub cluster: Cluster,
    /// The cluster's secrets, or `None` while the secrets file does not exist.
    pub secrets: Option<Secrets>,
    /// The recipients that the secrets file is encrypted to. Backups are encrypted to them too.
    pub recipients: Vec<String>,
    pub lock: Lock,
    /// The releases that the bundle offers, if the artifact source is `bundle`.
    pub bundled: Vec<Release>,
    pub agents: BTreeMap<Arch, Binary>,
    /// The oldest glibc version that each agent needs. A statically linked agent has no entry.
    pub agents_glibc: BTreeMap<Arch, (u32, u32)>,
    /// The content of each file that the cluster file names, keyed by the name that it uses.
    pub files: BTreeMap<String, Secret>,
    /// The problems found in those files. They stop a plan, but not `status` or `destroy`.
    pub faults: Vec<Refusal>,
    pub orders: Orders,
    pub learned: Learned,
}

/// Values that nodes need, and that come from the cloud instead of the cluster file.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Learned {
    /// The address of the cloud's load balancer, if that balancer serves the API.
    pub balancer: Option<String>,
    pub operator_keys: Vec<String>,
}

impl Learned {
    /// A placeholder for the address of a load balancer that an earlier step of the same plan creates.
    pub const UNMADE: &str = "the-new-balancer.invalid";

    pub fn from(cluster: &Cluster, cloud_state: &kubestead_spec::cloud_state::CloudState) -> Self {
        let address = cloud_state.balancer.as_ref().and_then(|own| own.address.as_deref()).unwrap_or(Self::UNMADE);
        let serves_api = cluster.spec.load_balancer.as_ref().is_some_and(|own| own.api);
        Self {
            balancer: serves_api.then(|| address.to_ascii_lowercase()),
            operator_keys: cloud_state.operator_keys.clone(),
        }
    }
}

/// What the command line asks for beyond the file.
#[derive(Debug, Clone, Default)]
pub struct Orders {
    /// Nodes to give a new machine and a new identity.
    pub replace: BTreeSet<Name>,
    /// Nodes that do not answer, and are to be removed from the cluster without any change to their machines.
    pub forget: BTreeSet<Name>,
    /// Members whose etcd data is to be rebuilt from the other members.
    pub rebuild: BTreeSet<Name>,
    /// The kinds of keys whose rotation is to begin.
    pub rotate: BTreeSet<KeyKind>,
    /// The new keys for that rotation.
    pub new_keys: Option<NewKeys>,
    /// Whether old keys are retired without waiting for pods to read their new tokens.
    pub retire_now: bool,
    /// Whether workloads that may have cached the old CA are restarted.
    pub restart_workloads: bool,
    /// Whether stopped machines are left stopped.
    pub leave_stopped: bool,
    pub revoke_admins: bool,
    /// Whether the cluster file overrides changes that were applied, or made in the Cluster resource, since the file
    /// was last up to date.
    pub overwrite: bool,
    /// Whether data may be deleted although the cluster is protected.
    pub unprotect: bool,
    /// Whether a new cluster, with a new ID and new keys, takes the place of one whose machines are gone.
    pub start_over: bool,
    /// The job of a command other than `apply`. Such a command does not carry out pending edits of the cluster file.
    pub job: Option<job::Job>,
    /// The node that the run itself executes on. It is changed after the other nodes, as far as the order allows.
    pub last: Option<Name>,
    pub restore: Option<Restoring>,
    /// The nodes, add-ons, volumes and other holders of data that may be deleted, as `--delete` names them.
    pub delete: BTreeSet<String>,
    /// Whether add-ons are left unchanged. A restore, a rotation or a replacement must not depend on the add-ons'
    /// files, or on DNS.
    pub leave_addons: bool,
    /// The add-on steps that this run has already tried, each as its action and the add-on's name.
    pub tried: BTreeSet<(Action, Name)>,
}

/// Describes a restore. The desired version, secrets and lock have already been adjusted to its backup.
#[derive(Debug, Clone, PartialEq)]
pub struct Restoring {
    pub taken_at: Timestamp,
    /// Whether the user's secrets file and lock file, respectively, differ from the desired ones and must be saved.
    pub saves_secrets: bool,
    pub saves_lock: bool,
    /// Whether the user's secrets and the backup's have diverged, so that neither derives from the other.
    pub is_fork: bool,
}

impl Orders {
    /// Returns whether the user has allowed `title`, such as `Node/web-1`, to be deleted with its data.
    pub fn may_delete(&self, title: &str) -> bool {
        self.delete.iter().any(|given| given.eq_ignore_ascii_case(title))
    }

    /// Removes the orders that a plan has carried out, and records its add-on steps as tried.
    pub fn strike(&mut self, done: &Plan, observed: &Observed) {
        for step in done.steps() {
            match &step.operation {
                Operation::UpdateSecrets(KeyChange::Begin(_)) => {
                    self.rotate.clear();
                    self.new_keys = None;
                }
                Operation::UpdateSecrets(KeyChange::RevokeAdmins) => self.revoke_admins = false,
                _ => {}
            }
            if let Some(addon) = step.addon() {
                self.tried.insert((step.action(), addon.clone()));
            }
        }
        if done.certain.is_none() {
            (self.replace, self.rebuild, self.restore) = Default::default();
            self.forget.retain(|name| observed.is_revoked(name));
        }
    }
}

impl Desired {
    /// Returns the version that the cluster file asks for, narrowed to the newest matching patch that already runs. A
    /// request such as `1.34` therefore causes no upgrade.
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

    /// Returns the packages that the cluster file needs for an architecture, beyond those that every release has.
    pub fn extras(&self, arch: Arch) -> Vec<&'static str> {
        let extras = [
            (lock::CRIO, self.cluster.spec.runtime == Runtime::Crio),
            (lock::HELM, arch == Arch::OURS && self.cluster.has_charts() && !self.orders.leave_addons),
        ];
        extras.into_iter().filter(|(_, needed)| *needed).map(|(package, _)| package).collect()
    }

    /// Returns whether the run needs binaries to execute on this machine, whatever the nodes' architecture is.
    pub fn runs_tools(&self) -> bool {
        self.cluster.is_tuned()
            || self.cluster.has_charts()
            || self.cluster.spec.addons.iter().any(|addon| addon.kustomize.is_some())
    }

    pub fn file(&self, name: &str) -> Result<&Secret, Refusal> {
        self.files.get(name).ok_or_else(|| Refusal::new(format!("cannot read {name}"), "put the file back"))
    }

    /// Returns the S3 bucket for backups, or `None` if the cluster file names none.
    pub fn bucket(&self) -> Result<Option<BucketSpec>, Refusal> {
        let Some(s3) = &self.cluster.spec.backup.s3 else { return Ok(None) };
        let folders = s3.prefix.split('/').filter(|word| !word.is_empty()).chain([self.cluster.name().as_str()]);
        Ok(Some(BucketSpec {
            endpoint: s3.endpoint.clone(),
            bucket: s3.bucket.clone(),
            region: s3.region.clone(),
            path_style: !s3.virtual_host,
            folder: folders.map(|word| format!("{word}/")).collect(),
            login: Login {
                username: s3.access_key_id.clone(),
                password: Secret::new(self.file(&s3.secret_key_file)?.expose().trim()),
            },
            trust: s3.ca_file.as_ref().map(|file| self.file(file)).transpose()?.map(|pem| pem.expose().into()),
        }))
    }

    /// Returns the names by which clients outside the cluster may reach the API.
    pub fn api_names(&self) -> Vec<String> {
        let (cluster, mut names) = (&self.cluster, self.cluster.spec.api.all_names());
        let record = cluster.zone().zip(cluster.api_record()).map(|(zone, name)| zone.absolute(&name));
        names.extend(
            record
                .into_iter()
                .chain(self.learned.balancer.clone())
                .filter(|name| !names.contains(name))
                .collect::<Vec<_>>(),
        );
        names
    }

    /// Returns the API's names for which the user's own certificate is served. Pods and nodes use none of these names.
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

/// The reason why no plan can be made. Nothing has been changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{why}")]
pub struct Refusal {
    pub why: Diagnostic,
    /// The dotted path of the field at fault, if the fault is in the cluster file.
    pub field: Option<String>,
}

impl Refusal {
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { why: Diagnostic::new(cause, cure), field: None }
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

//! The user's files: the cluster file, and beside it the secrets and the lock.

mod home;
pub mod named;
pub mod operator_inputs;
mod own_node;
mod plain_keys;
mod pull_host;
mod secrets_file;
pub(crate) mod text_file;
mod unpacked;
pub(crate) mod uploaded;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kubestead_pki::Secrets;
use kubestead_plan::Desired;
use kubestead_spec::cluster::{Artifacts, Loaded};
use kubestead_spec::lock::{Arch, Lock};
use kubestead_spec::{BadInput, cluster, layout, yaml};
use kubestead_sys::{caller, files};

pub use self::home::Home;
use self::operator_inputs::OperatorInputs;
pub use self::own_node::OwnNode;
pub use self::pull_host::PullHost;
pub use self::unpacked::{Unpacked, recover_files};

pub struct Workspace {
    pub path: PathBuf,
    pub file: Loaded,
    pub home: Home,
    /// The agent for hosts of this machine's architecture.
    pub agent: PathBuf,
    /// Where the lock is, if not beside the file.
    pub lock: Option<PathBuf>,
    /// On a node, the secrets and their recipients. There is no file for them, and they never change.
    pub node_secrets: Option<(Secrets, Vec<String>)>,
    /// The operator's inputs, which take the place of every file that the cluster file names.
    pub operator_inputs: Option<OperatorInputs>,
}

/// Reads and validates a cluster file. It needs neither root nor a network.
pub fn read_cluster(path: &Path) -> Result<Loaded> {
    let bytes = files::read_up_to(path, yaml::MAX_FILE_BYTES).map_err(|error| match error.kind() {
        ErrorKind::NotFound => BadInput::new(
            format!("{} does not exist", path.display()),
            "write one with `kubestead init`, or name yours with -f",
        ),
        _ => BadInput::new(format!("cannot read {}: {error}", path.display()), "name a readable cluster file with -f"),
    })?;
    Ok(cluster::load(&path.display().to_string(), &bytes)?)
}

pub fn read_optional(path: &Path) -> Result<Option<Vec<u8>>> {
    files::optional(files::read_up_to(path, yaml::MAX_FILE_BYTES))
        .with_context(|| format!("cannot read {}", path.display()))
}

impl Workspace {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::of(path, read_cluster(path)?))
    }

    pub fn of(path: &Path, file: Loaded) -> Self {
        Self {
            file,
            path: path.to_owned(),
            home: Home::Usual,
            agent: layout::OWN_BINARY.into(),
            lock: None,
            node_secrets: None,
            operator_inputs: None,
        }
    }

    fn lock_path(&self) -> PathBuf {
        self.lock.clone().unwrap_or_else(|| self.path.with_file_name("cluster.lock"))
    }

    pub fn desired(&self) -> Result<Desired> {
        let path = self.lock_path();
        let lock = read_optional(&path)?.map(|bytes| Lock::parse(&path.display().to_string(), &bytes)).transpose()?;
        let (secrets, recipients) = match self.node_secrets.clone() {
            None => self.open_secrets()?.map(|opened| (opened.secrets, opened.recipients)).unzip(),
            given => given.unzip(),
        };
        let mut desired = Desired {
            cluster: self.file.cluster.clone(),
            secrets,
            recipients: recipients.unwrap_or_default(),
            lock: lock.unwrap_or_default(),
            bundled: Vec::new(),
            agents: [(Arch::OURS, named::agent(&self.agent_file(Arch::OURS))?)].into(),
            agents_glibc: Default::default(),
            files: Default::default(),
            faults: Vec::new(),
            orders: Default::default(),
            learned: self.operator_inputs.as_ref().map(|inputs| inputs.learned.clone()).unwrap_or_default(),
        };
        desired.cluster.name_hosts(&desired.lock.hosts);
        named::read(self, &mut desired);
        let needs = |arch: &Arch| Some((*arch, kubestead_sys::elf::glibc(&self.agent_file(*arch)).ok()??));
        desired.agents_glibc = desired.agents.keys().filter_map(needs).collect();
        Ok(desired)
    }

    /// Resolves a path that is written in the cluster file.
    pub fn resolve(&self, path: &str) -> PathBuf {
        kubestead_providers::beside(&self.path, path)
    }

    /// Returns the file's `artifacts`, with its path resolved so that it is valid from the current directory.
    pub fn artifacts(&self) -> Artifacts {
        let artifacts = self.file.cluster.spec.artifacts.clone();
        Artifacts { path: artifacts.path.as_ref().map(|path| self.resolve(path).display().to_string()), ..artifacts }
    }

    /// Returns the path of the agent's binary for an architecture. For this machine's, that is normally this very
    /// program.
    pub(crate) fn agent_file(&self, arch: Arch) -> PathBuf {
        if let Some(operator_inputs) = &self.operator_inputs {
            return operator_inputs.foreign_agent(arch).unwrap_or(layout::OWN_BINARY.into());
        }
        match self.file.cluster.spec.artifacts.agents.get(&arch) {
            Some(path) if arch != Arch::OURS => self.resolve(path),
            _ => self.agent.clone(),
        }
    }

    pub fn write_lock(&self, lock: &Lock) -> Result<()> {
        caller::write(&self.lock_path(), lock.to_yaml(), files::PUBLIC)
    }
}

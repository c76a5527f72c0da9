//! The user's files: the cluster file, and beside it the secrets and the lock.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use kubestead_pki::Secrets;
use kubestead_pki::sops::{self, Keyring};
use kubestead_plan::Desired;
use kubestead_spec::cluster::{self, Artifacts, Loaded};
use kubestead_spec::lock::{Arch, Lock};
use kubestead_spec::node::Authority;
use kubestead_spec::{BadInput, yaml};
use kubestead_sys::files;

use crate::{Event, Ui, named};

const OWN_BINARY: &str = "/proc/self/exe";

pub struct Workspace {
    pub path: PathBuf,
    pub file: Loaded,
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

fn read_optional(path: &Path) -> Result<Option<Vec<u8>>> {
    files::optional(files::read_up_to(path, yaml::MAX_FILE_BYTES))
        .with_context(|| format!("cannot read {}", path.display()))
}

/// Under sudo, a file in the user's folder should still be the user's.
pub(crate) fn hand_over(path: &Path) -> Result<()> {
    let folder = std::path::absolute(path)?.parent().map(Path::metadata).transpose()?;
    if let Some(folder) = folder.filter(|_| rustix::process::geteuid().is_root()) {
        // Some file systems have no owners to change.
        let _ = std::os::unix::fs::chown(path, Some(folder.uid()), Some(folder.gid()));
    }
    Ok(())
}

/// The home folder of whoever ran sudo.
fn callers_home() -> Option<PathBuf> {
    let user = std::env::var("SUDO_UID").ok().filter(|_| rustix::process::geteuid().is_root())?;
    let entry = std::process::Command::new("getent").args(["passwd", &user]).output().ok()?.stdout;
    Some(PathBuf::from(String::from_utf8(entry).ok()?.split(':').nth(5)?)).filter(|home| home.is_dir())
}

/// Where sops itself looks for age keys. Under sudo that is the caller's place, unless only root has keys,
/// so that the next command needs no sudo to open the secrets.
pub(crate) fn age_key_path() -> Result<PathBuf> {
    const KEYS: &str = "sops/age/keys.txt";
    if let Some(named) = kubestead_sys::path_variable("SOPS_AGE_KEY_FILE") {
        return Ok(named);
    }
    let own = kubestead_sys::xdg("XDG_CONFIG_HOME", ".config")?.join(KEYS);
    let callers = callers_home().map(|home| home.join(".config").join(KEYS));
    Ok(callers.filter(|_| !own.exists() && kubestead_sys::path_variable("XDG_CONFIG_HOME").is_none()).unwrap_or(own))
}

pub(crate) fn keyring() -> Result<Keyring> {
    let (mut keyring, path) = (Keyring::default(), age_key_path()?);
    if let Some(keys) = std::env::var_os("SOPS_AGE_KEY") {
        keyring.add(keys.as_encoded_bytes()).context("cannot use SOPS_AGE_KEY")?;
    }
    if let Some(keys) = read_optional(&path)? {
        keyring.add(&keys).with_context(|| format!("cannot use {}", path.display()))?;
    }
    Ok(keyring)
}

impl Workspace {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { file: read_cluster(path)?, path: path.to_owned() })
    }

    fn secrets_path(&self) -> PathBuf {
        self.path.with_file_name("secrets.sops.yaml")
    }

    fn lock_path(&self) -> PathBuf {
        self.path.with_file_name("cluster.lock")
    }

    pub(crate) fn desired(&self) -> Result<Desired> {
        let path = self.lock_path();
        let lock = read_optional(&path)?.map(|bytes| Lock::parse(&path.display().to_string(), &bytes)).transpose()?;
        let mut desired = Desired {
            cluster: self.file.cluster.clone(),
            secrets: self.secrets()?,
            lock: lock.unwrap_or_default(),
            bundled: Vec::new(),
            agents: [(Arch::OURS, named::agent(&self.agent_file(Arch::OURS))?)].into(),
            files: Default::default(),
            faults: Vec::new(),
            orders: Default::default(),
        };
        desired.cluster.name_hosts(&desired.lock.hosts);
        named::read(self, &mut desired);
        Ok(desired)
    }

    /// Where a path in the cluster file leads.
    pub(crate) fn resolve(&self, path: &str) -> PathBuf {
        kubestead_providers::beside(&self.path, path)
    }

    /// The file's `artifacts`, with a path that holds from here.
    pub(crate) fn artifacts(&self) -> Artifacts {
        let artifacts = self.file.cluster.spec.artifacts.clone();
        Artifacts { path: artifacts.path.as_ref().map(|path| self.resolve(path).display().to_string()), ..artifacts }
    }

    /// This very program, where it fits.
    pub(crate) fn agent_file(&self, arch: Arch) -> PathBuf {
        let named = self.file.cluster.spec.artifacts.agents.get(&arch).filter(|_| arch != Arch::OURS);
        named.map_or(OWN_BINARY.into(), |path| self.resolve(path))
    }

    /// None only if the file does not exist. One that does not open is an error, never a reason for new keys.
    pub fn secrets(&self) -> Result<Option<Secrets>> {
        let path = self.secrets_path();
        let Some(bytes) = read_optional(&path)? else { return Ok(None) };
        let restore = "restore the file from git; it is the only copy of the cluster's keys outside the cluster";
        let fault = |cause: String, cure: &str| anyhow!("cannot open {}: {cause}\nhelp: {cure}", path.display());
        // The problem is not quoted with its lines, which someone may have decrypted.
        let document = yaml::Document::read("", &bytes).map_err(|problems| {
            let first = problems
                .list
                .first()
                .map(|problem| format!("line {}: {}", problems.position(problem).0, problem.cause));
            fault(first.unwrap_or_default(), restore)
        })?;
        let key_path = age_key_path()?;
        let content = sops::decrypt(&document.root, &keyring()?).map_err(|error| match error {
            sops::Error::NoKey(_) => fault(
                error.to_string(),
                &format!("put that age key in {}, or name its file in SOPS_AGE_KEY_FILE", key_path.display()),
            ),
            _ => fault(error.to_string(), restore),
        })?;
        Secrets::from_value(content).map(Some).map_err(|error| fault(error.to_string(), restore))
    }

    /// Never replaces a secrets file or an age key.
    pub(crate) fn generate_secrets(&self, desired: &Desired, ui: &dyn Ui) -> Result<Secrets> {
        let key_path = age_key_path()?;
        if keyring()?.recipient().is_none() && !key_path.exists() {
            let new: Vec<&Path> =
                key_path.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
            // If another run has just made one, that one serves.
            match files::create(&key_path, Keyring::generate().expose(), files::PRIVATE) {
                Ok(()) => ui.event(Event::Notice(&format!(
                    "Made a new age key in {}. Back it up: without it, secrets.sops.yaml cannot be opened.",
                    key_path.display()
                ))),
                Err(error) if !key_path.exists() => return Err(error),
                Err(_) => {}
            }
            new.into_iter().rev().try_for_each(hand_over)?;
        }
        let keyless = || {
            format!(
                "{} holds no age key\nhelp: add one with age-keygen, or remove the file to have one made",
                key_path.display()
            )
        };
        let (recipient, now) = (keyring()?.recipient().with_context(keyless)?, Timestamp::now());
        let mut secrets = Secrets::generate(self.file.cluster.name(), now)?;
        secrets.authorities.extend(named::own_authority(desired)?.map(|pair| (Authority::Kubernetes, vec![pair])));
        let content = secrets.to_value();
        let text = sops::encrypt(content.as_object().context("secrets are a map")?, &[recipient], now)?;
        files::create(&self.secrets_path(), text, files::PUBLIC)?;
        hand_over(&self.secrets_path()).map(|()| secrets)
    }

    pub(crate) fn write_lock(&self, lock: &Lock) -> Result<()> {
        files::write(&self.lock_path(), lock.to_yaml(), files::PUBLIC)?;
        hand_over(&self.lock_path())
    }
}

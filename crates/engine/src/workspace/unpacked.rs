//! Opening a backup on this machine.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use kubestead_backup::Contents;
use kubestead_pki::Secrets;
use kubestead_providers::artifacts::Cache;
use kubestead_spec::lock::{Artifact, Lock, Release};
use kubestead_spec::survey::numbers;
use kubestead_spec::{BadInput, ClusterId, Diagnostic};
use kubestead_sys::{caller, files};

use super::home::Home;

/// A backup that has been decrypted and checked to be complete.
pub struct Unpacked {
    pub contents: Contents,
    pub secrets: Secrets,
    pub snapshot: File,
    pub artifact: Artifact,
    /// etcd's cluster token. It is new for each run, so that no old member can be mistaken for a restored one.
    pub token: String,
}

impl Unpacked {
    pub fn read(title: &str, file: File, cache: &Cache, home: &Home) -> Result<Self> {
        let snapshot = cache.scratch_file()?;
        let (contents, artifact) = Contents::read(title, file, &home.keyring()?, &snapshot)?;
        let secrets = Secrets::from_value(serde_json::from_str(contents.secrets.expose()).unwrap_or_default())?;
        Ok(Self { contents, secrets, snapshot, artifact, token: ClusterId(kubestead_pki::random()).to_string() })
    }

    pub fn from_path(path: &Path, cache: &Cache, home: &Home) -> Result<Self> {
        let cure = "name a file from `kubestead backup create`, or a backup that `kubestead backup list` shows";
        let file = files::open_input(path);
        let file = file.map_err(|error| BadInput::new(format!("cannot read {}: {error}", path.display()), cure))?;
        Self::read(&path.display().to_string(), file, cache, home)
    }

    pub fn releases(&self) -> Vec<Release> {
        Lock::parse("", self.contents.lock.as_bytes()).map(|lock| lock.releases).unwrap_or_default()
    }

    pub fn require_etcd(&self, version: &str) -> Result<()> {
        let taken = &self.contents.manifest.etcd;
        let series = |version: &str| numbers(version).into_iter().take(2).collect::<Vec<_>>();
        let cause = format!("the backup is from etcd {taken}, and this source has {version}");
        ensure!(
            series(taken) <= series(version),
            BadInput::new(cause, "nothing has stopped; set artifacts.source as it was then")
        );
        Ok(())
    }
}

/// Writes the cluster file and the lock from a backup, for a user who has only the backup and the age key. No existing
/// file is replaced.
pub fn recover_files(backup: &Path, cluster_file: &Path) -> Result<()> {
    let Contents { cluster, lock, .. } =
        Unpacked::from_path(backup, &Cache::from_environment()?, &Home::Usual)?.contents;
    ensure!(
        !cluster.is_empty(),
        Diagnostic::new("the backup has no cluster file", "write one with the cluster's name and ranges")
    );
    let lock_file = cluster_file.with_file_name("cluster.lock");
    // Only the releases are kept. New hosts have other keys, and the old hosts should not be looked for.
    let lock = Lock {
        releases: Lock::parse("", lock.as_bytes()).map(|lock| lock.releases).unwrap_or_default(),
        ..Lock::default()
    };
    if !lock_file.exists() {
        caller::create(&lock_file, lock.to_yaml(), files::PUBLIC)?;
    }
    caller::create(cluster_file, cluster, files::PUBLIC)
}

//! Verifies that a backup can be restored.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kubestead_backup::{Manifest, secrets_by_key};
use kubestead_engine::Run;
use kubestead_engine::binaries::fetch_release;
use kubestead_etcd::Scratch;
use kubestead_spec::lock::{Arch, Release};
use kubestead_spec::{Diagnostic, Name};
use kubestead_sys::files;
use serde::Serialize;

use super::find::open_backup;

#[derive(Debug, Serialize)]
pub struct Verified {
    #[serde(flatten)]
    pub manifest: Manifest,
    pub cluster: Name,
    pub objects: u64,
    pub secrets: u64,
}

/// Restores a backup into a lone etcd on this machine, and checks that the backup holds the key of every Secret
/// there. It needs no cluster.
pub async fn verify_backup(run: &Run, given: &Path) -> Result<Verified> {
    let mut backup = open_backup(run, given).await?;
    let manifest = backup.contents.manifest.clone();
    let from = run.workspace.artifacts();
    let locked = backup.releases().into_iter().chain(run.desired.lock.releases.clone());
    let fits = |release: &Release| {
        (release.kubernetes, release.arch, release.source) == (manifest.kubernetes, Arch::OURS, from.source)
    };
    let release = match locked.into_iter().find(fits) {
        Some(release) => fetch_release(run, &release).await.map(|()| release)?,
        None => run.cache.resolve(&from, manifest.kubernetes.into(), Arch::OURS).await?,
    };
    let program = |name: &str| {
        anyhow::Ok(
            run.cache
                .store()
                .path(&name.parse()?, &release.binary(name).with_context(|| format!("the lock lacks {name}"))?.1),
        )
    };
    let folder = run.cache.scratch()?;
    let snapshot = folder.path().join("snapshot.db");
    let data = folder.path().join("data");
    files::make_private_folder(folder.path())?;
    backup.snapshot.rewind()?;
    std::io::copy(&mut backup.snapshot, &mut File::create(&snapshot)?)?;
    kubestead_etcd::restore(&program("etcdutl")?, &snapshot, &data, &[]).await?;
    let etcd = Scratch::start(&program("etcd")?, folder.path()).await?;
    let objects = etcd.client().count("/registry/").await?;
    let secrets = secrets_by_key(etcd.client()).await?;
    ensure!(objects > 0, "the backup holds no object of Kubernetes");
    let has_key = |name: &str| name.is_empty() || backup.secrets.holds_encryption_key(name);
    if let Some((name, count)) = secrets.iter().find(|(name, _)| !has_key(name)) {
        bail!(Diagnostic::new(
            format!("{count} Secrets in it are under the key {name}, which it lacks"),
            "take another backup"
        ));
    }
    Ok(Verified { manifest, cluster: backup.secrets.cluster_name, objects, secrets: secrets.values().sum() })
}

//! Gets locked binaries into this machine's cache, among them kubectl and Helm, which run here.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kubestead_spec::Name;
use kubestead_spec::lock::{Arch, HELM, Release};

use crate::run::Run;

/// Returns the path of a tool in the locked version, or else in the version that a run would lock. The tool is
/// fetched if the cache lacks it.
pub async fn locked_tool(run: &Run, name: &str) -> Result<PathBuf> {
    // Add-ons are applied concurrently, and the mutex lets one fetch serve them all.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let from = run.workspace.artifacts();
    let version = run.cluster().spec.version;
    let mut release = match run.desired.locked(version, Arch::OURS) {
        Some(locked) => locked.clone(),
        None => run.cache.resolve(&from, version, Arch::OURS).await?,
    };
    run.cache.complete(&from, &mut release, &Vec::from_iter((name == HELM).then_some(HELM))).await?;
    let name = name.parse::<Name>()?;
    let store = run.cache.store();
    let (_, file) = release.binary(name.as_str()).with_context(|| format!("cluster.lock lacks {name}"))?;
    if !store.has(&name, &file) {
        fetch_release(run, &release).await?;
    }
    Ok(store.path(&name, &file))
}

/// Fetches a release into the cache. The provider's seed is tried first, since it may have files that the source no
/// longer offers.
pub async fn fetch_release(run: &Run, release: &Release) -> Result<()> {
    if let Some(seed) = run.provider.seed() {
        let mut seeded = release.binaries().filter(|(name, _, file)| seed.has(name, file));
        seeded.try_for_each(|(name, _, file)| run.cache.store().share(&seed, name, &file))?;
    }
    run.cache.fetch(&run.workspace.artifacts(), release).await
}

//! The lock of a host in pull mode. It follows the cluster's, so that every host would run the same binaries.

use anyhow::Result;
use kubestead_engine::Run;
use kubestead_engine::workspace::{PullHost, read_optional};
use kubestead_plan::objects::{APPLIED, sealed_lock};
use kubestead_spec::layout;
use kubestead_spec::lock::{Lock, Release};
use kubestead_sys::files;
use kubestead_sys::store::Store;

fn is_same(one: &Release, other: &Release) -> bool {
    (one.kubernetes, one.arch, one.source) == (other.kubernetes, other.arch, other.source)
}

async fn applied_lock(run: &Run) -> Option<Lock> {
    let client = run.api_server_among(run.cluster().control_plane_nodes().iter()).await.ok()?.client;
    sealed_lock(&client.get_as(APPLIED.0).await.ok()??, run.secrets().ok()?)
}

/// Updates the host's lock. It starts from the cluster's releases, and overrides them with those of a lock beside
/// the cluster file, and then with `own`, the release of the source `paths`.
pub async fn update_lock(run: &mut Run, own: Option<&Release>) -> Result<()> {
    let mut lock = run.desired.lock.clone();
    let beside = run.workspace.path.with_file_name("cluster.lock");
    if let Some(applied) = applied_lock(run).await {
        lock.releases = applied.releases;
    }
    if own.is_some() {
        // An earlier release is kept for as long as a generation on this node uses it.
        let runs = |release: &Release| {
            let mut servers = release.binaries().filter(|(name, ..)| name.as_str() == "kube-apiserver");
            servers.any(|(name, _, file)| Store::new(layout::STORE).has(name, &file))
        };
        lock.releases.retain(|release| runs(release) && run.cache.missing(release).is_empty());
    }
    let given = read_optional(&beside)?.map(|bytes| Lock::parse(&beside.display().to_string(), &bytes)).transpose()?;
    for release in given.iter().flat_map(|given| &given.releases) {
        // A known release may have more packages than the given one, since a run may have added Helm to it.
        let covers =
            |known: &Release| release.packages.iter().all(|(name, package)| known.packages.get(name) == Some(package));
        if !lock.releases.iter().any(|known| is_same(known, release) && covers(known)) {
            lock.releases.retain(|known| !is_same(known, release));
            lock.releases.push(release.clone());
        }
    }
    lock.releases.retain(|known| own.is_none_or(|own| !is_same(known, own)));
    lock.releases.extend(own.cloned());
    lock.releases.sort_by_key(|release| (release.kubernetes, release.arch));
    files::ensure(&PullHost::lock_path(), lock.to_yaml(), files::PUBLIC)?;
    run.desired.lock = lock;
    Ok(())
}

//! Packing what a cluster file needs for a site without internet.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use kubestead_engine::Run;
use kubestead_engine::blocking::blocking;
use kubestead_providers::artifacts::bundle;
use kubestead_spec::cluster::{Artifacts, Source};
use kubestead_spec::lock::{Arch, Artifact};
use kubestead_spec::{BadInput, Version, VersionRequest};
use serde::Serialize;

pub struct BundleOptions {
    /// Overrides the cluster file's source of artifacts.
    pub source: Option<Source>,
    /// The version that an upgrade starts from. The default is the oldest version in the lock.
    pub from: Option<VersionRequest>,
    pub arches: Vec<Arch>,
    pub images: Vec<String>,
}

#[derive(Serialize)]
pub struct Bundled {
    #[serde(flatten)]
    pub file: Artifact,
    pub kubernetes: BTreeSet<Version>,
    pub arches: BTreeSet<Arch>,
    pub images: BTreeSet<String>,
}

/// Writes a bundle to `to`, with the locked releases where there are any. Neither the lock nor the cluster is
/// changed.
pub async fn write_bundle(run: &Run, to: &Path, options: &BundleOptions) -> Result<Bundled> {
    let spec = &run.cluster().spec;
    let lock = &run.desired.lock;
    let from = Artifacts { source: options.source.unwrap_or(spec.artifacts.source), ..run.workspace.artifacts() };
    if from.source == Source::Bundle {
        bail!(BadInput::new(
            "the file's source is a bundle itself",
            "say what to pack, with --source upstream or --source packages"
        ));
    }
    if from.source == Source::Paths {
        bail!(BadInput::new(
            "the file's binaries are the hosts' own",
            "say what to pack, with --source upstream or --source packages"
        ));
    }
    let mut arches: BTreeSet<Arch> = options.arches.iter().copied().collect();
    if arches.is_empty() {
        // This machine's architecture is included for kubectl.
        arches.extend(
            lock.releases
                .iter()
                .map(|release| release.arch)
                .chain(spec.artifacts.agents.keys().copied())
                .chain([Arch::OURS]),
        );
    }
    let oldest = options.from.or(lock.releases.iter().map(|release| release.kubernetes).min().map(Into::into));
    let oldest = oldest.filter(|oldest| oldest.minor < spec.version.minor);
    let between = oldest
        .into_iter()
        .flat_map(|oldest| oldest.minor + 1..spec.version.minor)
        .map(|minor| VersionRequest { minor, patch: None });
    let mut releases = Vec::new();
    let mut images = BTreeSet::new();
    for mut version in oldest.into_iter().chain(between).chain([spec.version]) {
        for arch in &arches {
            let mut release = match lock.release(version, from.source, *arch) {
                Some(locked) => run.cache.fetch(&from, locked).await.map(|()| locked.clone())?,
                None => run.cache.resolve(&from, version, *arch).await?,
            };
            version = release.kubernetes.into();
            run.cache.complete(&from, &mut release, &run.desired.extras(*arch)).await?;
            for image in &options.images {
                images.extend(bundle::add_image(&run.cache, &mut release, image).await?);
            }
            releases.push(release);
        }
    }
    let kubernetes = releases.iter().map(|release| release.kubernetes).collect();
    let write = || bundle::write(to, releases, &run.cache.store());
    let file = blocking(|| kubestead_sys::caller::owning(to, write))?;
    Ok(Bundled { file, kubernetes, arches, images })
}

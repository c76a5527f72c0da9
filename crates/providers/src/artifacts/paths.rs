//! The source `paths`: binaries that the host has already. Nothing is downloaded.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use kubestead_spec::cluster::{Artifacts, Source, binaries_of};
use kubestead_spec::lock::{Arch, Package, Release};
use kubestead_spec::{Diagnostic, VersionRequest};
use kubestead_sys::store::Store;

/// Returns the path of every binary of the packages that the cluster file names.
pub fn files(from: &Artifacts) -> impl Iterator<Item = PathBuf> {
    let packages = from.packages.iter();
    packages.flat_map(|(name, package)| binaries_of(name).iter().map(|binary| Path::new(&package.path).join(binary)))
}

/// Builds a release from the host's binaries. It hashes them, and makes the store refer to them.
pub fn release(from: &Artifacts, version: VersionRequest, store: &Store) -> Result<Release> {
    let named = from.packages.iter().find(|(name, _)| name.as_str() == "kubernetes");
    let named = named.map(|(_, package)| package.version.to_string()).unwrap_or_default();
    let kubernetes = named.parse().ok().filter(|found| version.admits(*found)).ok_or_else(|| {
        anyhow!(Diagnostic::new(
            format!("this needs Kubernetes {version}, and artifacts.packages has {named}"),
            "upgrade by one minor at a time"
        ))
    })?;
    let mut release = Release { kubernetes, arch: Arch::OURS, source: Source::Paths, packages: Default::default() };
    for (name, installed) in &from.packages {
        let mut package = Package { version: installed.version.to_string(), binaries: Default::default() };
        for binary in binaries_of(name) {
            let path = Path::new(&installed.path).join(binary);
            let binary = binary.parse()?;
            ensure!(
                path.is_file(),
                Diagnostic::new(
                    format!("{} does not exist", path.display()),
                    format!("correct artifacts.packages.{name}.path")
                )
            );
            let file = store.adopt(&binary, &path)?;
            package.binaries.insert(binary, file);
        }
        release.packages.insert(name.clone(), package);
    }
    Ok(release)
}

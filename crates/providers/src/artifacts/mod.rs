//! Finding the binaries of a release, and keeping them in the cache by hash.

pub mod bundle;
mod download;
mod packages;
pub mod paths;
mod unpack;
mod upstream;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use kubestead_spec::cluster::{Artifacts, Source};
use kubestead_spec::lock::{Arch, Artifact, CRIO, HELM, Lock, Package, Release};
use kubestead_spec::{Diagnostic, Digest, Name, VersionRequest};
use kubestead_sys::files::{self, Record};
use kubestead_sys::store::Store;
pub(crate) use packages::{DEADLINE, SUITE, finish_mmdebstrap};
use serde::{Deserialize, Serialize};

/// How long a lookup of the newest version is reused, and how long leftover scratch folders are kept.
const DAY: Duration = Duration::from_secs(86_400);

/// The version of Helm. It is from the series that supports every Kubernetes version that Kubestead supports.
const HELM_VERSION: &str = "4.0.5";

type Packages = BTreeMap<Name, Package>;

/// Packages that are fetched together.
enum Lot {
    Conda(VersionRequest),
    CondaHelm,
    Debian,
    Upstream(upstream::Project),
}

impl Lot {
    /// Returns the lot of a package that not every release has, or `None` if the source does not offer it.
    fn extra(from: &Artifacts, package: &'static str, release: &Release) -> Option<Self> {
        match from.source {
            Source::Packages => (package == HELM).then_some(Self::CondaHelm),
            Source::Upstream => Some(Self::Upstream(upstream::extra(package, release))),
            Source::Bundle | Source::Paths => None,
        }
    }
}

/// A record of the packages that a lot resolved to, so that a warm cache needs no network.
#[derive(Serialize, Deserialize)]
struct Index {
    packages: Packages,
}

impl Record for Index {
    const FORMAT: u32 = 1;
}

/// The cache folder. Everything in it can be fetched or built again.
#[derive(Debug, Clone)]
pub struct Cache {
    root: PathBuf,
    is_on_node: bool,
}

fn is_older_than_a_day(path: &Path) -> bool {
    path.metadata().and_then(|meta| meta.modified()).is_ok_and(|time| time.elapsed().is_ok_and(|age| age > DAY))
}

impl Cache {
    /// Returns the cache at `kubestead` in the XDG cache folder.
    pub fn from_environment() -> Result<Self> {
        Ok(Self::at(kubestead_sys::xdg("XDG_CACHE_HOME", ".cache")?.join("kubestead")))
    }

    pub fn at(root: PathBuf) -> Self {
        Self { root, is_on_node: false }
    }

    /// Returns the operator's cache on a node. A node has neither the user's bundle nor the tools that fetch packages.
    pub fn on_node() -> Self {
        Self { root: kubestead_spec::layout::OPERATOR_CACHE.into(), is_on_node: true }
    }

    fn require_source(&self, from: &Artifacts) -> Result<()> {
        anyhow::ensure!(
            !self.is_on_node || from.source == Source::Upstream,
            Diagnostic::new(
                "the control plane lacks binaries for this, and fetches only from the source `upstream`",
                "run `kubestead apply`, which also sends each release in operator.versions"
            )
        );
        Ok(())
    }

    pub fn store(&self) -> Store {
        Store::new(self.root.join("store"))
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Creates a temporary folder on the cache's file system. It also removes the folders that killed runs left there
    /// more than a day ago.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let parent = self.folder("scratch");
        files::make_folder(&parent).with_context(|| format!("cannot make {}", parent.display()))?;
        for old in files::list(&parent)?.iter().map(|name| parent.join(name)).filter(|path| is_older_than_a_day(path)) {
            files::remove_tree(&old)?;
        }
        Ok(tempfile::tempdir_in(parent)?)
    }

    /// Creates a file on the cache's file system that has no name, so that not even a killed run leaves it behind.
    pub fn scratch_file(&self) -> Result<std::fs::File> {
        let make = || files::make_folder(&self.root).and_then(|()| tempfile::tempfile_in(&self.root));
        make().with_context(|| format!("cannot make a file in {}", self.root.display()))
    }

    /// Stores a build of the agent, and drops those that no run has stored for a day.
    pub fn add_agent(&self, name: &Name, content: impl std::io::Read) -> Result<Artifact> {
        let folder = |digest: &Digest| self.folder("store").join(digest.to_string());
        self.store()
            .retain(|digest| !(folder(digest).join(name.as_str()).exists() && is_older_than_a_day(&folder(digest))))?;
        self.store().add(name, content)
    }

    pub fn missing(&self, release: &Release) -> Vec<Name> {
        let store = self.store();
        release.binaries().filter(|(name, _, file)| !store.has(name, file)).map(|(name, ..)| name.clone()).collect()
    }

    fn holds(&self, packages: &Packages) -> bool {
        let store = self.store();
        packages.values().flat_map(|package| &package.binaries).all(|(name, file)| store.has(name, file))
    }

    async fn lots(&self, from: &Artifacts, version: VersionRequest, locked: Option<&Release>) -> Result<Vec<Lot>> {
        let usual = match from.source {
            Source::Packages => vec![Lot::Conda(version), Lot::Debian],
            Source::Bundle | Source::Paths => Vec::new(),
            Source::Upstream => {
                upstream::projects(from, version, locked).await?.into_iter().map(Lot::Upstream).collect()
            }
        };
        let extras = locked.into_iter().flat_map(|release| {
            [HELM, CRIO]
                .into_iter()
                .filter(|package| release.has(package))
                .filter_map(|package| Lot::extra(from, package, release))
        });
        Ok(usual.into_iter().chain(extras).collect())
    }

    /// Adds the packages in `extras` that a release lacks, and leaves their binaries in the cache.
    pub async fn complete(&self, from: &Artifacts, release: &mut Release, extras: &[&'static str]) -> Result<()> {
        for package in extras.iter().filter(|package| !release.has(package)).collect::<Vec<_>>() {
            let cure = "make the bundle anew with `kubestead bundle`, from this cluster file";
            let lot = Lot::extra(from, package, release)
                .with_context(|| Diagnostic::new(format!("the source has no {package}"), cure))?;
            release.packages.extend(self.resolve_lot(from, &lot, release.arch).await?);
        }
        Ok(())
    }

    /// Replaces a release's etcd with another version. Only the source `upstream` offers a choice of versions.
    pub async fn with_etcd(&self, from: &Artifacts, release: &mut Release, version: &str) -> Result<()> {
        let ours = release.binary("etcd").map_or("none", |(version, _)| version);
        anyhow::ensure!(
            from.source == Source::Upstream,
            kubestead_spec::BadInput::new(
                format!("the cluster has run etcd {version}, and this source has {ours}, which may not read its data"),
                "nothing was changed; use the source `upstream`, from which that very etcd is taken",
            )
        );
        let lot = Lot::Upstream(upstream::Project { name: "etcd", version: version.into() });
        release.packages.extend(self.resolve_lot(from, &lot, release.arch).await?);
        Ok(())
    }

    async fn download(&self, from: &Artifacts, lot: &Lot, arch: Arch, locked: Option<&Release>) -> Result<Packages> {
        self.require_source(from)?;
        match lot {
            Lot::Conda(version) => packages::conda(self, *version, arch, locked).await,
            Lot::CondaHelm => packages::helm(self, arch, locked).await,
            Lot::Debian => packages::debian(self, arch, locked).await,
            Lot::Upstream(project) => project.download(self, from, arch).await,
        }
    }

    async fn unpack_bundle(&self, from: &Artifacts) -> Result<Vec<Release>> {
        self.require_source(from)?;
        let path = PathBuf::from(from.path.as_ref().context("artifacts.path is not set")?);
        let store = self.store();
        tokio::task::spawn_blocking(move || bundle::read(&path, Some(&store))).await?
    }

    /// Chooses exact versions for a request, and leaves their binaries in the cache.
    pub async fn resolve(&self, from: &Artifacts, version: VersionRequest, arch: Arch) -> Result<Release> {
        if from.source == Source::Paths {
            let from = from.clone();
            let store = self.store();
            return tokio::task::spawn_blocking(move || paths::release(&from, version, &store)).await?;
        }
        if from.source == Source::Bundle {
            let offer = Lock { releases: self.unpack_bundle(from).await?, ..Lock::default() };
            let has: Vec<String> =
                offer.releases.iter().map(|release| format!("{} for {}", release.kubernetes, release.arch)).collect();
            return offer.release(version, from.source, arch).cloned().with_context(|| {
                Diagnostic::new(
                    format!("the bundle lacks Kubernetes {version} for {arch}: it has {}", has.join(", ")),
                    "make one for this file with `kubestead bundle`",
                )
            });
        }
        let lots = self.lots(from, version, None).await?;
        let packages: Packages = try_join_all(lots.iter().map(|lot| self.resolve_lot(from, lot, arch)))
            .await?
            .into_iter()
            .flatten()
            .collect();
        let kubelet = packages.values().find(|package| package.binaries.keys().any(|name| name.as_str() == "kubelet"));
        // conda's versions end in `=build`.
        let found = kubelet
            .and_then(|package| package.version.split('=').next()?.parse().ok())
            .filter(|found| version.admits(*found));
        let kubernetes = found.with_context(|| format!("the source did not deliver Kubernetes {version}"))?;
        Ok(Release { kubernetes, arch, source: from.source, packages })
    }

    async fn resolve_lot(&self, from: &Artifacts, lot: &Lot, arch: Arch) -> Result<Packages> {
        let (key, moves) = match lot {
            Lot::Conda(version) => (format!("conda-{version}"), version.patch.is_none()),
            Lot::CondaHelm => (format!("conda-helm-{HELM_VERSION}"), false),
            Lot::Debian => ("debian".into(), true),
            Lot::Upstream(project) => {
                let origin = Digest::of(from.mirror.as_deref().unwrap_or_default().as_bytes()).short();
                (format!("{}-{}-{origin}", project.name, project.version), false)
            }
        };
        let path = self.folder("index").join(format!("{key}-{arch}.json"));
        let known =
            Index::load(&path).ok().flatten().map(|index| index.packages).filter(|packages| self.holds(packages));
        // Ignore an index that was written when Kubestead took fewer of the CNI plugins.
        let has = |packages: &Packages, binary: &str| {
            packages.values().flat_map(|package| package.binaries.keys()).any(|name| name.as_str() == binary)
        };
        let known = known.filter(|packages| has(packages, "ptp") == has(packages, "bridge"));
        if let Some(known) = &known
            && (!moves || !is_older_than_a_day(&path))
        {
            return Ok(known.clone());
        }
        match (self.download(from, lot, arch, None).await, known) {
            (Ok(packages), _) => {
                let index = Index { packages };
                files::write(&path, index.to_bytes()?, files::PUBLIC).map(|()| index.packages)
            }
            (Err(error), Some(known)) => {
                tracing::warn!("using the cached packages, since newer ones cannot be looked for: {error:#}");
                Ok(known)
            }
            (Err(error), None) => Err(error),
        }
    }

    /// Fetches a locked release's binaries into the cache. Only binaries with the locked hashes are accepted.
    pub async fn fetch(&self, from: &Artifacts, release: &Release) -> Result<()> {
        let missing = self.missing(release);
        if missing.is_empty() {
            return Ok(());
        }
        if from.source == Source::Bundle {
            self.unpack_bundle(from).await?;
        }
        let lots = self.lots(from, release.kubernetes.into(), Some(release)).await?;
        let lacks = |package: &str| {
            let mut packages = release.packages.iter().filter(|(name, _)| name.as_str() == package);
            packages.any(|(_, package)| package.binaries.keys().any(|name| missing.contains(name)))
        };
        let needed = lots.iter().filter(|lot| match lot {
            Lot::Conda(_) => packages::CONDA.iter().any(|(name, _)| lacks(name)),
            Lot::CondaHelm => lacks(HELM),
            Lot::Debian => packages::DEBIAN.iter().any(|(name, _)| lacks(name)),
            Lot::Upstream(project) => lacks(project.name),
        });
        let cure = "to take what the source has now, set `releases: []` in cluster.lock and read the plan";
        let fetched = try_join_all(needed.map(|lot| self.download(from, lot, release.arch, Some(release)))).await;
        fetched.map_err(|error| {
            anyhow::anyhow!(Diagnostic::new(
                format!("cannot fetch what cluster.lock names: {error:#}"),
                format!("try again later; or, {cure}")
            ))
        })?;
        if let Some(name) = self.missing(release).first() {
            bail!(Diagnostic::new(
                format!("the source's {name} does not have the SHA-256 in cluster.lock"),
                format!("find out why it changed; {cure}")
            ));
        }
        Ok(())
    }
}

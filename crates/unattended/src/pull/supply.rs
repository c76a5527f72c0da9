//! Keeping the host's own binaries in the store that its agent takes them from.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use kubestead_engine::workspace::PullHost;
use kubestead_providers::artifacts::paths;
use kubestead_spec::cluster::{Artifacts, Cluster, Source};
use kubestead_spec::lock::{Artifact, Lock, Release};
use kubestead_spec::node::Component;
use kubestead_spec::{Digest, Name, layout};
use kubestead_sys::files::{self, Stamp};
use kubestead_sys::store::Store;

const SWEEP: Duration = Duration::from_secs(3600);
/// How long an unreferenced binary is kept, since a run may be about to refer to it.
const UNNAMED: Duration = Duration::from_secs(86_400);

pub(super) struct Supply {
    store: Store,
    pub agent: Artifact,
    /// The release from the source `paths`, with the settings and the file stamps from when its files were hashed.
    own: Option<(Artifacts, Vec<Stamp>, Release)>,
    swept: Option<Instant>,
}

impl Supply {
    pub fn new() -> Result<Self> {
        let store = PullHost::cache().store();
        let name = Component::Agent.binary().parse()?;
        let supply = Self { agent: store.adopt(&name, layout::OWN_BINARY.as_ref())?, store, own: None, swept: None };
        supply.root(&name, &supply.agent).map(|()| supply)
    }

    pub fn release(&self) -> Option<&Release> {
        self.own.as_ref().map(|(.., release)| release)
    }

    /// Adds a Nix garbage collector root for a binary in `/nix/store`. A generation outlives the NixOS system that
    /// named its binaries, and Nix must not collect them meanwhile.
    fn root(&self, name: &Name, file: &Artifact) -> Result<()> {
        let roots = Path::new(layout::NIX_ROOTS);
        let target = self.store.path(name, file).canonicalize()?;
        if target.starts_with("/nix/store") && roots.parent().is_some_and(Path::is_dir) {
            files::ensure_link(&roots.join(file.sha256.to_string()), &target)?;
        }
        Ok(())
    }

    pub fn keep(&mut self, cluster: &Cluster) -> Result<()> {
        let from = &cluster.spec.artifacts;
        let stamps: Vec<Stamp> =
            paths::files(from).map(|path| files::stamp(&path.canonicalize().unwrap_or(path))).collect();
        let is_current = |(known, before, release): &(Artifacts, Vec<Stamp>, Release)| {
            known == from && *before == stamps && release.binaries().all(|(name, _, file)| self.store.has(name, &file))
        };
        if !self.own.as_ref().is_some_and(is_current) {
            self.own = None;
            if from.source == Source::Paths {
                let release = paths::release(from, cluster.spec.version, &self.store)?;
                release.binaries().try_for_each(|(name, _, file)| self.root(name, &file))?;
                self.own = Some((from.clone(), stamps, release));
            }
        }
        if self.swept.is_none_or(|at| at.elapsed() >= SWEEP) {
            self.swept = Some(Instant::now());
            self.sweep()?;
        }
        Ok(())
    }

    /// Deletes the binaries that neither the cluster file, the lock nor a generation refers to, unless they are recent.
    fn sweep(&self) -> Result<()> {
        let lock =
            files::read(&PullHost::lock_path())?.map(|bytes| Lock::parse("the host's lock", &bytes)).transpose()?;
        let releases = lock.iter().flat_map(|lock| &lock.releases).chain(self.release());
        let named: BTreeSet<Digest> =
            releases.flat_map(Release::binaries).map(|(.., file)| file.sha256).chain([self.agent.sha256]).collect();
        let below = |folder: &Path, digest: &Digest| -> PathBuf { folder.join(digest.to_string()) };
        let own = PullHost::cache().folder("store");
        let is_new = |digest: &Digest| {
            let made = below(&own, digest).metadata().and_then(|meta| meta.modified());
            made.is_ok_and(|made| !made.elapsed().is_ok_and(|age| age > UNNAMED))
        };
        self.store.retain(|digest| {
            named.contains(digest) || below(layout::STORE.as_ref(), digest).exists() || is_new(digest)
        })?;
        Store::new(layout::NIX_ROOTS).retain(|digest| below(&own, digest).exists())
    }
}

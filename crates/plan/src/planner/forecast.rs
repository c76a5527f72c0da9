//! Guesses at releases that are not locked yet, so that a plan can show the steps which follow the lock.

use std::collections::BTreeMap;

use kubestead_spec::lock::{Artifact, Release};
use kubestead_spec::node::NodeSpec;
use kubestead_spec::{Digest, Name, Version, VersionRequest};

use crate::{Change, Setting};

/// Remembers which versions and binaries were made up, so that the plan shows only what is known of them.
#[derive(Default)]
pub(super) struct Forecasts {
    versions: BTreeMap<Version, VersionRequest>,
    binaries: BTreeMap<Artifact, VersionRequest>,
}

impl Forecasts {
    /// Guesses the release for `request` from the locked release `like`. The guess has made-up Kubernetes binaries, and
    /// is otherwise the same. The caller must ensure that no node runs a release that the request admits.
    pub fn guess(&mut self, like: &Release, request: VersionRequest) -> Release {
        let mut release = like.clone();
        release.kubernetes = Version { minor: request.minor, patch: request.patch.unwrap_or(0) };
        let file = Artifact { sha256: Digest::of(request.to_string().as_bytes()), size: 0 };
        self.versions.insert(release.kubernetes, request);
        self.binaries.insert(file, request);

        let is_kubernetes = |name: &Name| name.as_str().starts_with("kube");
        for package in release.packages.values_mut().filter(|package| package.binaries.keys().any(is_kubernetes)) {
            package.version = release.kubernetes.to_string();
            package.binaries.values_mut().for_each(|binary| *binary = file);
        }
        release
    }

    /// Returns the request that a guessed version was made up for, or the version itself if it is not a guess.
    pub fn known_of(&self, version: Version) -> VersionRequest {
        self.versions.get(&version).copied().unwrap_or(version.into())
    }

    /// Replaces each made-up value in a change with the requested version.
    pub fn hide_guesses(&self, change: &mut Change, old: &NodeSpec, new: &NodeSpec) {
        for (value, spec) in [(&mut change.old, old), (&mut change.new, new)] {
            let request = match &change.setting {
                Setting::KubeletVersion => self.versions.get(&spec.kubernetes),
                Setting::Binary(name) => spec.binaries.get(name).and_then(|binary| self.binaries.get(&binary.file)),
                _ => None,
            };
            if let Some(request) = request {
                *value = Some(request.to_string());
            }
        }
    }
}

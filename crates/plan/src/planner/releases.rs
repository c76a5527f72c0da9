//! The releases that a plan takes binaries from. A release that is not locked yet is guessed where that is possible, so
//! that the plan can show the steps which follow the lock.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::lock::{Arch, Artifact, Release};
use kubestead_spec::node::NodeSpec;
use kubestead_spec::{Digest, Name, Version, VersionRequest};

use super::blocker::Blocker;
use crate::{Change, Desired, Observed, Route, Setting};

pub struct Releases<'a> {
    desired: &'a Desired,
    guesses: BTreeMap<(VersionRequest, Arch), Release>,
}

/// Returns the made-up file that stands for each Kubernetes binary of a release that is not locked.
fn guessed_binary(request: VersionRequest) -> Artifact {
    Artifact { sha256: Digest::of(request.to_string().as_bytes()), size: 0 }
}

/// Guesses the release for `request` from the locked release `like`. The guess has made-up Kubernetes binaries, and is
/// otherwise the same.
fn guess(like: &Release, request: VersionRequest) -> Release {
    let mut release = like.clone();
    release.kubernetes = Version { minor: request.minor, patch: request.patch.unwrap_or(0) };
    let is_kubernetes = |name: &Name| name.as_str().starts_with("kube");
    for package in release.packages.values_mut().filter(|package| package.binaries.keys().any(is_kubernetes)) {
        package.version = release.kubernetes.to_string();
        for binary in package.binaries.values_mut() {
            *binary = guessed_binary(request);
        }
    }
    release
}

impl<'a> Releases<'a> {
    pub fn new(desired: &'a Desired, observed: &Observed, route: &Route, nodes: &[NodeDecl<'_>]) -> Self {
        let names = nodes.iter().map(|node| &node.name).chain(observed.machines.keys());
        let arches: BTreeSet<Arch> = names.map(|name| observed.arch(name)).collect();
        let mut guesses = BTreeMap::new();
        // A guess at a release that a node already runs would show changes where there may be none.
        for hop in route.hops.iter().filter(|hop| !observed.versions().any(|running| hop.admits(running))) {
            for arch in arches.iter().filter(|arch| desired.locked(*hop, **arch).is_none()) {
                let locked = desired.lock.releases.iter().filter(|release| release.arch == *arch);
                if let Some(newest) = locked.max_by_key(|release| release.kubernetes) {
                    guesses.insert((*hop, *arch), guess(newest, *hop));
                }
            }
        }
        Self { desired, guesses }
    }

    /// Returns the locked release, or else the guess at it.
    pub fn get(&self, request: VersionRequest, arch: Arch) -> Result<&Release, Blocker> {
        let locked = self.desired.locked(request, arch);
        locked.or(self.guesses.get(&(request, arch))).ok_or(Blocker::NotLocked(request))
    }

    /// Returns the request for which a version was made up, if it is a guess.
    fn request_behind(&self, version: Version) -> Option<VersionRequest> {
        self.guesses.iter().find(|(_, release)| release.kubernetes == version).map(|((request, _), _)| *request)
    }

    /// Returns as much of a version as is known: the version itself, or the request that it is a guess at.
    pub fn known_of(&self, version: Version) -> VersionRequest {
        self.request_behind(version).unwrap_or(version.into())
    }

    /// Replaces each made-up value in a change with the requested version.
    pub fn hide_guesses(&self, change: &mut Change, old: &NodeSpec, new: &NodeSpec) {
        for (value, spec) in [(&mut change.old, old), (&mut change.new, new)] {
            let request = match &change.setting {
                Setting::KubeletVersion => self.request_behind(spec.kubernetes),
                Setting::Binary(name) => {
                    let file = spec.binaries.get(name).map(|binary| binary.file);
                    let mut requests = self.guesses.keys().map(|(request, _)| *request);
                    requests.find(|request| Some(guessed_binary(*request)) == file)
                }
                _ => None,
            };
            if let Some(request) = request {
                *value = Some(request.to_string());
            }
        }
    }
}

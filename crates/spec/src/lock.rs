//! `cluster.lock`: the exact version and hash of every binary, and which cluster and revision a folder belongs to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::{Host, Source, ZoneId};
pub use crate::types::Arch;
use crate::yaml::{self, Document};
use crate::{ClusterId, Diagnostic, Digest, Name, Problems, Version, VersionRequest, check_format};

/// Version 2 adds `founded` and `revision`. A lock of version 1 reads as one that has neither.
pub const FORMAT: u32 = 2;
/// The files of the package with this name are image archives.
pub const IMAGES: &str = "images";
/// A release has the next two packages only where the cluster file needs them.
pub const HELM: &str = "helm";
pub const CRIO: &str = "cri-o";

/// An artifact is one file, identified by its content.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Artifact {
    pub sha256: Digest,
    pub size: u64,
}

/// A package holds programs that are released together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub version: String,
    pub binaries: BTreeMap<Name, Artifact>,
}

/// A release holds everything that a node of one Kubernetes version and one architecture runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub kubernetes: Version,
    pub arch: Arch,
    pub source: Source,
    pub packages: BTreeMap<Name, Package>,
}

impl Release {
    /// Returns whether the release has Debian's builds, which need the host's libraries.
    pub fn is_from_debian(&self) -> bool {
        self.packages.keys().any(|package| package.as_str() == "etcd-server")
    }

    pub fn has(&self, package: &str) -> bool {
        self.packages.keys().any(|name| name.as_str() == package)
    }

    /// Returns the names of the image archives that came in a bundle.
    pub fn images(&self) -> impl Iterator<Item = &Name> {
        self.packages
            .iter()
            .filter(|(name, _)| name.as_str() == IMAGES)
            .flat_map(|(_, package)| package.binaries.keys())
    }

    /// Returns the version of a binary's package, and the binary's hash and size.
    pub fn binary(&self, name: &str) -> Option<(&str, Artifact)> {
        self.binaries().find(|(candidate, ..)| candidate.as_str() == name).map(|(_, version, file)| (version, file))
    }

    pub fn binaries(&self) -> impl Iterator<Item = (&Name, &str, Artifact)> {
        self.packages
            .values()
            .flat_map(|package| package.binaries.iter().map(|(name, file)| (name, package.version.as_str(), *file)))
    }
}

/// This records that a cluster has been created from this folder, and has not been destroyed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Founded {
    pub name: Name,
    pub id: ClusterId,
    /// Messages use this text to say where the cluster is, as in `at Hetzner Cloud in fsn1`.
    pub place: String,
    /// This is true once a `destroy` has been confirmed and has begun to delete.
    #[serde(default, rename = "beingDestroyed", skip_serializing_if = "std::ops::Not::not")]
    pub is_being_destroyed: bool,
}

/// The basis is the revision in the cluster's record that this folder last applied, or was found equal to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Basis {
    pub id: String,
    /// This is the ID of the previous revision. The lock is written first, so a killed run may have left the cluster at
    /// that revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lock {
    pub format: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub founded: Option<Founded>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<Basis>,
    pub releases: Vec<Release>,
    /// Each node's SSH host keys are kept as lines of `known_hosts` without the host.
    #[serde(default, rename = "hostKeys", skip_serializing_if = "BTreeMap::is_empty")]
    pub host_keys: BTreeMap<Name, Vec<String>>,
    /// This map records which host is which node, so that no name shifts when an entry leaves the cluster file.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hosts: BTreeMap<Name, Host>,
    /// These DNS zones may hold the cluster's records. They are listed so that the records are deleted when a zone
    /// leaves the cluster file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zones: Vec<ZoneId>,
}

impl Default for Lock {
    fn default() -> Self {
        Self {
            format: FORMAT,
            founded: None,
            revision: None,
            releases: Vec::new(),
            host_keys: BTreeMap::new(),
            hosts: BTreeMap::new(),
            zones: Vec::new(),
        }
    }
}

impl Lock {
    /// Returns the newest locked release that satisfies a request.
    pub fn release(&self, version: VersionRequest, source: Source, arch: Arch) -> Option<&Release> {
        let fits =
            |release: &&Release| version.admits(release.kubernetes) && (release.source, release.arch) == (source, arch);
        self.releases.iter().filter(fits).max_by_key(|release| release.kubernetes)
    }

    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, Problems> {
        let document = Document::read(file, bytes).map_err(|mut problems| {
            // Two branches that have each been applied differ in `revision`.
            if bytes.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"<<<<<<< ")) {
                for problem in &mut problems.list {
                    problem.cause = "the lock has a merge conflict".into();
                    problem.cure = "resolve it; under `revision`, keep the side that was applied last".into();
                }
            }
            problems
        })?;
        let format = document.root.entry("format").and_then(|(_, value)| value.text()?.parse().ok());
        let unmarked = Diagnostic::new("the lock has no `format`", "restore the file from git");
        format
            .map_or(Err(unmarked), |format| check_format("the lock", format, FORMAT))
            .map_err(|invalid| document.problems(vec![invalid.at(document.root.locate("format"))]))?;
        Ok(Self { format: FORMAT, ..document.typed()? })
    }

    pub fn to_yaml(&self) -> String {
        format!("# Written by kubestead. Keep it in git, beside the cluster file.\n{}", yaml::to_string(self))
    }
}

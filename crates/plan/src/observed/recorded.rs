//! The record of what was last applied, as a run has found it.

use std::collections::BTreeMap;

use kubestead_spec::applied::Applied;
use kubestead_spec::cluster::{self, Cluster};
use kubestead_spec::lock::Lock;

/// The cluster's record, as a run has found it.
#[derive(Debug, Clone)]
pub struct Recorded {
    pub applied: Applied,
    /// The recorded cluster file, or `None` if this release cannot read it.
    pub cluster: Option<Cluster>,
    /// Whether the git history of the current folder contains what was applied.
    pub is_in_history: bool,
}

impl Recorded {
    pub fn new(applied: Applied) -> Self {
        let cluster = cluster::load("", applied.file.to_string().as_bytes()).ok().map(|file| file.cluster);
        Self { applied, cluster, is_in_history: false }
    }

    pub fn is_protected(&self) -> bool {
        self.applied.file["spec"]["protected"] == true
    }

    /// Returns the recorded file with its hosts named as they are in `other`, so that the two can be compared.
    pub fn named_like(&self, other: &Cluster) -> Option<Cluster> {
        let hosts: BTreeMap<_, _> =
            other.nodes().into_iter().filter_map(|node| Some((node.name, node.host?.login()))).collect();
        let mut cluster = self.cluster.clone()?;
        cluster.name_hosts(&hosts);
        Some(cluster)
    }

    /// Returns whether the last `apply` is unfinished, and `cluster` is the file that was in force before it.
    pub fn is_taken_back_by(&self, cluster: &Cluster) -> bool {
        let Some(file) = self.applied.former.clone() else { return false };
        Self::new(Applied { file, ..self.applied.clone() }).named_like(cluster).as_ref() == Some(cluster)
    }

    /// Returns whether a lock says that its folder has seen this revision.
    pub fn is_known_to(&self, lock: &Lock) -> bool {
        let (Some(revision), Some(basis)) = (&self.applied.revision, &lock.revision) else { return false };
        basis.id == revision.id || basis.parent.as_ref() == Some(&revision.id)
    }
}

//! PersistentVolumes and their claims.

use serde::Deserialize;

use crate::{NodeSelector, NodeSelectorTerm, ObjectMeta};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolume {
    pub metadata: ObjectMeta,
    pub spec: PersistentVolumeSpec,
    pub status: PersistentVolumeStatus,
}

impl PersistentVolume {
    pub fn is_bound(&self) -> bool {
        self.status.phase == "Bound"
    }

    /// Returns whether the volume's data is kept after its claim has been deleted.
    pub fn is_retained(&self) -> bool {
        self.spec.persistent_volume_reclaim_policy == "Retain"
    }

    /// Returns the path of a volume that is stored on a node's own disk.
    pub fn folder(&self) -> Option<&str> {
        let source = self.spec.local.as_ref().or(self.spec.host_path.as_ref())?;
        Some(&source.path)
    }

    /// Returns the terms that say which nodes can reach the volume. If there are none, every node can.
    pub fn node_terms(&self) -> &[NodeSelectorTerm] {
        &self.spec.node_affinity.required.node_selector_terms
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeSpec {
    pub claim_ref: Option<ObjectReference>,
    pub persistent_volume_reclaim_policy: String,
    pub local: Option<VolumePath>,
    pub host_path: Option<VolumePath>,
    pub node_affinity: VolumeNodeAffinity,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectReference {
    pub namespace: String,
    pub name: String,
}

/// The source of a `local` or a `hostPath` volume.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumePath {
    pub path: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeNodeAffinity {
    pub required: NodeSelector,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeStatus {
    pub phase: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeClaim {
    pub metadata: ObjectMeta,
    pub status: PersistentVolumeClaimStatus,
}

impl PersistentVolumeClaim {
    pub fn is_bound(&self) -> bool {
        self.status.phase == "Bound"
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeClaimStatus {
    pub phase: String,
}

//! The group `apps`: Deployments, StatefulSets and DaemonSets.

use std::ops::Range;

use serde::Deserialize;

use crate::{AnyObject, Condition, LabelSelector, ObjectMeta, PodTemplateSpec};

/// A Deployment, a StatefulSet or a DaemonSet, with the fields that show how far its rollout is.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Workload {
    pub metadata: ObjectMeta,
    pub spec: WorkloadSpec,
    pub status: WorkloadStatus,
}

impl Workload {
    /// Returns whether the controller has acted on the latest spec. Until then, the status describes an older one.
    pub fn is_observed(&self) -> bool {
        self.status.observed_generation >= self.metadata.generation
    }

    /// Returns the numbers of pods of a Deployment or a StatefulSet.
    pub fn replica_counts(&self) -> PodCounts {
        PodCounts {
            wanted: self.spec.replicas,
            present: self.status.replicas,
            updated: self.status.updated_replicas,
            available: self.status.available_replicas,
        }
    }

    /// Returns the numbers of pods of a DaemonSet.
    pub fn daemon_counts(&self) -> PodCounts {
        PodCounts {
            wanted: self.status.desired_number_scheduled,
            present: self.status.current_number_scheduled,
            updated: self.status.updated_number_scheduled,
            available: self.status.number_available,
        }
    }
}

/// The numbers of a workload's pods, which each kind reports under other names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PodCounts {
    pub wanted: u64,
    pub present: u64,
    pub updated: u64,
    pub available: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadSpec {
    pub replicas: u64,
    /// Only a Deployment can be paused.
    pub paused: bool,
    pub selector: LabelSelector,
    pub update_strategy: UpdateStrategy,
}

/// How a StatefulSet or a DaemonSet replaces its pods.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UpdateStrategy {
    #[serde(rename = "type")]
    pub kind: String,
    pub rolling_update: RollingUpdate,
}

impl UpdateStrategy {
    /// Returns whether the controller replaces every old pod by itself. With `OnDelete` or a partition, it does not.
    pub fn replaces_all_pods(&self) -> bool {
        self.kind != "OnDelete" && self.rolling_update.partition == 0
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RollingUpdate {
    pub partition: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadStatus {
    pub observed_generation: u64,
    pub conditions: Vec<Condition>,

    // A Deployment and a StatefulSet have these fields.
    pub replicas: u64,
    pub updated_replicas: u64,
    pub available_replicas: u64,

    // A DaemonSet has these fields.
    pub desired_number_scheduled: u64,
    pub current_number_scheduled: u64,
    pub updated_number_scheduled: u64,
    pub number_available: u64,
}

/// The spec of any kind that makes pods from a template, such as a ReplicaSet or a Job.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControllerSpec {
    pub replicas: Option<u64>,
    pub template: PodTemplateSpec,
}

/// The fields of a StatefulSet's spec that decide which PersistentVolumeClaims it has.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulSetSpec {
    pub replicas: Option<u64>,
    pub ordinals: StatefulSetOrdinals,
    pub selector: LabelSelector,
    pub volume_claim_templates: Vec<AnyObject>,
    pub persistent_volume_claim_retention_policy: ClaimRetentionPolicy,
}

impl StatefulSetSpec {
    /// Returns the numbers that end the names of the set's pods and claims.
    pub fn pod_ordinals(&self) -> Range<u64> {
        self.ordinals.start..self.ordinals.start + self.replicas.unwrap_or(1)
    }

    pub fn deletes_claims_when_deleted(&self) -> bool {
        self.persistent_volume_claim_retention_policy.when_deleted == "Delete"
    }

    pub fn deletes_claims_when_scaled(&self) -> bool {
        self.persistent_volume_claim_retention_policy.when_scaled == "Delete"
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulSetOrdinals {
    pub start: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimRetentionPolicy {
    pub when_deleted: String,
    pub when_scaled: String,
}

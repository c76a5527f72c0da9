//! Nodes.

use serde::Deserialize;

use crate::{Condition, ObjectMeta, Whole};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

impl Node {
    /// Returns the condition `Ready`, which a Node lacks until its kubelet has reported.
    pub fn ready_condition(&self) -> Option<&Condition> {
        Condition::find(&self.status.conditions, "Ready")
    }

    pub fn internal_address(&self) -> Option<&str> {
        let entry = self.status.addresses.iter().find(|entry| entry.kind == "InternalIP")?;
        Some(&entry.address)
    }

    pub fn kubelet_version(&self) -> Option<&str> {
        self.status.node_info.kubelet_version.as_deref()
    }

    /// Returns whether a taint with this key keeps new pods off the node.
    pub fn has_no_schedule_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key && taint.effect == "NoSchedule")
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSpec {
    pub unschedulable: bool,
    #[serde(rename = "podCIDR")]
    pub pod_cidr: Option<String>,
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// The taints keep their JSON, since a patch can only replace the whole list.
    pub taints: Vec<Whole<Taint>>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    pub conditions: Vec<Condition>,
    pub node_info: NodeSystemInfo,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSystemInfo {
    pub kubelet_version: Option<String>,
}

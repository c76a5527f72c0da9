//! The data that would be lost with a node.

use kubestead_k8s::{Labels, NodeSelectorTerm, Operator, PersistentVolume, Pod};
use kubestead_spec::Name;

use crate::Observed;
use crate::foresight::{Fate, fate};

const HOSTNAME: &str = "kubernetes.io/hostname";

/// Every PersistentVolume and pod of a cluster.
#[derive(Debug, Clone, Default)]
pub struct Storage {
    pub volumes: Vec<PersistentVolume>,
    pub pods: Vec<Pod>,
}

fn mounts(pod: &Pod, volume: &PersistentVolume) -> bool {
    let Some(claim) = &volume.spec.claim_ref else { return false };
    pod.metadata.namespace == claim.namespace && pod.spec.mounts_claim(&claim.name)
}

fn describe(volume: &PersistentVolume) -> String {
    let name = &volume.metadata.name;
    match volume.spec.claim_ref.as_ref().map(|claim| format!("{}/{}", claim.namespace, claim.name)) {
        Some(claim) if volume.is_bound() => format!("the volume {name}, of the claim {claim}"),
        Some(claim) => format!("the volume {name}, retained from the claim {claim}"),
        None => format!("the volume {name}, which is retained and has no claim"),
    }
}

impl Storage {
    /// Returns whether a volume without node affinity, such as a `hostPath` volume, may be on this node. The volume is
    /// taken to be where its pods run. If no pod uses it, it may be on any node but a stand-in.
    fn is_used_on(&self, volume: &PersistentVolume, node: &Name) -> bool {
        let users = self.pods.iter().filter(|pod| mounts(pod, volume));
        let nodes: Vec<&str> = users.filter_map(|pod| pod.spec.node_name.as_deref()).collect();
        nodes.contains(&node.as_str()) || (nodes.is_empty() && node.stands_in_for().is_none())
    }

    fn is_tied(&self, volume: &PersistentVolume, node: &Name, observed: &Observed) -> bool {
        let terms = volume.node_terms();
        if terms.is_empty() {
            return volume.folder().is_some() && self.is_used_on(volume, node);
        }
        // The hostname label is filled in if it is missing, since a revoked node no longer has a Node object.
        let mut labels = observed.node_object(node).map(|object| object.metadata.labels.clone()).unwrap_or_default();
        labels.entry(HOSTNAME.into()).or_insert_with(|| node.to_string());
        let fields = Labels::from([("metadata.name".into(), node.to_string())]);
        let selects = |term: &NodeSelectorTerm| {
            term.match_expressions.iter().all(|requirement| requirement.holds(&labels))
                && term.match_fields.iter().all(|requirement| requirement.holds(&fields))
        };
        let names_it = |term: &NodeSelectorTerm| {
            let mut requirements = term.match_expressions.iter().chain(&term.match_fields);
            requirements.any(|requirement| {
                requirement.operator == Operator::In && requirement.values.iter().any(|value| value == node.as_str())
            })
        };
        // A storage driver's volume that is bound only to a zone outlives every node in that zone.
        terms.iter().any(|term| names_it(term) || (volume.folder().is_some() && selects(term)))
    }

    /// Describes each volume and pod that would be lost with a node.
    pub(super) fn on(&self, node: &Name, observed: &Observed) -> Vec<String> {
        // Data on a cloud volume is not counted, since that volume outlives the machine and is deleted under its own
        // name.
        let has_volume =
            observed.cloud_state.as_ref().is_some_and(|cloud_state| cloud_state.volumes.contains_key(node));
        let mount = if has_volume { observed.spec(node).and_then(|spec| spec.host.volume.as_ref()) } else { None };
        let is_spared = |volume: &PersistentVolume| {
            volume
                .folder()
                .zip(mount)
                .is_some_and(|(folder, mount)| std::path::Path::new(folder).starts_with(&mount.path))
        };
        let mut found = Vec::new();
        for volume in self.volumes.iter().filter(|volume| !is_spared(volume)) {
            if (volume.is_bound() || volume.is_retained()) && self.is_tied(volume, node, observed) {
                found.push(describe(volume));
            }
        }
        // Revoking a node has ended its pods, though the API takes a while to drop them.
        if observed.is_revoked(node) {
            return found;
        }
        for pod in self.pods.iter().filter(|pod| pod.spec.node_name.as_deref() == Some(node.as_str())) {
            if fate(pod, false) == Fate::Kept && !pod.metadata.is_terminating() {
                found.push(format!("the pod {}, which has no controller", pod.metadata.title()));
            }
        }
        found
    }
}

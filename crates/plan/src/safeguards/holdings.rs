//! The data that would be lost with a node.

use kubestead_spec::Name;
use serde_json::{Value, json};

use crate::Observed;
use crate::foresight::{Fate, fate, title};

const HOSTNAME: &str = "kubernetes.io/hostname";

/// Every PersistentVolume and pod of a cluster.
#[derive(Debug, Clone, Default)]
pub struct Storage {
    pub volumes: Vec<Value>,
    pub pods: Vec<Value>,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Returns whether one requirement of a node selector holds. A comparison of numbers is taken to hold if the label
/// exists.
fn holds(requirement: &Value, labels: &Value) -> bool {
    let value = &labels[requirement["key"].as_str().unwrap_or_default()];
    match requirement["operator"].as_str() {
        Some("In") => items(&requirement["values"]).contains(value),
        Some("NotIn") => !items(&requirement["values"]).contains(value),
        Some("DoesNotExist") => value.is_null(),
        _ => !value.is_null(),
    }
}

/// Returns the path of a volume that is stored on a node's own disk.
fn folder(volume: &Value) -> Option<&str> {
    volume["spec"]["local"]["path"].as_str().or(volume["spec"]["hostPath"]["path"].as_str())
}

fn claim(volume: &Value) -> Option<String> {
    let claim = &volume["spec"]["claimRef"];
    Some(format!("{}/{}", claim["namespace"].as_str()?, claim["name"].as_str()?))
}

fn mounts(pod: &Value, claim: &str) -> bool {
    let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
    let names = items(&pod["spec"]["volumes"]).iter();
    names
        .filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str())
        .any(|name| format!("{namespace}/{name}") == claim)
}

impl Storage {
    /// Returns whether a volume without node affinity, such as a `hostPath` volume, may be on this node. The volume is
    /// taken to be where its pods run. If no pod uses it, it may be on any node but a stand-in.
    fn is_used_on(&self, volume: &Value, node: &Name) -> bool {
        let claim = claim(volume).unwrap_or_default();
        let users = self.pods.iter().filter(|pod| mounts(pod, &claim));
        let nodes: Vec<&str> = users.filter_map(|pod| pod["spec"]["nodeName"].as_str()).collect();
        nodes.contains(&node.as_str()) || (nodes.is_empty() && node.stands_in_for().is_none())
    }

    fn is_tied(&self, volume: &Value, node: &Name, observed: &Observed) -> bool {
        let terms = items(&volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]);
        if terms.is_empty() {
            return folder(volume).is_some() && self.is_used_on(volume, node);
        }
        // The hostname label is filled in if it is missing, since a revoked node no longer has a Node object.
        let mut labels = observed.node_object(node).map_or(json!({}), |object| object["metadata"]["labels"].clone());
        if labels[HOSTNAME].is_null() {
            labels[HOSTNAME] = node.as_str().into();
        }
        let fields = json!({"metadata.name": node});
        let selects = |term: &Value| {
            items(&term["matchExpressions"]).iter().all(|requirement| holds(requirement, &labels))
                && items(&term["matchFields"]).iter().all(|requirement| holds(requirement, &fields))
        };
        let names_it = |term: &Value| {
            let mut requirements = items(&term["matchExpressions"]).iter().chain(items(&term["matchFields"]));
            requirements.any(|requirement| {
                requirement["operator"] == "In" && items(&requirement["values"]).contains(&node.as_str().into())
            })
        };
        // A storage driver's volume that is bound only to a zone outlives every node in that zone.
        terms.iter().any(|term| names_it(term) || (folder(volume).is_some() && selects(term)))
    }

    /// Describes each volume and pod that would be lost with a node.
    pub(super) fn on(&self, node: &Name, observed: &Observed) -> Vec<String> {
        // Data on a cloud volume is not counted, since that volume outlives the machine and is deleted under its own
        // name.
        let has_volume =
            observed.cloud_state.as_ref().is_some_and(|cloud_state| cloud_state.volumes.contains_key(node));
        let mount = observed.spec(node).and_then(|spec| spec.host.volume.as_ref()).filter(|_| has_volume);
        let is_spared = |volume: &Value| {
            folder(volume)
                .zip(mount)
                .is_some_and(|(folder, mount)| std::path::Path::new(folder).starts_with(&mount.path))
        };
        let mut found = Vec::new();
        for volume in self.volumes.iter().filter(|volume| !is_spared(volume)) {
            let is_bound = volume["status"]["phase"] == "Bound";
            let is_retained = volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain";
            if (is_bound || is_retained) && self.is_tied(volume, node, observed) {
                found.push(match claim(volume) {
                    Some(claim) if is_bound => format!("the volume {}, of the claim {claim}", title(volume)),
                    Some(claim) => format!("the volume {}, retained from the claim {claim}", title(volume)),
                    None => format!("the volume {}, which is retained and has no claim", title(volume)),
                });
            }
        }
        // Revoking a node has ended its pods, though the API takes a while to drop them.
        if observed.is_revoked(node) {
            return found;
        }
        for pod in self.pods.iter().filter(|pod| pod["spec"]["nodeName"] == node.as_str()) {
            if fate(pod, false) == Fate::Kept && pod["metadata"]["deletionTimestamp"].is_null() {
                found.push(format!("the pod {}, which has no controller", title(pod)));
            }
        }
        found
    }
}

//! The part of the secrets that describes a cluster adopted from kubeadm.

use kubestead_spec::Secret;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Secrets;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Adopted {
    /// Whether the adoption is finished. Until then, kubeadm's API servers and kubelets may run beside ours.
    pub finished: bool,
    /// The newest version of etcd that the cluster ran under kubeadm. An older version is never started.
    pub etcd: String,
    /// The `resources` of the adopted cluster's EncryptionConfiguration, in JSON. Their keys are kept, so that the data
    /// which they encrypted can still be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Secret>,
}

impl Secrets {
    pub fn is_being_adopted(&self) -> bool {
        self.adopted.as_ref().is_some_and(|adopted| !adopted.finished)
    }

    /// Returns the secrets with the adoption marked as finished. The result is a new revision, so that an older copy of
    /// the file cannot turn encryption off again.
    pub fn with_adoption_finished(&self) -> Self {
        self.revised(|next| next.adopted.iter_mut().for_each(|adopted| adopted.finished = true))
    }

    pub fn inherited_encryption(&self) -> Vec<Value> {
        let text = self.adopted.as_ref().and_then(|adopted| adopted.encryption.as_ref());
        text.and_then(|text| serde_json::from_str(text.expose()).ok()).unwrap_or_default()
    }

    /// Returns whether the secrets hold an encryption key of this name, either our own or one inherited from kubeadm.
    pub fn holds_encryption_key(&self, name: &str) -> bool {
        let entries = self.inherited_encryption();
        let providers = entries.iter().filter_map(|entry| entry["providers"].as_array()).flatten();
        let kinds = providers.filter_map(Value::as_object).flat_map(|provider| provider.values());
        let mut inherited = kinds.filter_map(|kind| kind["keys"].as_array()).flatten();
        self.encryption_keys.iter().any(|key| key.name == name) || inherited.any(|key| key["name"] == name)
    }
}

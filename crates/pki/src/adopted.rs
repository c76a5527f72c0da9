//! Reads and revises the part of the secrets that describes a cluster adopted from kubeadm.

use serde_json::Value;

use crate::Secrets;

impl Secrets {
    pub fn is_being_adopted(&self) -> bool {
        self.adopted.as_ref().is_some_and(|adopted| !adopted.finished)
    }

    /// Returns the secrets with the adoption marked as finished. The result is a new revision, so that an older copy of
    /// the file cannot turn encryption off again.
    pub fn with_adoption_finished(&self) -> Self {
        self.revised(|next| {
            if let Some(adopted) = &mut next.adopted {
                adopted.finished = true;
            }
        })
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

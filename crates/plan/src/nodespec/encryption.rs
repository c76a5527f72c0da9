//! Configures the API server's encryption of data at rest. In a list of providers, the first is used for writing, and
//! all are used for reading.

use kubestead_pki::Secrets;
use kubestead_spec::node::File;
use kubestead_spec::{Secret, yaml};
use serde_json::{Value, json};

const SECRETS: [&str; 2] = ["secrets", "secrets."];
const WILDCARDS: [&str; 2] = ["*.", "*.*"];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns the `EncryptionConfiguration`. While kubeadm's API servers may still run, our provider comes last, so that
/// Secrets are written in a form that those servers can read.
pub(super) fn config(secrets: &Secrets) -> File {
    let mut entries = secrets.inherited_encryption();
    let plain = json!({"identity": {}});
    let covers =
        |entry: &&Value| items(&entry["resources"]).any(|name| SECRETS.iter().chain(&WILDCARDS).any(|own| name == own));
    let mut providers: Vec<Value> =
        entries.iter().filter(covers).flat_map(|entry| items(&entry["providers"])).cloned().collect();
    if !providers.contains(&plain) {
        providers.push(plain);
    }
    let place = if secrets.is_being_adopted() { providers.len() } else { 0 };
    providers.insert(place, json!({"secretbox": {"keys": secrets.encryption_keys}}));
    entries.retain_mut(|entry| {
        entry["resources"].as_array_mut().is_some_and(|names| {
            names.retain(|name| !SECRETS.iter().any(|own| name == own));
            !names.is_empty()
        })
    });
    entries.insert(0, json!({"resources": ["secrets"], "providers": providers}));
    File::Secret(Secret::new(yaml::to_string(&json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": entries,
    }))))
}

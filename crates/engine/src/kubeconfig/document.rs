//! Builds kubeconfig documents.

use base64::prelude::*;
use kubestead_kubeapi::{Credential, SERVER_NAME};
use kubestead_spec::Name;
use kubestead_spec::layout::port;
use serde_json::{Value, json};

/// Returns the name of our cluster, user and context entries. The prefix keeps them apart from the user's own entries.
pub fn entry_name(cluster: &Name) -> String {
    format!("kubestead-{cluster}")
}

pub fn embedded(credential: &Credential) -> Value {
    json!({
        "client-certificate-data": BASE64_STANDARD.encode(&credential.certificate),
        "client-key-data": BASE64_STANDARD.encode(credential.key.expose()),
    })
}

pub fn url(host: &str, port: Option<u16>) -> String {
    format!("https://{host}:{}", port.unwrap_or(port::API))
}

/// The server that a kubeconfig connects to, and how the client verifies it.
pub struct Target {
    pub url: String,
    /// The certificate authorities to trust, as PEM. With `None`, the client uses the system's authorities.
    pub trust: Option<String>,
    /// Whether the server's certificate lacks the URL's host, so that the kubeconfig must set `tls-server-name`.
    pub by_alias: bool,
}

pub fn document(cluster: &Name, target: Target, user: Value) -> Value {
    document_named(&entry_name(cluster), target, user)
}

pub fn document_named(name: &str, target: Target, user: Value) -> Value {
    let settings = [
        ("server", Some(target.url)),
        ("certificate-authority-data", target.trust.map(|pem| BASE64_STANDARD.encode(pem))),
        ("tls-server-name", target.by_alias.then(|| SERVER_NAME.into())),
    ];
    let settings = Value::from_iter(settings.into_iter().filter_map(|(key, value)| Some((key, value?))));
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": settings}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    })
}

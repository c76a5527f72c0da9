//! Builds kubeconfig documents.

use std::path::{Path, absolute};

use anyhow::Result;
use base64::prelude::*;
use kubestead_kubeapi::{Credential, SERVER_NAME};
use kubestead_spec::Name;
use kubestead_spec::layout::port;
use serde_json::{Value, json};

use crate::secrets_file::age_key_path;

pub(super) const PLUGIN_API: &str = "client.authentication.k8s.io/v1";

/// Returns the name of our cluster, user and context entries. The prefix keeps them apart from the user's own entries.
pub(super) fn entry_name(cluster: &Name) -> String {
    format!("kubestead-{cluster}")
}

pub(super) fn embedded(credential: &Credential) -> Value {
    json!({
        "client-certificate-data": BASE64_STANDARD.encode(&credential.certificate),
        "client-key-data": BASE64_STANDARD.encode(credential.key.expose()),
    })
}

pub(super) fn plugin(cluster_file: &Path, kubeconfig: &Path, servers: &[String]) -> Result<Value> {
    let text = |path: &Path| anyhow::Ok(absolute(path)?.display().to_string());
    let mut arguments =
        vec!["credential".into(), "--file".into(), text(cluster_file)?, "--kubeconfig".into(), text(kubeconfig)?];
    arguments.extend(servers.iter().map(|server| format!("--server={server}")));
    Ok(json!({"exec": {
        "apiVersion": PLUGIN_API,
        "command": text(&std::env::current_exe()?)?,
        "args": arguments,
        "env": [{"name": "SOPS_AGE_KEY_FILE", "value": text(&age_key_path()?)?}],
        "installHint": "kubestead has moved: run `kubestead kubeconfig --merge` again",
        "interactiveMode": "Never",
    }}))
}

pub(super) fn url(host: &str, port: Option<u16>) -> String {
    format!("https://{host}:{}", port.unwrap_or(port::API))
}

/// The server that a kubeconfig connects to, and how the client verifies it.
pub(super) struct Target {
    pub url: String,
    /// The certificate authorities to trust, as PEM. With `None`, the client uses the system's authorities.
    pub trust: Option<String>,
    /// Whether the server's certificate lacks the URL's host, so that the kubeconfig must set `tls-server-name`.
    pub by_alias: bool,
}

pub(super) fn document(cluster: &Name, target: Target, user: Value) -> Value {
    document_named(&entry_name(cluster), target, user)
}

pub(super) fn document_named(name: &str, target: Target, user: Value) -> Value {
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

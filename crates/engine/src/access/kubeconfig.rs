//! Kubeconfig documents.

use std::net::Ipv4Addr;
use std::path::{Path, absolute};

use anyhow::Result;
use base64::prelude::*;
use kubestead_pki::Secrets;
use kubestead_spec::Name;
use kubestead_spec::node::Authority;
use serde_json::{Value, json};

use super::{Credential, server_url};
use crate::workspace::age_key_path;

pub(super) const PLUGIN_API: &str = "client.authentication.k8s.io/v1";

/// The name of our cluster, user and context. The prefix keeps them clear of the user's own.
pub(super) fn entry_name(cluster: &Name) -> String {
    format!("kubestead-{cluster}")
}

pub(super) fn embedded(credential: &Credential) -> Value {
    json!({
        "client-certificate-data": BASE64_STANDARD.encode(&credential.certificate),
        "client-key-data": BASE64_STANDARD.encode(credential.key.expose()),
    })
}

pub(super) fn plugin(cluster_file: &Path, kubeconfig: &Path, servers: &[Ipv4Addr]) -> Result<Value> {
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

pub(super) fn document(secrets: &Secrets, server: Ipv4Addr, user: Value) -> Value {
    let name = entry_name(&secrets.cluster_name);
    let trust = BASE64_STANDARD.encode(secrets.trust(Authority::Kubernetes));
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {"server": server_url(server), "certificate-authority-data": trust}}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    })
}

//! The kubeconfig entry that runs Kubestead as kubectl's credential plugin.

use std::path::{Path, absolute};

use anyhow::Result;
use kubestead_engine::workspace::Home;
use serde_json::{Value, json};

pub(super) const PLUGIN_API: &str = "client.authentication.k8s.io/v1";

pub(super) fn plugin(home: &Home, cluster_file: &Path, kubeconfig: &Path, servers: &[String]) -> Result<Value> {
    let text = |path: &Path| anyhow::Ok(absolute(path)?.display().to_string());
    let mut arguments =
        vec!["credential".into(), "--file".into(), text(cluster_file)?, "--kubeconfig".into(), text(kubeconfig)?];
    arguments.extend(servers.iter().map(|server| format!("--server={server}")));
    Ok(json!({"exec": {
        "apiVersion": PLUGIN_API,
        "command": text(&std::env::current_exe()?)?,
        "args": arguments,
        "env": [{"name": "SOPS_AGE_KEY_FILE", "value": text(&home.age_key_path()?)?}],
        "installHint": "kubestead has moved: run `kubestead kubeconfig --merge` again",
        "interactiveMode": "Never",
    }}))
}

//! Finds pods that hold outdated tokens or CA bundles from the kubelet. The files' contents never leave the node.

use std::path::Path;

use anyhow::Result;
use kubestead_protocol::PodQuery;
use kubestead_spec::layout;
use kubestead_spec::node::Component;
use kubestead_sys::files;
use tokio::task::spawn_blocking;

use crate::pass::restarts;
use crate::{Agent, Root};

/// The deepest level of folders that is searched. A volume has only a handful of files, so this merely bounds the walk.
const DEPTH: usize = 4;
const MAX_TOKEN: usize = 16 << 10;

/// Returns whether a file at or below `path` is stale. Callers start at `..data`, the link to a volume's current files.
fn holds(path: &Path, depth: usize, is_stale: &impl Fn(&Path) -> bool) -> bool {
    match path.read_dir() {
        Ok(entries) => depth > 0 && entries.flatten().any(|entry| holds(&entry.path(), depth - 1, is_stale)),
        Err(_) => path.is_file() && is_stale(path),
    }
}

fn find(root: &Root, query: &PodQuery) -> Result<Vec<String>> {
    let read = |path: &Path| files::read_up_to(path, MAX_TOKEN).unwrap_or_default();
    let is_old_token =
        |path: &Path| kubestead_pki::token_key_id(&read(path)).is_some_and(|id| query.old_key_ids.contains(&id));
    // A user's own bundle contains none of our CAs, so it never matches.
    let is_old_bundle = |path: &Path| {
        let Some((old, new)) = &query.authorities else { return false };
        if !path.ends_with("ca.crt") {
            return false;
        }
        let bundle = String::from_utf8_lossy(&read(path)).into_owned();
        bundle.contains(old.trim()) && !bundle.contains(new.trim())
    };
    let pods = root.at(layout::KUBELET_DATA).join("pods");
    let has = |pod: &str, kind: &str, is_stale: &dyn Fn(&Path) -> bool| {
        let volumes = pods.join(pod).join("volumes").join(format!("kubernetes.io~{kind}")).read_dir();
        volumes.into_iter().flatten().flatten().any(|volume| holds(&volume.path().join("..data"), DEPTH, &is_stale))
    };
    let is_stale = |pod: &String| {
        has(pod, "projected", &|path| is_old_token(path) || is_old_bundle(path)) || has(pod, "secret", &is_old_token)
    };
    Ok(files::list(&pods)?.into_iter().filter(is_stale).collect())
}

pub(crate) async fn stale(agent: &Agent, query: PodQuery) -> Result<Vec<String>> {
    let root = agent.root.clone();
    let refresh = query.refresh;
    let pods = spawn_blocking(move || find(&root, &query)).await??;
    if refresh && !pods.is_empty() {
        // The kubelet caches each token for most of an hour, but only in memory, so a restart refreshes the tokens.
        agent.change(|_| {
            restarts::owe(&agent.root, Component::Kubelet, "its pods have files from keys that are being replaced")
        })?;
    }
    Ok(pods)
}

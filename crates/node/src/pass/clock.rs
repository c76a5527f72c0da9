//! Cleans up after the clock has been set back. The kubelet treats the container with the latest date as a pod's
//! current one, so an exited container with a date in the future would hide all later containers.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::ctr::Ctr;
use kubestead_sys::{files, process};

use super::{Drift, Findings, restarts};
use crate::Root;

/// A step back that is shorter than this is ignored, because its effects end by themselves within that time.
const STEP: Duration = Duration::from_secs(120);

/// Returns the IDs of sandboxes and containers that were created in the future, judging by the folder that the runtime
/// makes for each.
fn from_the_future(root: &Root) -> Result<Vec<String>> {
    let limit = SystemTime::now() + STEP;
    let mut found = Vec::new();
    for kind in ["sandboxes", "containers"] {
        let folder = root.at(layout::CONTAINERD_DATA).join("io.containerd.grpc.v1.cri").join(kind);
        let made = |id: &String| folder.join(id).metadata().and_then(|meta| meta.created().or(meta.modified()));
        found.extend(files::list(&folder)?.into_iter().filter(|id| made(id).is_ok_and(|made| made > limit)));
    }
    Ok(found)
}

pub(super) async fn keep(root: &Root, spec: &NodeSpec, findings: &mut Findings) -> Result<()> {
    let mut ended = from_the_future(root)?;
    if ended.is_empty() || !findings.runs(Component::Containerd) {
        return Ok(());
    }
    let ctr = async |words: [&str; 3]| process::finish(&mut Ctr::of(spec).command(&words), &[], process::QUICK).await;
    let known = ctr(["containers", "list", "--quiet"]).await?;
    let running = ctr(["tasks", "list", "--quiet"]).await?;
    ended.retain(|id| known.contains(id) && !running.contains(id));
    for id in &ended {
        // containerd and the kubelet both remember the container until they restart. Pods keep running meanwhile.
        for component in [Component::Containerd, Component::Kubelet] {
            restarts::owe(root, component, "the clock has been set back")?;
        }
        ctr(["containers", "delete", id]).await?;
        findings.retry = true;
    }
    if !ended.is_empty() {
        findings.repaired(Drift::Unit, format!("removed {} containers that ended in the future", ended.len()));
    }
    Ok(())
}

//! Updates what depends on a node's address besides its files and certificates: etcd's record of the member, and the
//! pods, which were given the old address as their name server.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use kubestead_spec::layout;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::ctr::Ctr;
use kubestead_sys::files::Record;
use kubestead_sys::process;
use serde::{Deserialize, Serialize};

use super::Findings;
use crate::wait::Wait;
use crate::{Root, etcd};

/// The address that etcd and the pods know.
#[derive(Serialize, Deserialize)]
struct Settled {
    address: Ipv4Addr,
}

impl Record for Settled {
    const FORMAT: u32 = 1;
}

/// Restarts the node's pods by stopping their sandboxes. The kubelet recreates a pod whose sandbox has died.
async fn restart_pods(spec: &NodeSpec) -> Result<()> {
    if let Some(socket) = spec.components.runtime_socket()
        && spec.components.containerd.is_none()
        && spec.binary("crictl").is_some()
    {
        let script = r#"pods=$("$0" --runtime-endpoint="$1" pods --quiet --state=ready); [ -z "$pods" ] || "$0" --runtime-endpoint="$1" stopp $pods"#;
        return process::run("sh", ["-ec", script, &format!("{}/crictl", layout::BIN), &format!("unix://{socket}")])
            .await
            .map(drop);
    }
    let ctr = Ctr::of(spec);
    let filter = r#"labels."io.cri-containerd.kind"==sandbox"#;
    for sandbox in process::finish(&mut ctr.command(&["containers", "list", "--quiet", filter]), &[], process::QUICK)
        .await?
        .lines()
    {
        // The error is ignored, because the command fails for a sandbox that has already exited.
        let _ =
            process::finish(&mut ctr.command(&["tasks", "kill", "--signal=KILL", sandbox]), &[], process::QUICK).await;
    }
    Ok(())
}

pub(super) async fn keep(root: &Root, spec: &NodeSpec, findings: &mut Findings) -> Result<()> {
    let path = root.state("address.json");
    if let Some(old) =
        Settled::load(&path).ok().flatten().map(|settled| settled.address).filter(|old| *old != spec.address)
    {
        let runs = |component| findings.runs(component);
        if spec.components.etcd.is_some() {
            ensure!(runs(Component::Etcd), Wait::EtcdHasOldAddress);
            etcd::announce(root, spec.address).await.context("cannot tell etcd the new address")?;
        }
        if spec.components.kubelet.is_some() {
            ensure!(runs(Component::Kubelet), Wait::PodsHaveOldAddress);
            restart_pods(spec).await?;
        }
        tracing::info!("moved from {old} to {}", spec.address);
    }
    let written = Settled { address: spec.address }.save(&path)?;
    findings.wrote(&path.to_string_lossy(), Ok(written));
    Ok(())
}

//! What must follow a node's address beyond its files and certificates: etcd's record of the member,
//! and the pods, which were given the old address as their name server.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use kubestead_protocol::ComponentState;
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::{Authority, Component, Leaf, NodeSpec};
use kubestead_sys::files::Record;
use kubestead_sys::process;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Findings;
use super::images::ctr_command;
use crate::Root;

/// The address that etcd and the pods know.
#[derive(Serialize, Deserialize)]
struct Settled {
    address: Ipv4Addr,
}

impl Record for Settled {
    const FORMAT: u32 = 1;
}

async fn etcdctl(arguments: &[&str]) -> Result<String> {
    let mut command = process::command(&format!("{}/etcdctl", layout::BIN), arguments);
    command.arg(format!("--endpoints=https://127.0.0.1:{}", port::ETCD_CLIENT));
    command.args([
        "--cacert",
        &Authority::Etcd.trust_path(),
        "--cert",
        &Leaf::EtcdAdmin.cert_path(),
        "--key",
        &Leaf::EtcdAdmin.key_path(),
    ]);
    process::finish(&mut command, &[], process::QUICK).await
}

async fn tell_etcd(address: Ipv4Addr) -> Result<()> {
    let status: Value = serde_json::from_str(&etcdctl(&["member", "list", "--write-out=json"]).await?)?;
    let own = status["header"]["member_id"].as_u64().context("etcd does not say which member it is")?;
    etcdctl(&["member", "update", &format!("{own:x}"), &format!("--peer-urls=https://{address}:{}", port::ETCD_PEER)])
        .await
        .map(drop)
}

/// The kubelet makes a pod anew once its sandbox has died.
async fn restart_pods() -> Result<()> {
    let filter = r#"labels."io.cri-containerd.kind"==sandbox"#;
    for sandbox in
        process::finish(ctr_command("containers").args(["list", "--quiet", filter]), &[], process::QUICK).await?.lines()
    {
        // It fails for one that has ended already.
        let _ =
            process::finish(ctr_command("tasks").args(["kill", "--signal=KILL", sandbox]), &[], process::QUICK).await;
    }
    Ok(())
}

pub(super) async fn keep(root: &Root, spec: &NodeSpec, findings: &mut Findings) -> Result<()> {
    let path = root.state("address.json");
    if let Some(old) =
        Settled::load(&path).ok().flatten().map(|settled| settled.address).filter(|old| *old != spec.address)
    {
        let runs = |component| {
            findings
                .status
                .components
                .iter()
                .any(|unit| unit.name == component && unit.state == ComponentState::Running)
        };
        if spec.components.etcd.is_some() {
            ensure!(runs(Component::Etcd), "etcd has not been told the new address yet");
            tell_etcd(spec.address).await.context("cannot tell etcd the new address")?;
        }
        if spec.components.kubelet.is_some() && spec.components.containerd.is_some() {
            ensure!(runs(Component::Kubelet), "the pods have not been given the new address yet");
            restart_pods().await?;
        }
        tracing::info!("moved from {old} to {}", spec.address);
    }
    let written = Settled { address: spec.address }.save(&path)?;
    findings.wrote(&path.to_string_lossy(), Ok(written));
    Ok(())
}

//! The steps that only an adoption has.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use kubestead_k8s::Pod;
use kubestead_plan::{BackupReason, Binaries};
use kubestead_protocol::lease::LeaseHeld;
use kubestead_protocol::{EtcdCall, Report, call};
use kubestead_spec::{Name, yaml};
use kubestead_sys::caller;
use serde_json::json;

use super::generations::stage_generation;
use super::stage::Stage;
use crate::run::Run;
use crate::ui::Event;
use crate::wait::{await_api, await_takeover, start_waiting};

pub(super) fn update_file(run: &Run, text: &str) -> Result<()> {
    // Write to the target of a symbolic link, so that the link is not replaced.
    let path = run.workspace.path.canonicalize()?;
    let names = (0..).map(|number| if number == 0 { "orig".into() } else { format!("orig.{number}") });
    let kept = names.map(|name: String| path.with_added_extension(name)).find(|path| !path.exists());
    let kept = kept.context("there is no free name")?;
    std::fs::copy(&path, &kept).with_context(|| format!("cannot write {}", kept.display()))?;
    caller::hand_over(&kept);
    caller::write(&path, text, path.metadata()?.mode() & 0o777)?;
    run.ui.event(Event::Notice(&format!("Your own text is now in {}.", kept.display())));
    Ok(())
}

pub(super) async fn back_up_kubeadm(run: &Run, node: &Name, binaries: Binaries, stage: &Stage<'_>) -> Result<()> {
    let reason = BackupReason::BeforeAdoption(binaries).to_string();
    let generation = stage_generation(run, node, binaries, None, stage).await?;
    let cluster = yaml::to_string(&json!(run.cluster()));
    let lock = run.desired.lock.to_yaml();
    let call = call::back_up_kubeadm(run.secrets()?.sign(&generation)?, reason, cluster, lock);
    run.links.ask(node, &call).await.map(drop)
}

/// Waits until every etcd member has a quorum and every API server is ready, whether kubeadm or Kubestead runs
/// them.
async fn await_whole_control_plane(run: &Run) -> Result<()> {
    let waiting = start_waiting(run);
    run.api.disconnect();
    for node in run.cluster().control_plane_nodes() {
        let serves = async || {
            run.links.ask(&node, &call::etcd(EtcdCall::List)).await.context("its etcd does not answer")?;
            run.api.one(node.as_str(), run.provider.api(&node), run.secrets()?).await.map(drop)
        };
        while let Err(error) = serves().await {
            if error.is::<LeaseHeld>() {
                return Err(error);
            }
            waiting.on(node.as_str(), &format!("{error:#}"))?;
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
    }
    Ok(())
}

pub(super) async fn adopt_node(run: &Run, node: &Name, binaries: Binaries, stage: &Stage<'_>) -> Result<Box<Report>> {
    let generation = stage_generation(run, node, binaries, None, stage).await?;
    await_whole_control_plane(run).await?;
    run.links.ask(node, &call::take_over(run.secrets()?.sign(&generation)?)).await?;
    let report = match await_takeover(run, node).await {
        Ok(report) => report,
        Err(error) => {
            // Wait so that the cluster is back as it was when the command ends. An error in this wait is dropped,
            // since the node's own error matters more.
            let _ = await_whole_control_plane(run).await;
            return Err(error);
        }
    };
    await_mirror_pods(run, node, stage).await.map(|()| report)
}

/// Waits until the kubelet has deleted the mirror pods of the control plane's former static pods.
async fn await_mirror_pods(run: &Run, node: &Name, stage: &Stage<'_>) -> Result<()> {
    await_api(run, node, stage.observed, async |client| {
        for component in kubestead_spec::node::Component::CONTROL_PLANE {
            let pod = client.get_as::<Pod>(&format!("/api/v1/namespaces/kube-system/pods/{component}-{node}")).await?;
            if pod.is_some_and(|pod| pod.mirror_of().is_some()) {
                return Ok(Some(format!("the mirror pod of {component} is still there")));
            }
        }
        Ok(None)
    })
    .await
}

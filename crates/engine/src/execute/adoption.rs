//! The steps that only an adoption has.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use kubestead_plan::{BackupReason, Binaries};
use kubestead_protocol::{EtcdCall, Report, Request, TakeOverCall};
use kubestead_spec::{Name, yaml};
use kubestead_sys::caller;
use serde_json::json;

use super::Stage;
use crate::link::LeaseHeld;
use crate::{Engine, Event};

impl Engine {
    pub(super) fn update_file(&self, text: &str) -> Result<()> {
        // Write to the target of a symbolic link, so that the link is not replaced.
        let path = self.workspace.path.canonicalize()?;
        let names = (0..).map(|number| if number == 0 { "orig".into() } else { format!("orig.{number}") });
        let kept = names.map(|name: String| path.with_added_extension(name)).find(|path| !path.exists());
        let kept = kept.context("there is no free name")?;
        std::fs::copy(&path, &kept).with_context(|| format!("cannot write {}", kept.display()))?;
        caller::hand_over(&kept);
        caller::write(&path, text, path.metadata()?.mode() & 0o777)?;
        self.ui.event(Event::Notice(&format!("Your own text is now in {}.", kept.display())));
        Ok(())
    }

    pub(super) async fn back_up_kubeadm(&self, node: &Name, binaries: Binaries, stage: &Stage<'_>) -> Result<()> {
        let reason = BackupReason::BeforeAdoption(binaries).to_string();
        let generation = self.stage_generation(node, binaries, stage).await?;
        let (cluster, lock) = (yaml::to_string(&json!(self.cluster())), self.desired.lock.to_yaml());
        let call = TakeOverCall::BackUp { generation: self.secrets()?.sign(&generation)?, reason, cluster, lock };
        self.links.call(node, &Request::TakeOver(call), &[]).await.map(drop)
    }

    /// Waits until every etcd member has a quorum and every API server is ready, whether kubeadm or Kubestead runs
    /// them.
    async fn await_whole_control_plane(&self) -> Result<()> {
        let waiting = self.waiting();
        self.api.disconnect();
        for node in self.cluster().control_plane_nodes() {
            let serves = async || {
                self.links.etcd(&node, EtcdCall::List).await.context("its etcd does not answer")?;
                self.api.one(node.as_str(), self.provider.api(&node), self.secrets()?).await.map(drop)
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

    pub(super) async fn adopt_node(&self, node: &Name, binaries: Binaries, stage: &Stage<'_>) -> Result<Box<Report>> {
        let generation = self.stage_generation(node, binaries, stage).await?;
        self.await_whole_control_plane().await?;
        self.links.tell(node, Request::TakeOver(TakeOverCall::Switch(self.secrets()?.sign(&generation)?))).await?;
        let report = match self.await_takeover(node).await {
            Ok(report) => report,
            Err(error) => {
                // Wait so that the cluster is back as it was when the command ends. An error in this wait is dropped,
                // since the node's own error matters more.
                let _ = self.await_whole_control_plane().await;
                return Err(error);
            }
        };
        self.await_mirror_pods(node, stage).await.map(|()| report)
    }

    /// Waits until the kubelet has deleted the mirror pods of the control plane's former static pods.
    async fn await_mirror_pods(&self, node: &Name, stage: &Stage<'_>) -> Result<()> {
        self.await_api(node, stage.observed, async |client| {
            for component in kubestead_spec::node::Component::CONTROL_PLANE {
                let pod = client.get(&format!("/api/v1/namespaces/kube-system/pods/{component}-{node}")).await?;
                if pod.is_some_and(|pod| pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()) {
                    return Ok(Some(format!("the mirror pod of {component} is still there")));
                }
            }
            Ok(None)
        })
        .await
    }
}

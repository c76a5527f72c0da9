//! The steps that only a cloud's machines have.

use anyhow::{Context, Result};
use kubestead_plan::Step;
use kubestead_protocol::Report;
use kubestead_providers::rented::Rented;
use kubestead_spec::{ClusterId, Name};

use super::Stage;
use crate::Engine;

impl Engine {
    pub(super) fn rented(&self) -> Result<&Rented> {
        self.provider.rented().context("the machines are not from a cloud")
    }

    pub(super) async fn delete_machine(&self, node: &Name, keeps_volume: bool, owner: ClusterId) -> Result<()> {
        self.links.forget(node);
        if let Some(rented) = self.provider.rented().filter(|_| keeps_volume) {
            rented.spare_volume(node).await?;
        }
        self.provider.machines()?.delete(owner, node).await
    }

    pub(super) async fn resize_machine(&self, node: &Name, step: &Step, stage: &Stage<'_>) -> Result<Box<Report>> {
        self.await_others(node, &step.restarts, stage.observed).await?;
        stage.lease.excuse(node);
        self.links.forget(node);
        self.rented()?.resize(node).await?;
        self.rented()?.await_boot(node, self.wait_timeout).await?;
        let report = self.await_healthy(node).await?;
        self.await_ready(node, &report, stage.observed).await.map(|()| report)
    }
}

//! The steps that only a cloud's machines have.

use anyhow::{Context, Result};
use kubestead_plan::Step;
use kubestead_protocol::Report;
use kubestead_providers::rented::Rented;
use kubestead_spec::{ClusterId, Name};

use super::generations::await_others;
use super::stage::Stage;
use crate::run::Run;
use crate::wait::{await_healthy, await_ready};

pub(super) fn cloud_provider(run: &Run) -> Result<&Rented> {
    run.provider.rented().context("the machines are not from a cloud")
}

pub(super) async fn delete_machine(run: &Run, node: &Name, keeps_volume: bool, owner: ClusterId) -> Result<()> {
    run.links.forget(node);
    if keeps_volume && let Some(rented) = run.provider.rented() {
        rented.spare_volume(node).await?;
    }
    run.provider.machines()?.delete(owner, node).await
}

pub(super) async fn resize_machine(run: &Run, node: &Name, step: &Step, stage: &Stage<'_>) -> Result<Box<Report>> {
    await_others(run, node, &step.restarts, stage.observed).await?;
    stage.lease.excuse(node);
    run.links.forget(node);
    cloud_provider(run)?.resize(node).await?;
    cloud_provider(run)?.await_boot(node, run.wait_timeout).await?;
    let report = await_healthy(run, node).await?;
    await_ready(run, node, &report, stage.observed).await.map(|()| report)
}

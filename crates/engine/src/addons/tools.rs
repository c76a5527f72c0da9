//! The clients through which add-ons reach a cluster: the API and Helm.

use anyhow::Result;
use kubestead_addons::chart::Chart;
use kubestead_addons::helm::Helm;
use kubestead_addons::{Api, Object, demands};
use kubestead_plan::Observed;
use kubestead_plan::addons::{Addon, Demands};

use crate::binaries::locked_tool;
use crate::kubeconfig::tool_access;
use crate::run::Run;

pub(super) async fn demands_of(run: &Run, objects: Vec<&Object>, api: Option<&Api>) -> Result<Demands> {
    demands::of(&objects, api, run.cluster().spec.version.minor).await
}

/// Renders a chart without a cluster, and returns what it would ask of one.
pub(super) async fn preview(run: &Run, addon: &Addon, chart: &Chart, api: Option<&Api>) -> Result<Demands> {
    let helm = Helm::offline(locked_tool(run, "helm").await?, run.cache.scratch()?, chart_folder(run))?;
    let rendered = chart.render_offline(&helm, addon).await?;
    demands_of(run, rendered.objects.iter().chain(&rendered.hooks).collect(), api).await
}

pub async fn addon_api(run: &Run, observed: &Observed) -> Result<Api> {
    Ok(Api::new(run.api_server(observed).await?.client, run.secrets()?.cluster_id))
}

pub(super) fn chart_folder(run: &Run) -> std::path::PathBuf {
    run.cache.folder("charts")
}

pub(super) async fn open_helm(run: &Run, observed: &Observed) -> Result<Helm> {
    run.uploaded().map(|content| content.write_archives(&chart_folder(run))).transpose()?;
    let program = locked_tool(run, "helm").await?;
    let access = tool_access(run, run.api_server(observed).await?.route).await?;
    let variables = access.variables(&std::process::id().to_string());
    Ok(Helm {
        program,
        variables,
        kubeconfig: access.kubeconfig,
        scratch: run.cache.scratch()?,
        charts: chart_folder(run),
    })
}

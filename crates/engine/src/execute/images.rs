//! Copies the images from `image load` to a node that lacks them. Those images may not be in any registry.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_protocol::{Report, call};
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use kubestead_sys::process;

use super::stage::{Exported, Stage};
use crate::run::Run;
use crate::runtime::ctr_of;
use crate::wait::await_node;

const ARCHIVE: &str = "images.tar";

async fn export_images(run: &Run, stage: &Stage<'_>) -> Result<Exported> {
    let (holder, names) = stage.observed.loaded_images(run.cluster()).context("no control-plane node answers")?;
    let folder = run.cache.scratch()?;
    let script = ctr_of(run.cluster())?.export_script();
    let arguments: Vec<&str> = names.iter().map(String::as_str).collect();
    let mut command = run.provider.transport(&holder).await?.shell(&script, &arguments, false);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut from = child.stdout.take().context("it was piped")?;
    let mut to = tokio::fs::File::create(folder.path().join(ARCHIVE)).await?;
    let export = async {
        let (_, output) = tokio::try_join!(tokio::io::copy(&mut from, &mut to), child.wait_with_output())?;
        to.sync_data().await.map(|()| output)
    };
    let output = tokio::time::timeout(run.wait_timeout, export)
        .await
        .context("the export did not finish; raise --timeout")??;
    let said = process::last_lines(&String::from_utf8_lossy(&output.stderr), 3);
    ensure!(output.status.success(), "cannot export the images on {holder}: {said}");
    Ok(Exported { folder, names: names.into() })
}

pub(super) async fn copy_images(run: &Run, node: &Name, stage: &Stage<'_>) -> Result<Box<Report>> {
    let Exported { folder, names } = stage.images.get_or_try_init(|| export_images(run, stage)).await?;
    let archive = File::open(folder.path().join(ARCHIVE))?;
    if archive.metadata()?.len() > 0 {
        let waits = |report: &Report| {
            (!report.runs(Component::Containerd) && !report.runs(Component::Kubelet))
                .then(|| report.status.waiting.first().cloned().unwrap_or_default())
        };
        await_node(run, node, Duration::ZERO, waits).await?;
        let import = ctr_of(run.cluster())?.import_script(false);
        run.provider.transport(node).await?.feed(&import, archive, run.wait_timeout).await?;
    }
    run.links.ask(node, &call::note_images(names.clone())).await?;
    run.links.ask(node, &call::last_report()).await
}

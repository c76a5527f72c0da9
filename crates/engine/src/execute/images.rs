//! Copies the images from `image load` to a node that lacks them. Those images may not be in any registry.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_protocol::{Report, Request};

use kubestead_spec::node::Component;
use kubestead_spec::{BadInput, Name, layout};
use kubestead_sys::process;

use super::Stage;
use crate::Engine;

const ARCHIVE: &str = "images.tar";
/// Exports those of the named images that the node still has. The kubelet may have garbage-collected some.
const EXPORT: &str = r#"ctr="$1 images"; shift; held=$($ctr list --quiet) || exit
for name; do shift; printf '%s\n' "$held" | grep -qxF -- "$name" && set -- "$@" "$name"; done
[ $# = 0 ] || exec $ctr export - "$@""#;

pub(super) struct Exported {
    folder: tempfile::TempDir,
    names: Vec<String>,
}

impl Engine {
    /// Returns the start of a `ctr` command line that reaches a node's images. The socket's path needs no quotes.
    pub(crate) fn ctr(&self) -> Result<String> {
        let cure = "push the image to a registry that the nodes reach";
        ensure!(self.cluster().takes_images(), BadInput::new("only containerd takes image archives", cure));
        let socket = self.cluster().runtime_socket().unwrap_or(layout::CONTAINERD_SOCKET);
        Ok(format!("{}/ctr --address={socket} --namespace=k8s.io", layout::BIN))
    }

    async fn export_images(&self, stage: &Stage<'_>) -> Result<Exported> {
        let (holder, names) = stage.observed.loaded_images(self.cluster()).context("no control-plane node answers")?;
        let (folder, ctr) = (self.cache.scratch()?, self.ctr()?);
        let arguments: Vec<&str> = [ctr.as_str()].into_iter().chain(names.iter().map(String::as_str)).collect();
        let mut command = self.provider.transport(&holder).await?.shell(EXPORT, &arguments, false);

        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        let (mut from, mut to) =
            (child.stdout.take().context("it was piped")?, tokio::fs::File::create(folder.path().join(ARCHIVE)).await?);
        let export = async {
            let (_, output) = tokio::try_join!(tokio::io::copy(&mut from, &mut to), child.wait_with_output())?;
            to.sync_data().await.map(|()| output)
        };
        let output = tokio::time::timeout(self.wait_timeout, export)
            .await
            .context("the export did not finish; raise --timeout")??;
        let said = process::last_lines(&String::from_utf8_lossy(&output.stderr), 3);
        ensure!(output.status.success(), "cannot export the images on {holder}: {said}");
        Ok(Exported { folder, names: names.into() })
    }

    pub(super) async fn copy_images(&self, node: &Name, stage: &Stage<'_>) -> Result<Box<Report>> {
        let Exported { folder, names } = stage.images.get_or_try_init(|| self.export_images(stage)).await?;
        let archive = File::open(folder.path().join(ARCHIVE))?;
        if archive.metadata()?.len() > 0 {
            let waits = |report: &Report| {
                (!report.runs(Component::Containerd) && !report.runs(Component::Kubelet))
                    .then(|| report.status.waiting.first().cloned().unwrap_or_default())
            };
            self.await_node(node, Duration::ZERO, waits).await?;
            let import = format!("exec {} images import --local -", self.ctr()?);
            self.provider.transport(node).await?.feed(&import, archive, self.wait_timeout).await?;
        }
        self.links.tell(node, Request::NoteImages(names.clone())).await?;
        self.links.report(node, Some(u64::MAX)).await
    }
}

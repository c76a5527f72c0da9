//! Implements `image load`. With a login, the archive streams into the runtime. Without one, the agent stores it first.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use kubestead_engine::each_node::on_each;
use kubestead_engine::observe::{observe_machines, own_machines};
use kubestead_engine::runtime::ctr_of;
use kubestead_engine::{Event, Run};
use kubestead_plan::Machine;
use kubestead_protocol::{MAX_PIECE, call};
use kubestead_spec::lock::Artifact;
use kubestead_spec::{BadInput, Diagnostic, Name};
use kubestead_sys::{image, process, store};

use crate::machines::running_transport;

const CURE: &str = "name a whole file from `docker save`, or an OCI archive";

async fn send_image(run: &Run, node: &Name, archive: &Path, artifact: Artifact) -> Result<()> {
    let name = "image".parse::<Name>()?;
    let file = File::open(archive)?;
    for offset in (0..artifact.size).step_by(MAX_PIECE) {
        let mut piece = vec![0; MAX_PIECE.min((artifact.size - offset) as usize)];
        file.read_exact_at(&mut piece, offset)?;
        run.links.ask(node, &call::put_artifact(name.clone(), artifact, offset, piece)).await?;
    }
    run.links.ask(node, &call::import_image(name, artifact)).await?;
    run.ui.event(Event::Notice(&format!("{node}: loaded")));
    Ok(())
}

/// Imports an image archive on every node, since any of them can be given a pod.
pub async fn load_image(run: &Run, archive: &Path, consent: impl FnOnce() -> Result<()>) -> Result<Vec<Name>> {
    let unreadable = |cause: String| BadInput::new(format!("cannot read {}: {cause}", archive.display()), CURE);
    let meta = kubestead_sys::files::open_plain(archive)
        .and_then(|file| file.metadata())
        .map_err(|error| unreadable(error.to_string()))?;
    ensure!(meta.is_file(), unreadable("it is not a plain file".into()));
    let mut observed = own_machines(run).await?;
    // Asking every agent is slow, and only a pool that takes tokens has nodes that the provider does not know.
    if run.cluster().spec.pools.iter().any(|pool| run.cluster().takes_tokens(pool)) {
        observed = observe_machines(run).await?;
    }
    let takes = |(name, machine): &(&Name, &Machine)| {
        !observed.is_revoked(name) && (!observed.is_joined(name) || machine.report().is_some())
    };
    let nodes: Vec<Name> = observed.machines.iter().filter(takes).map(|(name, _)| name.clone()).collect();
    let ctr = ctr_of(run.cluster())?;
    consent()?;
    let script = ctr.import_script(image::is_gzipped(archive)?);
    let has_no_login = |node: &Name| observed.is_joined(node) || run.cluster().is_pulled();
    let artifact = nodes.iter().any(has_no_login).then(|| store::measure(archive)).transpose()?;
    let load = async |node: &Name| {
        if let Some(artifact) = artifact
            && has_no_login(node)
        {
            return send_image(run, node, archive, artifact).await;
        }
        let machine = &observed.machines[node];
        let foreign = machine.survey.is_some() && machine.owner().map(|owner| owner.cluster) != observed.owner;
        ensure!(!foreign, Diagnostic::new("it is no node of this cluster yet", "run `kubestead apply`"));
        let mut command = running_transport(run, &observed, node).await?.command(&["sh", "-c", &script], false);
        command.stdin(File::open(archive)?).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let output = tokio::time::timeout(run.wait_timeout, command.output())
            .await
            .context("the import did not finish; raise --timeout")??;
        let said = process::last_lines(&String::from_utf8_lossy(&output.stderr), 3);
        // A truncated file, or one shorter than a tar header, gives only "unexpected EOF".
        let is_no_archive = ["archive/tar", "image format", "unexpected EOF"].iter().any(|sign| said.contains(sign));
        ensure!(!is_no_archive, Diagnostic::new(said, CURE));
        ensure!(output.status.success(), "{said}");
        ensure!(
            !output.stdout.trim_ascii().is_empty(),
            Diagnostic::new("the archive names no image", "save it by its name and tag, not by its ID")
        );
        // The names are noted only so that nodes which join later can copy the images, so a failure is no error.
        let noted =
            run.links.ask(node, &call::note_images(image::imported(&String::from_utf8_lossy(&output.stdout)))).await;
        noted.unwrap_or_else(|error| tracing::debug!("{node} has not noted the images: {error:#}"));
        run.ui.event(Event::Notice(&format!("{node}: loaded")));
        Ok(())
    };
    on_each(&nodes, load).await.map(|()| nodes)
}

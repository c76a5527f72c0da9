//! The images that need no registry: the one that every pod starts from, and those of a bundle.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kubestead_protocol::ComponentState;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::{files, image, process};

use super::job::Job;
use super::{Drift, Findings};
use crate::Agent;

const PAUSE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));
/// The label that keeps the kubelet from collecting an image.
const PIN: (&str, &str) = ("io.cri-containerd.pinned", "pinned");
/// Asking containerd costs more than the rest of a pass.
const RECHECK: Duration = Duration::from_secs(60);
const IMPORT: Duration = Duration::from_secs(3600);

/// Keeps the images in the runtime.
pub(super) struct Images {
    /// For the archives, and each containerd process.
    import: Job<(Vec<PathBuf>, u32)>,
    sandbox_seen: Option<Instant>,
}

pub(super) fn ctr_command(subject: &str) -> tokio::process::Command {
    process::command(&format!("{}/ctr", layout::BIN), ["--namespace=k8s.io", subject])
}

async fn ctr(arguments: &[&str], input: &[u8]) -> Result<String> {
    process::finish(ctr_command("images").args(arguments), input, process::QUICK).await
}

/// Imports each archive whose images are not there, and pins them, since they could not be pulled again.
async fn import(archives: Vec<PathBuf>) -> Result<()> {
    const FROM: &str = "kubestead.dev/archive";
    for path in archives {
        let (archive, names) = (path.file_name().unwrap_or_default().display(), image::names(&path)?);
        let present = ctr(&["list", "--quiet", &format!("labels.{FROM:?}=={archive}")], &[]).await?;
        if names.iter().all(|name| present.lines().any(|line| line == name)) {
            continue;
        }
        let imported = process::finish(ctr_command("images").args(["import", "--local"]).arg(&path), &[], IMPORT).await;
        imported.with_context(|| format!("cannot import {}", names.join(", ")))?;
        for name in names {
            ctr(&["label", &name, &format!("{}={}", PIN.0, PIN.1), &format!("{FROM}={archive}")], &[]).await?;
            tracing::info!("imported the image {name}");
        }
    }
    Ok(())
}

/// Imports an archive of the user's, plain or gzipped, from its folder in the store. The folder then goes.
pub(crate) async fn load(archive: &Path) -> Result<()> {
    let script = r#"gzip -dcf "$1" | "$0" --namespace=k8s.io images import --local -"#;
    let mut command = process::command("sh", ["-c", script, &format!("{}/ctr", layout::BIN)]);
    let said = process::finish(command.arg(archive), &[], IMPORT).await;
    files::remove(archive)?;
    let _ = archive.parent().map(std::fs::remove_dir);
    ensure!(!said?.trim().is_empty(), "the archive names no image");
    Ok(())
}

/// Returns whether it had to.
async fn make_sandbox() -> Result<bool> {
    let (name, (key, value)) = (layout::SANDBOX_IMAGE, PIN);
    let make = async {
        if ctr(&["list", "--quiet", &format!("name=={name},labels.{key:?}=={value}")], &[]).await?.trim().is_empty() {
            let config = serde_json::json!({"Entrypoint": ["/pause"], "User": "65535:65535"});
            ctr(&["import", "--local", "-"], &image::archive(name, &[("pause", PAUSE)], &config)?).await?;
            ctr(&["label", name, &format!("{key}={value}")], &[]).await?;
            return Ok(true);
        }
        anyhow::Ok(false)
    };
    make.await.context("cannot make the sandbox image")
}

impl Default for Images {
    fn default() -> Self {
        // A runtime that restarts under an import fails it once.
        Self { import: Job::new(3), sandbox_seen: None }
    }
}

impl Images {
    pub async fn keep(&mut self, agent: &Arc<Agent>, spec: &NodeSpec, findings: &mut Findings) {
        let runtime = findings.status.components.iter().find(|unit| unit.name == Component::Containerd);
        let pid = runtime.filter(|unit| unit.state == ComponentState::Running).and_then(|unit| unit.pid);
        let Some((containerd, pid)) = spec.components.containerd.as_ref().zip(pid) else { return };
        let stored = |name| Some(agent.root.store().path(name, &spec.binaries.get(name)?.file));
        let (archives, own_sandbox): (Vec<_>, _) =
            (containerd.images.iter().filter_map(stored).collect(), containerd.sandbox_image == layout::SANDBOX_IMAGE);
        let input = (archives.clone(), pid);
        let work = || async move {
            if own_sandbox && make_sandbox().await? {
                tracing::info!("made the image {}", layout::SANDBOX_IMAGE);
            }
            import(archives).await
        };
        if !self.import.drive(agent, &input, "images are being imported", findings, work).await {
            self.sandbox_seen = None;
        } else if own_sandbox
            && self.sandbox_seen.get_or_insert_with(Instant::now).elapsed() >= RECHECK
            && let Some(made) = findings.attempt(make_sandbox().await)
        {
            if made {
                findings.repaired(Drift::Binary, format!("made the image {}", layout::SANDBOX_IMAGE));
            }
            self.sandbox_seen = Some(Instant::now());
        }
    }
}

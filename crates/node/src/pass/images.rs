//! The images that need no registry: the one that every pod starts from, and those of a bundle.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kubestead_spec::layout;
use kubestead_sys::{image, process};

const PAUSE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));
/// The label that keeps the kubelet from collecting an image.
const PIN: (&str, &str) = ("io.cri-containerd.pinned", "pinned");
/// Asking containerd costs more than the rest of a pass.
const RECHECK: Duration = Duration::from_secs(60);
const IMPORT: Duration = Duration::from_secs(3600);

/// When, and under which containerd process, the image was last seen.
#[derive(Default)]
pub(super) struct Sandbox(Option<(u32, Instant)>);

pub(super) fn ctr_command(subject: &str) -> tokio::process::Command {
    process::command(&format!("{}/ctr", layout::BIN), ["--namespace=k8s.io", subject])
}

async fn ctr(arguments: &[&str], input: &[u8]) -> Result<String> {
    process::finish(ctr_command("images").args(arguments), input, process::QUICK).await
}

/// Imports each archive whose images are not there, and pins them, since they could not be pulled again.
pub(super) async fn import(archives: Vec<PathBuf>) -> Result<()> {
    const FROM: &str = "kubestead.dev/archive";
    for path in archives {
        let (archive, names) = (path.file_name().unwrap_or_default().display(), image::names(&path)?);
        let present = ctr(&["list", "--quiet", &format!("labels.{FROM:?}=={archive}")], &[]).await?;
        if names.iter().all(|name| present.lines().any(|line| line == name)) {
            continue;
        }
        let imported = process::finish(ctr_command("images").arg("import").arg(&path), &[], IMPORT).await;
        imported.with_context(|| format!("cannot import {}", names.join(", ")))?;
        for name in names {
            ctr(&["label", &name, &format!("{}={}", PIN.0, PIN.1), &format!("{FROM}={archive}")], &[]).await?;
            tracing::info!("imported the image {name}");
        }
    }
    Ok(())
}

impl Sandbox {
    pub async fn keep(&mut self, name: &str, containerd: u32) -> Result<()> {
        if name != layout::SANDBOX_IMAGE
            || self.0.is_some_and(|(pid, seen)| pid == containerd && seen.elapsed() < RECHECK)
        {
            return Ok(());
        }
        let (key, value) = PIN;
        let make = async {
            if ctr(&["list", "--quiet", &format!("name=={name},labels.{key:?}=={value}")], &[]).await?.trim().is_empty()
            {
                let config = serde_json::json!({"Entrypoint": ["/pause"], "User": "65535:65535"});
                ctr(&["import", "-"], &image::archive(name, &[("pause", PAUSE)], &config)?).await?;
                ctr(&["label", name, &format!("{key}={value}")], &[]).await?;
                tracing::info!("made the image {name}");
            }
            anyhow::Ok(())
        };
        make.await.context("cannot make the sandbox image")?;
        self.0 = Some((containerd, Instant::now()));
        Ok(())
    }
}

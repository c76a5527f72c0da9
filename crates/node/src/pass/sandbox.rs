//! The image that every pod starts from, made here so that no registry is needed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kubestead_spec::layout;
use kubestead_sys::process;

use crate::image;

const PAUSE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));
/// The label that keeps the kubelet from collecting an image.
const PIN: (&str, &str) = ("io.cri-containerd.pinned", "pinned");
/// Asking containerd costs more than the rest of a pass.
const RECHECK: Duration = Duration::from_secs(60);

/// When, and under which containerd process, the image was last seen.
#[derive(Default)]
pub(super) struct Sandbox(Option<(u32, Instant)>);

async fn ctr(arguments: &[&str], input: &[u8]) -> Result<String> {
    let mut command = process::command(&format!("{}/ctr", layout::BIN), ["--namespace=k8s.io", "images"]);
    process::finish(command.args(arguments), input, process::QUICK).await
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

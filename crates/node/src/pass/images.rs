//! The images that need no registry: the one that every pod starts from, those of our own pods, and those of a bundle.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kubestead_protocol::ComponentState;
use kubestead_spec::layout;
use kubestead_spec::node::{BuiltImage, Component, NodeSpec};
use kubestead_sys::{files, image, process};

use super::built::Recipe;
use super::job::Job;
use super::{Drift, Findings};
use crate::{Agent, network};

const PAUSE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));
/// The label that protects an image from the kubelet's garbage collection.
const PIN: (&str, &str) = ("io.cri-containerd.pinned", "pinned");
/// The label that says which archive or binary an image is from.
const FROM: &str = "kubestead.dev/archive";
/// The time between checks that the images still exist. Asking containerd costs more than the rest of a pass.
const RECHECK: Duration = Duration::from_secs(60);
const IMPORT: Duration = Duration::from_secs(3600);

/// Runs `ctr` against the containerd socket at this path.
#[derive(Clone, PartialEq)]
pub(crate) struct Ctr(String);

impl Ctr {
    pub fn of(spec: &NodeSpec) -> Self {
        Self(spec.components.runtime_socket().unwrap_or(layout::CONTAINERD_SOCKET).into())
    }

    pub(super) fn command(&self, subject: &str) -> tokio::process::Command {
        process::command(
            &format!("{}/ctr", layout::BIN),
            [&format!("--address={}", self.0), "--namespace=k8s.io", subject],
        )
    }

    async fn images(&self, arguments: &[&str], input: &[u8]) -> Result<String> {
        process::finish(self.command("images").args(arguments), input, process::QUICK).await
    }

    async fn has_all(&self, names: &[String], origin: &str) -> Result<bool> {
        let present = self.images(&["list", "--quiet", &format!("labels.{FROM:?}=={origin}")], &[]).await?;
        Ok(names.iter().all(|name| present.lines().any(|line| line == name)))
    }

    /// Imports the images in an archive, and pins them because they could not be pulled again.
    async fn import(&self, archive: std::fs::File, names: &[String], origin: &str) -> Result<()> {
        let imported =
            process::finish_reading(self.command("images").args(["import", "--local", "-"]), archive, IMPORT).await;
        imported.with_context(|| format!("cannot import {}", names.join(", ")))?;
        for name in names {
            self.images(&["label", name, &format!("{}={}", PIN.0, PIN.1), &format!("{FROM}={origin}")], &[]).await?;
            tracing::info!("imported the image {name}");
        }
        Ok(())
    }

    /// Imports a user's archive, plain or gzipped, from its folder in the store. The folder is then removed.
    pub async fn load(&self, archive: &Path) -> Result<()> {
        let script = r#"gzip -dcf "$2" | "$0" --address="$1" --namespace=k8s.io images import --local -"#;
        let mut command = process::command("sh", ["-c", script, &format!("{}/ctr", layout::BIN), &self.0]);
        let said = process::finish(command.arg(archive), &[], IMPORT).await;
        files::remove(archive)?;
        let _ = archive.parent().map(std::fs::remove_dir);
        ensure!(!said?.trim().is_empty(), "the archive names no image");
        Ok(())
    }

    /// Makes the sandbox image if it is missing or not pinned. Returns whether the image was made.
    async fn make_sandbox(&self) -> Result<bool> {
        let (name, (key, value)) = (layout::SANDBOX_IMAGE, PIN);
        let make = async {
            if self
                .images(&["list", "--quiet", &format!("name=={name},labels.{key:?}=={value}")], &[])
                .await?
                .trim()
                .is_empty()
            {
                let config = serde_json::json!({"Entrypoint": ["/pause"], "User": "65535:65535"});
                self.images(&["import", "--local", "-"], &image::archive(name, &[("pause", PAUSE)], &config)?).await?;
                self.images(&["label", name, &format!("{key}={value}")], &[]).await?;
                return Ok(true);
            }
            anyhow::Ok(false)
        };
        make.await.context("cannot make the sandbox image")
    }

    async fn has_built(&self, recipe: &Recipe) -> Result<bool> {
        self.has_all(&[recipe.image.name().into()], &format!("build-{}", recipe.build.short())).await
    }
}

#[derive(Clone, PartialEq)]
struct Wanted {
    ctr: Ctr,
    /// The PID of the runtime, or of the kubelet if the runtime is not ours. A restarted runtime may have lost its
    /// images.
    pid: u32,
    sandbox: bool,
    built: Vec<Recipe>,
    archives: Vec<PathBuf>,
}

impl Wanted {
    async fn provide(self) -> Result<()> {
        let ctr = &self.ctr;
        if self.sandbox && ctr.make_sandbox().await? {
            tracing::info!("made the image {}", layout::SANDBOX_IMAGE);
        }
        for recipe in &self.built {
            if !ctr.has_built(recipe).await? {
                let archive =
                    recipe.archive().await.with_context(|| format!("cannot build {}", recipe.image.name()))?;
                ctr.import(archive, &[recipe.image.name().into()], &format!("build-{}", recipe.build.short())).await?;
            }
            if recipe.image == BuiltImage::Network {
                network::announce_build(recipe.build)?;
            }
        }
        for path in &self.archives {
            let (origin, names) = (path.file_name().unwrap_or_default().to_string_lossy(), image::names(path)?);
            if !ctr.has_all(&names, &origin).await? {
                ctr.import(std::fs::File::open(path)?, &names, &origin).await?;
            }
        }
        Ok(())
    }

    /// Repairs the sandbox image at once, since it is small. Returns whether all the built images are present.
    async fn recheck(&self, findings: &mut Findings) -> Result<bool> {
        if self.sandbox && self.ctr.make_sandbox().await? {
            findings.repaired(Drift::Binary, format!("made the image {}", layout::SANDBOX_IMAGE));
        }
        for recipe in &self.built {
            if !self.ctr.has_built(recipe).await? {
                findings.repaired(Drift::Binary, format!("made the image {}", recipe.image.name()));
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Keeps the images in the runtime.
pub(super) struct Images {
    import: Job<Wanted>,
    seen: Option<Instant>,
}

impl Default for Images {
    fn default() -> Self {
        // Several tries are allowed, because an import fails once if the runtime restarts during it.
        Self { import: Job::new(3), seen: None }
    }
}

impl Images {
    pub async fn keep(&mut self, agent: &Arc<Agent>, spec: &NodeSpec, findings: &mut Findings) {
        let containerd = spec.components.containerd.as_ref();
        let sign = if containerd.is_some() { Component::Containerd } else { Component::Kubelet };
        let unit =
            findings.status.components.iter().find(|unit| unit.name == sign && unit.state == ComponentState::Running);
        let Some(pid) = unit.and_then(|unit| unit.pid) else { return };
        let stored = |name| Some(agent.root.store().path(name, &spec.binaries.get(name)?.file));
        let wanted = Wanted {
            ctr: Ctr::of(spec),
            pid,
            sandbox: containerd.is_some_and(|containerd| containerd.sandbox_image == layout::SANDBOX_IMAGE),
            built: Recipe::all(&agent.root, spec),
            archives: containerd.iter().flat_map(|containerd| &containerd.images).filter_map(stored).collect(),
        };
        if !self.import.drive(agent, &wanted, "images are being imported", findings, || wanted.clone().provide()).await
        {
            self.seen = None;
        } else if self.seen.get_or_insert_with(Instant::now).elapsed() >= RECHECK {
            let whole = wanted.recheck(findings).await;
            match findings.attempt(whole) {
                Some(true) => self.seen = None,
                Some(false) => *self = Self::default(),
                None => {}
            }
        }
    }
}

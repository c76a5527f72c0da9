//! The images of our own pods. A node builds them out of the binaries that it runs, so they need no registry.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kubestead_spec::node::{BuiltImage, Component, NodeSpec};
use kubestead_spec::{Digest, layout};
use kubestead_sys::{image, process};
use serde_json::json;

use crate::Root;
use crate::network::BUILD_VARIABLE;

/// An image, and the stored binary that it runs.
#[derive(Clone, PartialEq)]
pub(super) struct Recipe {
    pub image: BuiltImage,
    pub build: Digest,
    program: PathBuf,
}

/// Returns the host's shared libraries that a program loads. `ldd` fails for a program that loads none.
async fn libraries(program: &Path) -> Result<Vec<String>> {
    match process::run("ldd", [program]).await {
        Ok(listing) => Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(String::from).collect()),
        Err(error) if error.is::<process::Failed>() => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

impl Recipe {
    pub fn all(root: &Root, spec: &NodeSpec) -> Vec<Self> {
        let recipe = |image: &BuiltImage| {
            let component = if *image == BuiltImage::Network { Component::Agent } else { Component::CoreDns };
            let (name, binary) = spec.binaries.iter().find(|(name, _)| name.as_str() == component.binary())?;
            Some(Self { image: *image, build: binary.file.sha256, program: root.store().path(name, &binary.file) })
        };
        spec.built_images.iter().filter_map(recipe).collect()
    }

    /// Returns the value of the label that says which binary an image was built from.
    pub fn origin(&self) -> String {
        format!("build-{}", self.build.short())
    }

    pub async fn archive(&self) -> Result<File> {
        let own = format!("/usr/bin/{}", self.program.file_name().unwrap_or_default().display());
        let mut files = vec![(own.clone(), self.program.clone())];
        let mut command = vec![own];
        if self.image == BuiltImage::Network {
            // The image gets the host's own `nft`, which fits the kernel and can read the rules that the agent has
            // loaded.
            files.push(("/usr/bin/nft".into(), process::find("nft").context("nft is not installed")?));
            command.push("network".into());
        }
        let mut shared = BTreeSet::new();
        for (_, program) in &files {
            shared.extend(libraries(program).await?);
        }
        let folders: BTreeSet<&str> = shared.iter().filter_map(|path| Some(path.rsplit_once('/')?.0)).collect();
        let variables = [
            "PATH=/usr/bin".into(),
            format!("LD_LIBRARY_PATH={}", Vec::from_iter(folders).join(":")),
            format!("{BUILD_VARIABLE}={}", self.build),
        ];
        files.extend(shared.iter().map(|path| (path.clone(), path.into())));
        let name = self.image.name();
        let config = json!({"Entrypoint": command, "Env": variables});
        Ok(tokio::task::spawn_blocking(move || image::archive_of(name, &files, &config, layout::STATE.as_ref()))
            .await??)
    }
}

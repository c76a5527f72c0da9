//! Makes a cluster file from Terraform variables or a Kubespray inventory.
//!
//! Every format is read into the tree of `kubestead_spec::yaml`. The imported files hold passwords, so messages never
//! quote their lines, and show a value only if it belongs to a setting that the cluster file takes.

pub mod ansible;
mod draft;
mod error;
mod kubespray;
mod source;
mod terraform;
mod write;

use std::path::Path;

use kubestead_spec::{BadInput, Name, VersionRequest};
use serde::Serialize;
use serde_json::Value;

pub use crate::error::Error;
use crate::source::{Format, Source};

#[derive(Debug, Default)]
pub struct Options {
    pub name: Option<Name>,
    pub version: Option<VersionRequest>,
    /// Whether the servers that Terraform made are to become the nodes.
    pub claim: bool,
}

/// The result of an import: a valid cluster file, and notes on the settings that were not carried over.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Imported {
    pub cluster: Value,
    pub not_carried: Vec<Note>,
    /// The content of `cluster`, written as YAML.
    #[serde(skip)]
    pub text: String,
}

#[derive(Debug, Serialize)]
pub struct Note {
    pub setting: String,
    pub reason: String,
}

/// Reads the file and, for an inventory, `group_vars` and `host_vars` beside it.
pub fn import(path: &Path, options: &Options) -> Result<Imported, Error> {
    let source = Source::read(path)?;
    let variables = match source.format() {
        Format::Hcl => Some(terraform::hcl::parse(&source.text).map_err(|problem| source.refuse(problem))?),
        // An inventory also has a group named `k8s_cluster`, so that key alone does not identify Terraform variables.
        Format::Yaml => source.yaml()?.filter(|root| {
            source.file.ends_with(".tfvars.json")
                || root.entry("k8s_cluster").is_some_and(|(_, block)| block.entry("machine_groups").is_some())
        }),
        Format::Ini => None,
    };
    let draft = match variables {
        Some(root) => terraform::draft(&root, options).map_err(|problem| source.refuse(problem))?,
        None if options.claim => {
            return Err(
                BadInput::new("--claim is for Terraform variables, and this is an inventory", "leave it out").into()
            );
        }
        None => kubespray::draft(&source, options)?,
    };
    draft.finish().map_err(|problem| source.refuse(problem))
}

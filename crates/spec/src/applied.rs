//! The cluster's record of what was last applied. Each control-plane node keeps it, so it can be read without the API.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Digest;
use crate::cluster::{Cluster, Helm};

/// The key by which the ConfigMap `applied` says whether its copy of the file is the whole file: `true` or `false`.
/// Older releases have no such key, and always publish the whole file.
pub const COMPLETE: &str = "complete";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Applied {
    /// The serial number rises with each change. Where the nodes' records differ, the one with the highest number
    /// counts.
    pub serial: u64,
    /// This is the cluster file, without its defaults.
    pub file: Value,
    /// The file that was in force before is kept here until a run has finished applying `file`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former: Option<Value>,
    /// There is no revision until `kubestead apply` has run, nor in pull mode. The operator and a restore change only
    /// `file`.
    pub revision: Option<Revision>,
}

/// A revision is one state of a user's folder that `kubestead apply` has put in force.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// The ID is random. The lock of an up-to-date folder has the same ID.
    pub id: String,
    /// This text says who applied the revision, as in `ann on laptop`.
    pub by: String,
    pub at: Timestamp,
    /// This hash covers the files that the cluster file names, except those of add-ons.
    pub files: Digest,
    /// This hash covers the add-ons' objects, values and charts.
    pub addons: Option<Digest>,
    pub checkout: Option<Checkout>,
}

/// A checkout records where a folder stood in git's history.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkout {
    pub commit: String,
    /// This is the cluster file's path in the repository.
    pub path: String,
    /// This list holds git's hash of each file that differed from the commit.
    pub edits: Vec<String>,
}

fn of_chart(helm: &Helm) -> impl Iterator<Item = &str> {
    let local_chart = if helm.is_remote() { None } else { helm.chart.as_ref() };
    local_chart.into_iter().chain(&helm.values_files).chain(&helm.password_file).map(String::as_str)
}

impl Cluster {
    /// Returns the files and folders that are applied with the cluster file. The CA's files are left out: the secrets
    /// file holds the CA, so the user may delete them.
    pub fn named_paths(&self) -> Vec<&str> {
        let files = self.named_files().into_iter().filter(|(field, _)| !field.starts_with("spec.pki."));
        let mut names: Vec<&str> =
            files.map(|(_, name)| name as &str).chain(self.spec.artifacts.path.as_deref()).collect();
        for addon in &self.spec.addons {
            names.extend(addon.manifests.iter().chain(&addon.kustomize).map(String::as_str));
            names.extend(addon.helm.iter().flat_map(of_chart));
        }
        names.extend(self.spec.network.helm.iter().flat_map(of_chart));
        names
    }
}

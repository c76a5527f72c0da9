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
    /// Rises with each change. Of the nodes' records, the highest counts.
    pub serial: u64,
    /// The cluster file, without its defaults.
    pub file: Value,
    /// The file that was in force before, until a run has finished applying `file`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former: Option<Value>,
    /// None until `kubestead apply` has run, and in pull mode. The operator and a restore change only `file`.
    pub revision: Option<Revision>,
}

/// One state of a user's folder that `kubestead apply` has put in force.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// Random. The lock of a folder that is current has it too.
    pub id: String,
    /// Who applied it, as in `ann on laptop`.
    pub by: String,
    pub at: Timestamp,
    /// The hash of the files that the cluster file names, but for those of add-ons.
    pub files: Digest,
    /// The hash of the add-ons' objects, values and charts.
    pub addons: Option<Digest>,
    pub checkout: Option<Checkout>,
}

/// Where in git's history a folder stood.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkout {
    pub commit: String,
    /// The cluster file's path in the repository.
    pub path: String,
    /// Git's hash of each file that differed from the commit.
    pub edits: Vec<String>,
}

fn of_chart(helm: &Helm) -> impl Iterator<Item = &str> {
    let chart = helm.chart.iter().filter(|_| !helm.is_remote());
    chart.chain(&helm.values_files).chain(&helm.password_file).map(String::as_str)
}

impl Cluster {
    /// The files and folders that are applied with this file. The CA's are left out: the secrets hold it, so they may go.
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

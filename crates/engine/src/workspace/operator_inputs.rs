//! The operator's inputs, which the command line leaves in the cluster: the applied cluster file and everything that
//! the file names.
//!
//! The inputs are signed, gzipped, and split over as many Secrets as they need. The first Secret names the others, and
//! is written last.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::*;
use kubestead_addons::{gunzip, gzip};
use kubestead_k8s as k8s;
use kubestead_kubeapi::{APPLY, Client, Method};
use kubestead_pki::{Secrets, Signable, Signed};
use kubestead_plan::Learned;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::layout::{NAMESPACE, OPERATOR_CACHE};
use kubestead_spec::lock::Arch;
use kubestead_spec::node::{Binary, Component};
use kubestead_spec::{PublicKey, Secret, layout};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::uploaded::Content;

const TYPE: &str = "kubestead.dev/operator";

const FIRST: &str = "operator";

/// The size of each Secret's part of the inputs. A Secret holds at most 1 MiB.
const PART: usize = 900 << 10;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OperatorInputs {
    pub cluster: Cluster,
    pub files: BTreeMap<String, Secret>,
    pub addons: Content,
    pub agents: BTreeMap<Arch, Binary>,
    pub learned: Learned,
    pub network_id: Option<String>,
}

impl Signable for OperatorInputs {
    const KIND: &'static str = "operator's mandate";
}

fn path(name: &str) -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/secrets/{name}")
}

async fn list(client: &Client) -> Result<Vec<k8s::Secret>> {
    client.list_as(&format!("/api/v1/namespaces/{NAMESPACE}/secrets?fieldSelector=type%3D{TYPE}")).await
}

fn assemble(secrets: &[k8s::Secret]) -> Option<Signed> {
    let field = |name: &str, key: &str| secrets.iter().find(|secret| secret.metadata.name == name)?.bytes(key);
    let others = String::from_utf8(field(FIRST, "next").unwrap_or_default()).ok()?;
    let parts: Option<Vec<Vec<u8>>> =
        [FIRST].into_iter().chain(others.split_whitespace()).map(|name| field(name, "part")).collect();
    serde_json::from_slice(&gunzip(&parts?.concat()).ok()?).ok()
}

/// Deletes the Secrets that hold the inputs, except those named in `keep`.
pub(crate) async fn delete(client: &Client, keep: &[String]) -> Result<()> {
    for old in list(client).await?.iter().filter(|old| !keep.contains(&old.metadata.name)) {
        client.delete(&path(&old.metadata.name), &old.metadata).await?;
    }
    Ok(())
}

impl OperatorInputs {
    /// Reads the inputs. The inner error says why there are none that one of `signers` has signed.
    pub async fn read(client: &Client, secrets: &Secrets, signers: &[PublicKey]) -> Result<Result<Self>> {
        let signed = assemble(&list(client).await?)
            .with_context(|| format!("the Secret {NAMESPACE}/{FIRST} is missing or damaged"));
        Ok(signed.and_then(|signed| Ok(signed.open(secrets.cluster_id, signers)?)))
    }

    pub(crate) async fn write(&self, client: &Client, secrets: &Secrets) -> Result<()> {
        let packed = gzip(&serde_json::to_vec(&secrets.sign(self)?)?)?;
        let tag = u32::from_be_bytes(kubestead_pki::random());
        let others: Vec<String> =
            (1..packed.len().div_ceil(PART)).map(|number| format!("{FIRST}-{tag:x}-{number}")).collect();
        let names = [&[FIRST.to_owned()], others.as_slice()].concat();
        for (name, part) in names.iter().zip(packed.chunks(PART)).rev() {
            let next = if name == FIRST { others.join(" ") } else { String::new() };
            let data = json!({"part": BASE64_STANDARD.encode(part), "next": BASE64_STANDARD.encode(next)});
            let secret =
                json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": TYPE, "data": data});
            client
                .send(Method::PATCH, &format!("{}?fieldManager=kubestead&force=true", path(name)), APPLY, &secret)
                .await?;
        }
        delete(client, &names).await
    }

    /// Returns the path of the agent for another architecture among the binaries that are stocked on the node.
    pub fn foreign_agent(&self, arch: Arch) -> Option<PathBuf> {
        if arch == Arch::OURS {
            return None;
        }
        let agent = self.agents.get(&arch)?;
        Some(
            Path::new(OPERATOR_CACHE).join("store").join(layout::stored(&agent.file.sha256, Component::Agent.binary())),
        )
    }
}

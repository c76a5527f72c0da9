//! Backups of the model's etcd. They are real backup files, whose snapshot holds the API's objects as JSON.

use std::io::{Seek, Write};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_backup::{Contents, Manifest};
use kubestead_protocol::Made;
use kubestead_spec::backup::{BackupFile, SALVAGED};
use kubestead_spec::lock::Artifact;
use kubestead_spec::roster::Founding;
use kubestead_spec::{Name, Secret, layout, yaml};
use kubestead_sys::files;
use serde_json::Value;

use crate::api::{Key, Store};
use crate::etcd::{Etcd, MemberData};
use crate::machine::{Machine, write_member};
use crate::model::Model;

/// Where the agent keeps the snapshot that it has been sent, below its state folder.
const INCOMING: &str = "restore";
/// Where the agent expects the restored data, below etcd's data folder.
const PREPARED: &str = "restore.new";

fn member_of<'a>(model: &'a Model, node: &Name) -> Result<(&'a Etcd, u64)> {
    let member = model.machines[node].member.as_ref().context("etcd has no data here")?;
    Ok((&model.etcds[&member.cluster], member.id))
}

/// Takes a backup from a member that serves. `recipients` take the place of those in the node's generation.
pub(crate) fn create(model: &Model, node: &Name, reason: &str, recipients: Option<Vec<String>>) -> Result<Made> {
    let (etcd, id) = member_of(model, node)?;
    ensure!(etcd.serves(id), "etcd does not answer");
    write(&model.machines[node], &etcd.store, reason, recipients)
}

/// Takes a backup from a member's data, which needs no quorum.
pub(crate) fn salvage(model: &Model, node: &Name) -> Result<Made> {
    let store = &member_of(model, node)?.0.store;
    write(&model.machines[node], store, &format!("{SALVAGED}{}", store.revision), None)
}

/// Returns the cluster file and the lock that are published in the API. Both are empty if nothing is published.
fn published_files(store: &Store) -> Result<(String, String)> {
    let Some(applied) = store.get(&Key::new("/api/v1/configmaps", layout::NAMESPACE, "applied")) else {
        return Ok(Default::default());
    };
    let text = |key: &str| applied["data"][key].as_str().with_context(|| format!("{key} is not published"));
    let file: Value = serde_json::from_str(text("cluster.json")?)?;
    Ok((yaml::to_string(&file), text("cluster.lock")?.into()))
}

fn write(machine: &Machine, store: &Store, reason: &str, recipients: Option<Vec<String>>) -> Result<Made> {
    let spec = machine.units.spec().context("this node is not configured yet")?;
    let rules = spec.backup.as_ref().context("this node takes no backups")?;
    let taken_at = Timestamp::from_second(Timestamp::now().as_second())?;
    let manifest = Manifest {
        taken_at,
        node: spec.name.clone(),
        kubernetes: spec.api_version().context("this node runs no API server")?,
        etcd: spec.binary("etcd").context("this node runs no etcd")?.version.clone(),
        revision: store.revision,
        recipients: recipients.unwrap_or_else(|| rules.recipients.clone()),
    };
    let secrets = Secret::new(spec.file(layout::SECRETS).context("this node holds no secrets")?);
    let (cluster, lock) = published_files(store)?;

    let mut snapshot = tempfile::tempfile_in(&machine.root.0)?;
    snapshot.write_all(&serde_json::to_vec(store)?)?;
    snapshot.rewind()?;
    let mut sealed = Vec::new();
    Contents { manifest, secrets, cluster, lock }.write(&snapshot, &mut sealed)?;
    let file = BackupFile { taken_at, reason: reason.into(), size: sealed.len() as u64 };
    files::write(&machine.root.at(layout::BACKUPS).join(file.name()), sealed, files::PRIVATE)?;
    Ok(Made { file, revision: store.revision, unsent: None })
}

/// Builds a member's data from the snapshot that the agent has been sent, as `etcdutl` would.
pub(crate) fn prepare_member(
    model: &mut Model,
    node: &Name,
    snapshot: &Artifact,
    founding: &Founding,
    bump: u64,
) -> Result<()> {
    let root = model.machine(node)?.root.clone();
    let incoming = kubestead_sys::store::Store::new(root.at(layout::STATE).join(INCOMING));
    let bytes = std::fs::read(incoming.path(&"snapshot".parse()?, snapshot)).context("the snapshot has not arrived")?;
    let mut store: Store = serde_json::from_slice(&bytes)?;
    store.revision += bump;
    let etcd = model.etcds.entry(founding.token.clone()).or_insert_with(|| Etcd::new(founding, store));
    let member = founding.members.get(node).and_then(|address| etcd.member_at(*address));
    let id = member.context("this node is not among the members")?.id;
    write_member(&root.at(layout::ETCD_DATA).join(PREPARED), &MemberData { cluster: founding.token.clone(), id });
    Ok(())
}

//! The backups that a control-plane node makes and keeps, and their copies on other nodes.

mod copies;
mod spread;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_backup::{Bucket, Contents, Manifest, Published};
use kubestead_etcd::Scratch;
use kubestead_protocol::{BackupCall, MAX_PIECE, Made, Response, RestoreState};
use kubestead_spec::backup::{BackupFile, Backups, SALVAGED};
use kubestead_spec::node::Generation;
use kubestead_spec::{Secret, layout};
use kubestead_sys::{files, process};
use tokio::task::spawn_blocking;

pub use self::spread::spread;
use crate::room::require_room;
use crate::{Agent, Root, etcd, restore};

/// A caller waits at most this long for the copies to reach workers. Sending continues after the timeout.
const AWAIT_COPIES: Duration = Duration::from_secs(10);

/// Lists the backups on this node, oldest first.
pub fn list(root: &Root) -> Result<Vec<BackupFile>> {
    let folder = root.at(layout::BACKUPS);
    let file = |name: &String| BackupFile::parse(name, folder.join(name).metadata().ok()?.len());
    Ok(files::list(&folder)?.iter().filter_map(file).collect())
}

pub(crate) fn newest(root: &Root) -> Option<BackupFile> {
    list(root).ok()?.into_iter().rfind(|file| file.taken_at <= Timestamp::now())
}

fn rules(generation: &Generation) -> Result<&Backups> {
    generation.spec.backup.as_ref().context("this node takes no backups yet; run `kubestead apply`")
}

/// Starts a scratch etcd on a copy of the member's data, which replays the log and needs no peers. The node's own etcd
/// is left as it is.
async fn revive_copy(root: &Root, work: &Path) -> Result<Scratch> {
    files::make_private_folder(&work.join("data"))?;
    let mut copy = process::command("cp", ["-a", "--reflink=auto"]);
    process::finish(
        copy.arg(root.at(layout::ETCD_DATA).join("member")).arg(work.join("data")),
        &[],
        Duration::from_secs(3600),
    )
    .await?;
    Scratch::start(&root.at(layout::BIN).join("etcd"), work).await
}

/// Builds a backup in the folder `work`, and moves it to the parent folder. If `reason` is `None`, the data is salvaged
/// from the member's files instead of being read from the running etcd.
async fn fill(
    agent: &Agent,
    generation: &Generation,
    reason: Option<&str>,
    given: Option<(String, String)>,
    work: &Path,
) -> Result<Made> {
    let root = &agent.root;
    let spec = &generation.spec;
    let database = root.at(layout::ETCD_DATA).join("member/snap/db");
    let size = database.metadata().context("etcd has no data here")?.len();
    require_room(work, size * if reason.is_some() { 2 } else { 4 })?;
    let scratch = if reason.is_none() { Some(revive_copy(root, work).await?) } else { None };
    let etcd = match &scratch {
        Some(scratch) => scratch.client().clone(),
        None => etcd::local(root)?,
    };
    let published = Published::fetch(&etcd).await.context("etcd does not answer")?;
    // A damaged record of what was applied must not prevent the backup.
    let recorded = agent.state().applied.get().ok().flatten();
    let (cluster, lock) = given.unwrap_or_else(|| (published.cluster_file(recorded.as_ref()), published.lock));
    let manifest = Manifest {
        taken_at: Timestamp::from_second(Timestamp::now().as_second())?,
        node: spec.name.clone(),
        kubernetes: spec.api_version().unwrap_or(spec.kubernetes),
        etcd: spec.binary("etcd").context("this node runs no etcd")?.version.clone(),
        revision: etcd.status().await?.revision(),
        recipients: rules(generation)?.recipients.clone(),
    };
    let taken_at = manifest.taken_at;
    let revision = manifest.revision;
    let snapshot = work.join("snapshot.db");
    let sealed = work.join("sealed");
    etcd.save_snapshot(&snapshot).await?;
    let secrets = Secret::new(spec.file(layout::SECRETS).context("this node holds no secrets")?);
    let contents = Contents { manifest, secrets, cluster, lock };
    let to = sealed.clone();
    spawn_blocking(move || {
        let snapshot = File::open(snapshot)?;
        files::write_with(&to, files::PRIVATE, |file| contents.write(&snapshot, file).map_err(std::io::Error::other))
    })
    .await??;
    let reason = reason.map_or(format!("{SALVAGED}{revision}"), Into::into);
    let file = BackupFile::parse(&BackupFile { taken_at, reason, size: 0 }.name(), sealed.metadata()?.len());
    let file = file.context("the reason is not a plain word")?;
    fs::rename(sealed, work.with_file_name(file.name())).and_then(|()| files::sync_parent(work))?;
    Ok(Made { file, revision, unsent: None })
}

/// Makes a backup by the rules of the node's generation. Without a reason, it salvages the member's files.
pub async fn make(agent: &Agent, reason: Option<&str>) -> Result<Made> {
    make_under(agent, agent.generation().context("this node is not configured yet")?.as_ref(), reason, None).await
}

/// Makes a backup by the rules of `generation`. `given` holds the cluster file and the lock, for when etcd has no
/// record of them.
pub(crate) async fn make_under(
    agent: &Agent,
    generation: &Generation,
    reason: Option<&str>,
    given: Option<(String, String)>,
) -> Result<Made> {
    let _alone = agent.data_work.lock().await;
    let root = &agent.root;
    let folder = root.at(layout::BACKUPS);
    // The unencrypted snapshot never leaves this folder.
    let work = folder.join("work");
    files::remove(&work)?;
    [&folder, &work].into_iter().try_for_each(|folder| files::make_private_folder(folder))?;
    let made = fill(agent, generation, reason, given, &work).await;
    files::remove(&work)?;
    let made = made?;
    prune(root, rules(generation)?, &made.file)?;
    tracing::info!("made the backup {}", made.file.name());
    Ok(made)
}

/// Removes the backups that the rules no longer keep, now that the node has `newest`.
fn prune(root: &Root, rules: &Backups, newest: &BackupFile) -> Result<()> {
    if newest.is_suspect() {
        return Ok(());
    }
    for old in rules.surplus(list(root)?, newest, u64::from(rules.max_size) << 30) {
        files::remove(&root.at(layout::BACKUPS).join(old.name()))?;
    }
    Ok(())
}

/// Notes for the node's report that the bucket has a backup, unless it is known to have a newer one. A backup that was
/// dated by a clock that ran ahead does not count.
fn note_upload(agent: &Agent, file: &BackupFile) {
    let mut upkeep = agent.upkeep();
    if file.taken_at <= Timestamp::now() && upkeep.last_upload.as_ref().is_none_or(|known| known < file) {
        upkeep.last_upload = Some(file.clone());
    }
}

/// Looks up this cluster's newest backup in the bucket for the node's report. An agent that has just started has no
/// other way to know it.
pub async fn find_last_upload(agent: &Agent, bucket: &Bucket) -> Result<()> {
    let cluster = agent.cluster_id().context("this node is not enrolled")?;
    for (_, file) in bucket.list(&format!("{}-", cluster.short())).await? {
        note_upload(agent, &file);
    }
    Ok(())
}

/// Uploads a backup to the bucket, if one is configured. For a scheduled backup, `due` is the time when it was due. The
/// upload is skipped if another node has already sent a backup for that time.
pub async fn upload(agent: &Agent, file: &BackupFile, due: Option<Timestamp>) -> Result<()> {
    let generation = agent.generation().context("this node is not configured yet")?;
    let rules = rules(&generation)?;
    let cluster = agent.state().enrolment().context("this node is not enrolled")?.cluster;
    let Some(bucket) = rules.s3.as_ref().map(Bucket::new).transpose()? else { return Ok(()) };
    // Each founding and each restore gets its own folder, so that a new, empty cluster does not push out the backups of
    // a lost one.
    let folder = format!("{}-{:016x}/", cluster.short(), etcd::local(&agent.root)?.status().await?.cluster_id());
    let mut in_bucket: Vec<BackupFile> = bucket.list(&folder).await?.into_iter().map(|(_, file)| file).collect();
    if let Some(sent) = in_bucket.iter().find(|other| {
        other.reason == file.reason && due.is_some_and(|due| (due..=Timestamp::now()).contains(&other.taken_at))
    }) {
        note_upload(agent, sent);
        return Ok(());
    }
    bucket
        .put(&format!("{folder}{}", file.name()), &File::open(agent.root.at(layout::BACKUPS).join(file.name()))?)
        .await?;
    note_upload(agent, file);
    in_bucket.retain(|other| other.name() != file.name());
    in_bucket.push(file.clone());
    for old in rules.surplus(in_bucket, file, u64::MAX) {
        // A failure is only logged, because a bucket may forbid deletion and have its own retention rules.
        bucket
            .delete(&format!("{folder}{}", old.name()))
            .await
            .unwrap_or_else(|error| tracing::warn!("{} stays: {error:#}", old.name()));
    }
    Ok(())
}

/// Makes a backup from the member's files, or returns the one that a killed recovery has made. That recovery may have
/// moved the data aside, but only after it had salvaged the data.
async fn salvage(agent: &Agent) -> Result<Made> {
    let earlier = |file: BackupFile| Some(Made { revision: file.salvaged_revision()?, file, unsent: None });
    match newest(&agent.root).and_then(earlier) {
        Some(made) if restore::state(&agent.root) == Some(RestoreState::Stopped) => Ok(made),
        _ => make(agent, None).await,
    }
}

/// Makes a backup that a caller has asked for, and sends its copies if `sends` is set.
async fn create(agent: &Arc<Agent>, reason: &str, sends: bool, recipients: Option<Vec<String>>) -> Result<Made> {
    let mut generation = agent.generation().context("this node is not configured yet")?.as_ref().clone();
    if let (Some(rules), Some(recipients)) = (&mut generation.spec.backup, recipients) {
        rules.recipients = recipients;
    }
    let made = make_under(agent, &generation, Some(reason), None).await?;
    if !sends {
        return Ok(made);
    }
    let sender = agent.clone();
    let copies = tokio::spawn(async move { spread(&sender).await });
    let (sent, _) = tokio::join!(upload(agent, &made.file, None), tokio::time::timeout(AWAIT_COPIES, copies));
    Ok(Made { unsent: sent.err().map(|error| format!("{error:#}")), ..made })
}

/// Returns the path of a backup on this node. The name comes from a caller, so it is checked.
fn path_of(root: &Root, name: &str) -> Result<PathBuf> {
    let file = BackupFile::parse(name, 0).context("that is not the name of a backup")?;
    Ok(root.at(layout::BACKUPS).join(file.name()))
}

fn read_piece(root: &Root, name: &str, offset: u64) -> Result<Vec<u8>> {
    let mut piece = vec![0; MAX_PIECE];
    let length = File::open(path_of(root, name)?)?.read_at(&mut piece, offset)?;
    piece.truncate(length);
    Ok(piece)
}

pub(crate) async fn answer(agent: &Arc<Agent>, call: BackupCall, body: Vec<u8>) -> Result<(Response, Vec<u8>)> {
    let response = match call {
        BackupCall::Create { reason, upload, recipients } => {
            Response::Made(create(agent, &reason, upload, recipients).await?)
        }
        BackupCall::Salvage => Response::Made(salvage(agent).await?),
        BackupCall::List => Response::Backups(list(&agent.root)?),
        BackupCall::Read { name, offset } => return Ok((Response::Done, read_piece(&agent.root, &name, offset)?)),
        BackupCall::Put { file, transfer, offset } => {
            let agent = agent.clone();
            spawn_blocking(move || copies::receive(&agent, &file, transfer, offset, &body)).await??;
            Response::Done
        }
        BackupCall::Discard(file) => {
            copies::discard(agent, &file)?;
            Response::Done
        }
        BackupCall::TryBucket(spec) => {
            let trial = async { Bucket::new(&spec)?.try_out().await };
            let fault = trial.await.err().map(|error| format!("{error:#}"));
            return Ok((Response::Done, fault.unwrap_or_default().into()));
        }
    };
    Ok((response, Vec::new()))
}

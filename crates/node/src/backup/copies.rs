//! Receives copies of other nodes' backups.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use kubestead_spec::backup::BackupFile;
use kubestead_spec::layout;
use kubestead_sys::files;

use super::{list, newest, path_of, prune};
use crate::Agent;
use crate::room::require_room;

/// A transfer that has received no piece for this long counts as abandoned.
const ABANDONED: Duration = Duration::from_secs(600);

fn is_worker(agent: &Agent) -> bool {
    let (Some(name), Some(roster)) = (agent.name(), agent.roster()) else { return false };
    roster.members.get(&name).is_some_and(|member| !member.is_control_plane())
}

fn remove_abandoned(incoming: &Path) -> Result<()> {
    for name in files::list(incoming)? {
        let path = incoming.join(name);
        let idle = path.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
        if idle.is_some_and(|idle| idle > ABANDONED) {
            files::remove(&path)?;
        }
    }
    Ok(())
}

/// Stores one piece of a copy. The copy gets its final name once it is complete and on disk, and only then are older
/// backups removed.
pub(super) fn receive(agent: &Agent, file: &BackupFile, transfer: u64, offset: u64, piece: &[u8]) -> Result<()> {
    let path = path_of(&agent.root, &file.name())?;
    if path.exists() {
        return Ok(());
    }
    let end = offset.saturating_add(piece.len() as u64);
    ensure!(end <= file.size, "the piece ends beyond the backup");
    let folder = agent.root.at(layout::BACKUPS);
    let incoming = folder.join("incoming");
    if offset == 0 {
        files::make_private_folder(&folder)?;
        files::make_private_folder(&incoming)?;
        remove_abandoned(&incoming)?;
        require_room(&incoming, file.size)?;
    }
    let partial = incoming.join(format!("{transfer:016x}"));
    let received = partial.metadata().map_or(0, |found| found.len());
    ensure!(offset <= received, "an earlier piece of the backup is missing");
    let copy = File::options().write(true).create(true).truncate(false).mode(files::PRIVATE).open(&partial)?;
    copy.write_all_at(piece, offset)?;
    if end < file.size {
        return Ok(());
    }
    copy.sync_all()?;
    fs::rename(&partial, &path)?;
    files::sync_parent(&path)?;
    make_room(agent, file)
}

/// Removes old backups. A worker keeps only its newest copy, and a control-plane node follows its retention rules.
fn make_room(agent: &Agent, received: &BackupFile) -> Result<()> {
    let root = &agent.root;
    let newest = newest(root).filter(|stored| stored > received).unwrap_or(received.clone());
    if is_worker(agent) {
        for old in list(root)?.iter().filter(|stored| **stored != newest) {
            files::remove(&path_of(root, &old.name())?)?;
        }
    } else if let Some(rules) = agent.generation().and_then(|generation| generation.spec.backup.clone()) {
        prune(root, &rules, &newest)?;
    }
    Ok(())
}

pub(super) fn discard(agent: &Agent, file: &BackupFile) -> Result<()> {
    ensure!(is_worker(agent), "only a worker gives up a backup when it is told to");
    files::remove(&path_of(&agent.root, &file.name())?)
}

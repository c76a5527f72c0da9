//! Moving backups from a node to this machine, or to another node.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kubestead_protocol::call;
use kubestead_spec::backup::BackupFile;
use kubestead_spec::{ClusterId, Name};

use super::shelf::{CannotWrite, Shelf};
use crate::run::Run;
use crate::ui::Event;

/// Returns the backups on a node, the oldest first.
pub async fn backups_on(run: &Run, node: &Name) -> Result<Vec<BackupFile>> {
    let mut files = run.links.ask(node, &call::list_backups()).await?;
    // Drop invalid names, because the names become paths on this machine.
    files.retain(|file| BackupFile::parse(&file.name(), file.size).is_some());
    files.sort();
    Ok(files)
}

/// Reads a piece of a backup from a node. Fails if the piece is empty or ends beyond the size that the node has
/// listed.
pub async fn read_piece(run: &Run, node: &Name, file: &BackupFile, offset: u64) -> Result<Vec<u8>> {
    let piece = run.links.ask(node, &call::read_backup(file, offset)).await?;
    let fits = !piece.is_empty() && offset + piece.len() as u64 <= file.size;
    ensure!(fits, "{} on {node} does not have the size that was listed", file.name());
    Ok(piece)
}

pub async fn download(run: &Run, node: &Name, file: &BackupFile, mut to: &File) -> Result<()> {
    let mut offset = 0;
    while offset < file.size {
        let piece = read_piece(run, node, file, offset).await?;
        to.write_all(&piece).context(CannotWrite)?;
        offset += piece.len() as u64;
    }
    Ok(())
}

/// Copies a backup from one node to another piece by piece, so that nothing is stored on this machine.
pub(crate) async fn copy_backup(run: &Run, file: &BackupFile, from: &Name, to: &Name) -> Result<()> {
    let transfer = u64::from_be_bytes(kubestead_pki::random());
    let mut offset = 0;
    while offset < file.size {
        let piece = read_piece(run, from, file, offset).await?;
        let length = piece.len() as u64;
        run.links.ask(to, &call::put_backup(file.clone(), transfer, offset, piece)).await?;
        offset += length;
    }
    Ok(())
}

/// Saves a node's backup in the caller's state folder, and prints its path. An error on this machine, as opposed to
/// the node, is a [`CannotWrite`].
pub(crate) async fn save_locally(run: &Run, cluster: ClusterId, node: &Name, file: &BackupFile) -> Result<PathBuf> {
    let shelf = Shelf::of(&run.workspace.home, run.cluster().name(), cluster).context(CannotWrite)?;
    let copy = shelf.begin().context(CannotWrite)?;
    download(run, node, file, copy.as_file()).await?;
    let path = shelf.finish(copy, file).context(CannotWrite)?;
    run.ui.event(Event::Notice(&format!("Saved a backup from {node} as {}", path.display())));
    Ok(path)
}

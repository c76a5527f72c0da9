//! Snapshot files. A snapshot is a member's database, followed by the SHA-256 hash of that database.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_sys::{files, process, store};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::task::spawn_blocking;

use crate::connection::Answers;
use crate::messages::SnapshotPiece;

/// The time limit for work that reads or writes the whole database.
pub(crate) const WHOLE_DATABASE: Duration = Duration::from_secs(3600);
const HASH_BYTES: u64 = 32;

/// Writes the pieces to a file beside `path`, and renames that file once its hash is right.
pub(crate) async fn save(pieces: Answers<SnapshotPiece>, path: &Path) -> Result<()> {
    let partial = path.with_added_extension("part");
    if let Err(error) = receive(pieces, &partial).await {
        files::remove(&partial)?;
        return Err(error);
    }
    Ok(fs::rename(partial, path)?)
}

async fn receive(mut pieces: Answers<SnapshotPiece>, path: &Path) -> Result<()> {
    let mut file =
        tokio::fs::File::options().write(true).create(true).truncate(true).mode(files::PRIVATE).open(path).await?;
    while let Some(piece) = pieces.next().await? {
        file.write_all(&piece.blob).await?;
    }
    file.flush().await?;
    file.sync_all().await?;
    let written = File::open(path)?;
    spawn_blocking(move || check_hash(&written)).await?
}

fn check_hash(mut snapshot: &File) -> Result<()> {
    let size = snapshot.metadata()?.len();
    ensure!(size > HASH_BYTES, "the snapshot is empty");
    let database = store::copy_hashing(snapshot.take(size - HASH_BYTES), io::sink())?;
    let mut hash = Vec::new();
    snapshot.read_to_end(&mut hash)?;
    ensure!(hash == database.sha256.0, "the snapshot does not end with its hash");
    Ok(())
}

/// Makes a member's data folder from a snapshot, by running `etcdutl`. That program checks the snapshot's hash.
pub async fn restore(etcdutl: &Path, snapshot: &Path, data_folder: &Path, options: &[String]) -> Result<()> {
    let mut command = Command::new(etcdutl);
    command.env_clear().args(["snapshot", "restore"]).arg(snapshot).arg("--data-dir").arg(data_folder).args(options);
    let outcome = process::finish(&mut command, &[], WHOLE_DATABASE).await;
    outcome.map(drop).map_err(without_log).context("cannot restore the snapshot")
}

/// Reduces a failure of `etcdutl` to its last line, because the program prints its log before the error.
fn without_log(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<process::Failed>() {
        Some(failed) => anyhow!("{}", process::last_lines(&failed.said, 1).trim_start_matches("Error: ")),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use kubestead_spec::Digest;

    use super::*;

    #[test]
    fn a_snapshot_that_is_cut_short_or_changed_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let is_accepted = |content: &[u8]| {
            fs::write(&file, content).unwrap();
            check_hash(&File::open(&file).unwrap()).is_ok()
        };
        let database = vec![7; 4096];
        let mut snapshot = [database.as_slice(), &Digest::of(&database).0].concat();
        assert!(is_accepted(&snapshot));
        assert!(!is_accepted(&database));
        assert!(!is_accepted(&[]));
        snapshot[100] = 8;
        assert!(!is_accepted(&snapshot));
    }
}

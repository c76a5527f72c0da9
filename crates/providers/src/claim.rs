//! File locks, which the kernel frees when a run ends in any way.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kubestead_protocol::Holder;
use kubestead_spec::Diagnostic;
use kubestead_sys::{files, process};
use tokio::time::{Instant, sleep};

pub(crate) struct Locked {
    file: File,
    path: PathBuf,
}

impl Drop for Locked {
    fn drop(&mut self) {
        // The error is ignored, because a leftover lock file does no harm.
        let _ = std::fs::remove_file(&self.path);
    }
}

fn try_lock(path: &Path) -> Result<Option<Locked>> {
    let lock = || loop {
        path.parent().map_or(Ok(()), files::make_folder)?;
        let file = OpenOptions::new().create(true).truncate(false).write(true).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
            // The last holder may have removed the file between our opening and locking it.
            Ok(()) if path.metadata().ok().map(|meta| meta.ino()) != Some(file.metadata()?.ino()) => {}
            Ok(()) => return Ok(Some(Locked { file, path: path.to_owned() })),
        }
    };
    lock().with_context(|| format!("cannot lock {}", path.display()))
}

/// Takes the lock, or fails at once with the name of the run that holds it.
pub(crate) fn take(path: &Path, holder: &Holder) -> Result<Locked> {
    let Some(locked) = try_lock(path)? else {
        let other = std::fs::read_to_string(path).ok().filter(|text| !text.is_empty()).unwrap_or("another run".into());
        bail!(Diagnostic::new(format!("the cluster is being changed by {other}"), "wait for it to end, or stop it"));
    };
    locked.file.set_len(0)?;
    locked.file.write_all_at(holder.to_string().as_bytes(), 0)?;
    Ok(locked)
}

/// Takes the lock that excludes other runs of the same cluster file.
pub(crate) fn of_file(file: &Path, holder: &Holder) -> Result<crate::Claim> {
    let folder = kubestead_spec::Digest::of(file.canonicalize()?.as_os_str().as_encoded_bytes()).short();
    let claims = crate::artifacts::Cache::from_environment()?.folder("claims");
    Ok(Box::new(take(&claims.join(folder), holder)?))
}

/// Waits for a lock and takes it. Use it only for locks that are held briefly.
pub(crate) async fn wait(path: &Path) -> Result<Locked> {
    let deadline = Instant::now() + process::QUICK;
    loop {
        if let Some(locked) = try_lock(path)? {
            return Ok(locked);
        }
        ensure!(
            Instant::now() < deadline,
            "another process has held {} for {} s",
            path.display(),
            process::QUICK.as_secs()
        );
        sleep(Duration::from_millis(20)).await;
    }
}

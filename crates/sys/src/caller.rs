//! The user who has run this command, and the files that are written for that user.
//!
//! Under sudo the caller is the user who ran sudo. Otherwise it is this process's own user, whoever owns the folder.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::files;

/// Returns one of sudo's numeric variables, if this process is root.
fn sudo_id(variable: &str) -> Option<u32> {
    if !rustix::process::geteuid().is_root() {
        return None;
    }
    std::env::var(variable).ok()?.parse().ok()
}

/// Returns the home folder of the user who ran sudo, or None without sudo.
pub fn sudo_home() -> Option<PathBuf> {
    let user = sudo_id("SUDO_UID")?.to_string();
    let entry = std::process::Command::new("getent").args(["passwd", &user]).output().ok()?.stdout;
    Some(PathBuf::from(String::from_utf8(entry).ok()?.split(':').nth(5)?)).filter(|home| home.is_dir())
}

/// Makes the caller the owner of a file or a folder that this process has made.
pub fn hand_over(path: &Path) {
    if let Some(user) = sudo_id("SUDO_UID") {
        // Some file systems have no owners to change.
        let _ = std::os::unix::fs::lchown(path, Some(user), sudo_id("SUDO_GID"));
    }
}

/// Runs `work`, which writes the file at `path`. The caller becomes the owner of that file and of any folders that were
/// made for it.
pub fn owning<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && folder.symlink_metadata().is_err();
    let missing: Vec<&Path> = path.ancestors().skip(1).take_while(is_missing).collect();
    for folder in missing.iter().rev() {
        files::make_folder(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let outcome = work().inspect(|_| hand_over(path));
    missing.into_iter().for_each(hand_over);
    outcome
}

/// Does what [`files::write`] does, for the caller.
pub fn write(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    owning(path, || files::write(path, content, mode))
}

/// Does what [`files::write_with`] does, for the caller.
pub fn write_with(path: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    owning(path, || files::write_with(path, mode, fill))
}

/// Does what [`files::create`] does, for the caller.
pub fn create(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    owning(path, || files::create(path, content, mode))
}

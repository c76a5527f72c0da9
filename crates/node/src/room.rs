//! Checks that a disk has enough free space for a backup or a restore.

use std::path::Path;

use anyhow::{Result, ensure};

/// The bytes that must stay free, so that neither a backup nor a restore fills etcd's disk.
const SPARE: u64 = 512 << 20;

pub(crate) fn require_room(folder: &Path, bytes: u64) -> Result<()> {
    let free = rustix::fs::statvfs(folder).map(|disk| disk.f_bavail * disk.f_frsize)?;
    let needed = bytes + SPARE;
    let shown = folder.display();
    ensure!(free >= needed, "{shown} has {} MiB free, and this takes {}; make room there", free >> 20, needed >> 20);
    Ok(())
}

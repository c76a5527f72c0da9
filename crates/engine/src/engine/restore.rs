//! Bringing a cluster back from a backup.

use std::path::PathBuf;

use anyhow::Result;
use kubestead_plan::{Orders, Step};
use kubestead_spec::backup::BackupFile;
use kubestead_sys::files;

use super::Engine;
use crate::backups::Shelf;
use crate::ui::Event;
use crate::workspace::Unpacked;

impl Engine {
    /// Restores a backup. Returns the steps that ran, and the path of a backup of the previous data, if a node gave
    /// one.
    pub async fn restore(&mut self, backup: Unpacked, orders: Orders) -> Result<(Vec<Step>, Option<PathBuf>)> {
        let shelf = Shelf::of(&self.run.workspace.home, self.run.cluster().name(), backup.secrets.cluster_id);
        let stamped = |(path, file): (PathBuf, BackupFile)| (file, files::stamp(&path), path);
        let saved = || shelf.iter().flat_map(|shelf| shelf.list().unwrap_or_default()).map(stamped);
        let earlier: Vec<_> = saved().collect();
        let version = backup.contents.manifest.kubernetes;
        let wanted = self.run.cluster().spec.version;
        self.run.restoring = Some(backup.into());
        let steps = self.apply(orders).await?;
        if !wanted.admits(version) {
            self.run.ui.event(Event::Warning(&format!(
                "the cluster runs Kubernetes {version}, as the backup did, and the file says {wanted}; to stay, correct that before the next `apply`"
            )));
        }
        let new = saved().filter(|entry| !earlier.contains(entry));
        let undo = new.max_by_key(|(file, ..)| (file.is_suspect(), file.taken_at));
        Ok((steps, undo.map(|(.., path)| path)))
    }
}

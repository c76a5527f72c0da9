//! Keeps backups in the caller's state folder, where they outlast the cluster. Only the user removes them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kubestead_spec::backup::BackupFile;
use kubestead_spec::{ClusterId, Name};
use kubestead_sys::{caller, files};
use tempfile::NamedTempFile;

use crate::workspace::Home;

#[derive(Debug, thiserror::Error)]
#[error("cannot write the backup on this machine")]
pub(crate) struct CannotWrite;

/// The folder with one cluster's backups: `kubestead/backups/<name>/<ID>` in the state folder.
pub struct Shelf(PathBuf);

fn folders_in(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(files::list(folder)?.into_iter().map(|name| folder.join(name)).filter(|path| path.is_dir()).collect())
}

impl Shelf {
    pub fn of(home: &Home, name: &Name, id: ClusterId) -> Result<Self> {
        Ok(Self(home.backups()?.join(name.as_str()).join(id.short())))
    }

    /// Returns the shelves of all clusters that have had this name.
    pub fn all_named(home: &Home, name: &Name) -> Result<Vec<Self>> {
        Ok(folders_in(&home.backups()?.join(name.as_str()))?.into_iter().map(Self).collect())
    }

    pub fn all(home: &Home) -> Result<Vec<Self>> {
        let mut shelves = Vec::new();
        for cluster in folders_in(&home.backups()?)? {
            shelves.extend(folders_in(&cluster)?.into_iter().map(Self));
        }
        Ok(shelves)
    }

    pub fn list(&self) -> Result<Vec<(PathBuf, BackupFile)>> {
        let entry = |name: &String| {
            let path = self.0.join(name);
            let file = BackupFile::parse(name, path.metadata().ok()?.len())?;
            Some((path, file))
        };
        Ok(files::list(&self.0)?.iter().filter_map(entry).collect())
    }

    /// Returns a temporary file to fill. It is not listed as a backup until it is passed to [`Self::finish`].
    pub fn begin(&self) -> Result<NamedTempFile> {
        let missing: Vec<&Path> = self.0.ancestors().take_while(|path| !path.exists()).collect();
        for folder in missing.into_iter().rev() {
            files::make_private_folder(folder).with_context(|| format!("cannot make {}", folder.display()))?;
            caller::hand_over(folder);
        }
        // A run that was killed may have left half a file.
        for name in files::list(&self.0)?.iter().filter(|name| name.starts_with(files::TEMPORARY)) {
            files::remove(&self.0.join(name))?;
        }
        Ok(tempfile::Builder::new().prefix(files::TEMPORARY).tempfile_in(&self.0)?)
    }

    /// Syncs a file from [`Self::begin`] to disk under the backup's name, and returns its path.
    pub fn finish(&self, copy: NamedTempFile, file: &BackupFile) -> Result<PathBuf> {
        let path = self.0.join(file.name());
        copy.as_file().sync_all()?;
        copy.persist(&path)?;
        files::sync_parent(&path)?;
        caller::hand_over(&path);
        Ok(path)
    }
}

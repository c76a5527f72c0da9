//! Finding an add-on's files without opening one, such as a FIFO, whose reading would never end.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kubestead_sys::files;

const MAX_DEPTH: usize = 16;

/// Fails unless a path can be read as a plain file. Helm or Kustomize could wait for ever on anything else.
pub(crate) fn require_plain(path: &Path) -> Result<()> {
    files::open_plain(path).map(drop).with_context(|| format!("cannot read {}", path.display()))
}

/// Lists everything below a path except folders and hidden entries, sorted by name. It follows symbolic links.
pub(crate) fn walk(path: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    descend(path, &mut Vec::new(), &mut found)?;
    Ok(found)
}

/// Adds the files below `path` to `found`. `above` has the device and inode of each parent folder, to detect loops.
fn descend(path: &Path, above: &mut Vec<(u64, u64)>, found: &mut Vec<PathBuf>) -> Result<()> {
    let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    if !metadata.is_dir() {
        found.push(path.into());
        return Ok(());
    }
    let folder = (metadata.dev(), metadata.ino());
    ensure!(!above.contains(&folder), "{} leads back to a folder that holds it; remove that link", path.display());
    ensure!(above.len() < MAX_DEPTH, "{} is nested more than {MAX_DEPTH} folders deep", path.display());
    above.push(folder);
    for name in files::list(path)?.iter().filter(|name| !name.starts_with('.')) {
        descend(&path.join(name), above, found)?;
    }
    above.pop();
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::testing::write;

    #[test]
    fn links_are_followed_unless_they_lead_in_a_circle() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        write(&root.join("a/file"), "");
        symlink("a", root.join("b")).unwrap();
        assert_eq!(walk(root).unwrap(), [root.join("a/file"), root.join("b/file")]);
        symlink("..", root.join("a/up")).unwrap();
        let error = walk(root).unwrap_err().to_string();
        assert!(error.ends_with("a/up leads back to a folder that holds it; remove that link"), "{error}");
    }

    #[test]
    fn a_link_to_a_device_is_no_plain_file() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link.yaml");
        symlink("/dev/null", &link).unwrap();
        assert!(format!("{:#}", require_plain(&link).unwrap_err()).contains("link.yaml: it is a device"));
    }
}

//! Paths on the machine that runs the command.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kubestead_sys::files;

/// Resolves a path from a cluster file. The path is relative to that file, or to the home folder if it starts with
/// `~/`.
pub fn beside(file: &Path, path: &str) -> PathBuf {
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| file.parent().unwrap_or(file).join(path))
}

/// Makes a folder that only its owner may enter.
pub(crate) fn make_private_folder(path: &Path) -> Result<()> {
    files::make_private_folder(path).with_context(|| format!("cannot make {}", path.display()))
}

//! The paths that a user writes in a cluster file.

use std::path::{Path, PathBuf};

/// Resolves a path from a cluster file. The path is relative to that file, or to the home folder if it starts with
/// `~/`.
pub fn beside(file: &Path, path: &str) -> PathBuf {
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| file.parent().unwrap_or(file).join(path))
}

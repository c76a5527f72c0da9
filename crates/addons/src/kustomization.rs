//! Checking the files that Kustomize is about to open, since it would wait for ever on a FIFO.
//!
//! Any text in a kustomization that names something on the disk is treated as a reference, so this module needs no list
//! of Kustomize's fields. All other faults are left for Kustomize to report.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kubestead_spec::yaml::{MAX_FILE_BYTES, decode, parse_all};
use kubestead_sys::files;
use serde_json::Value;

use crate::walk::require_plain;
use crate::{diff, yaml};

const NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// The fields whose files may name further files.
const PLUGINS: [&str; 3] = ["generators", "transformers", "validators"];

/// Fails if a kustomization, or one that it builds on, names something that is neither a folder nor a plain file.
pub(crate) fn require_plain_files(folder: &Path) -> Result<()> {
    check_folder(folder, &mut BTreeSet::new())
}

fn check_folder(folder: &Path, seen: &mut BTreeSet<PathBuf>) -> Result<()> {
    if !folder.canonicalize().is_ok_and(|real| seen.insert(real)) {
        return Ok(());
    }
    for file in NAMES.iter().map(|name| folder.join(name)).filter(|file| file.exists()) {
        for kustomization in documents(&file)? {
            check_references(folder, &kustomization, seen)?;
            let plugins = PLUGINS.iter().flat_map(|field| references(folder, &kustomization[field]));
            for plugin in plugins.filter(|path| path.is_file()) {
                documents(&plugin)?.iter().try_for_each(|settings| check_references(folder, settings, seen))?;
            }
        }
    }
    Ok(())
}

fn check_references(folder: &Path, document: &Value, seen: &mut BTreeSet<PathBuf>) -> Result<()> {
    for path in references(folder, document) {
        if path.is_dir() {
            check_folder(&path, seen)?;
        } else {
            require_plain(&path)?;
        }
    }
    Ok(())
}

fn references(folder: &Path, value: &Value) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for text in diff::texts(value) {
        // A generator takes `key=path`.
        let after_key = text.split_once('=').map(|(_, path)| path);
        // An absolute path, such as /dev/stdout in a patch, refers to a file in a container, so it is skipped.
        let relative = after_key.into_iter().chain([text.as_str()]).filter(|path| Path::new(path).is_relative());
        paths.extend(relative.map(|path| folder.join(path)).filter(|path| path.exists()));
    }
    paths
}

fn documents(file: &Path) -> Result<Vec<Value>> {
    require_plain(file)?;
    let text = files::read_up_to(file, MAX_FILE_BYTES).ok().and_then(|bytes| decode(&bytes).ok());
    let nodes = text.and_then(|text| parse_all(&text).ok());
    Ok(nodes.iter().flatten().map(yaml::value).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{make_fifo, write};

    /// Checks an overlay whose base has the kustomization `base`. The base's folder also holds a FIFO named `pipe`.
    fn check(base: &str) -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        write(&root.join("overlay/kustomization.yaml"), "resources: [../base, .]");
        write(&root.join("base/kustomization.yml"), base);
        write(&root.join("base/plugin.yaml"), "{kind: PatchTransformer, path: pipe}");
        make_fifo(&root.join("base/pipe"));
        require_plain_files(&root.join("overlay"))
    }

    #[test]
    fn a_fifo_is_found_however_a_base_names_it() {
        for base in [
            "resources: [pipe]",
            "patches: [{path: pipe}]",
            "configMapGenerator: [{name: a, files: [key=pipe]}]",
            "transformers: [plugin.yaml]",
        ] {
            assert!(format!("{:#}", check(base).unwrap_err()).contains("base/pipe: it is a FIFO"), "{base}");
        }
    }

    #[test]
    fn what_kustomize_would_not_open_is_no_fault() {
        check("configMapGenerator: [{name: a, literals: [LOG=/dev/null]}]").unwrap();
    }
}

//! Reads the `group_vars` and `host_vars` folders beside an inventory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::{Variable, Variables, yaml};
use crate::Error;
use crate::source::{Source, VAULT, unreadable};

const EXTENSIONS: [&str; 3] = ["yml", "yaml", "json"];

/// Returns the variables of one group or host, and adds the files that ansible-vault has encrypted to `sealed`. Like
/// Ansible, it reads only the first that exists of `name`, `name.yml`, `name.yaml` and `name.json`.
pub fn read(folder: &Path, kind: &str, name: &str, sealed: &mut Vec<String>) -> Result<Variables, Error> {
    let names = std::iter::once(name.to_owned()).chain(EXTENSIONS.map(|extension| format!("{name}.{extension}")));
    let first = names.map(|name| folder.join(kind).join(name)).find(|path| path.exists());
    let mut paths = Vec::new();
    let mut variables = Variables::new();
    if let Some(first) = first
        && !name.contains('/')
        && !name.trim_matches('.').is_empty()
    {
        list(first, &mut BTreeSet::new(), &mut paths)?;
    }
    for path in paths {
        let source = Source::read(&path)?;
        let file: Rc<str> = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy().into();
        if source.text.starts_with(VAULT) {
            sealed.push(file.to_string());
        } else if let Some(root) = source.yaml()? {
            for (key, _, value) in yaml::entries(&root, "variables").map_err(|problem| source.refuse(problem))? {
                variables.insert(key.into(), Variable { value: value.clone(), file: file.clone() });
            }
        }
    }
    Ok(variables)
}

/// Adds the files of variables at or below `path` to `files`. `seen` holds the folders visited so far, so that a loop
/// of symbolic links ends.
fn list(path: PathBuf, seen: &mut BTreeSet<PathBuf>, files: &mut Vec<PathBuf>) -> Result<(), Error> {
    let failed = |error| unreadable(&path, &error);
    if path.is_file() {
        files.push(path);
    } else if path.is_dir() && seen.insert(path.canonicalize().map_err(failed)?) {
        let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let entries: BTreeSet<PathBuf> = entries.map_err(failed)?;
        for entry in entries {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            let is_known =
                entry.extension().is_none_or(|own| entry.is_file() && EXTENSIONS.iter().any(|known| own == *known));
            if is_known && !name.starts_with('.') && !name.ends_with('~') {
                list(entry, seen, files)?;
            }
        }
    }
    Ok(())
}

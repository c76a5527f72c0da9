//! Copies chosen files from an archive into the store. No file is unpacked to the path that the archive gives it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use kubestead_spec::Name;
use kubestead_spec::lock::Artifact;
use kubestead_sys::store::Store;

/// Adds the binaries in a tar archive to the store. `wanted` returns the binary's name for a path that should be taken.
/// `other` is called for all other entries.
pub(super) fn binaries(
    archive: impl Read,
    store: &Store,
    wanted: impl Fn(&Path) -> Option<&'static str>,
    mut other: impl FnMut(&Path, &mut dyn Read) -> Result<()>,
) -> Result<BTreeMap<Name, Artifact>> {
    let mut found = BTreeMap::new();
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry.context("the archive is damaged")?;
        let path = entry.path()?.into_owned();
        match wanted(&path).filter(|_| entry.header().entry_type().is_file()) {
            Some(name) => {
                let name: Name = name.parse()?;
                found.insert(name.clone(), store.add(&name, entry)?);
            }
            None => other(&path, &mut entry)?,
        }
    }
    Ok(found)
}

/// Picks the named binaries out of `found`, and fails if one is missing.
pub(super) fn select(
    found: &BTreeMap<Name, Artifact>,
    package: &str,
    names: &[&str],
) -> Result<BTreeMap<Name, Artifact>> {
    let select = |name: &&str| match found.get_key_value(&name.parse::<Name>()?) {
        Some((name, file)) => Ok((name.clone(), *file)),
        None => bail!("the package {package} has no {name}"),
    };
    names.iter().map(select).collect()
}

pub(super) fn by_file_name(path: &Path, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| path.file_name().is_some_and(|found| found == *name))
}

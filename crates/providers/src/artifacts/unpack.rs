//! Taking chosen files out of an archive and into the store. Nothing is unpacked by its own path.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use kubestead_spec::Name;
use kubestead_spec::lock::Artifact;
use kubestead_sys::store::Store;

/// `wanted` gives the binary that a path in the archive is, if it is one. `other` sees the rest.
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

/// The named binaries out of those found.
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

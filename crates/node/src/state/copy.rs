//! A second copy of all the agent's records. It restores a record that was lost while no agent had it in memory.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use kubestead_sys::files::{self, Record};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::Root;

const FILE: &str = "copy.json";

#[derive(Serialize, Deserialize)]
struct Copy {
    /// The content of each record, by its path in the agent's state folder.
    records: BTreeMap<PathBuf, String>,
}

impl Record for Copy {
    const FORMAT: u32 = 1;
}

pub(super) fn keep(root: &Root, records: &[(PathBuf, Vec<u8>)]) -> Result<()> {
    let folder = root.state("");
    let entry = |(path, content): &(PathBuf, Vec<u8>)| {
        Some((path.strip_prefix(&folder).ok()?.into(), String::from_utf8_lossy(content).into()))
    };
    Copy { records: records.iter().filter_map(entry).collect() }.save(&root.state(FILE)).map(drop)
}

/// Puts back each record that is gone or is not JSON, and returns their paths.
pub(super) fn mend(root: &Root) -> Vec<String> {
    let mend = |(path, content): (PathBuf, String)| {
        let path = root.state("").join(path);
        let whole = files::read(&path).ok()?.is_some_and(|found| serde_json::from_slice::<IgnoredAny>(&found).is_ok());
        (!whole && files::write(&path, content, files::PRIVATE).is_ok()).then(|| path.display().to_string())
    };
    Copy::load(&root.state(FILE)).ok().flatten().into_iter().flat_map(|copy| copy.records).filter_map(mend).collect()
}

/// Removes the copy. Call this before removing a record on purpose. The next pass makes a new copy.
pub(super) fn forget(root: &Root) -> Result<()> {
    files::remove(&root.state(FILE))
}

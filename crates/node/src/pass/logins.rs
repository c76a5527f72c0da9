//! Maintains root's authorized SSH keys on a cloud's machine. Only the lines that end with our mark are changed.

use anyhow::Result;
use kubestead_spec::layout::{AUTHORIZED_KEYS, KEY_MARK};
use kubestead_sys::files;

use crate::Root;

/// Makes our lines equal to `keys`, and returns whether the file changed. If `keys` is empty, the file is left alone.
pub(super) fn keep(root: &Root, keys: &[String]) -> Result<bool> {
    if keys.is_empty() {
        return Ok(false);
    }
    let path = root.at(AUTHORIZED_KEYS);
    let mark = format!(" {KEY_MARK}");
    let found = files::read(&path)?.unwrap_or_default();
    let lines = || found.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    let is_ours = |line: &&[u8]| line.ends_with(mark.as_bytes());
    let wanted: Vec<Vec<u8>> = keys.iter().map(|key| format!("{key}{mark}").into_bytes()).collect();
    if lines().filter(is_ours).collect::<std::collections::BTreeSet<_>>() == wanted.iter().map(Vec::as_slice).collect()
    {
        return Ok(false);
    }
    let all = lines().filter(|line| !is_ours(line)).chain(wanted.iter().map(Vec::as_slice));
    path.parent().map_or(Ok(()), files::make_private_folder)?;
    files::write(&path, all.flat_map(|line| [line, b"\n"]).collect::<Vec<_>>().concat(), files::PRIVATE).map(|()| true)
}

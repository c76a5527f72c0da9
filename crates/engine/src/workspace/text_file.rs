//! Reads a small text file that the cluster file names, whether sops has encrypted it or not.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kubestead_pki::sops;
use kubestead_spec::{Secret, yaml};
use kubestead_sys::files;

use super::home::Home;

pub(super) const MAX_BYTES: usize = 1 << 20;

/// Parses a text that sops has encrypted. Returns None for any other.
pub(super) fn sops_document(text: &str) -> Option<yaml::Node> {
    text.contains("ENC[AES256_GCM,").then(|| yaml::parse(text).ok()).flatten()
}

/// Reads a text file. If `sops encrypt` has encrypted it, it is decrypted with the same age keys as the secrets.
pub(crate) fn text(path: &Path, home: &Home) -> Result<Secret> {
    let bytes = files::read_plain_up_to(path, MAX_BYTES)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than 1 MiB");
    let text = yaml::decode(&bytes).ok().context("it is not text")?;
    ensure!(!text.trim().is_empty(), "it is empty");
    let Some(root) = sops_document(&text) else {
        return Ok(Secret::new(text));
    };
    let content = sops::decrypt(&root, &home.keyring()?)?;
    Ok(Secret::new(content["data"].as_str().context("sops did not encrypt it whole; use --input-type binary")?))
}

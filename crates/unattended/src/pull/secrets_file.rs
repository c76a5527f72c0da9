//! Opens the secrets file that a control-plane host has been given.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kubestead_engine::workspace::Home;
use kubestead_pki::sops::Keyring;
use kubestead_pki::{Secrets, sops};
use kubestead_spec::{Diagnostic, yaml};
use kubestead_sys::files;

/// Decrypts a secrets file, and returns the secrets with their recipients. If `age_key` is given, that file is used
/// instead of the usual age keys.
pub fn open_secrets(path: &Path, age_key: Option<&Path>) -> Result<(Secrets, Vec<String>)> {
    let open = || {
        // The error never quotes the file's lines, since someone may have decrypted them.
        let document =
            yaml::Document::read("", &files::read_up_to(path, yaml::MAX_FILE_BYTES)?).ok().context("it is not YAML")?;
        let mut keys = if age_key.is_some() { Keyring::default() } else { Home::Usual.keyring()? };
        if let Some(file) = age_key {
            keys.add(&std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?)?;
        }
        anyhow::Ok((Secrets::from_value(sops::decrypt(&document.root, &keys)?)?, sops::recipients(&document.root)?))
    };
    let cure = "give the file from `kubestead secrets create` as it is, and name its age key in SOPS_AGE_KEY_FILE";
    open().map_err(|error| anyhow!(Diagnostic::new(format!("cannot open {}: {error:#}", path.display()), cure)))
}

//! Creates and opens the secrets file of a cluster in pull mode, where no `apply` creates it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_pki::Secrets;
use kubestead_pki::sops::{self, Keyring};
use kubestead_spec::{BadInput, Diagnostic, yaml};
use kubestead_sys::files;

use crate::Engine;
use crate::secrets_file::keyring;

/// Decrypts a secrets file, and returns the secrets with their recipients. If `age_key` is given, that file is used
/// instead of the usual age keys.
pub fn open_secrets(path: &Path, age_key: Option<&Path>) -> Result<(Secrets, Vec<String>)> {
    let open = || {
        // The error never quotes the file's lines, since someone may have decrypted them.
        let document =
            yaml::Document::read("", &files::read_up_to(path, yaml::MAX_FILE_BYTES)?).ok().context("it is not YAML")?;
        let mut keys = if age_key.is_some() { Keyring::default() } else { keyring()? };
        if let Some(file) = age_key {
            keys.add(&std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?)?;
        }
        anyhow::Ok((Secrets::from_value(sops::decrypt(&document.root, &keys)?)?, sops::recipients(&document.root)?))
    };
    let cure = "give the file from `kubestead secrets create` as it is, and name its age key in SOPS_AGE_KEY_FILE";
    open().map_err(|error| anyhow!(Diagnostic::new(format!("cannot open {}: {error:#}", path.display()), cure)))
}

impl Engine {
    /// Creates the secrets file. Returns false if there are secrets already.
    pub fn create_secrets(&self, consent: impl FnOnce() -> Result<()>) -> Result<bool> {
        ensure!(
            self.cluster().is_pulled(),
            BadInput::new(
                "only the provider `pull` needs its secrets beforehand",
                "run `kubestead apply`, which makes them"
            )
        );
        if self.desired.secrets.is_some() {
            return Ok(false);
        }
        self.workspace.require_lasting_age_key()?;
        consent()?;
        self.workspace.generate_secrets(&self.desired, self.ui.as_ref()).map(|_| true)
    }
}

//! Reads and writes `secrets.sops.yaml`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use kubestead_pki::sops::Keyring;
use kubestead_pki::{Secrets, sops};
use kubestead_plan::Desired;
use kubestead_spec::cluster::Provider;
use kubestead_spec::node::Authority;
use kubestead_spec::{BadInput, Diagnostic, yaml};
use kubestead_sys::{caller, files};
use serde_json::Value;

use super::{Workspace, named, read_optional};
use crate::ui::{Event, Ui};

/// The secrets file as it was read and decrypted.
pub(crate) struct Opened {
    root: yaml::Node,
    content: Value,
    pub secrets: Secrets,
    pub recipients: Vec<String>,
}

impl Workspace {
    pub fn secrets_path(&self) -> PathBuf {
        self.path.with_file_name("secrets.sops.yaml")
    }

    pub fn secrets(&self) -> Result<Option<Secrets>> {
        Ok(self.open_secrets()?.map(|opened| opened.secrets))
    }

    /// Decrypts the secrets file. Returns `None` only if the file does not exist. A file that does not open is an
    /// error, and never a reason to make new keys.
    pub(super) fn open_secrets(&self) -> Result<Option<Opened>> {
        let path = self.secrets_path();
        let Some(bytes) = read_optional(&path)? else { return Ok(None) };
        let restore = "restore the file from git; or move it away, and run `kubestead secrets recover`";
        let fault = |cause: String, cure: &str| {
            anyhow!(Diagnostic::new(format!("cannot open {}: {cause}", path.display()), cure))
        };
        // The error does not quote the file's lines, since someone may have decrypted them.
        let document = yaml::Document::read("", &bytes).map_err(|problems| {
            let first = problems
                .list
                .first()
                .map(|problem| format!("line {}: {}", problems.position(problem).0, problem.cause));
            fault(first.unwrap_or_default(), restore)
        })?;
        let key_path = self.home.age_key_path()?;
        let content = sops::decrypt(&document.root, &self.home.keyring()?).map_err(|error| match error {
            sops::Error::NoKey(_) => fault(
                error.to_string(),
                &format!(
                    "put that age key in {}, or name its file in SOPS_AGE_KEY_FILE; if the key is lost, move the secrets \
                     file away and run `kubestead secrets recover`",
                    key_path.display()
                ),
            ),
            _ => fault(error.to_string(), restore),
        })?;
        let secrets = Secrets::from_value(content.clone()).map_err(|error| fault(error.to_string(), restore))?;
        Ok(Some(Opened { recipients: sops::recipients(&document.root)?, root: document.root, content, secrets }))
    }

    /// Creates the secrets file, or replaces an earlier revision in it. Any other entries in the file are kept.
    pub fn write_secrets(&self, secrets: &Secrets, recipients: &[String]) -> Result<()> {
        ensure!(
            self.node_secrets.is_none(),
            Diagnostic::new("only the command line changes keys", "run `kubestead apply`")
        );
        let path = self.secrets_path();
        let now = Timestamp::now();
        let old = self.open_secrets()?;
        let Value::Object(mut content) = secrets.to_value() else { bail!("secrets are a map") };
        let Some(old) = old else {
            return caller::create(&path, sops::encrypt(&content, recipients, now)?, files::PUBLIC);
        };
        ensure!(
            secrets.knows(&old.secrets.revision()),
            Diagnostic::new(format!("{} has changed meanwhile", path.display()), "run this again")
        );
        let ours = old.secrets.to_value();
        let theirs = old.content.as_object().into_iter().flatten().filter(|(key, _)| ours.get(key).is_none());
        for (key, value) in theirs {
            content.entry(key).or_insert(value.clone());
        }
        let text =
            sops::rewrite(&old.root, &self.home.keyring()?, &content, recipients, now).map_err(
                |error| match error {
                    sops::Error::Foreign(_) => anyhow!(BadInput::new(
                        format!("cannot drop a recipient of {}: {error}", path.display()),
                        "run `sops rotate --in-place --rm-age RECIPIENT` on it",
                    )),
                    other => other.into(),
                },
            )?;
        // Write to the target of a symbolic link, so that the link is not replaced.
        let path = path.canonicalize()?;
        caller::write(&path, text, files::PUBLIC)
    }

    /// Renames the secrets file, so that a new one can be written and the old keys are kept. Returns its new path.
    pub fn set_secrets_aside(&self) -> Result<PathBuf> {
        let path = self.secrets_path();
        let aside = path.with_file_name(format!("secrets.{}.sops.yaml", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
        std::fs::rename(&path, &aside).with_context(|| format!("cannot rename {}", path.display()))?;
        Ok(aside)
    }

    /// Refuses to go on where an age key would have to be made that nobody may ever see again. With no terminal, this is
    /// likely a CI runner, whose home folder goes with it. A `local` cluster goes with that machine anyway.
    pub fn require_lasting_age_key(&self) -> Result<()> {
        let key_path = self.home.age_key_path()?;
        let has_key = self.home.keyring()?.recipient().is_some() || key_path.exists();
        let is_named = self.home.named_age_key().is_some();
        let is_local = matches!(self.file.cluster.spec.provider, Provider::Local(_));
        let is_watched = std::io::stdin().is_terminal() || std::io::stderr().is_terminal();
        ensure!(
            has_key || is_named || is_local || is_watched,
            BadInput::new(
                format!(
                    "there is no age key, and without a terminal none is made in {}, where it could vanish with this machine",
                    key_path.display()
                ),
                "nothing was changed; put a key from age-keygen in SOPS_AGE_KEY, or name a file that you keep in \
                 SOPS_AGE_KEY_FILE, and the key is made there"
            )
        );
        Ok(())
    }

    /// Returns the recipient of the user's first age key. It creates a key if there is none, and never replaces one.
    pub fn own_recipient(&self, ui: &dyn Ui) -> Result<String> {
        self.require_lasting_age_key()?;
        let key_path = self.home.age_key_path()?;
        if self.home.keyring()?.recipient().is_none() && !key_path.exists() {
            // If another run has just created a key, that key is used.
            match caller::create(&key_path, Keyring::generate().expose(), files::PRIVATE) {
                Ok(()) => ui.event(Event::Notice(&format!(
                    "Made a new age key in {}. Back it up: without it, secrets.sops.yaml cannot be opened.",
                    key_path.display()
                ))),
                Err(error) if !key_path.exists() => return Err(error),
                Err(_) => {}
            }
        }
        let keyless = || {
            Diagnostic::new(
                format!("{} holds no age key", key_path.display()),
                "add one with age-keygen, or remove the file to have one made",
            )
        };
        self.home.keyring()?.recipient().with_context(keyless)
    }

    /// Generates and writes new secrets, and returns them with their recipients. It never replaces an existing file,
    /// since new secrets descend from no earlier revision.
    pub fn generate_secrets(&self, desired: &Desired, ui: &dyn Ui) -> Result<(Secrets, Vec<String>)> {
        let recipients = vec![self.own_recipient(ui)?];
        let mut secrets = Secrets::generate(self.file.cluster.name(), Timestamp::now())?;
        secrets.authorities.extend(named::own_authority(desired)?.map(|pair| (Authority::Kubernetes, vec![pair])));
        self.write_secrets(&secrets, &recipients).map(|()| (secrets, recipients))
    }
}

//! The commands that replace keys, change who can read them, and get them back.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_pki::{KeyKind, Secrets, sops};
use kubestead_plan::{Observed, Refusal, Step};
use kubestead_protocol::Request;
use kubestead_spec::{BadInput, Diagnostic};

use crate::secrets_file::keyring;
use crate::{Engine, Event, Orders, named};

impl Engine {
    /// Generates the new keys for a requested rotation. A rotation that is under way continues, and is not started
    /// again.
    pub(crate) fn settle_rotation(&mut self) -> Result<()> {
        let asked = &self.desired.orders.rotate;
        let Some(secrets) = self.desired.secrets.as_ref().filter(|_| !asked.is_empty()) else { return Ok(()) };
        if asked.is_subset(&secrets.rotating()) {
            self.ui.event(Event::Notice("That rotation is under way, and goes on."));
            self.desired.orders.rotate.clear();
            return Ok(());
        }
        let mut own_authority = None;
        if let Some(ca) = self.desired.cluster.spec.pki.ca.as_ref().filter(|_| asked.contains(&KeyKind::Authorities)) {
            if self.desired.files.get(&ca.cert_file).is_none_or(|named| named::holds(secrets, named)) {
                let cure = "name the next authority there, or remove pki.ca to have one made";
                return Err(self.explain(
                    Refusal::new("pki.ca names the authority that is to be replaced", cure).at("spec.pki.ca"),
                ));
            }
            own_authority = named::own_authority(&self.desired).map_err(|refusal| self.explain(refusal))?;
            self.desired.faults.retain(|fault| fault.field.as_deref() != Some(named::OTHER_AUTHORITY));
        }
        self.desired.orders.new_keys = Some(secrets.draw_new_keys(own_authority, Timestamp::now())?);
        Ok(())
    }

    pub async fn rotate(&mut self, orders: Orders) -> Result<Vec<Step>> {
        // A stopped machine still has its old key, so it blocks the rotation. Starting it is left to `apply`.
        self.apply(Orders { leave_stopped: true, ..orders }).await
    }

    pub fn recipients(&self) -> Result<&[String]> {
        self.secrets().map(|_| self.desired.recipients.as_slice())
    }

    /// Adds or removes an age recipient of the secrets file. Returns false if the file needs no change.
    pub fn set_recipient(&self, recipient: &str, wanted: bool, consent: impl FnOnce() -> Result<()>) -> Result<bool> {
        let mut recipients = self.recipients()?.to_vec();
        let is_listed = recipients.iter().any(|listed| listed == recipient);
        // The error does not repeat the argument, since the user may have typed a private key.
        ensure!(
            is_listed || sops::is_native(recipient),
            BadInput::new("that is not an age recipient", "give the public key, which begins with age1")
        );
        if is_listed == wanted {
            return Ok(false);
        }
        recipients.retain(|listed| listed != recipient);
        recipients.extend(wanted.then(|| recipient.into()));
        let keyring = keyring()?;
        ensure!(
            recipients.iter().any(|listed| keyring.holds(listed)),
            BadInput::new(
                "none of your age keys would open the secrets any more",
                "add another key of yours first, or have another recipient remove this one"
            )
        );
        let native: Vec<String> = recipients.iter().filter(|listed| sops::is_native(listed)).cloned().collect();
        sops::encryptor(&native).map_err(|error| {
            BadInput::new(format!("backups could not be encrypted: {error}"), "use keys of one kind")
        })?;
        consent()?;
        self.workspace.write_secrets(&self.secrets()?.touched(), &recipients).map(|()| true)
    }

    /// Fetches the secrets and their recipients from the control-plane node whose revision descends from all the
    /// others'.
    async fn secrets_in_cluster(&self, observed: &Observed) -> Result<(Secrets, Vec<String>)> {
        let mut newest: Option<(Secrets, Vec<String>)> = None;
        for (node, _) in self.control_plane(observed) {
            let Some(backup) = observed.spec(node).and_then(|spec| spec.backup.as_ref()) else { continue };
            let (_, text) =
                self.links.exchange(node, &Request::GetSecrets, &[]).await.with_context(|| format!("on {node}"))?;
            let secrets = Secrets::from_value(serde_json::from_slice(&text).unwrap_or_default())?;
            if Some(secrets.cluster_id) == observed.owner
                && newest.as_ref().is_none_or(|(known, _)| secrets.knows(&known.revision()))
            {
                newest = Some((secrets, backup.recipients.clone()));
            }
        }
        newest.with_context(|| {
            Diagnostic::new(
                "no control-plane node that holds the secrets answers",
                "bring one back; if all are lost, `kubestead restore` takes the secrets from a backup",
            )
        })
    }

    /// Writes the secrets file from a live control plane. Returns the recipients that it has dropped, or None where the
    /// file is current and the nodes know a key of the user's.
    ///
    /// A recipient whose key is not the user's own may be a key that was lost or stolen. It stays only if it is among
    /// `kept`, or if `confirm` says so.
    pub async fn recover_secrets(
        &mut self,
        kept: &[String],
        consent: impl FnOnce() -> Result<()>,
        confirm: impl Fn(&str) -> Result<bool>,
    ) -> Result<Option<Vec<String>>> {
        let (file, path) = (self.desired.secrets.take(), self.workspace.secrets_path());
        let (mut secrets, former) = self.secrets_in_cluster(&self.observe_machines().await?).await?;
        if let Some(file) = &file {
            let cause = format!("{} belongs to another cluster, {}", path.display(), file.cluster_id);
            ensure!(file.cluster_id == secrets.cluster_id, BadInput::new(cause, "use another folder"));
            if file.knows(&secrets.revision()) {
                // A run that was killed after it had written the file has still to take its backup.
                let keyring = keyring()?;
                let has_no_backup = !former.iter().any(|recipient| keyring.holds(recipient));
                self.desired.secrets = Some(file.clone());
                return Ok(has_no_backup.then(Vec::new));
            }
        }
        // The error does not repeat the argument, since the user may have typed a private key.
        ensure!(
            kept.iter().all(|recipient| former.contains(recipient)),
            BadInput::new(
                "--keep-recipient names a recipient that the cluster does not have",
                format!("nothing was changed; it has {}", former.join(", "))
            )
        );
        self.workspace.require_lasting_age_key()?;
        consent()?;
        let keyring = keyring()?;
        let (mut recipients, mut dropped) = (Vec::new(), Vec::new());
        for recipient in &former {
            let stays = keyring.holds(recipient) || kept.contains(recipient) || confirm(recipient)?;
            if stays { &mut recipients } else { &mut dropped }.push(recipient.clone());
        }
        if !recipients.iter().any(|recipient| keyring.holds(recipient)) {
            recipients.push(self.workspace.own_recipient(self.ui.as_ref())?);
        }
        sops::encryptor(&recipients).map_err(|error| {
            BadInput::new(format!("backups could not be encrypted: {error}"), "use keys of one kind")
        })?;
        if recipients != former {
            // An older copy of the file must not bring the dropped recipients back.
            secrets = secrets.touched();
        }
        // The stale file is renamed and kept, since it may hold the only key to something.
        if file.is_some() {
            let aside =
                path.with_file_name(format!("secrets.{}.sops.yaml", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
            std::fs::rename(&path, &aside).with_context(|| format!("cannot rename {}", path.display()))?;
            self.ui.event(Event::Notice(&format!("The stale file is now {}.", aside.display())));
        }
        self.workspace.write_secrets(&secrets, &recipients)?;
        self.desired.secrets = Some(secrets);
        self.desired.recipients = recipients;
        Ok(Some(dropped))
    }
}

//! The commands that create the secrets file, change who can read it, and get it back.

use anyhow::{Context, Result, ensure};
use kubestead_engine::observe::observe_machines;
use kubestead_engine::{Event, Run};
use kubestead_pki::{Secrets, sops};
use kubestead_plan::Observed;
use kubestead_protocol::call;
use kubestead_spec::{BadInput, Diagnostic};

/// Adds or removes an age recipient of the secrets file. Returns false if the file needs no change.
pub fn set_recipient(run: &Run, recipient: &str, wanted: bool, consent: impl FnOnce() -> Result<()>) -> Result<bool> {
    let mut recipients = run.recipients()?.to_vec();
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
    if wanted {
        recipients.push(recipient.into());
    }
    let keyring = run.workspace.home.keyring()?;
    ensure!(
        recipients.iter().any(|listed| keyring.holds(listed)),
        BadInput::new(
            "none of your age keys would open the secrets any more",
            "add another key of yours first, or have another recipient remove this one"
        )
    );
    let native: Vec<String> = recipients.iter().filter(|listed| sops::is_native(listed)).cloned().collect();
    sops::encryptor(&native)
        .map_err(|error| BadInput::new(format!("backups could not be encrypted: {error}"), "use keys of one kind"))?;
    consent()?;
    run.workspace.write_secrets(&run.secrets()?.touched(), &recipients).map(|()| true)
}

/// Fetches the secrets and their recipients from the control-plane node whose revision descends from all the
/// others'.
async fn secrets_in_cluster(run: &Run, observed: &Observed) -> Result<(Secrets, Vec<String>)> {
    let mut newest: Option<(Secrets, Vec<String>)> = None;
    for (node, _) in run.control_plane(observed) {
        let Some(backup) = observed.spec(node).and_then(|spec| spec.backup.as_ref()) else { continue };
        let text = run.links.ask(node, &call::get_secrets()).await.with_context(|| format!("on {node}"))?;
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
    run: &mut Run,
    kept: &[String],
    consent: impl FnOnce() -> Result<()>,
    confirm: impl Fn(&str) -> Result<bool>,
) -> Result<Option<Vec<String>>> {
    let file = run.desired.secrets.take();
    let path = run.workspace.secrets_path();
    let (mut secrets, former) = secrets_in_cluster(run, &observe_machines(run).await?).await?;
    if let Some(file) = &file {
        let cause = format!("{} belongs to another cluster, {}", path.display(), file.cluster_id);
        ensure!(file.cluster_id == secrets.cluster_id, BadInput::new(cause, "use another folder"));
        if file.knows(&secrets.revision()) {
            // A run that was killed after it had written the file has still to take its backup.
            let keyring = run.workspace.home.keyring()?;
            let has_no_backup = !former.iter().any(|recipient| keyring.holds(recipient));
            run.desired.secrets = Some(file.clone());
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
    run.workspace.require_lasting_age_key()?;
    consent()?;
    let keyring = run.workspace.home.keyring()?;
    let mut recipients = Vec::new();
    let mut dropped = Vec::new();
    for recipient in &former {
        let stays = keyring.holds(recipient) || kept.contains(recipient) || confirm(recipient)?;
        if stays { &mut recipients } else { &mut dropped }.push(recipient.clone());
    }
    if !recipients.iter().any(|recipient| keyring.holds(recipient)) {
        recipients.push(run.workspace.own_recipient(run.ui.as_ref())?);
    }
    sops::encryptor(&recipients)
        .map_err(|error| BadInput::new(format!("backups could not be encrypted: {error}"), "use keys of one kind"))?;
    if recipients != former {
        // An older copy of the file must not bring the dropped recipients back.
        secrets = secrets.touched();
    }
    // The stale file is renamed and kept, since it may hold the only key to something.
    if file.is_some() {
        let aside = run.workspace.set_secrets_aside()?;
        run.ui.event(Event::Notice(&format!("The stale file is now {}.", aside.display())));
    }
    run.workspace.write_secrets(&secrets, &recipients)?;
    run.desired.secrets = Some(secrets);
    run.desired.recipients = recipients;
    Ok(Some(dropped))
}

/// Creates the secrets file. Returns false if there are secrets already.
pub fn create_secrets(run: &Run, consent: impl FnOnce() -> Result<()>) -> Result<bool> {
    ensure!(
        run.cluster().is_pulled(),
        BadInput::new(
            "only the provider `pull` needs its secrets beforehand",
            "run `kubestead apply`, which makes them"
        )
    );
    if run.desired.secrets.is_some() {
        return Ok(false);
    }
    run.workspace.require_lasting_age_key()?;
    consent()?;
    run.workspace.generate_secrets(&run.desired, run.ui.as_ref()).map(|_| true)
}

//! Turns the desired state into the one that a backup needs.

use anyhow::{Result, bail};
use kubestead_plan::{Refusal, Restoring, restored};
use kubestead_spec::cluster::Source;
use kubestead_spec::lock::Release;
use kubestead_spec::{BadInput, yaml};

use crate::run::Run;
use crate::workspace::Unpacked;

fn require_same_cluster(run: &Run, backup: &Unpacked) -> Result<()> {
    let theirs = &backup.secrets;
    let refuse = |cause: String, cure: &str, field: &str| Err(run.explain(Refusal::new(cause, cure).at(field)));
    if theirs.cluster_name != *run.cluster().name() {
        return refuse(
            format!("the backup is of the cluster {}", theirs.cluster_name),
            "give the cluster that name",
            "metadata.name",
        );
    }
    if let Some(ours) = run.desired.secrets.as_ref().filter(|ours| ours.cluster_id != theirs.cluster_id) {
        let cause = format!(
            "the backup is of the cluster with ID {}, and secrets.sops.yaml of {}",
            theirs.cluster_id, ours.cluster_id
        );
        bail!(BadInput::new(
            cause,
            "nothing was changed; restore in a folder with that cluster's secrets file, or with none"
        ));
    }
    // Anyone can encrypt a file for the recipients, and workers hold backups too.
    if run.desired.secrets.as_ref().is_some_and(|ours| !ours.shares_history(theirs)) {
        bail!(BadInput::new(
            "the backup has this cluster's ID, but its keys have no history in common with secrets.sops.yaml",
            "nothing was changed; it may be forged, so take another; or get the secrets file back from git if it was edited"
        ));
    }
    // The backup's cluster file is not validated, since an older release may have accepted a setting that this one
    // refuses.
    let Ok(then) = yaml::Document::read("", backup.contents.cluster.as_bytes()).and_then(|file| file.typed()) else {
        return Ok(());
    };
    match restored::departure(run.cluster(), &then) {
        Some((field, old)) => {
            refuse(format!("{field} is immutable: the backup has {old}"), "put that back", &format!("spec.{field}"))
        }
        None => Ok(()),
    }
}

/// Sets the desired state to the backup's version and release, with secrets that can read its data. It is called
/// again whenever the secrets have changed.
pub(super) fn prepare_restore(run: &mut Run) -> Result<()> {
    let Some(backup) = run.restoring.clone() else { return Ok(()) };
    require_same_cluster(run, &backup)?;
    let manifest = &backup.contents.manifest;
    let desired = &mut run.desired;
    let secrets = desired.secrets.as_ref().map_or(backup.secrets.clone(), |ours| ours.for_data_of(&backup.secrets));
    if desired.secrets.as_ref().is_none_or(|ours| *ours != secrets && secrets == backup.secrets) {
        desired.recipients.clone_from(&manifest.recipients);
    }
    // The secrets hold the authority, so its files need not have survived.
    desired.faults.retain(|fault| !fault.field.as_ref().is_some_and(|field| field.starts_with("spec.pki.")));
    desired.cluster.spec.version = manifest.kubernetes.into();
    let is_new = |release: &Release| {
        (release.kubernetes, release.source) == (manifest.kubernetes, desired.cluster.spec.artifacts.source)
            && release.source != Source::Bundle
            && desired.locked(release.kubernetes.into(), release.arch).is_none()
    };
    let releases: Vec<Release> = backup.releases().into_iter().filter(is_new).collect();
    let earlier = desired.orders.restore.take();
    desired.orders.restore = Some(Restoring {
        taken_at: manifest.taken_at,
        saves_secrets: desired.secrets.as_ref() != Some(&secrets),
        saves_lock: !releases.is_empty() || earlier.is_some_and(|earlier| earlier.saves_lock),
        is_fork: !secrets.knows(&backup.secrets.revision()),
    });
    desired.lock.releases.extend(releases);
    desired.secrets = Some(secrets);
    Ok(())
}

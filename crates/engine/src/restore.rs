//! Bringing a cluster back from a backup.

use std::path::PathBuf;

use anyhow::{Result, bail};
use kubestead_plan::{Refusal, Restoring, Step, restored};
use kubestead_spec::backup::BackupFile;
use kubestead_spec::cluster::Source;
use kubestead_spec::lock::Release;
use kubestead_spec::{BadInput, yaml};
use kubestead_sys::files;

use crate::backups::Shelf;
use crate::unpacked::Unpacked;
use crate::{Engine, Event, Orders};

impl Engine {
    fn require_same_cluster(&self, backup: &Unpacked) -> Result<()> {
        let theirs = &backup.secrets;
        let refuse = |cause: String, cure: &str, field: &str| Err(self.explain(Refusal::new(cause, cure).at(field)));
        if theirs.cluster_name != *self.cluster().name() {
            return refuse(
                format!("the backup is of the cluster {}", theirs.cluster_name),
                "give the cluster that name",
                "metadata.name",
            );
        }
        if let Some(ours) = self.desired.secrets.as_ref().filter(|ours| ours.cluster_id != theirs.cluster_id) {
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
        if self.desired.secrets.as_ref().is_some_and(|ours| !ours.shares_history(theirs)) {
            bail!(BadInput::new(
                "the backup has this cluster's ID, but its keys have no history in common with secrets.sops.yaml",
                "nothing was changed; it may be forged, so take another; or get the secrets file back from git if it was edited"
            ));
        }
        // The backup's cluster file is not validated, since an older release may have accepted a setting that this one
        // refuses.
        let Ok(then) = yaml::Document::read("", backup.contents.cluster.as_bytes()).and_then(|file| file.typed())
        else {
            return Ok(());
        };
        match restored::departure(self.cluster(), &then) {
            Some((field, old)) => {
                refuse(format!("{field} is immutable: the backup has {old}"), "put that back", &format!("spec.{field}"))
            }
            None => Ok(()),
        }
    }

    /// Sets the desired state to the backup's version and release, with secrets that can read its data. It is called
    /// again whenever the secrets have changed.
    pub(crate) fn settle_restoring(&mut self) -> Result<()> {
        let Some(backup) = self.restoring.clone() else { return Ok(()) };
        self.require_same_cluster(&backup)?;
        let (manifest, desired) = (&backup.contents.manifest, &mut self.desired);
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

    /// Restores a backup. Returns the steps that ran, and the path of a backup of the previous data, if a node gave
    /// one.
    pub async fn restore(&mut self, backup: Unpacked, orders: Orders) -> Result<(Vec<Step>, Option<PathBuf>)> {
        let shelf = Shelf::of(self.cluster().name(), backup.secrets.cluster_id);
        let stamped = |(path, file): (PathBuf, BackupFile)| (file, files::stamp(&path), path);
        let saved = || shelf.iter().flat_map(|shelf| shelf.list().unwrap_or_default()).map(stamped);
        let earlier: Vec<_> = saved().collect();
        let (version, wanted) = (backup.contents.manifest.kubernetes, self.cluster().spec.version);
        self.restoring = Some(backup.into());
        let steps = self.apply(orders).await?;
        if !wanted.admits(version) {
            self.ui.event(Event::Warning(&format!(
                "the cluster runs Kubernetes {version}, as the backup did, and the file says {wanted}; to stay, correct that before the next `apply`"
            )));
        }
        let new = saved().filter(|entry| !earlier.contains(entry));
        let undo = new.max_by_key(|(file, ..)| (file.is_suspect(), file.taken_at));
        Ok((steps, undo.map(|(.., path)| path)))
    }
}

//! The steps that take backups, and those that keep them when their nodes go.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use kubestead_pki::sops;
use kubestead_plan::{BackupReason, BackupSources, Observed};
use kubestead_protocol::BackupCall;
use kubestead_spec::backup::{BEFORE_RESTORE, BackupFile};
use kubestead_spec::node::Component;
use kubestead_spec::{ClusterId, Diagnostic, Name};

use crate::backups::CannotWrite;
use crate::secrets_file::keyring;
use crate::{Engine, Event};

/// Adds the cure to an error in writing a backup on this machine.
fn unsaved(error: &anyhow::Error) -> anyhow::Error {
    anyhow!(Diagnostic::new(
        format!("{error:#}"),
        "no backup was removed; make room there, or name another folder in XDG_STATE_HOME"
    ))
}

impl Engine {
    pub(super) async fn back_up(&self, node: &Name, reason: BackupReason, upload: bool) -> Result<()> {
        self.await_node(node, Duration::ZERO, |report| {
            (!report.runs(Component::Etcd)).then(|| report.status.waiting.join("; "))
        })
        .await?;
        let made =
            self.make_backup(node, BackupCall::Create { reason: reason.to_string(), upload, recipients: None }).await?;
        if let Some(fault) = made.unsent {
            self.ui.event(Event::Warning(&format!("the backup on {node} is not in the bucket: {fault}")));
        }
        Ok(())
    }

    /// Copies the backups that the recipient lacks, the newest first. Any that it cannot take are saved in the caller's
    /// state folder.
    pub(super) async fn hand_on_backups(&self, node: &Name, recipient: &Name, observed: &Observed) -> Result<()> {
        let cluster = observed.owner.context("nothing bears the cluster's ID")?;
        let held =
            self.backups_on(recipient).await.with_context(|| format!("cannot list the backups on {recipient}"))?;
        let mut files = self.backups_on(node).await?;
        files.retain(|file| !held.iter().any(|other| other.stands_for(file)));
        for file in files.iter().rev() {
            let name = file.name();
            self.ui.event(Event::Waiting { target: node.as_str(), reason: &format!("copying {name} to {recipient}") });
            let Err(refusal) = self.copy_backup(file, node, recipient).await else { continue };
            // The node may have deleted this backup meanwhile, to make room for a scheduled one.
            if !self.backups_on(node).await?.contains(file) {
                continue;
            }
            let cause = format!("cannot copy {name} to {recipient}: {refusal:#}");
            let cure = format!("{node} stays with its backups; mend that, or remove that backup there if it can go");
            if !self.caller.is_command_line() {
                bail!(Diagnostic::new(cause, cure));
            }
            self.ui.event(Event::Warning(&cause));
            match self.shelve(cluster, node, file).await {
                Ok(_) => {}
                Err(error) if error.is::<CannotWrite>() => return Err(unsaved(&error)),
                Err(error) => bail!(Diagnostic::new(format!("cannot save {name} either: {error:#}"), cure)),
            }
        }
        Ok(())
    }

    /// Saves a backup on this machine. A node that fails only causes a warning, since a broken cluster must still be
    /// destroyed or restored. A failure to write on this machine stops the run.
    pub(super) async fn save_backup(
        &self,
        reason: BackupReason,
        sources: &BackupSources,
        observed: &Observed,
    ) -> Result<()> {
        let cluster = observed.owner.context("nothing bears the cluster's ID")?;
        if self.save_fresh(cluster, &sources.healthy, reason).await? {
            return Ok(());
        }
        let mut existing = self.existing_backups(&sources.holders).await;
        // `etcd recover` has just salvaged each member and restores the best of them, so that copy is preferred.
        let restored = self.restoring.as_ref().map(|backup| &backup.contents.manifest);
        let is_recovered = |(node, file): &(&Name, BackupFile)| {
            restored.is_some_and(|manifest| manifest.node == **node && manifest.taken_at == file.taken_at)
                && file.salvaged_revision().is_some()
        };
        // If an earlier restore was killed, prefer the backup that it took first, since a later one holds the restored
        // data.
        let is_repeat = observed.reports().any(|(_, report)| report.restore.is_some());
        existing.sort_by_key(|copy| (!is_recovered(copy), is_repeat && copy.1.reason != BEFORE_RESTORE));
        let mut salvaged = Vec::new();
        if !existing.first().is_some_and(is_recovered) {
            salvaged = self.salvage(&sources.salvageable).await;
        }
        // A salvaged backup is newer than an existing one, but may be damaged, so both are kept.
        let has_existing = self.save_first(cluster, &existing).await?;
        let has_salvaged = self.save_first(cluster, &salvaged).await?;
        if !has_existing && !has_salvaged {
            self.ui.event(Event::Warning("no node could give a backup, so none is saved"));
        }
        Ok(())
    }

    fn warn_of_no_backup(&self, node: &Name, error: &anyhow::Error) {
        self.ui.event(Event::Warning(&format!("{node} gives no backup: {error:#}")));
    }

    /// Fails if none of the user's age keys opens a saved backup. That stops the run while the backups that the user
    /// can open still exist.
    async fn require_readable(&self, node: &Name, file: &BackupFile) -> Result<()> {
        if self.desired.secrets.is_none() || self.workspace.held.is_some() || self.restoring.is_some() {
            return Ok(());
        }
        let header = self.read_piece(node, file, 0).await?;
        ensure!(
            keyring()?.open(header.as_slice()).is_ok(),
            Diagnostic::new(
                format!("none of your age keys opens the backup from {node}"),
                "nothing was deleted; run `kubestead apply` first, so that the nodes learn of your key"
            )
        );
        Ok(())
    }

    /// Takes and saves a new backup from the first healthy member that can give one. Returns whether any did.
    async fn save_fresh(&self, cluster: ClusterId, members: &[Name], reason: BackupReason) -> Result<bool> {
        // Name the recipients, since the nodes may not know yet of an age key that has replaced a lost one.
        let native = self.desired.recipients.iter().filter(|recipient| sops::is_native(recipient));
        let recipients = Some(native.cloned().collect::<Vec<_>>()).filter(|native| !native.is_empty());
        let call = BackupCall::Create { reason: reason.to_string(), upload: false, recipients };
        for node in members {
            match self.make_backup(node, call.clone()).await {
                Ok(made) if self.save_first(cluster, &[(node, made.file.clone())]).await? => {
                    return self.require_readable(node, &made.file).await.map(|()| true);
                }
                Ok(_) => {}
                Err(error) => self.warn_of_no_backup(node, &error),
            }
        }
        Ok(false)
    }

    /// Returns the backups on these nodes, the newest first. One that is dated in the future counts as the oldest.
    async fn existing_backups<'a>(&self, nodes: &'a [Name]) -> Vec<(&'a Name, BackupFile)> {
        let mut found = Vec::new();
        for node in nodes {
            match self.backups_on(node).await {
                Ok(files) => found.extend(files.into_iter().map(|file| (node, file))),
                Err(error) => self.warn_of_no_backup(node, &error),
            }
        }
        let now = Timestamp::now();
        found.sort_by_key(|(_, file)| std::cmp::Reverse((file.taken_at <= now, file.taken_at)));
        found
    }

    /// Returns backups made from these members' files, the highest revision first.
    async fn salvage<'a>(&self, members: &'a [Name]) -> Vec<(&'a Name, BackupFile)> {
        let mut found = Vec::new();
        for node in members {
            self.ui
                .event(Event::Waiting { target: self.cluster().name().as_str(), reason: &format!("salvaging {node}") });
            match self.make_backup(node, BackupCall::Salvage).await {
                Ok(made) => found.push((node, made.file)),
                Err(error) => self.warn_of_no_backup(node, &error),
            }
        }
        found.sort_by_key(|(_, file)| std::cmp::Reverse(file.salvaged_revision()));
        found
    }

    /// Saves the first of these backups that can be downloaded, and returns whether there was one. A run on a node has
    /// no user's machine to save it on, so it leaves the backup where it is.
    async fn save_first(&self, cluster: ClusterId, copies: &[(&Name, BackupFile)]) -> Result<bool> {
        if !self.caller.is_command_line() {
            return Ok(!copies.is_empty());
        }
        let mut failed = Vec::new();
        for (node, file) in copies {
            // Skip a node that has failed once, since each try of a node that does not answer would wait for a timeout.
            if failed.contains(node) {
                continue;
            }
            match self.shelve(cluster, node, file).await {
                Ok(_) => return Ok(true),
                Err(error) if error.is::<CannotWrite>() => return Err(unsaved(&error)),
                Err(error) => self.warn_of_no_backup(node, &error),
            }
            failed.push(node);
        }
        Ok(false)
    }
}

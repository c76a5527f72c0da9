//! The steps that take backups, and those that keep them when their nodes go.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use kubestead_pki::sops;
use kubestead_plan::{BackupReason, BackupSources, Observed};
use kubestead_protocol::call;
use kubestead_spec::backup::{BEFORE_RESTORE, BackupFile};
use kubestead_spec::node::Component;
use kubestead_spec::{ClusterId, Diagnostic, Name};

use crate::backups::{CannotWrite, backups_on, copy_backup, read_piece, save_locally};
use crate::run::Run;
use crate::ui::Event;
use crate::wait::await_node;

/// Adds the cure to an error in writing a backup on this machine.
fn unsaved(error: &anyhow::Error) -> anyhow::Error {
    anyhow!(Diagnostic::new(
        format!("{error:#}"),
        "no backup was removed; make room there, or name another folder in XDG_STATE_HOME"
    ))
}

pub(super) async fn back_up(run: &Run, node: &Name, reason: BackupReason, upload: bool) -> Result<()> {
    await_node(run, node, Duration::ZERO, |report| {
        (!report.runs(Component::Etcd)).then(|| report.status.waiting.join("; "))
    })
    .await?;
    let made = run.links.ask(node, &call::create_backup(reason.to_string(), upload, None)).await?;
    if let Some(fault) = made.unsent {
        run.ui.event(Event::Warning(&format!("the backup on {node} is not in the bucket: {fault}")));
    }
    Ok(())
}

/// Copies the backups that the recipient lacks, the newest first. Any that it cannot take are saved in the caller's
/// state folder.
pub(super) async fn hand_on_backups(run: &Run, node: &Name, recipient: &Name, observed: &Observed) -> Result<()> {
    let cluster = observed.owner.context("nothing bears the cluster's ID")?;
    let existing =
        backups_on(run, recipient).await.with_context(|| format!("cannot list the backups on {recipient}"))?;
    let mut files = backups_on(run, node).await?;
    files.retain(|file| !existing.iter().any(|other| other.stands_for(file)));
    for file in files.iter().rev() {
        let name = file.name();
        run.ui.event(Event::Waiting { target: node.as_str(), reason: &format!("copying {name} to {recipient}") });
        let Err(refusal) = copy_backup(run, file, node, recipient).await else { continue };
        // The node may have deleted this backup meanwhile, to make room for a scheduled one.
        if !backups_on(run, node).await?.contains(file) {
            continue;
        }
        let cause = format!("cannot copy {name} to {recipient}: {refusal:#}");
        let cure = format!("{node} stays with its backups; mend that, or remove that backup there if it can go");
        if !run.caller.is_command_line() {
            bail!(Diagnostic::new(cause, cure));
        }
        run.ui.event(Event::Warning(&cause));
        match save_locally(run, cluster, node, file).await {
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
    run: &Run,
    reason: BackupReason,
    sources: &BackupSources,
    observed: &Observed,
) -> Result<()> {
    let cluster = observed.owner.context("nothing bears the cluster's ID")?;
    if save_fresh(run, cluster, &sources.healthy, reason).await? {
        return Ok(());
    }
    let mut existing = existing_backups(run, &sources.holders).await;
    // `etcd recover` has just salvaged each member and restores the best of them, so that copy is preferred.
    let restored = run.restoring.as_ref().map(|backup| &backup.contents.manifest);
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
        salvaged = salvage(run, &sources.salvageable).await;
    }
    // A salvaged backup is newer than an existing one, but may be damaged, so both are kept.
    let has_existing = save_first(run, cluster, &existing).await?;
    let has_salvaged = save_first(run, cluster, &salvaged).await?;
    if !has_existing && !has_salvaged {
        run.ui.event(Event::Warning("no node could give a backup, so none is saved"));
    }
    Ok(())
}

fn warn_of_no_backup(run: &Run, node: &Name, error: &anyhow::Error) {
    run.ui.event(Event::Warning(&format!("{node} gives no backup: {error:#}")));
}

/// Fails if none of the user's age keys opens a saved backup. That stops the run while the backups that the user
/// can open still exist.
async fn require_readable(run: &Run, node: &Name, file: &BackupFile) -> Result<()> {
    if run.desired.secrets.is_none() || run.workspace.node_secrets.is_some() || run.restoring.is_some() {
        return Ok(());
    }
    let header = read_piece(run, node, file, 0).await?;
    ensure!(
        run.workspace.home.keyring()?.open(header.as_slice()).is_ok(),
        Diagnostic::new(
            format!("none of your age keys opens the backup from {node}"),
            "nothing was deleted; run `kubestead apply` first, so that the nodes learn of your key"
        )
    );
    Ok(())
}

/// Takes and saves a new backup from the first healthy member that can give one. Returns whether any did.
async fn save_fresh(run: &Run, cluster: ClusterId, members: &[Name], reason: BackupReason) -> Result<bool> {
    // Name the recipients, since the nodes may not know yet of an age key that has replaced a lost one.
    let native = run.desired.recipients.iter().filter(|recipient| sops::is_native(recipient));
    let recipients = Some(native.cloned().collect::<Vec<_>>()).filter(|native| !native.is_empty());
    let call = call::create_backup(reason.to_string(), false, recipients);
    for node in members {
        match run.links.ask(node, &call).await {
            Ok(made) if save_first(run, cluster, &[(node, made.file.clone())]).await? => {
                return require_readable(run, node, &made.file).await.map(|()| true);
            }
            Ok(_) => {}
            Err(error) => warn_of_no_backup(run, node, &error),
        }
    }
    Ok(false)
}

/// Returns the backups on these nodes, the newest first. One that is dated in the future counts as the oldest.
async fn existing_backups<'a>(run: &Run, nodes: &'a [Name]) -> Vec<(&'a Name, BackupFile)> {
    let mut found = Vec::new();
    for node in nodes {
        match backups_on(run, node).await {
            Ok(files) => found.extend(files.into_iter().map(|file| (node, file))),
            Err(error) => warn_of_no_backup(run, node, &error),
        }
    }
    let now = Timestamp::now();
    found.sort_by_key(|(_, file)| std::cmp::Reverse((file.taken_at <= now, file.taken_at)));
    found
}

/// Returns backups made from these members' files, the highest revision first.
async fn salvage<'a>(run: &Run, members: &'a [Name]) -> Vec<(&'a Name, BackupFile)> {
    let mut found = Vec::new();
    for node in members {
        run.ui.event(Event::Waiting { target: run.cluster().name().as_str(), reason: &format!("salvaging {node}") });
        match run.links.ask(node, &call::salvage_backup()).await {
            Ok(made) => found.push((node, made.file)),
            Err(error) => warn_of_no_backup(run, node, &error),
        }
    }
    found.sort_by_key(|(_, file)| std::cmp::Reverse(file.salvaged_revision()));
    found
}

/// Saves the first of these backups that can be downloaded, and returns whether there was one. A run on a node has
/// no user's machine to save it on, so it leaves the backup where it is.
async fn save_first(run: &Run, cluster: ClusterId, copies: &[(&Name, BackupFile)]) -> Result<bool> {
    if !run.caller.is_command_line() {
        return Ok(!copies.is_empty());
    }
    let mut failed = Vec::new();
    for (node, file) in copies {
        // Skip a node that has failed once, since each try of a node that does not answer would wait for a timeout.
        if failed.contains(node) {
            continue;
        }
        match save_locally(run, cluster, node, file).await {
            Ok(_) => return Ok(true),
            Err(error) if error.is::<CannotWrite>() => return Err(unsaved(&error)),
            Err(error) => warn_of_no_backup(run, node, &error),
        }
        failed.push(node);
    }
    Ok(false)
}

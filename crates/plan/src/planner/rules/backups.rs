//! The steps that take backups, and the steps that preserve backups when their nodes are removed.

use jiff::Timestamp;
use kubestead_spec::Name;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::node::Component;

use crate::planner::omission::Omission;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{BackupReason, BackupSources, Observed, Operation, Step};

/// Returns the nodes that can supply a backup now, except those for which `is_gone` is true.
fn available(observed: &Observed, is_gone: impl Fn(&Name) -> bool) -> BackupSources {
    let mut sources = BackupSources::default();
    for (name, report) in observed.reports().filter(|(name, _)| !is_gone(name) && !observed.is_revoked(name)) {
        if report.upkeep.last_backup.is_some() {
            sources.holders.push(name.clone());
        }
        // A member that has never been healthy holds none of the user's data, or has yet to catch up.
        let is_member = observed.spec(name).is_some_and(|spec| spec.backup.is_some()) && report.proven;
        if is_member && report.has_etcd_data && report.upkeep.damage.is_none() {
            sources.salvageable.push(name.clone());
            if report.runs(Component::Etcd) {
                sources.healthy.push(name.clone());
            }
        }
    }
    sources
}

/// Returns the step that saves a backup to the state folder, or `None` if no node can supply one.
fn save(cluster: &Cluster, reason: BackupReason, sources: BackupSources) -> Option<Step> {
    let explanation = if !sources.healthy.is_empty() {
        "a fresh one goes to your state folder"
    } else if !sources.salvageable.is_empty() {
        "no member is healthy, so what can be salvaged goes to your state folder"
    } else if !sources.holders.is_empty() {
        "the newest one goes to your state folder"
    } else {
        return None;
    };
    Some(Step::new(Operation::SaveBackup { cluster: cluster.name().clone(), reason, sources }, explanation))
}

pub fn save_before_destroy(cluster: &Cluster, observed: &Observed, forgotten: &[Name]) -> Option<Step> {
    save(cluster, BackupReason::BeforeDestroy, available(observed, |name| forgotten.contains(name)))
}

pub fn save_before_restore(wanted: &Wanted<'_>, picture: &Picture<'_>) -> Option<Step> {
    let mut sources = available(picture.observed, |name| picture.is_retired(name));
    // A restore that was killed has already replaced some data, and saved the earlier data before it did so.
    if picture.observed.reports().any(|(_, report)| report.restore.is_some()) {
        sources.healthy.clear();
        sources.salvageable.clear();
    }
    save(wanted.cluster, BackupReason::BeforeRestore, sources)
}

/// Returns the members that stay and keep backups. A node that this plan creates is assumed to keep them.
fn staying_members(picture: &Picture<'_>, leaving: &[Name]) -> Vec<Name> {
    let stays = |name: &&Name| picture.is_live_voter(name) && picture.is_configured(name) && !leaving.contains(name);
    let keeps_backups = |name: &&Name| picture.spec(name).is_none_or(|spec| spec.backup.is_some());
    picture.voters().iter().filter(stays).filter(keeps_backups).cloned().collect()
}

/// Returns whether a node is a worker after the steps so far, whatever the file makes of it later.
fn runs_as_worker(picture: &Picture<'_>, name: &Name) -> bool {
    !picture.is_voter(name) && picture.spec(name).is_none_or(|spec| spec.backup.is_none())
}

/// Returns a worker that stays, and so can take the backup copy of a worker that is being removed.
fn staying_worker(wanted: &Wanted<'_>, picture: &Picture<'_>, leaving: &[Name]) -> Option<Name> {
    let workers = wanted.cluster.nodes().into_iter().filter(|node| !node.is_control_plane());
    workers.map(|node| node.name).find(|name| {
        !leaving.contains(name)
            && picture.is_configured(name)
            && runs_as_worker(picture, name)
            && (picture.is_fresh(name) || !picture.observed.is_revoked(name))
    })
}

/// Plans a backup on the first member that stays, unless the plan already has a backup for this reason.
pub fn back_up_once(picture: &Picture<'_>, reason: BackupReason, leaving: &[Name]) -> Segment {
    let mut segment = Segment::default();
    if picture.backups.taken_for.contains(&reason) {
        return segment;
    }
    match staying_members(picture, leaving).into_iter().next() {
        Some(node) => {
            segment.stage([Step::new(Operation::BackUp { node, reason, upload: true }, format!("as {reason}"))]);
        }
        None => segment.note(Omission::Backup(reason)),
    }
    segment
}

/// Plans the steps that preserve the backups of nodes that are about to be removed.
///
/// A control-plane node hands all of its backups to another. A worker holds one copy, which the control plane sends to
/// another worker by itself, so a worker needs a step only if no remaining node has a backup at least as new.
pub fn hand_on(wanted: &Wanted<'_>, picture: &Picture<'_>, leaving: &[Name]) -> Segment {
    let mut holders = picture.backups.holders.clone();
    let going: Vec<(Name, Timestamp)> = leaving.iter().filter_map(|name| holders.remove_entry(name)).collect();
    let mut newest_kept = holders.into_values().max();
    let members = staying_members(picture, leaving);
    let mut segment = Segment::default();
    let mut stranded = Vec::new();
    for (name, taken_at) in going {
        let is_worker = runs_as_worker(picture, &name);
        if is_worker && newest_kept >= Some(taken_at) {
            continue;
        }
        let worker = if is_worker { staying_worker(wanted, picture, leaving) } else { None };
        let Some(recipient) = worker.or(members.first().cloned()) else {
            stranded.push(name);
            continue;
        };
        let reason = format!("its backups go to {recipient}");
        segment.stage([Step::new(Operation::HandOnBackups { node: name, recipient }, reason)]);
        newest_kept = newest_kept.max(Some(taken_at));
    }
    // The backups on an unreachable control-plane node are unknown, and may be the last ones.
    let is_silent_member = |name: &Name| !picture.is_reachable(name) && picture.is_control_plane(name);
    let may_lose_last = newest_kept.is_none() && leaving.iter().any(is_silent_member);
    if !stranded.is_empty() || (may_lose_last && !picture.backups.is_one_saved) {
        let sources = BackupSources { healthy: members, salvageable: Vec::new(), holders: stranded };
        segment.stage(save_before_removal(wanted, sources));
    }
    segment
}

fn save_before_removal(wanted: &Wanted<'_>, sources: BackupSources) -> Option<Step> {
    let mut step = save(wanted.cluster, BackupReason::BeforeRemoval, sources)?;
    // A run on one of the nodes has no state folder of the user's.
    if wanted.orders.last.is_some() {
        step.reason = "a fresh one stays on the control plane".into();
    }
    Some(step)
}

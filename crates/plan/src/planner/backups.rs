//! The steps that take backups, and the steps that preserve backups when their nodes are removed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kubestead_spec::Name;

use kubestead_spec::cluster::Cluster;
use kubestead_spec::node::Component;

use super::draft::Draft;
use crate::{Action, BackupReason, BackupSources, Observed, Operation, Step};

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

pub(super) fn save_before_destroy(cluster: &Cluster, observed: &Observed, forgotten: &[Name]) -> Option<Step> {
    save(cluster, BackupReason::BeforeDestroy, available(observed, |name| forgotten.contains(name)))
}

impl Draft<'_> {
    /// Returns the members that stay and keep backups. A node that this plan creates has no observed spec, and is
    /// assumed to keep them.
    fn keepers(&self, leaving: &[Name]) -> Vec<Name> {
        let stays = |name: &&Name| self.is_voting(name) && self.is_configured(name) && !leaving.contains(name);
        let keeps = |name: &&Name| self.spec(name).is_none_or(|spec| spec.backup.is_some());
        self.voters.iter().filter(stays).filter(keeps).cloned().collect()
    }

    /// Returns whether a node is a worker after the steps so far, whatever the file makes of it later.
    fn runs_as_worker(&self, name: &Name) -> bool {
        !self.voters.contains(name) && self.spec(name).is_none_or(|spec| spec.backup.is_none())
    }

    /// Plans a backup on the first member that stays, unless the plan already has a backup for this reason.
    pub fn back_up_once(&mut self, reason: BackupReason, leaving: &[Name]) {
        let is_for_it = |step: &Step| matches!(step.operation, Operation::BackUp { reason: own, .. } if own == reason);
        if self.plan.steps().any(is_for_it) {
            return;
        }
        match self.keepers(leaving).into_iter().next() {
            Some(node) => {
                self.plan.stage([Step::new(Operation::BackUp { node, reason, upload: true }, format!("as {reason}"))])
            }
None => self.plan.notes.push(format!(
                "warning: no backup is taken as {reason}, since no node that stays can take one; `kubestead backup create --to FILE` keeps one here"
            )),
        }
    }

    pub fn save_before_restore(&mut self) {
        let mut sources = available(self.observed, |name| self.retired.contains(name));
        // A restore that was killed has already replaced some data, and saved the earlier data before it did so.
        if self.observed.reports().any(|(_, report)| report.restore.is_some()) {
            sources.healthy.clear();
            sources.salvageable.clear();
        }
        self.plan.stage(save(&self.desired.cluster, BackupReason::BeforeRestore, sources));
    }

    /// Returns the nodes that hold backups after the steps so far, each with the time of its newest.
    fn holders(&self) -> BTreeMap<Name, Timestamp> {
        let mut holders = BTreeMap::new();
        for (name, report) in self.observed.reports().filter(|(name, _)| !self.observed.is_revoked(name)) {
            holders.extend(report.upkeep.last_backup.as_ref().map(|file| (name.clone(), file.taken_at)));
        }
        for step in self.plan.steps() {
            match &step.operation {
                Operation::BackUp { node, .. } => {
                    holders.insert(node.clone(), Timestamp::MAX);
                }
                Operation::HandOnBackups { node, recipient } => {
                    if let Some(newest) = holders.get(node).max(holders.get(recipient)).copied() {
                        holders.insert(recipient.clone(), newest);
                    }
                }
                Operation::DeleteMachine { node, .. } | Operation::WipeHost(node) | Operation::RemoveNode(node) => {
                    holders.remove(node);
                }
                _ => {}
            }
        }
        holders
    }

    /// Returns a worker that stays, and so can take the backup copy of a worker that is being removed.
    fn spare_worker(&self, leaving: &[Name]) -> Option<Name> {
        let workers = self.desired.cluster.nodes().into_iter().filter(|node| !node.is_control_plane());
        workers.map(|node| node.name).find(|name| {
            !leaving.contains(name)
                && self.is_configured(name)
                && self.runs_as_worker(name)
                && (self.fresh.contains(name) || !self.observed.is_revoked(name))
        })
    }

    /// Plans the steps that preserve the backups of nodes that are about to be removed.
    ///
    /// A control-plane node hands all of its backups to another. A worker holds one copy, which the control plane sends
    /// to another worker by itself, so a worker needs a step only if no remaining node has a backup at least as new.
    pub fn hand_on_backups(&mut self, leaving: &[Name]) {
        let mut holders = self.holders();
        let going: Vec<(Name, Timestamp)> = leaving.iter().filter_map(|name| holders.remove_entry(name)).collect();
        let mut newest_kept = holders.into_values().max();
        let keepers = self.keepers(leaving);
        let mut stranded = Vec::new();
        for (name, taken_at) in going {
            let is_worker = self.runs_as_worker(&name);
            if is_worker && newest_kept >= Some(taken_at) {
                continue;
            }
            let worker = if is_worker { self.spare_worker(leaving) } else { None };
            let Some(recipient) = worker.or(keepers.first().cloned()) else {
                stranded.push(name);
                continue;
            };
            let reason = format!("its backups go to {recipient}");
            self.plan.stage([Step::new(Operation::HandOnBackups { node: name, recipient }, reason)]);
            newest_kept = newest_kept.max(Some(taken_at));
        }
        // The backups on an unreachable control-plane node are unknown, and may be the last ones.
        let is_silent_member = |name: &Name| {
            self.why_unreachable(name).is_some()
                && self.roster.members.get(name).is_some_and(|member| member.is_control_plane())
        };
        let may_lose_last = newest_kept.is_none() && leaving.iter().any(is_silent_member);
        if !stranded.is_empty() || (may_lose_last && !self.plan.has(Action::SaveBackup)) {
            let sources = BackupSources { healthy: keepers, salvageable: Vec::new(), holders: stranded };
            let mut step = save(&self.desired.cluster, BackupReason::BeforeRemoval, sources);
            if let Some(step) = step.as_mut().filter(|_| self.desired.orders.last.is_some()) {
                step.reason = "a fresh one stays on the control plane".into();
            }
            self.plan.stage(step);
        }
    }
}

//! What each step does to the picture of the cluster.

use jiff::Timestamp;
use kubestead_spec::Name;

use super::Picture;
use crate::planner::segment::{Decision, Entry, Segment};
use crate::{Binaries, Operation, Setting, Step};

impl Picture<'_> {
    /// Returns the picture as it is after a segment.
    pub fn after(&self, segment: &Segment) -> Self {
        let mut picture = self.clone();
        picture.advance(segment);
        picture
    }

    /// Moves the picture past a segment.
    pub fn advance(&mut self, segment: &Segment) {
        for entry in segment.entries() {
            match entry {
                Entry::Stage(steps) => {
                    for step in steps {
                        self.apply(step);
                    }
                }
                Entry::Decision(Decision::GiveUp(node)) => self.retire(node),
                Entry::Decision(Decision::AwaitBeforeDisruption(node)) => {
                    self.unproven.insert(node.clone());
                }
            }
        }
    }

    /// Records what a step changes, as far as any rule depends on it.
    pub fn apply(&mut self, step: &Step) {
        match &step.operation {
            Operation::InstallAgent(node) if self.report(node).is_none() => {
                self.fresh.insert(node.clone());
            }
            Operation::UpdateRoster(_) => self.is_roster_sent = true,
            Operation::UpdateVolume(node) => {
                let cloud_state = self.observed.cloud_state.as_ref();
                self.has_new_volume |= cloud_state.is_some_and(|cloud_state| !cloud_state.volumes.contains_key(node));
            }
            Operation::DeleteMachine { node, .. } | Operation::WipeHost(node) | Operation::RemoveNode(node) => {
                self.backups.holders.remove(node);
                self.retire(node);
            }

            Operation::ConfigureNode { node, .. } if !self.is_configured(node) => {
                self.started.insert(node.clone());
                if let Some(planned) = step.planned_spec().filter(|planned| planned.is_interim) {
                    self.specs.insert(node.clone(), planned.spec.clone());
                }
            }
            Operation::ConfigureNode { node, binaries }
            | Operation::ReconfigureNode { node, binaries }
            | Operation::MoveNode { node, binaries } => self.take_next_generation(node, *binaries, step),
            Operation::AwaitNode(node) | Operation::ProveNode(node) => {
                self.unproven.remove(node);
            }

            Operation::PromoteMember(node) => {
                self.voters.insert(node.clone());
                self.promoted.insert(node.clone());
                self.changed_members.insert(node.clone());
            }
            Operation::RemoveMember(node) => {
                self.voters.remove(node);
                self.changed_members.insert(node.clone());
            }

            Operation::BackUp { node, reason, .. } => {
                // A backup that the plan takes is newer than any that was observed.
                self.backups.holders.insert(node.clone(), Timestamp::MAX);
                self.backups.taken_for.push(*reason);
            }
            Operation::HandOnBackups { node, recipient } => {
                let holders = &mut self.backups.holders;
                if let Some(newest) = holders.get(node).max(holders.get(recipient)).copied() {
                    holders.insert(recipient.clone(), newest);
                }
            }
            Operation::SaveBackup { .. } => self.backups.is_one_saved = true,

            // No rule that is planned later depends on the other steps.
            _ => {}
        }
    }

    fn take_next_generation(&mut self, node: &Name, binaries: Binaries, step: &Step) {
        if let Some(planned) = step.planned_spec() {
            self.specs.insert(node.clone(), planned.spec.clone());
        }
        let has_new_binaries = step.changes.iter().any(|change| matches!(change.setting, Setting::Binary(_)));
        if has_new_binaries && !self.is_started(node) {
            self.new_binaries.entry(node.clone()).or_default().push(binaries);
        }
    }

    fn retire(&mut self, node: &Name) {
        self.specs.remove(node);
        self.started.remove(node);
        self.fresh.remove(node);
        self.unproven.remove(node);
        self.retired.insert(node.clone());
    }
}

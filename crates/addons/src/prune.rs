//! Deleting the objects that have left an add-on. An object is deleted only if the add-on's record lists it and it
//! still has the cluster's ID.

use std::cmp::Reverse;
use std::time::Duration;

use anyhow::{Result, ensure};
use kubestead_spec::Name;
use kubestead_sys::process;
use tokio::time::Instant;

use crate::api::Found;
use crate::chart::SLACK;
use crate::helm::Helm;
use crate::shield::{self, Kept};
use crate::survey::{FormerRelease, Survey};
use crate::{Api, Record, State, Wanted};

/// How long to wait for finalizers before the controller that runs them may be deleted too.
const FINALIZING: Duration = Duration::from_secs(30);

/// One step of a plan that deletes what has left an add-on.
pub struct Pruning<'a> {
    pub api: &'a Api,
    pub name: &'a Name,
    pub wanted: &'a Wanted,
    /// The titles of the objects and releases that the plan has shown as being deleted. Nothing else is deleted.
    pub titles: &'a [String],
    /// Whether the plan has said that deleting them deletes data.
    pub may_destroy: bool,
}

impl Pruning<'_> {
    fn is_planned(&self, id: &impl ToString) -> bool {
        self.titles.contains(&id.to_string())
    }

    /// Fails if the deletion puts data at risk and the plan did not say so. A claim or a finalizer may have appeared
    /// while the user was reading the plan.
    fn require_consent(&self, survey: &Survey) -> Result<()> {
        if self.may_destroy || self.titles.is_empty() {
            return Ok(());
        }
        let is_precious = |found: &Found| survey.is_guarded(found) || survey.assessment.companions.contains(found.id());
        let risks_data = if survey.is_whole() {
            survey.left.iter().any(|found| survey.is_guarded(found)) || !survey.risks().is_empty()
        } else {
            survey.left.iter().any(|found| is_precious(found) && self.is_planned(found.id()))
        };
        ensure!(!risks_data, "it has gained data since the plan was made, so it stays; run `kubestead plan` again");
        Ok(())
    }

    /// Adds data to the inventory and annotates it as ours, if only a release or a StatefulSet links it to the add-on.
    /// This must happen before that release or StatefulSet is deleted.
    async fn take_over_data(&self, survey: &Survey, record: &mut Record) -> Result<()> {
        let unstamped = survey.left.iter().chain(&survey.held).filter(|found| !self.api.owns(&found.live));
        let kept: Vec<Kept> = unstamped.map(|found| Kept { found: found.clone(), is_own: true }).collect();
        // A claim that already has the cluster's ID may have come from another add-on, so it is listed here too.
        let unlisted = survey.assessment.made.iter().map(|claim| claim.id().clone());
        record.inventory.extend(unlisted);
        shield::raise(self.api, self.name, record, &kept).await
    }

    /// Deletes objects of one rank, and gives their finalizers time.
    async fn delete(&self, objects: &[&Found], record: &mut Record) -> Result<()> {
        for object in objects {
            // The object is read again: since the survey it may have been annotated, or deleted by a finalizer or a
            // hook.
            let now = self.api.live(object.id()).await?;
            if let Some(now) = now.filter(|now| now.live.metadata.uid == object.live.metadata.uid) {
                self.api.delete(&now).await?;
            }
            record.release_object(object.id());
        }
        let deadline = Instant::now() + FINALIZING;
        // Only custom objects have finalizers that depend on the objects that are deleted next.
        for object in objects.iter().filter(|object| object.id().is_custom()) {
            self.api.await_gone(&object.place, deadline).await?;
        }
        Ok(())
    }

    /// Returns the objects of a release that Helm must not delete: those that belong to others, and those that we keep
    /// or delete ourselves.
    fn spared(&self, survey: &Survey, former: &FormerRelease) -> Vec<Kept> {
        let mut spared = Vec::new();
        for found in &former.objects {
            let is_own = former.release.id.has_made(&found.live);
            let is_held = survey.held.iter().any(|held| held.id() == found.id());
            // Helm runs the delete hooks first, and then deletes the custom objects together with their controller.
            let goes_by_helm = found.id().is_custom() && self.is_planned(found.id());
            if !is_own
                || self.wanted.holder(found.id()).is_some()
                || is_held
                || (survey.is_guarded(found) && !goes_by_helm)
            {
                spared.push(Kept { found: found.clone(), is_own });
            }
        }
        spared
    }

    async fn uninstall(
        &self,
        helm: &Helm,
        former: &mut FormerRelease,
        spared: &[Kept],
        record: &mut Record,
    ) -> Result<()> {
        let release = &mut former.release;
        // If the release returns to the file before the uninstall ends, Helm must run again to restore its full
        // manifest.
        record.release.take_if(|(current, _)| *current == release.id);
        record.busy = true;
        shield::raise(self.api, self.name, record, spared).await?;
        let all = release.objects(true)?;
        let mut going = Vec::new();
        for object in all.iter().filter(|object| !spared.iter().any(|kept| kept.is(&object.id))) {
            // Helm gives up on a manifest with a kind that is no longer served.
            if self.api.place(&object.id, object.version()).await?.is_some() {
                going.push(object.clone());
            }
        }
        if going.len() < all.len() {
            release.reduce_to(self.api, &going).await?;
        }
        let command = helm.command(&["uninstall", &release.id.name, "--namespace", &release.id.namespace]);
        Helm::finish(command, &[], process::QUICK + SLACK).await?;
        record.releases.remove(&release.id);
        record.busy = false;
        Ok(())
    }

    /// Deletes those of the planned objects that are still left over. If the add-on has left the file, its record is
    /// deleted once it lists nothing.
    pub async fn run(&self, helm: impl AsyncFn() -> Result<Helm>) -> Result<()> {
        let api = self.api;
        let name = self.name;
        let Some(mut record) = api.record(name).await? else { return Ok(()) };
        let mut survey = Survey::take(api, name, &record, self.wanted).await?;
        self.require_consent(&survey)?;
        if survey.has_left_the_file {
            // The record is emptied first, so that no agent recreates what a killed run has deleted.
            record.set_objects(&[])?;
            record
                .set(State::Removed, "it has left the file; `kubestead plan` says what stays, and how to delete that");
            api.save(name, &record).await?;
        }
        if !self.titles.is_empty() {
            self.take_over_data(&survey, &mut record).await?;
        }
        let mut releases = std::mem::take(&mut survey.releases);
        releases.retain(|former| self.is_planned(&former.release.id));
        let mut going: Vec<&Found> = survey.left.iter().filter(|found| self.is_planned(found.id())).collect();
        going.sort_by_key(|found| Reverse(found.id().rank()));
        // Custom objects are deleted first, since a release may contain the controller that runs their finalizers. The
        // exception is a release with a delete hook, which expects to find the objects.
        if !releases.is_empty() && releases.iter().all(|former| former.release.delete_hooks().is_empty()) {
            let custom: Vec<&Found> = going.extract_if(.., |found| found.id().is_custom()).collect();
            self.delete(&custom, &mut record).await?;
        }
        for former in &mut releases {
            let spared = self.spared(&survey, former);
            self.uninstall(&helm().await?, former, &spared, &mut record).await?;
        }
        for rank in going.chunk_by(|one, other| one.id().rank() == other.id().rank()) {
            self.delete(rank, &mut record).await?;
        }

        // A second survey finds what was deleted or has moved to another add-on, under the ID that the record has for
        // it. Those entries leave the record.
        let after = Survey::take(api, name, &record, self.wanted).await?;
        for (id, _) in &after.forgotten {
            record.release_object(id);
        }
        record.releases.retain(|id| !after.forgotten_releases.contains(id));
        if survey.has_left_the_file && record.inventory.is_empty() && record.releases.is_empty() {
            api.forget(name).await
        } else {
            api.save(name, &record).await
        }
    }
}

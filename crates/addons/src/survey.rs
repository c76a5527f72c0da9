//! Finding the objects that have left an add-on, and the data that could be lost with them. A survey changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use kubestead_plan::addons::{AddonComparison, Leftover};
use kubestead_spec::Name;

use crate::api::Found;
use crate::data::{Assessment, Storage};
use crate::wanted::contains;
use crate::{Api, Id, Record, Release, ReleaseId, State, Wanted, shield};

/// A release of ours that the file no longer has.
pub(crate) struct FormerRelease {
    pub release: Release,
    /// The objects of the release's manifest that exist, whoever owns them now.
    pub objects: Vec<Found>,
}

/// The result of comparing one add-on's record with everything that the cluster file has.
#[derive(Default)]
pub struct Survey {
    pub(crate) has_left_the_file: bool,
    pub(crate) releases: Vec<FormerRelease>,
    /// The releases in the record that are gone already, or are not ours.
    pub(crate) forgotten_releases: Vec<ReleaseId>,
    /// The entries of the inventory that are not ours to delete, each with the reason.
    pub(crate) forgotten: Vec<(Id, String)>,
    /// The objects that we delete ourselves. Helm deletes the other objects of a release.
    pub(crate) left: Vec<Found>,
    /// The objects that have left, and that the file still needs.
    pub(crate) held: Vec<Found>,
    pub(crate) assessment: Assessment,
    /// The names of the releases' charts.
    charts: BTreeSet<String>,
    /// Every object that has left the add-on, whether we or Helm would delete it.
    leaving: BTreeSet<Id>,
    hooks: Vec<String>,
    /// Whether an earlier run has seen the add-on leave the file.
    was_removed: bool,
}

/// What an add-on in the file is about to bring for the first time.
#[derive(Default)]
pub struct Arrival {
    /// The name of the add-on's chart, if the add-on is a chart.
    pub chart: Option<String>,
    pub objects: Vec<Id>,
}

impl Survey {
    pub async fn take(api: &Api, name: &Name, record: &Record, wanted: &Wanted) -> Result<Self> {
        if let Some(reason) = &wanted.unknown
            && (!record.inventory.is_empty() || !record.releases.is_subset(&wanted.releases))
        {
            bail!("{reason}");
        }
        let mut survey = Self {
            has_left_the_file: !wanted.has_addon(name),
            was_removed: record.state == State::Removed,
            ..Self::default()
        };
        let mut released = Vec::new();
        for id in record.releases.difference(&wanted.releases) {
            let Some(release) = Release::read(api, id).await?.filter(|release| release.is_ours) else {
                survey.forgotten_releases.push(id.clone());
                continue;
            };
            let objects = shield::live_objects(api, &release).await?;
            let has_left = |found: &&Found| {
                id.has_made(&found.live) && !found.live.metadata.is_terminating() && wanted.holder(found.id()).is_none()
            };
            released.extend(objects.iter().filter(has_left).cloned());
            survey.charts.insert(release.chart().into());
            survey.hooks.extend(release.delete_hooks());
            survey.releases.push(FormerRelease { release, objects });
        }
        let mut listed = Vec::new();
        for id in record.inventory.iter().filter(|id| wanted.holder(id) != Some(name)) {
            let Some(found) = api.live(id).await?.filter(|found| !found.live.metadata.is_terminating()) else {
                survey.forgotten.push((id.clone(), "gone already".into()));
                continue;
            };
            match wanted.holder(found.id()) {
                Some(holder) if holder == name => {}
                Some(holder) => survey.forgotten.push((id.clone(), format!("kept, for the add-on {holder}"))),
                // A run may have been killed after it listed an object, but before it annotated the object as ours.
                None if released.iter().any(|own| own.id() == found.id()) => listed.push(found),
                None if api.owns(&found.live) => listed.push(found),
                None => survey.forgotten.push((id.clone(), "kept, since it is not ours".into())),
            }
        }
        if !listed.is_empty() || !released.is_empty() {
            survey.sort(listed, released, &Storage::read(api).await?, wanted);
        }
        Ok(survey)
    }

    /// Assesses the objects that have left, and sorts them into `held` and `left`. `listed` has those from the
    /// inventory, and `released` those of former releases.
    fn sort(&mut self, listed: Vec<Found>, released: Vec<Found>, storage: &Storage, wanted: &Wanted) {
        let in_inventory: BTreeSet<Id> = listed.iter().map(|found| found.id().clone()).collect();
        let mut leaving = listed;
        leaving.extend(released.into_iter().filter(|found| !in_inventory.contains(found.id())));
        self.assessment =
            storage.assess(&leaving, |claim| wanted.holder(claim).is_some(), |claim| wanted.mounts(claim));
        leaving.extend(self.assessment.made.iter().cloned());
        // A claim that a leaving StatefulSet has made is ours, even if a run was killed before it annotated the claim.
        self.forgotten.retain(|(id, _)| leaving.iter().all(|found| found.id() != id));
        for found in leaving {
            self.leaving.insert(found.id().clone());
            if wanted.needs(&found) {
                self.held.push(found);
            } else if in_inventory.contains(found.id()) || self.is_guarded(&found) {
                self.left.push(found);
            }
        }
        // A plan shows only the first lines of a long step, so data comes first.
        self.left.sort_by_key(|found| !self.assessment.guarded.contains(found.id()));
    }

    pub(crate) fn is_guarded(&self, found: &Found) -> bool {
        self.assessment.guarded.contains(found.id())
    }

    /// Returns whether a whole add-on or release has left, in which case its objects are kept or deleted together.
    pub(crate) fn is_whole(&self) -> bool {
        self.has_left_the_file || !self.releases.is_empty()
    }

    /// Returns the reasons to ask the user before deleting, apart from the objects that the user can delete by name.
    pub(crate) fn risks(&self) -> Vec<String> {
        let hooks = self.hooks.iter().map(|hook| format!("the delete hook {hook}"));
        let borrowed = self.assessment.borrowed.iter().map(|claim| format!("pods that use {claim}"));
        let shared = self.held.iter().map(Found::id).filter(|id| !id.is_container());
        hooks.chain(borrowed).chain(shared.map(|id| format!("{id}, which the file still uses"))).collect()
    }

    /// Returns whether a new add-on seems to replace this one, and would start empty while this one's data stays
    /// behind.
    pub fn is_replaced_by(&self, arrival: &Arrival) -> bool {
        if self.assessment.data().next().is_none() {
            return false;
        }
        if arrival.chart.as_ref().is_some_and(|chart| self.charts.contains(chart)) {
            return true;
        }
        // Manifests are known only by their objects, so the same names in another namespace count as the same add-on.
        let has_moved = |old: &Id| {
            let stores = old.is_stateful_set() || self.assessment.data().any(|id| id == old);
            stores
                && arrival.objects.iter().any(|new| new.namespace != old.namespace && new.unscoped() == old.unscoped())
        };
        !self.was_removed && self.leaving.iter().any(has_moved)
    }

    /// Returns whether deleting this add-on's namespaces and CRDs would delete an object that has left `other`.
    fn encloses(&self, other: &Self) -> bool {
        let mut containers = self.left.iter().filter(|found| found.id().is_container());
        containers.any(|container| other.leaving.iter().any(|id| contains(container, id)))
    }

    /// Summarises the survey for the planner. `all` has the surveys of all add-ons.
    pub fn comparison(&self, name: &Name, record: &Record, all: &BTreeMap<&Name, Self>) -> AddonComparison {
        let releases =
            self.releases.iter().map(|former| Leftover { title: former.release.id.to_string(), guarded: false });
        let objects =
            self.left.iter().map(|found| Leftover { title: found.id().to_string(), guarded: self.is_guarded(found) });
        let forgotten_releases =
            self.forgotten_releases.iter().map(|id| (id.to_string(), "gone already, or not ours".into()));
        let forgotten = self.forgotten.iter().map(|(id, why)| (id.to_string(), why.clone()));
        let enclosed = all.iter().filter(|(other, survey)| **other != name && self.encloses(survey));
        let is_empty = record.inventory.is_empty() && record.releases.is_empty();
        AddonComparison {
            leftovers: releases.chain(objects).collect(),
            forgotten: forgotten_releases.chain(forgotten).collect(),
            held: self.held.iter().map(|found| found.id().to_string()).collect(),
            companions: self.assessment.companions.iter().map(Id::to_string).collect(),
            risks: self.risks(),
            has_former_release: !self.releases.is_empty(),
            encloses: enclosed.map(|(other, _)| (*other).clone()).collect(),
            is_leaving: self.has_left_the_file && (!self.was_removed || is_empty),
            depends_on: record.depends_on.clone(),
            ..AddonComparison::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Object;
    use crate::testing::{claim, deployment, found, plain, stateful_set, titles};

    /// Returns the survey of a former release of the chart `postgres`, whose StatefulSet has made a claim.
    fn database(wanted: &[Object]) -> Survey {
        let mut file = Wanted::default();
        file.add_objects(&"other".parse().unwrap(), wanted);
        let storage = Storage { claims: vec![found(&claim("data-db-0", "db"))], sets: Vec::new() };
        let released = [stateful_set("db"), plain("v1", "Secret", "login")].each_ref().map(found);
        let mut survey = Survey { charts: ["postgres".into()].into(), ..Survey::default() };
        survey.sort(Vec::new(), released.into(), &storage, &file);
        survey
    }

    fn of_chart(name: &str) -> Arrival {
        Arrival { chart: Some(name.into()), objects: Vec::new() }
    }

    #[test]
    fn a_releases_claims_are_left_for_us_to_delete() {
        assert_eq!(titles(database(&[]).left.iter().map(Found::id)), ["PersistentVolumeClaim/shop/data-db-0"]);
    }

    #[test]
    fn a_claim_that_the_file_mounts_is_held_and_is_a_reason_to_ask() {
        let survey = database(&[deployment("backup", "data-db-0")]);
        assert!(survey.left.is_empty());
        assert_eq!(survey.risks(), ["PersistentVolumeClaim/shop/data-db-0, which the file still uses"]);
    }

    #[test]
    fn a_new_release_of_the_same_chart_replaces_one_with_data() {
        assert!(database(&[]).is_replaced_by(&of_chart("postgres")));
        assert!(!database(&[]).is_replaced_by(&of_chart("redis")));
        // The claim goes on serving a StatefulSet of the same name.
        assert!(!database(&[stateful_set("db")]).is_replaced_by(&of_chart("postgres")));
    }

    #[test]
    fn the_same_stateful_set_in_another_namespace_replaces_one_with_data() {
        let moved =
            |object: Object| Arrival { chart: None, objects: vec![Id { namespace: "new".into(), ..object.id }] };
        assert!(database(&[]).is_replaced_by(&moved(stateful_set("db"))));
        assert!(!database(&[]).is_replaced_by(&moved(stateful_set("cache"))));
        assert!(!database(&[]).is_replaced_by(&moved(plain("v1", "Secret", "login"))));
    }

    #[test]
    fn a_namespace_encloses_what_has_left_another_add_on() {
        let of_namespace =
            |name: &str| Survey { left: vec![found(&plain("v1", "Namespace", name))], ..Survey::default() };
        assert!(of_namespace("shop").encloses(&database(&[])));
        assert!(!of_namespace("other").encloses(&database(&[])));
    }
}

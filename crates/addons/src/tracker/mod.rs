//! Following add-ons between runs, at a cost that depends on what changes and not on how many objects there are.
//!
//! Watches of metadata give the resource version of every object. An object is read, judged and compared with its
//! manifest again only when that version has changed.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use anyhow::Result;
use kubestead_kubeapi::{ObjectKey, Version, VersionWatches, Versions};
use kubestead_spec::{Digest, Locked, Name};
use serde_json::Value;

use crate::api::Live;
use crate::release::REVISIONS;
use crate::suspect::{Goal, Suspect};
use crate::{Api, Id, Object, Record, digests, health, record};

/// What is remembered of one object. Its manifest is not, since the record holds that in far less memory.
struct Entry {
    id: Id,
    manifest: Digest,
    expires: bool,
    /// Whether the object is a Job that has run and may expire, so that it is not to be made again.
    is_spent: bool,
    /// The version is `None` for an object that does not exist.
    version: Option<Version>,
    /// Whether `version` has been observed, and `suspect` says how the object is at that version.
    is_judged: bool,
    suspect: Option<Suspect>,
}

impl Entry {
    fn new(object: &Object, record: &Record) -> Self {
        let expires = object.expires();
        Self {
            id: object.id.clone(),
            manifest: object.digest(),
            expires,
            is_spent: expires && record.last_started(&object.id) == Some(digests::work(object)),
            version: None,
            is_judged: false,
            suspect: None,
        }
    }

    fn may_have_drifted(&self, seen: &BTreeMap<Id, Value>) -> bool {
        match &self.version {
            _ if !self.is_judged => true,
            Some(version) => seen.get(&self.id).and_then(Value::as_str) != Some(version.resource_version.as_str()),
            None => !self.is_spent,
        }
    }
}

/// An add-on's objects of one kind.
struct Kind {
    api_version: String,
    entries: Vec<Entry>,
}

impl Kind {
    /// Notes the version of each object, and judges those that have changed.
    async fn observe(&mut self, api: &Api, watches: &mut VersionWatches, record: &Record) -> Result<()> {
        let Some(first) = self.entries.first() else { return Ok(()) };
        let Some(collection) = api.collection(&first.id, &self.api_version).await? else {
            for entry in &mut self.entries {
                entry.version = None;
                entry.is_judged = true;
                entry.suspect = Suspect::by_presence(&entry.id, false, None);
            }
            return Ok(());
        };
        // All add-ons of one sort share this watch. Borrowed objects have no label, and need a wider one.
        let labelled = watches.versions(&format!("{}?{}", collection.path(""), record.label_query())).await?;
        let unlabelled: Vec<&Id> = self
            .entries
            .iter()
            .map(|entry| &entry.id)
            .filter(|id| !labelled.contains_key(&collection.key(id)))
            .collect();
        let others = match collection.path_around(&unlabelled) {
            Some(path) => watches.versions(&path).await?,
            None => Versions::default(),
        };
        let goal = Goal::of(record);
        for entry in &mut self.entries {
            let key = collection.key(&entry.id);
            let version = labelled.get(&key).or(others.get(&key));
            if entry.is_judged && entry.version.as_ref() == version {
                continue;
            }
            entry.is_judged = false;
            let place = collection.place(&entry.id);
            entry.suspect = if version.is_some() && goal.reads_status(&entry.id) {
                let live = api.client.get_as::<Live>(&place.path).await?;
                Suspect::of(&place.id, entry.expires, live.as_ref(), goal)
            } else {
                Suspect::by_presence(&place.id, entry.expires, version)
            };
            entry.version = version.cloned();
            entry.is_judged = true;
        }
        Ok(())
    }
}

/// What is known of one add-on from one round to the next.
#[derive(Default)]
pub struct Tracker {
    record: Record,
    /// The objects are `None` until they have been read from the record or the release.
    kinds: Option<Vec<Kind>>,
    /// Whether the record has changed since the objects were read.
    is_outdated: bool,
    /// The versions that Helm's Secrets in the release's namespace had when the objects were read.
    revisions: Vec<(ObjectKey, Version)>,
    /// The resource version at which each object last matched its manifest, for `Manifests::seen`.
    pub seen: Mutex<BTreeMap<Id, Value>>,
}

impl Tracker {
    pub fn record(&self) -> &Record {
        &self.record
    }

    fn set_record(&mut self, record: Record) {
        self.is_outdated |= self.record != record;
        self.record = record;
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.kinds.iter().flatten().flat_map(|kind| &kind.entries)
    }

    /// Replaces the objects. One whose manifest is the same as before need not be compared again.
    fn set_objects(&mut self, objects: Option<&[Object]>) {
        let before: BTreeMap<Id, Digest> = self.entries().map(|entry| (entry.id.clone(), entry.manifest)).collect();
        let kind = |objects: Vec<&Object>| Kind {
            api_version: objects.first().map_or("", |object| object.version()).into(),
            entries: objects.iter().map(|object| Entry::new(object, &self.record)).collect(),
        };
        let kinds = objects.map(|objects| health::by_kind(objects).into_iter().map(kind).collect());
        self.kinds = kinds;
        let same = self.entries().filter(|entry| before.get(&entry.id) == Some(&entry.manifest));
        let same: BTreeSet<&Id> = same.map(|entry| &entry.id).collect();
        self.seen.locked().retain(|id, _| same.contains(id));
    }

    /// Reads the objects again if the record or the release has changed.
    async fn load(&mut self, api: &Api, watches: &mut VersionWatches) -> Result<()> {
        let mut revisions = Vec::new();
        if let Some((release, _)) = &self.record.release {
            let all = watches.versions(REVISIONS).await?;
            let own = all.iter().filter(|((namespace, _), _)| *namespace == release.namespace);
            revisions.extend(own.map(|(key, version)| (key.clone(), version.clone())));
        }
        if self.is_outdated || revisions != self.revisions {
            let objects = health::objects_of(api, &self.record).await?;
            self.set_objects(objects.as_deref());
            self.revisions = revisions;
            self.is_outdated = false;
        }
        Ok(())
    }

    /// Catches up with the add-on's objects, and returns whether they are ready. If a kind cannot be read, the others
    /// are still caught up with.
    pub async fn measure(&mut self, api: &Api, watches: &mut VersionWatches) -> Result<bool> {
        self.load(api, watches).await?;
        let Some(kinds) = &mut self.kinds else { return Ok(false) };
        let mut outcome = Ok(());
        for kind in kinds {
            let observed = kind.observe(api, watches, &self.record).await;
            outcome = outcome.and(observed);
        }
        outcome?;
        let suspects: Vec<&Suspect> = self.entries().filter_map(|entry| entry.suspect.as_ref()).collect();
        Ok(self.record.is_applied() && health::examine(api, suspects).await?.is_none())
    }

    /// Returns the manifests of the objects that have changed since they last matched, as of the last `measure`. A
    /// chart has no manifests here, so it has none of these.
    pub fn changed_objects(&self) -> Result<Vec<Object>> {
        if self.is_outdated || !self.record.has_objects() {
            return self.record.objects();
        }
        let seen = self.seen.locked();
        let changed: BTreeSet<&Id> =
            self.entries().filter(|entry| entry.may_have_drifted(&seen)).map(|entry| &entry.id).collect();
        let mut objects = if changed.is_empty() { Vec::new() } else { self.record.objects()? };
        objects.retain(|object| changed.contains(&object.id));
        Ok(objects)
    }
}

/// The trackers of all add-ons that have a record.
#[derive(Default)]
pub struct Trackers {
    /// The versions that the records had when they were last read.
    versions: Versions,
    pub addons: BTreeMap<Name, Tracker>,
    /// The add-ons whose record cannot be read.
    pub unreadable: Vec<Name>,
}

impl Trackers {
    /// Reads the records again if any of them has changed.
    pub async fn update(&mut self, api: &Api, watches: &mut VersionWatches) -> Result<()> {
        let versions = watches.versions(&record::list_path()).await?;
        if versions == self.versions {
            return Ok(());
        }
        let records = api.records().await?;
        let mut before = std::mem::take(&mut self.addons);
        self.unreadable.clear();
        for (name, record) in records {
            let Ok(record) = record else {
                self.unreadable.push(name);
                continue;
            };
            let mut tracker = before.remove(&name).unwrap_or_default();
            tracker.set_record(record);
            self.addons.insert(name, tracker);
        }
        self.versions = versions;
        Ok(())
    }
}

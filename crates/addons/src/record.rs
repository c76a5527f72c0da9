//! The record that the cluster keeps of each add-on. It is a Secret, since the objects in it may be Secrets.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use base64::prelude::*;
use kubestead_k8s::Secret;
use kubestead_kubeapi::{APPLY, JSON, Method};
use kubestead_plan::addons::Addon;
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::{Digest, Name, check_format};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{ADDON_LABEL, MANAGER};
use crate::limits::{self, TooLarge};
use crate::release::HELM_LABEL;
use crate::{Api, Id, Object, ReleaseId, digests, gunzip, gzip};

const FORMAT: u32 = 2;
const TYPE: &str = "kubestead.dev/addon";
const PREFIX: &str = "addon-";
const MAX_MESSAGE: usize = 2000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// A run has begun to apply the add-on, or the add-on waits for another.
    #[default]
    Pending,
    Failed,
    /// The add-on is applied, but what it waits for has not happened yet.
    Unready,
    Ready,
    /// The add-on has left the cluster file, and its remaining objects have not been deleted.
    Removed,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    format: u32,
    pub state: State,
    /// The reason why the add-on is not ready.
    pub message: String,
    pub depends_on: Vec<Name>,
    pub wait: bool,
    pub adopt: bool,
    /// The hash of the inputs that a run last applied, or tried to apply.
    pub inputs: Option<Digest>,
    /// Every object that the add-on may have made. An object is listed here before it is written.
    pub inventory: BTreeSet<Id>,
    /// Every Helm release that the add-on may have made. A release is listed here before it is installed.
    pub releases: BTreeSet<ReleaseId>,
    /// The add-on's current release, and the revision that `inputs` gave.
    pub release: Option<(ReleaseId, u64)>,
    /// Whether a run has started Helm, and has not seen it end.
    pub busy: bool,
    /// Whether the add-on's release has values from an encrypted file.
    pub has_secret_values: bool,
    /// The hash of the work that was last started for each of the add-on's Jobs, keyed by namespace and name.
    started: BTreeMap<String, Digest>,
    /// The objects that the control plane keeps in place, as gzipped JSON.
    #[serde(skip)]
    packed: Vec<u8>,
}

fn path(name: &Name) -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/secrets/{PREFIX}{name}")
}

/// Returns the path and the query that list all records.
pub(crate) fn list_path() -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/secrets?fieldSelector=type%3D{TYPE}")
}

fn job_key(id: &Id) -> String {
    format!("{}/{}", id.namespace, id.name)
}

impl Record {
    /// Copies from an add-on the settings that are needed between runs.
    pub fn follow(&mut self, addon: &Addon) {
        self.depends_on = addon.depends_on.clone();
        self.wait = addon.wait;
        self.adopt = addon.adopt;
    }

    pub fn follows(&self, addon: &Addon) -> bool {
        (&self.depends_on, self.wait, self.adopt) == (&addon.depends_on, addon.wait, addon.adopt)
    }

    pub fn set(&mut self, state: State, message: &str) {
        self.state = state;
        self.message = message[..message.floor_char_boundary(MAX_MESSAGE)].into();
    }

    /// Returns whether all the objects of the recorded inputs have been applied.
    pub fn is_applied(&self) -> bool {
        matches!(self.state, State::Ready | State::Unready)
    }

    /// Returns the query that selects the objects which add-ons of this one's sort have made. A borrowed object lacks
    /// the label.
    pub(crate) fn label_query(&self) -> String {
        match self.release {
            Some(_) => format!("labelSelector={}%3D{}", HELM_LABEL.0, HELM_LABEL.1),
            None => format!("labelSelector={ADDON_LABEL}"),
        }
    }

    pub fn has_objects(&self) -> bool {
        !self.packed.is_empty()
    }

    pub fn objects(&self) -> Result<Vec<Object>> {
        // serde's own message could quote a secret.
        if self.packed.is_empty() {
            Ok(Vec::new())
        } else {
            serde_json::from_slice(&gunzip(&self.packed)?).ok().context("its record is damaged")
        }
    }

    pub fn set_objects(&mut self, objects: &[Object]) -> Result<()> {
        self.inventory.extend(objects.iter().map(|object| object.id.clone()));
        self.packed = if objects.is_empty() { Vec::new() } else { gzip(&serde_json::to_vec(objects)?)? };
        Ok(())
    }

    /// Returns the hash of the work that a Job was last started with.
    pub(crate) fn last_started(&self, job: &Id) -> Option<Digest> {
        self.started.get(&job_key(job)).copied()
    }

    pub(crate) fn set_started(&mut self, job: &Id, work: Option<Digest>) {
        match work {
            Some(work) => self.started.insert(job_key(job), work),
            None => self.started.remove(&job_key(job)),
        };
    }

    /// Takes an object out of the inventory. A Job that comes back later is a new one, unless it comes back with its
    /// whole add-on, which has stayed in the cluster.
    pub(crate) fn release_object(&mut self, id: &Id) {
        self.inventory.remove(id);
        if id.is_job() && self.state != State::Removed {
            self.set_started(id, None);
        }
    }

    /// Copies what other add-ons have recorded as started for these Jobs, so that a Job does not run again only because
    /// it has moved to this add-on.
    pub fn inherit_jobs<'a>(&mut self, objects: &[Object], others: impl IntoIterator<Item = &'a Self>) {
        for other in others {
            for job in objects.iter().filter(|object| object.id.is_job() && !self.inventory.contains(&object.id)) {
                if let Some(work) = other.last_started(&job.id) {
                    self.started.entry(job_key(&job.id)).or_insert(work);
                }
            }
        }
    }

    /// Serializes the record without its objects. It fails with [`TooLarge`] if both together would not fit in a
    /// Secret.
    fn head(&self) -> Result<Vec<u8>> {
        let head = serde_json::to_vec(&Self { format: FORMAT, packed: Vec::new(), ..self.clone() })?;
        let bytes = head.len() + self.packed.len();
        if bytes >= limits::SECRET_BYTES {
            return Err(TooLarge::Record { bytes }.into());
        }
        Ok(head)
    }

    /// Fails with [`TooLarge`] if this record could not be saved with these objects.
    pub fn require_room_for(&self, objects: &[Object]) -> Result<()> {
        let mut record = self.clone();
        record.set_objects(objects)?;
        record.inputs = Some(digests::of_objects(objects)?);
        for job in objects.iter().filter(|object| object.id.is_job()) {
            record.set_started(&job.id, Some(digests::work(job)));
        }
        record.head().map(drop)
    }

    /// Fills in `started` for a record of format 1. That format has only `spent`, which holds the hash of the whole
    /// manifest of each Job that has a time to live and has been created.
    fn migrate_jobs(&mut self, spent: &BTreeSet<Digest>) {
        if !self.inventory.iter().any(Id::is_job) {
            return;
        }
        for job in self.objects().unwrap_or_default().iter().filter(|object| object.id.is_job()) {
            if self.is_applied() || spent.contains(&job.digest()) {
                self.set_started(&job.id, Some(digests::work(job)));
            }
        }
    }

    fn read(secret: &Secret) -> Result<Self> {
        let part = |key: &str| secret.bytes(key).unwrap_or_default();
        let title = format!("the Secret {NAMESPACE}/{}", secret.metadata.name);
        let damaged = || format!("{title} is damaged; delete it, and delete yourself what has left that add-on");
        let head: Value = serde_json::from_slice(&part("record")).ok().with_context(damaged)?;
        check_format(&title, serde_json::from_value(head["format"].clone()).ok().with_context(damaged)?, FORMAT)?;
        let spent = serde_json::from_value(head["spent"].clone()).unwrap_or_default();
        let mut record = Self { packed: part("objects"), ..serde_json::from_value(head).ok().with_context(damaged)? };
        if record.format == 1 {
            record.migrate_jobs(&spent);
        }
        Ok(record)
    }
}

impl Api {
    /// Returns the records of all add-ons. A record that cannot be read gives an error for its own add-on only.
    pub async fn records(&self) -> Result<BTreeMap<Name, Result<Record>>> {
        let secrets: Vec<Secret> = self.client.list_as(&list_path()).await?;
        let name = |secret: &Secret| secret.metadata.name.strip_prefix(PREFIX)?.parse().ok();
        Ok(secrets.iter().filter_map(|secret| Some((name(secret)?, Record::read(secret)))).collect())
    }

    pub async fn record(&self, name: &Name) -> Result<Option<Record>> {
        self.client.get_as(&path(name)).await?.as_ref().map(Record::read).transpose()
    }

    /// Returns whether an add-on has a record, even one that cannot be read.
    pub async fn has_record(&self, name: &Name) -> Result<bool> {
        Ok(self.client.get(&path(name)).await?.is_some())
    }

    /// Saves an add-on's record. The caller must hold the lease.
    pub async fn save(&self, name: &Name, record: &Record) -> Result<()> {
        let head = record.head()?;
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "type": TYPE,
            "metadata": {"name": format!("{PREFIX}{name}"), "namespace": NAMESPACE},
            "data": {"record": BASE64_STANDARD.encode(head), "objects": BASE64_STANDARD.encode(&record.packed)},
        });
        self.client
            .send(Method::PATCH, &format!("{}?fieldManager={MANAGER}&force=true", path(name)), APPLY, &secret)
            .await
            .map(drop)
    }

    pub(crate) async fn forget(&self, name: &Name) -> Result<()> {
        self.client.write(("DELETE", path(name), JSON, json!({}))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{job, object};

    /// These records were stored by real clusters. `tests/records/README.md` says how they were made.
    const STORED: [&str; 2] = [include_str!("../tests/records/1.json"), include_str!("../tests/records/2.json")];

    #[test]
    fn a_record_of_each_format_knows_which_jobs_have_run() {
        for stored in STORED {
            let record = Record::read(&kubestead_k8s::read(&serde_json::from_str(stored).unwrap())).unwrap();
            let objects = record.objects().unwrap();
            assert_eq!(objects.iter().map(Object::expires).collect::<Vec<_>>(), [true, false]);
            for job in &objects {
                assert_eq!(record.last_started(&job.id), Some(digests::work(job)));
            }
            let saved: Record = serde_json::from_slice(&record.head().unwrap()).unwrap();
            assert_eq!((saved.format, saved.started), (FORMAT, record.started));
        }
    }

    #[test]
    fn a_failed_record_of_format_1_knows_only_the_jobs_that_it_lists() {
        let jobs = [job("made", "true", Some(0)), job("waiting", "true", Some(0))];
        let mut record = Record { state: State::Failed, ..Record::default() };
        record.set_objects(&jobs).unwrap();
        record.migrate_jobs(&[jobs[0].digest()].into());
        assert_eq!(jobs.each_ref().map(|job| record.last_started(&job.id).is_some()), [true, false]);
    }

    #[test]
    fn a_job_that_moves_to_another_add_on_has_run_there_too() {
        let moving = [job("migrate", "true", Some(0))];
        let mut old = Record::default();
        let mut new = Record::default();
        old.set_started(&moving[0].id, Some(digests::work(&moving[0])));
        new.inherit_jobs(&moving, [&old]);
        assert_eq!(new.started, old.started);
    }

    #[test]
    fn objects_that_outgrow_the_record_are_refused_with_the_limit() {
        let settings = |name: &str| {
            let noise: String = (0..9000).map(|at| Digest::of(format!("{name}{at}").as_bytes()).to_string()).collect();
            object(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"a": noise}}))
        };
        let objects = ["a", "b", "c", "d"].map(settings);
        Record::default().require_room_for(&objects[..2]).unwrap();
        let error = Record::default().require_room_for(&objects).unwrap_err();
        assert!(error.is::<TooLarge>() && error.to_string().contains("1024 KiB"), "{error}");
    }
}

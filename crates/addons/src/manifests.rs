//! Comparing and applying a list of objects.
//!
//! An object that an add-on creates is annotated with the cluster's ID and belongs to the add-on, so drift in it is
//! overwritten. An object that existed before is only borrowed: it gets only the fields that nobody else has set to
//! another value, and it is never deleted.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::stream::{self, StreamExt};
use kubestead_k8s::{CustomResourceDefinitionSpec, edit, read_spec};
use kubestead_spec::Locked;
use kubestead_spec::Name;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::api::{ADDON_LABEL, Live, MANAGER, Place, STAMP};
use crate::faults::gather;
use crate::{Api, Effect, Faults, Id, Object, PARALLEL, Record};

/// How long to wait for the API to serve a kind after its CRD has been applied.
const ESTABLISHING: Duration = Duration::from_secs(20);

/// An add-on's objects, and how they are to be applied.
pub struct Manifests<'a> {
    pub api: &'a Api,
    pub name: &'a Name,
    pub objects: &'a [Object],
    pub adopt: bool,
    /// Whether exactly these objects have all been applied before.
    pub is_repeat: bool,
    /// Whether the user has agreed to scale a StatefulSet down although that deletes the claims of the removed pods.
    pub may_lose_claims: bool,
    /// How long to wait for the pods of an old Job to end before the changed Job starts.
    pub timeout: Duration,
    /// The `resourceVersion` at which each object last matched its manifest. While it is the same, no dry run is
    /// needed.
    pub seen: &'a Mutex<BTreeMap<Id, Value>>,
}

impl Manifests<'_> {
    /// Returns the body and the query of the request that applies an object.
    pub(crate) fn request(&self, object: &Object, live: Option<&Live>) -> (Value, String) {
        // No add-on may adopt an object that Kubestead itself manages.
        let is_own =
            live.is_none_or(|live| self.api.owns(live) || (self.adopt && !live.metadata.is_applied_by("kubestead")));
        let mut body = object.body.clone();
        if is_own {
            edit::set_annotation(&mut body, STAMP, self.api.cluster.to_string());
            edit::set_label(&mut body, ADDON_LABEL, self.name.as_str());
        } else {
            // A manifest that was exported from this cluster has the annotation, which a borrowed object must not get.
            edit::remove_annotation(&mut body, STAMP);
        }
        (body, format!("fieldManager={MANAGER}&force={is_own}"))
    }

    /// Returns what a request would change in an existing object.
    pub(crate) async fn edit_effect(
        &self,
        object: &Object,
        place: &Place,
        live: &Live,
        (body, query): &(Value, String),
    ) -> Result<Effect> {
        let version = Value::from(live.metadata.resource_version.as_deref());
        if self.seen.locked().get(&object.id) == Some(&version) {
            return Ok(Effect::default());
        }
        ensure!(!live.metadata.is_terminating(), "it is still being deleted");
        let would_be = self.api.try_patch(place, body, query).await?;
        let effect = Effect::of_edit(&place.id, live.json(), &would_be, object.hidden);
        if effect.changes.is_empty() {
            self.seen.locked().insert(object.id.clone(), version);
        }
        Ok(effect)
    }

    /// Returns the request for an object other than a Job, and what that request would change.
    async fn examine(&self, object: &Object, place: &Place) -> Result<((Value, String), Effect)> {
        let live = self.api.client.get_as::<Live>(&place.path).await?;
        let request = self.request(object, live.as_ref());
        let effect = match &live {
            Some(live) => self.edit_effect(object, place, live, &request).await?,
            None => Effect::of_creation(&place.id),
        };
        Ok((request, effect))
    }

    async fn compare_object(&self, object: &Object, record: &Record) -> Result<Effect> {
        match self.api.place(&object.id, object.version()).await? {
            None => Ok(Effect::of_creation(&object.id)),
            Some(place) if object.id.is_job() => self.compare_job(object, &place, record).await,
            Some(place) => self.examine(object, &place).await.map(|(_, effect)| effect),
        }
    }

    /// Waits for the API to serve an object's kind, if this add-on defines it.
    async fn await_place(&self, object: &Object) -> Result<Place> {
        let defines = |other: &Object| {
            other.id.is_definition() && read_spec::<CustomResourceDefinitionSpec>(&other.body).group == object.id.group
        };
        let started = Instant::now();
        loop {
            match self.api.place(&object.id, object.version()).await? {
                Some(place) => return Ok(place),
                None if self.objects.iter().any(defines) && started.elapsed() < ESTABLISHING => {
                    sleep(Duration::from_millis(100)).await
                }
                None => bail!(
                    "the API has no such kind in {}; list the add-on that brings it in `dependsOn`",
                    object.version()
                ),
            }
        }
    }

    async fn apply_object(&self, object: &Object) -> Result<Effect> {
        let place = self.await_place(object).await?;
        let ((body, query), effect) = self.examine(object, &place).await?;
        if !self.may_lose_claims {
            effect.require_no_loss()?;
        }
        // Changed manifests are applied even if no value differs, since they may take ownership of a field that already
        // has its value. Only a field that we own is removed when it later leaves the manifest.
        if !effect.changes.is_empty() || !self.is_repeat {
            self.api.patch(&place, &body, &query).await?;
        }
        Ok(effect)
    }

    fn in_order(&self) -> Vec<&Object> {
        let mut ordered: Vec<&Object> = self.objects.iter().collect();
        ordered.sort_by_key(|object| object.id.rank());
        ordered
    }

    /// Returns what applying the objects would change, according to the API's own dry run.
    pub async fn compare(&self, record: &Record) -> (Effect, Option<Faults>) {
        let earlier = if self.is_repeat { Vec::new() } else { record.objects().unwrap_or_default() };
        let compare = async |object: &&Object| {
            // The old values may have been encrypted even if the new ones are not, and a diff would show both.
            if earlier.iter().any(|old| old.hidden && old.id == object.id) {
                return self.compare_object(&Object { hidden: true, ..(*object).clone() }, record).await;
            }
            self.compare_object(object, record).await
        };
        let ordered = self.in_order();
        let outcomes: Vec<_> = stream::iter(&ordered).map(compare).buffered(PARALLEL).collect().await;
        gather(ordered.into_iter().zip(outcomes))
    }

    /// Applies the objects, with CRDs and namespaces first. An object that fails does not stop the others. The record
    /// is saved when a Job starts.
    pub async fn apply(&self, record: &mut Record) -> (Effect, Option<Faults>) {
        let mut outcomes = Vec::new();
        for rank in self.in_order().chunk_by(|one, other| one.id.rank() == other.id.rank()) {
            let (jobs, others): (Vec<&Object>, Vec<&Object>) = rank.iter().partition(|object| object.id.is_job());
            let apply = async |object: &&Object| self.apply_object(object).await;
            let applied: Vec<_> = stream::iter(&others).map(apply).buffered(PARALLEL).collect().await;
            outcomes.extend(others.into_iter().zip(applied));
            for job in jobs {
                let applied = async { self.apply_job(job, &self.await_place(job).await?, record).await }.await;
                outcomes.push((job, applied));
            }
        }
        gather(outcomes)
    }
}

//! Requests for single objects: finding an object's path, checking who owns it, and writing it by server-side apply.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use kubestead_k8s::{AnyObject, ApiGroup, ApiResource, ApiResourceList, Whole, edit};
use kubestead_kubeapi::{APPLY, Client, JSON, Method, ObjectKey, refusal};
use kubestead_spec::ClusterId;
use kubestead_spec::Locked;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::Id;
use crate::faults::Immutable;

pub(crate) const MANAGER: &str = "kubestead-addons";
/// The annotation that holds the cluster's ID. It is on every object that an add-on has made or adopted.
pub(crate) const STAMP: &str = "kubestead.dev/cluster";
/// The label that holds the name of the add-on, on each object that has `STAMP` from manifests.
pub(crate) const ADDON_LABEL: &str = "kubestead.dev/addon";

/// An object of any kind as the cluster has it, with its metadata read.
pub(crate) type Live = Whole<AnyObject>;

pub struct Api {
    pub(crate) client: Client,
    pub(crate) cluster: ClusterId,
    /// The cached results of API discovery, keyed by API version and then by kind.
    known: Mutex<BTreeMap<String, BTreeMap<String, Collection>>>,
}

/// Where the API serves the objects of one kind.
#[derive(Clone)]
pub(crate) struct Collection {
    prefix: String,
    plural: String,
    is_namespaced: bool,
}

impl Collection {
    fn new(prefix: String, resource: ApiResource) -> Self {
        Self { prefix, plural: resource.name, is_namespaced: resource.namespaced }
    }

    /// Returns the path that lists the objects in a namespace, or in all namespaces if that is empty.
    pub fn path(&self, namespace: &str) -> String {
        if self.is_namespaced && !namespace.is_empty() {
            format!("{}/namespaces/{namespace}/{}", self.prefix, self.plural)
        } else {
            format!("{}/{}", self.prefix, self.plural)
        }
    }

    /// Returns the path of the smallest single list that has all of these objects, or `None` if there are none.
    pub fn path_around(&self, ids: &[&Id]) -> Option<String> {
        let namespace = &ids.first()?.namespace;
        Some(self.path(if ids.iter().all(|id| id.namespace == *namespace) { namespace.as_str() } else { "" }))
    }

    /// Returns the key that an object has in the lists of this collection.
    pub fn key(&self, id: &Id) -> ObjectKey {
        (if self.is_namespaced { id.namespace.clone() } else { String::new() }, id.name.clone())
    }

    pub fn place(&self, id: &Id) -> Place {
        let id = if self.is_namespaced { id.clone() } else { id.unscoped() };
        Place { path: format!("{}/{}", self.path(&id.namespace), id.name), id }
    }
}

/// The path at which the API serves an object, or would serve it if it existed.
#[derive(Clone)]
pub(crate) struct Place {
    /// The object's ID. Its namespace is empty if the kind is cluster-scoped.
    pub id: Id,
    pub path: String,
}

/// An object as the cluster has it now.
#[derive(Clone)]
pub(crate) struct Found {
    pub place: Place,
    pub live: Live,
}

impl Found {
    pub fn id(&self) -> &Id {
        &self.place.id
    }

    /// Returns whether `other` has an owner reference to this object, so that the cluster deletes the two together.
    pub fn is_owner_of(&self, other: &Self) -> bool {
        other.live.metadata.owner_references.iter().any(|owner| owner.uid == self.live.metadata.uid)
    }
}

impl Place {
    /// Returns a copy of `body` with this place's namespace, or with no namespace if the kind is cluster-scoped.
    fn fit(&self, body: &Value) -> Value {
        let mut body = body.clone();
        edit::set_namespace(&mut body, &self.id.namespace);
        body
    }
}

fn prefix(version: &str) -> String {
    format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" })
}

impl Api {
    pub fn new(client: Client, cluster: ClusterId) -> Self {
        Self { client, cluster, known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, BTreeMap<String, BTreeMap<String, Collection>>> {
        self.known.locked()
    }

    /// Returns the collection of an object's kind in an API version, or `None` if that version does not serve the kind.
    /// A missing kind is never cached, since its CRD may be about to be installed.
    async fn collection_in(&self, id: &Id, version: &str) -> Result<Option<Collection>> {
        let remembered = || self.known().get(version)?.get(&id.kind).cloned();
        if remembered().is_none() {
            let listed: ApiResourceList = self.client.get_as(&prefix(version)).await?.unwrap_or_default();
            let kinds = listed.resources.into_iter().filter(|resource| !resource.name.contains('/'));
            let kinds = kinds.map(|resource| (resource.kind.clone(), Collection::new(prefix(version), resource)));
            self.known().insert(version.into(), kinds.collect());
        }
        Ok(remembered())
    }

    /// Returns the collection of an object's kind in any version of its API group. The result is `None` only if the API
    /// has said that it has no such kind.
    async fn collection_in_group(&self, id: &Id) -> Result<Option<Collection>> {
        let in_group = |version: &str| version.rsplit_once('/').map_or("", |(group, _)| group) == id.group;
        let known = self
            .known()
            .iter()
            .find(|(version, kinds)| in_group(version) && kinds.contains_key(&id.kind))
            .map(|(version, _)| version.clone());
        let versions = match known {
            Some(version) => vec![version],
            None if id.group.is_empty() => vec!["v1".into()],
            None => {
                let group: ApiGroup = self.client.get_as(&format!("/apis/{}", id.group)).await?.unwrap_or_default();
                group.versions.into_iter().map(|version| version.group_version).collect()
            }
        };
        for version in versions {
            if let Some(collection) = self.collection_in(id, &version).await? {
                return Ok(Some(collection));
            }
        }
        Ok(None)
    }

    /// Returns the collection of an object's kind in an API version, or in another if the API no longer has that one.
    pub(crate) async fn collection(&self, id: &Id, version: &str) -> Result<Option<Collection>> {
        match self.collection_in(id, version).await? {
            Some(collection) => Ok(Some(collection)),
            None => self.collection_in_group(id).await,
        }
    }

    /// Returns an object's place in an API version, or `None` if that version does not serve the kind.
    pub(crate) async fn place(&self, id: &Id, version: &str) -> Result<Option<Place>> {
        Ok(self.collection_in(id, version).await?.map(|collection| collection.place(id)))
    }

    /// Returns an object's place in any version of its API group, or `None` if the API has no such kind.
    pub(crate) async fn find(&self, id: &Id) -> Result<Option<Place>> {
        Ok(self.collection_in_group(id).await?.map(|collection| collection.place(id)))
    }

    pub(crate) async fn live(&self, id: &Id) -> Result<Option<Found>> {
        let Some(place) = self.find(id).await? else { return Ok(None) };
        Ok(self.client.get_as(&place.path).await?.map(|live| Found { place, live }))
    }

    /// Lists the objects of a built-in kind in all namespaces.
    pub(crate) async fn all(&self, version: &str, kind: &str, plural: &str) -> Result<Vec<Found>> {
        let group = version.rsplit_once('/').map_or("", |(group, _)| group);
        let found = |mut json: Value| {
            // The API leaves `apiVersion` and `kind` out of the items of a list.
            edit::set_kind(&mut json, version, kind);
            let live = Live::new(json);
            let namespace = live.metadata.namespace.clone();
            let name = live.metadata.name.clone();
            let id = Id { group: group.into(), kind: kind.into(), namespace, name };
            let path = format!("{}/namespaces/{}/{plural}/{}", prefix(version), id.namespace, id.name);
            Found { place: Place { id, path }, live }
        };
        Ok(self.client.list(&format!("{}/{plural}", prefix(version))).await?.into_iter().map(found).collect())
    }

    /// Returns whether an add-on of this cluster has made or adopted an object. The `STAMP` annotation is not enough: a
    /// copy that somebody has made of one of our objects has the annotation, but not our field manager.
    pub(crate) fn owns(&self, live: &Live) -> bool {
        live.metadata.annotation(STAMP) == Some(&self.cluster.to_string()) && live.metadata.is_applied_by(MANAGER)
    }

    /// Sends a server-side apply, and returns the resulting object, which a dry run does not store. `query` names the
    /// field manager.
    pub(crate) async fn patch(&self, place: &Place, body: &Value, query: &str) -> Result<Value> {
        self.client.send(Method::PATCH, &format!("{}?{query}", place.path), APPLY, &place.fit(body)).await
    }

    /// Returns an existing object as a patch would leave it. It changes nothing.
    ///
    /// The API has no error code for an immutable field. So if the patch is invalid, but the object would be valid as a
    /// new one, this function fails with [`Immutable`].
    pub(crate) async fn try_patch(&self, place: &Place, body: &Value, query: &str) -> Result<Value> {
        let error = match self.patch(place, body, &format!("{query}&dryRun=All")).await {
            Err(error) if refusal(&error) == Some(422) => error,
            other => return other,
        };
        self.require_valid(place, body).await?;
        Err(Immutable::new(&place.id, &error).into())
    }

    /// Fails if the API would call this object invalid as a new one. It changes nothing.
    pub(crate) async fn require_valid(&self, place: &Place, body: &Value) -> Result<()> {
        let collection = place.path.rsplit_once('/').map_or("", |(collection, _)| collection);
        let path = format!("{collection}?dryRun=All&fieldValidation=Strict");
        match self.client.send(Method::POST, &path, JSON, &place.fit(body)).await {
            // The API validates an object before it finds that the name is taken (409), or that the existing object has
            // used up the quota (403). So both of these errors mean that the object is valid.
            Err(error) if !matches!(refusal(&error), Some(403 | 409)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Annotates the object that has the UID of `live`, without taking ownership of its other fields.
    pub(crate) async fn annotate(&self, place: &Place, live: &Live, annotations: Value) -> Result<()> {
        let metadata = json!({"name": place.id.name, "uid": live.metadata.uid, "annotations": annotations});
        let body = json!({"apiVersion": live.api_version, "kind": live.kind, "metadata": metadata});
        self.patch(place, &body, &format!("fieldManager={MANAGER}&force=true")).await.map(drop)
    }

    /// Deletes the object that has the UID of `found`, and its dependents. It fails if the object is not ours.
    pub(crate) async fn delete(&self, found: &Found) -> Result<()> {
        ensure!(self.owns(&found.live), "{} is not ours", found.id());
        // Without background propagation, a Job would leave its pods behind.
        self.send_deletion(found, "Background").await
    }

    /// Deletes an object with the given propagation policy. The caller must have checked that the object is ours.
    pub(crate) async fn send_deletion(&self, found: &Found, propagation: &str) -> Result<()> {
        let options = json!({"preconditions": {"uid": found.live.metadata.uid}, "propagationPolicy": propagation});
        let deleted = self.client.write(("DELETE", found.place.path.clone(), JSON, options)).await;
        deleted.map_err(|error| anyhow!("cannot delete {}: {}", found.id(), error.root_cause()))
    }

    /// Waits for an object to disappear, and returns whether it did so by the deadline.
    pub(crate) async fn await_gone(&self, place: &Place, deadline: Instant) -> Result<bool> {
        while self.client.get(&place.path).await?.is_some() {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            sleep(Duration::from_millis(200)).await;
        }
        Ok(true)
    }
}

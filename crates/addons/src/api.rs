//! One object at a time: where the API has it, whose it is, and writing it by server-side apply.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, anyhow, ensure};
use kubestead_kubeapi::{APPLY, Client, JSON, Method};
use kubestead_spec::ClusterId;
use kubestead_spec::Locked;
use serde_json::{Value, json};

use crate::Id;

pub(crate) const MANAGER: &str = "kubestead-addons";
/// The annotation with the cluster's ID, on what an add-on has made or adopted.
pub(crate) const STAMP: &str = "kubestead.dev/cluster";

/// A kind's plural, and whether its objects are in namespaces.
type Resource = (String, bool);

pub struct Api {
    pub(crate) client: Client,
    pub(crate) cluster: ClusterId,
    /// By the version of an API, and then by kind.
    known: Mutex<BTreeMap<String, BTreeMap<String, Resource>>>,
}

/// Where an object is, or would be.
pub(crate) struct Place {
    /// With no namespace where its kind has none.
    pub id: Id,
    pub path: String,
}

fn prefix(version: &str) -> String {
    format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" })
}

pub(crate) fn is_applied_by(live: &Value, manager: &str) -> bool {
    let mut entries = live["metadata"]["managedFields"].as_array().into_iter().flatten();
    entries.any(|entry| entry["manager"] == manager && entry["operation"] == "Apply")
}

pub(crate) fn is_going(live: &Value) -> bool {
    live["metadata"]["deletionTimestamp"].is_string()
}

impl Api {
    pub fn new(client: Client, cluster: ClusterId) -> Self {
        Self { client, cluster, known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, BTreeMap<String, BTreeMap<String, Resource>>> {
        self.known.locked()
    }

    /// None if this version does not serve the kind. That is never remembered, since a CRD may be on its way.
    pub(crate) async fn place(&self, id: &Id, version: &str) -> Result<Option<Place>> {
        let remembered = || self.known().get(version)?.get(&id.kind).cloned();
        if remembered().is_none() {
            let listed = self.client.get(&prefix(version)).await?.unwrap_or_default();
            let resource = |entry: &Value| {
                let plural = entry["name"].as_str().filter(|name| !name.contains('/'))?;
                Some((entry["kind"].as_str()?.to_owned(), (plural.to_owned(), entry["namespaced"] == true)))
            };
            self.known().insert(
                version.into(),
                listed["resources"].as_array().into_iter().flatten().filter_map(resource).collect(),
            );
        }
        Ok(remembered().map(|(plural, scoped)| {
            let within = if scoped { format!("/namespaces/{}", id.namespace) } else { String::new() };
            let namespace = if scoped { id.namespace.clone() } else { String::new() };
            Place {
                path: format!("{}{within}/{plural}/{}", prefix(version), id.name),
                id: Id { namespace, ..id.clone() },
            }
        }))
    }

    /// By any version. None only if the API has said that it has no such kind.
    pub(crate) async fn find(&self, id: &Id) -> Result<Option<Place>> {
        let in_group = |version: &str| version.rsplit_once('/').map_or("", |(group, _)| group) == id.group;
        let known = self
            .known()
            .iter()
            .find(|(version, kinds)| in_group(version) && kinds.contains_key(&id.kind))
            .map(|(version, _)| version.clone());
        let versions = match known.or(id.group.is_empty().then(|| "v1".into())) {
            Some(version) => vec![version],
            None => {
                let group = self.client.get(&format!("/apis/{}", id.group)).await?.unwrap_or_default();
                group["versions"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|entry| entry["groupVersion"].as_str().map(Into::into))
                    .collect()
            }
        };
        for version in versions {
            if let Some(place) = self.place(id, &version).await? {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    pub(crate) async fn live(&self, id: &Id) -> Result<Option<(Place, Value)>> {
        let Some(place) = self.find(id).await? else { return Ok(None) };
        Ok(self.client.get(&place.path).await?.map(|live| (place, live)))
    }

    /// Whether data would go with an object: its own, or that of a volume claim which its controller has made for it.
    pub(crate) async fn is_guarded(&self, id: &Id, live: &Value) -> Result<bool> {
        if !id.is_custom() {
            return Ok(id.holds_data(live));
        }
        let within = if id.namespace.is_empty() { String::new() } else { format!("/namespaces/{}", id.namespace) };
        let claims = self.client.list(&format!("/api/v1{within}/persistentvolumeclaims")).await?;
        let mut owners = claims.iter().flat_map(|claim| claim["metadata"]["ownerReferences"].as_array()).flatten();
        Ok(owners.any(|owner| owner["uid"] == live["metadata"]["uid"]))
    }

    /// A copy that somebody has made of one of ours has the stamp, but not our field manager.
    pub(crate) fn owns(&self, live: &Value) -> bool {
        live["metadata"]["annotations"][STAMP] == self.cluster.to_string() && is_applied_by(live, MANAGER)
    }

    /// Returns the object as it is afterwards, or would be. `query` names the field manager.
    pub(crate) async fn patch(&self, place: &Place, body: &Value, query: &str) -> Result<Value> {
        let mut body = body.clone();
        match place.id.namespace.as_str() {
            "" => drop(body["metadata"].as_object_mut().map(|metadata| metadata.shift_remove("namespace"))),
            namespace => body["metadata"]["namespace"] = namespace.into(),
        }
        self.client.send(Method::PATCH, &format!("{}?{query}", place.path), APPLY, &body).await
    }

    /// Gives this very object some annotations, and takes none of its fields.
    pub(crate) async fn annotate(&self, place: &Place, live: &Value, annotations: Value) -> Result<()> {
        let metadata = json!({"name": place.id.name, "uid": live["metadata"]["uid"], "annotations": annotations});
        let body = json!({"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": metadata});
        self.patch(place, &body, &format!("fieldManager={MANAGER}&force=true")).await.map(drop)
    }

    /// This very object, and what it owns.
    pub(crate) async fn delete(&self, place: &Place, live: &Value) -> Result<()> {
        ensure!(self.owns(live), "{} is not ours", place.id);
        // A Job would otherwise leave its pods behind.
        let options = json!({"preconditions": {"uid": live["metadata"]["uid"]}, "propagationPolicy": "Background"});
        let deleted = self.client.write(("DELETE", place.path.clone(), JSON, options)).await;
        deleted.map_err(|error| anyhow!("cannot delete {}: {}", place.id, error.root_cause()))
    }
}

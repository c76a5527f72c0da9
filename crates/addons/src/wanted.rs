//! Everything that the cluster file asks for. This decides whether an object has left the file.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_k8s::{CustomResourceDefinitionSpec, ObjectReference, PersistentVolumeSpec, read_spec};
use kubestead_spec::Name;

use crate::api::Found;
use crate::{Api, Id, Object, Release, ReleaseId, claims};

#[derive(Default)]
pub struct Wanted {
    /// The objects of manifests and kustomizations, each with its add-on.
    listed: BTreeMap<Id, Name>,
    /// The objects that the charts' releases have now, or are about to have.
    released: BTreeMap<Id, Name>,
    /// The objects from both manifests and charts that run pods, each with its add-on.
    workloads: Vec<(Name, Object)>,
    pub(crate) releases: BTreeSet<ReleaseId>,
    /// The reason why a release's objects could not be read. Any object may be among them, so none counts as left over.
    pub(crate) unknown: Option<String>,
    names: BTreeSet<Name>,
}

/// Returns each object's ID both with and without its namespace. Only the API knows whether a kind is namespaced, and
/// it may not answer for this kind.
pub(crate) fn spellings(objects: &[Object]) -> impl Iterator<Item = Id> {
    objects.iter().flat_map(|object| [object.id.clone(), object.id.unscoped()])
}

/// Returns whether deleting a namespace or a CRD also deletes the object `id`.
pub(crate) fn contains(container: &Found, id: &Id) -> bool {
    if container.id().is_definition() {
        let definition: CustomResourceDefinitionSpec = read_spec(container.live.json());
        definition.group == id.group && definition.names.kind == id.kind
    } else {
        container.id().is("", "Namespace") && container.id().name == id.namespace
    }
}

impl Wanted {
    fn add_workloads(&mut self, name: &Name, objects: &[Object]) {
        let workloads = objects.iter().filter(|object| object.id.runs_pods());
        self.workloads.extend(workloads.map(|object| (name.clone(), object.clone())));
    }

    pub fn add_objects(&mut self, name: &Name, objects: &[Object]) {
        self.names.insert(name.clone());
        self.listed.extend(spellings(objects).map(|id| (id, name.clone())));
        self.add_workloads(name, objects);
    }

    /// Adds objects that a chart has, or will have once it is applied.
    pub fn add_chart_objects(&mut self, name: &Name, objects: &[Object]) {
        self.released.extend(spellings(objects).map(|id| (id, name.clone())));
        self.add_workloads(name, objects);
    }

    pub async fn add_release(&mut self, api: &Api, name: &Name, id: ReleaseId) {
        match async { Release::read(api, &id).await?.map_or(Ok(Vec::new()), |release| release.all_objects()) }.await {
            Ok(objects) => self.add_chart_objects(name, &objects),
            Err(error) => self.unknown = Some(format!("{error:#}")),
        }
        self.names.insert(name.clone());
        self.releases.insert(id);
    }

    pub fn listed(&self) -> BTreeSet<Id> {
        self.listed.keys().cloned().collect()
    }

    pub(crate) fn has_addon(&self, name: &Name) -> bool {
        self.names.contains(name)
    }

    /// Returns the add-on that has an object. A claim also belongs to the add-on whose StatefulSet's template fits it.
    pub(crate) fn holder(&self, id: &Id) -> Option<&Name> {
        let makes_it = |set: &Object| id.is_claim() && claims::fits_template(&set.id, &set.body, id);
        let maker = || self.workloads.iter().find(|(_, set)| makes_it(set)).map(|(name, _)| name);
        self.listed.get(id).or(self.released.get(id)).or_else(maker)
    }

    pub(crate) fn mounts(&self, claim: &Id) -> bool {
        self.workloads.iter().any(|(_, workload)| claims::mounts(&workload.id, &workload.body, claim))
    }

    /// Returns whether something in the cluster file still depends on an object that the file itself does not have.
    pub(crate) fn needs(&self, object: &Found) -> bool {
        let id = object.id();
        if id.is_claim() {
            return self.mounts(id);
        }
        if id.is("", "PersistentVolume") {
            let volume: PersistentVolumeSpec = read_spec(object.live.json());
            let Some(ObjectReference { namespace, name }) = volume.claim_ref else { return false };
            let claim = Id { group: String::new(), kind: "PersistentVolumeClaim".into(), namespace, name };
            return self.holder(&claim).is_some() || self.mounts(&claim);
        }
        let has_release = id.is("", "Namespace") && self.releases.iter().any(|release| release.namespace == id.name);
        has_release || self.listed.keys().chain(self.released.keys()).any(|wanted| contains(object, wanted))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{claim, deployment, found, plain, stateful_set};

    #[test]
    fn the_file_needs_its_namespaces_kinds_claims_and_volumes() {
        let with_spec = |version: &str, kind: &str, spec| {
            let mut object = found(&plain(version, kind, "a"));
            object.live.edit(|json| json["spec"] = spec);
            object
        };
        let kind = json!({"group": "example.test", "names": {"kind": "Widget"}});
        let needed = [
            found(&plain("v1", "Namespace", "shop")),
            found(&claim("uploads", "web")),
            with_spec("apiextensions.k8s.io/v1", "CustomResourceDefinition", kind),
            with_spec("v1", "PersistentVolume", json!({"claimRef": {"namespace": "shop", "name": "data-db-0"}})),
        ];
        let mut wanted = Wanted::default();
        assert!(needed.iter().all(|object| !wanted.needs(object)));
        let objects = [deployment("web", "uploads"), stateful_set("db"), plain("example.test/v1", "Widget", "one")];
        wanted.add_chart_objects(&"app".parse().unwrap(), &objects);
        assert!(needed.iter().all(|object| wanted.needs(object)));
        assert!(!wanted.needs(&found(&plain("v1", "Namespace", "other"))));
    }
}

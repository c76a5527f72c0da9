//! Objects and files for this crate's tests.

use std::path::Path;
use std::time::Duration;

use kubestead_sys::files;
use serde_json::{Value, json};

use crate::api::{Found, Live, Place};
use crate::manifests::Manifests;
use crate::{Api, Object, Record, State};

pub fn write(path: &Path, content: &str) {
    files::write(path, content, files::PUBLIC).unwrap();
}

pub fn make_fifo(path: &Path) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, path, rustix::fs::Mode::RWXU).unwrap();
}

/// Returns the object that `body` describes. It is in the namespace `shop` unless it names another.
pub fn object(body: Value) -> Object {
    Object::read(body, "shop", false).unwrap().remove(0)
}

pub fn plain(version: &str, kind: &str, name: &str) -> Object {
    object(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}}))
}

/// Returns an object as the cluster would have it, with the text of its ID as its UID.
pub fn found(object: &Object) -> Found {
    let mut live = object.body.clone();
    live["metadata"]["uid"] = object.id.to_string().into();
    Found { place: Place { id: object.id.clone(), path: String::new() }, live: Live::new(live) }
}

pub fn job(name: &str, command: &str, ttl: Option<u32>) -> Object {
    let mut spec = json!({"template": {"spec": {"containers": [{"name": "main", "command": [command]}]}}});
    if let Some(ttl) = ttl {
        spec["ttlSecondsAfterFinished"] = ttl.into();
    }
    object(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}))
}

/// Returns a StatefulSet that has the claim template `data`, and selects the pods whose label `app` is `name`.
pub fn stateful_set(name: &str) -> Object {
    let spec =
        json!({"selector": {"matchLabels": {"app": name}}, "volumeClaimTemplates": [{"metadata": {"name": "data"}}]});
    object(json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": spec}))
}

pub fn deployment(name: &str, claim: &str) -> Object {
    let spec = json!({"template": {"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": claim}}]}}});
    object(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}))
}

pub fn claim(name: &str, app: &str) -> Object {
    let metadata = json!({"name": name, "labels": {"app": app}});
    object(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata}))
}

pub fn titles<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

/// Returns this many ConfigMaps, named `settings-0` and so on.
pub fn config_maps(count: usize) -> Vec<Object> {
    let config_map = |number: usize| {
        let metadata = json!({"name": format!("settings-{number}")});
        object(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"colour": "red"}}))
    };
    (0..count).map(config_map).collect()
}

/// Applies objects as the add-on `shop`, and returns the record that it has saved for them.
pub async fn install(api: &Api, objects: &[Object]) -> Record {
    let name = "shop".parse().unwrap();
    let mut record = Record::default();
    record.set_objects(objects).unwrap();
    let manifests = Manifests {
        api,
        name: &name,
        objects,
        adopt: false,
        is_repeat: false,
        may_lose_claims: false,
        timeout: Duration::ZERO,
        seen: &Default::default(),
    };
    let (_, faults) = manifests.apply(&mut record).await;
    assert!(faults.is_none(), "{faults:?}");
    record.set(State::Ready, "");
    api.save(&name, &record).await.unwrap();
    record
}

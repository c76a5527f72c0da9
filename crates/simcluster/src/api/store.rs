//! The objects that the API keeps in etcd.

use std::collections::BTreeMap;

use kubestead_sim::objects::merge;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{NAMESPACES, now};

/// Where an object is stored.
#[derive(Debug, Clone)]
pub(crate) struct Key {
    /// The path that lists such objects in all namespaces, as in `/api/v1/pods`.
    pub collection: String,
    /// This is empty for an object that is in no namespace.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(collection: &str, namespace: &str, name: &str) -> Self {
        Self { collection: collection.into(), namespace: namespace.into(), name: name.into() }
    }

    pub fn of(collection: &str, object: &Value) -> Self {
        let text = |field: &str| object["metadata"][field].as_str().unwrap_or_default();
        Self::new(collection, text("namespace"), text("name"))
    }

    fn within_collection(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub object: Value,
    /// The body of the last server-side apply.
    pub applied: Option<Value>,
    /// For a Secret, the name of the key with which it is encrypted.
    pub encrypted_with: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Store {
    pub revision: u64,
    collections: BTreeMap<String, BTreeMap<String, Entry>>,
}

impl Store {
    /// Returns what a new cluster's API server begins with.
    pub fn new() -> Self {
        let mut store = Self { revision: 0, collections: BTreeMap::new() };
        for name in ["default", "kube-system"] {
            store.put(&Key::new(NAMESPACES, "", name), json!({"apiVersion": "v1", "kind": "Namespace"}));
        }
        store
    }

    pub fn entry(&self, key: &Key) -> Option<&Entry> {
        self.collections.get(&key.collection)?.get(&key.within_collection())
    }

    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.entry(key).map(|entry| &entry.object)
    }

    pub fn entries(&self, collection: &str) -> impl Iterator<Item = &Entry> {
        self.collections.get(collection).into_iter().flat_map(BTreeMap::values)
    }

    pub fn list(&self, collection: &str) -> impl Iterator<Item = &Value> {
        self.entries(collection).map(|entry| &entry.object)
    }

    /// Creates or replaces an object. It gets a new resource version only if it has changed.
    pub fn put(&mut self, key: &Key, mut object: Value) -> &mut Entry {
        let next_revision = self.revision + 1;
        let entries = self.collections.entry(key.collection.clone()).or_default();
        let entry = entries.entry(key.within_collection()).or_insert_with(|| {
            let metadata = json!({"uid": format!("uid-{next_revision}"), "creationTimestamp": now()});
            Entry { object: json!({"metadata": metadata}), applied: None, encrypted_with: None }
        });
        object["metadata"]["name"] = key.name.as_str().into();
        if !key.namespace.is_empty() {
            object["metadata"]["namespace"] = key.namespace.as_str().into();
        }
        if key.collection == NAMESPACES {
            object["status"]["phase"] = "Active".into();
        }
        for field in ["uid", "creationTimestamp", "resourceVersion"] {
            object["metadata"][field] = entry.object["metadata"][field].clone();
        }
        if object != entry.object {
            self.revision = next_revision;
            object["metadata"]["resourceVersion"] = next_revision.to_string().into();
            entry.object = object;
        }
        entry
    }

    /// Applies a merge patch to an object, which is created if it does not exist.
    pub fn patch(&mut self, key: &Key, patch: Value) {
        let mut object = self.get(key).cloned().unwrap_or(json!({}));
        merge(&mut object, patch);
        self.put(key, object);
    }

    pub fn remove(&mut self, key: &Key) {
        if let Some(entries) = self.collections.get_mut(&key.collection)
            && entries.remove(&key.within_collection()).is_some()
        {
            self.revision += 1;
        }
    }
}

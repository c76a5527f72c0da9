//! Knows the resource version of every object in some collections, at no cost while none of them changes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use kubestead_k8s::{AnyObject, ObjectMeta};
use kubestead_spec::Locked;
use tokio::task::JoinHandle;

use crate::mirror::Key;
use crate::{Client, Mirror, NotServed};

/// An API server allows a connection 100 requests at once, and some must be left for requests that are no watches.
const MAX_WATCHES: usize = 88;

/// What an object's metadata tells of its state. Every write to the object changes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Version {
    pub resource_version: String,
    pub is_terminating: bool,
}

impl Version {
    pub fn of(metadata: &ObjectMeta) -> Self {
        let resource_version = metadata.resource_version.clone().unwrap_or_default();
        Self { resource_version, is_terminating: metadata.is_terminating() }
    }
}

/// The versions of the objects in one collection.
pub type Versions = Arc<BTreeMap<Key, Version>>;

/// A collection that a task keeps up to date, until the value is dropped or a request fails.
struct Watched {
    versions: Arc<Mutex<Versions>>,
    task: JoinHandle<()>,
    is_used: bool,
}

impl Watched {
    fn start(client: Client, mut mirror: Mirror<AnyObject, Version>, listed: Versions) -> Self {
        let versions = Arc::new(Mutex::new(listed));
        let known = versions.clone();
        let task = tokio::spawn(async move {
            // The error is dropped, since the next reader lists the collection again and meets any fault that lasts.
            let _ = mirror
                .follow(&client, |update| {
                    update.put_into(Arc::make_mut(&mut *known.locked()));
                })
                .await;
        });
        Self { versions, task, is_used: true }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Watches the metadata of the collections that it is asked about.
pub struct VersionWatches {
    client: Client,
    watched: BTreeMap<String, Watched>,
}

impl VersionWatches {
    pub fn new(client: Client) -> Self {
        Self { client, watched: BTreeMap::new() }
    }

    /// Returns the versions in the collection at `path`, which may have a selector. The first call lists the
    /// collection, and later ones send no request for as long as it can be watched. A kind that the server does not
    /// have has no objects.
    pub async fn versions(&mut self, path: &str) -> Result<Versions> {
        if let Some(watched) = self.watched.get_mut(path).filter(|watched| !watched.task.is_finished()) {
            watched.is_used = true;
            return Ok(watched.versions.locked().clone());
        }
        self.watched.remove(path);
        let mut mirror = Mirror::new(path, |object: &AnyObject| Some(Version::of(&object.metadata))).metadata_only();
        let listed = match mirror.list(&self.client).await {
            Err(error) if error.is::<NotServed>() => return Ok(Versions::default()),
            listed => Arc::new(listed?),
        };
        if self.watched.len() < MAX_WATCHES {
            self.watched.insert(path.into(), Watched::start(self.client.clone(), mirror, listed.clone()));
        }
        Ok(listed)
    }

    /// Ends the watches of the collections that nobody has asked about since the last call.
    pub fn end_unused(&mut self) {
        self.watched.retain(|_, watched| std::mem::take(&mut watched.is_used));
    }
}

//! Follows a collection with one list and then a series of watches, each resuming where the last one ended.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use kubestead_k8s::{EventKind, Resource, WatchEvent};

use crate::{Client, METADATA_EVENTS, METADATA_LIST, refusal, with_query};

/// The number of objects in a page. It is small because each page is held in memory whole.
const PAGE: usize = 100;
const BETWEEN_WATCHES: Duration = Duration::from_millis(100);

/// An object's namespace, which may be empty, and its name.
pub type Key = (String, String);

pub fn key_of(object: &impl Resource) -> Key {
    let metadata = object.metadata();
    (metadata.namespace.clone(), metadata.name.clone())
}

pub enum Update<T> {
    All(BTreeMap<Key, T>),
    /// A change to one object. The value is `None` if the object was deleted or is no longer of interest.
    One(Key, Option<T>),
}

impl<T: PartialEq> Update<T> {
    /// Applies the update to `known`, and returns whether that changed anything.
    pub fn put_into(self, known: &mut BTreeMap<Key, T>) -> bool {
        match self {
            Self::All(all) => std::mem::replace(known, all) != *known,
            Self::One(key, None) => known.remove(&key).is_some(),
            Self::One(key, Some(new)) if known.get(&key) == Some(&new) => false,
            Self::One(key, Some(new)) => {
                known.insert(key, new);
                true
            }
        }
    }
}

/// Follows one collection of the kind `K`, and passes on a `T` for each object. It keeps its resource version when a
/// connection breaks, so that a restart of an API server does not make every client list everything again.
pub struct Mirror<K, T> {
    path: String,
    /// Extracts the part of an object that is to be kept.
    read: fn(&K) -> Option<T>,
    version: Option<String>,
    wants_only_metadata: bool,
}

impl<K: Resource, T> Mirror<K, T> {
    pub fn new(path: impl Into<String>, read: fn(&K) -> Option<T>) -> Self {
        Self { path: path.into(), read, version: None, wants_only_metadata: false }
    }

    /// Asks the server to leave out all but the metadata of each object.
    pub(crate) fn metadata_only(self) -> Self {
        Self { wants_only_metadata: true, ..self }
    }

    fn client_for(&self, client: &Client, metadata_form: &'static str) -> Client {
        if self.wants_only_metadata { client.accepting(metadata_form) } else { client.clone() }
    }

    /// Lists the collection as it is now, and remembers its resource version.
    pub async fn list(&mut self, client: &Client) -> Result<BTreeMap<Key, T>> {
        let client = self.client_for(client, METADATA_LIST);
        let mut all = BTreeMap::new();
        let mut token = String::new();
        loop {
            let page = client.page_as::<K>(&self.path, PAGE, &token).await?;
            all.extend(page.items.iter().filter_map(|object| Some((key_of(object), (self.read)(object)?))));
            token = page.metadata.continue_token;
            if token.is_empty() {
                self.version = page.metadata.resource_version;
                return Ok(all);
            }
        }
    }

    /// Passes every change to `take` until a request fails. Cancelling the call and calling again loses no change.
    pub async fn follow(&mut self, client: &Client, mut take: impl FnMut(Update<T>)) -> Result<Infallible> {
        loop {
            if self.version.is_none() {
                take(Update::All(self.list(client).await?));
            }
            match self.watch(client, &mut take).await {
                // The server no longer has that version, or, after a restore, does not have it yet.
                Err(error) if matches!(refusal(&error), Some(410 | 504)) => self.version = None,
                ended => ended?,
            }
            tokio::time::sleep(BETWEEN_WATCHES).await;
        }
    }

    async fn watch(&mut self, client: &Client, take: &mut impl FnMut(Update<T>)) -> Result<()> {
        let query = format!("allowWatchBookmarks=true&resourceVersion={}", self.version.as_deref().unwrap_or_default());
        let client = self.client_for(client, METADATA_EVENTS);
        let mut watch = client.watch(&with_query(&self.path, &query)).await?;
        while let Some(WatchEvent { kind, object }) = watch.next_as::<K>().await? {
            match kind {
                EventKind::Deleted => take(Update::One(key_of(&object), None)),
                EventKind::Added | EventKind::Modified => take(Update::One(key_of(&object), (self.read)(&object))),
                EventKind::Error | EventKind::Other => {}
            }
            self.version.clone_from(&object.metadata().resource_version);
        }
        Ok(())
    }
}

//! The add-ons' files as `apply` has read and decrypted them for the operator. A path in a resource is looked up in
//! this content, and never on a node's disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use kubestead_addons::Object;
use kubestead_plan::addons::{Addon, Source};
use kubestead_spec::{Digest, Secret};
use kubestead_sys::files::{PRIVATE, ensure, write};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub(crate) objects: BTreeMap<String, Vec<Object>>,
    /// The content of each values file, and whether the file was encrypted.
    pub(crate) values: BTreeMap<String, (Map<String, Value>, bool)>,
    pub(crate) passwords: BTreeMap<String, Secret>,
    pub(crate) charts: BTreeMap<String, BTreeMap<String, String>>,
    /// The archives of remote charts, which a node may be unable to fetch.
    pub(crate) archives: BTreeMap<String, String>,
}

/// Returns the key of an add-on's objects. It includes the namespace, because the objects depend on it.
pub(crate) fn title(addon: &Addon) -> Option<String> {
    let paths = match &addon.source {
        Source::Manifests(paths) => paths.join(", "),
        Source::Kustomize(folder) => format!("the kustomization {folder}"),
        Source::Chart(..) => return None,
    };
    Some(format!("{paths} for the namespace {}", addon.namespace))
}

fn find<T: Clone>(uploads: &BTreeMap<String, T>, name: &str) -> Result<T> {
    uploads.get(name).cloned().with_context(|| format!("`kubestead apply` has not uploaded {name}"))
}

impl Content {
    /// Hashes what the user's files say. The archives are left out, since they depend on what this machine has fetched.
    pub fn digest(self) -> Result<Digest> {
        Ok(Digest::of(&serde_json::to_vec(&Self { archives: BTreeMap::new(), ..self })?))
    }

    pub fn objects(&self, addon: &Addon) -> Result<Vec<Object>> {
        title(addon).map_or(Ok(Vec::new()), |title| find(&self.objects, &title))
    }

    pub fn values(&self, file: &str) -> Result<(Map<String, Value>, bool)> {
        find(&self.values, file)
    }

    pub fn password(&self, file: &str) -> Result<Secret> {
        find(&self.passwords, file)
    }

    /// Puts the remote charts where Helm would have fetched them to.
    pub fn write_archives(&self, folder: &Path) -> Result<()> {
        self.archives.iter().try_for_each(|(name, content)| {
            ensure(&folder.join(name), BASE64_STANDARD.decode(content)?, PRIVATE).map(drop)
        })
    }

    /// Writes an uploaded local chart under the folder `below`, and returns its path there.
    pub fn chart(&self, name: &str, below: &Path) -> Result<PathBuf> {
        let place = below.join(format!("chart-{}", Digest::of(name.as_bytes()).short()));
        for (path, content) in find(&self.charts, name)? {
            write(
                &if path.is_empty() { place.clone() } else { place.join(path) },
                BASE64_STANDARD.decode(content)?,
                PRIVATE,
            )?;
        }
        Ok(place)
    }
}

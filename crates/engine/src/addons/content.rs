//! The add-ons' files as `apply` has read and decrypted them for the operator. A path in a resource is looked up in
//! this content, and never on a node's disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use kubestead_addons::helm::archive_name;
use kubestead_addons::{Object, files};
use kubestead_plan::Observed;
use kubestead_plan::addons::{Addon, Source, declared};
use kubestead_spec::{Digest, Secret};
use kubestead_sys::files::{PRIVATE, ensure, write};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::secrets_file::keyring;
use crate::{Engine, named};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Content {
    objects: BTreeMap<String, Vec<Object>>,
    /// The content of each values file, and whether the file was encrypted.
    values: BTreeMap<String, (Map<String, Value>, bool)>,
    passwords: BTreeMap<String, Secret>,
    charts: BTreeMap<String, BTreeMap<String, String>>,
    /// The archives of remote charts, which a node may be unable to fetch.
    archives: BTreeMap<String, String>,
}

/// Returns the key of an add-on's objects. It includes the namespace, because the objects depend on it.
fn title(addon: &Addon) -> Option<String> {
    let paths = match &addon.source {
        Source::Manifests(paths) => paths.join(", "),
        Source::Kustomize(folder) => format!("the kustomization {folder}"),
        Source::Chart(..) => return None,
    };
    Some(format!("{paths} for the namespace {}", addon.namespace))
}

fn find<T: Clone>(held: &BTreeMap<String, T>, name: &str) -> Result<T> {
    held.get(name).cloned().with_context(|| format!("`kubestead apply` has not uploaded {name}"))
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

impl Engine {
    /// Collects the add-ons' files for the operator, without fetching any chart. A remote chart is included only if
    /// `old` has it or it has been installed from this machine.
    pub(crate) async fn addon_content(&self, old: Option<&Content>, observed: &Observed) -> Result<Content> {
        let (mut content, resolve) = (Content::default(), |path: &str| self.workspace.resolve(path));
        for addon in declared(self.cluster(), observed) {
            let objects = self.objects(&addon).await?;
            content.objects.extend(title(&addon).map(|title| (title, objects.to_vec())));
            let Source::Chart(helm, _) = &addon.source else { continue };
            for file in &helm.values_files {
                content.values.insert(file.clone(), files::values(&resolve(file), &keyring)?);
            }
            if let Some(file) = &helm.password_file {
                content.passwords.insert(file.clone(), named::text(&resolve(file))?);
            }
            if let Some(chart) = helm.chart.as_ref().filter(|_| !helm.is_remote()) {
                content.charts.insert(chart.clone(), files::chart_files(&resolve(chart))?);
            } else {
                let name = archive_name(helm);
                let fetched = || Some(BASE64_STANDARD.encode(std::fs::read(self.chart_folder().join(&name)).ok()?));
                let archive = old.and_then(|old| old.archives.get(&name).cloned()).or_else(fetched);
                content.archives.extend(archive.map(|archive| (name, archive)));
            }
        }
        Ok(content)
    }
}

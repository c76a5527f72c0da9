//! Reads the add-ons' files, each once in a run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use kubestead_addons::chart::Chart;
use kubestead_addons::helm::archive_name;
use kubestead_addons::limits::TooLarge;
use kubestead_addons::{Api, Object, Record, ReleaseId, Wanted, files, limits};
use kubestead_plan::addons::{Addon, Demands, Source, declared, values};
use kubestead_plan::{Observed, Refusal};
use kubestead_spec::{BadInput, Locked, Name, cluster};
use serde_json::{Map, Value};

use super::tools::{chart_folder, demands_of, preview};
use crate::binaries::locked_tool;
use crate::run::Run;
use crate::workspace::text_file;
use crate::workspace::uploaded::{Content, title};

/// The add-on files that a run has read.
#[derive(Default)]
pub(super) struct FileCache {
    /// Each file is read once, so that what is applied is what was shown.
    objects: Mutex<BTreeMap<Name, Arc<Vec<Object>>>>,
    charts: Mutex<BTreeMap<Name, ChartFiles>>,
    /// The add-ons whose size has been checked without a cluster, each with what it would require of a cluster.
    measured: Mutex<BTreeMap<Name, Demands>>,
}

/// Reads the add-ons' files from the user's folder, or from the operator's copy of it.
pub(crate) struct AddonFiles<'a> {
    pub run: &'a Run,
    pub(super) cache: &'a FileCache,
}

/// A chart and its values files. Kubestead's own values are left out, because they depend on the observed state.
#[derive(Clone)]
struct ChartFiles(Chart, Vec<Map<String, Value>>);

fn bad_addon(run: &Run, addon: &Addon, error: anyhow::Error) -> anyhow::Error {
    if error.is::<BadInput>() {
        return error;
    }
    let cure = match run.uploaded() {
        Some(_) => "the operator has only the files of the add-ons in the last `kubestead apply`; run that once",
        None => "nothing was changed; paths are relative to the cluster file",
    };
    run.explain(Refusal::new(format!("{error:#}"), cure).at(&addon.field))
}

fn read_chart(run: &Run, settings: &cluster::Helm) -> Result<ChartFiles> {
    let uploaded = run.uploaded();
    let resolve = |path: &str| run.workspace.resolve(path);
    let place = |path: &String| uploaded.map_or_else(|| Ok(resolve(path)), |content| content.chart(path, &resolve("")));
    let path = match &settings.chart {
        Some(chart) if !settings.is_remote() => Some(place(chart)?),
        _ => None,
    };
    let layer = |file: &String| {
        uploaded.map_or_else(
            || files::values(&resolve(file), &|| run.workspace.home.keyring()),
            |content| content.values(file),
        )
    };
    let layers = settings.values_files.iter().map(layer).collect::<Result<Vec<_>>>()?;
    let chart = Chart {
        settings: settings.clone(),
        local: path.map(|path| files::chart(&path).map(|content| (path, content))).transpose()?,
        values: Map::new(),
        secret_values: layers
            .iter()
            .filter(|(_, was_encrypted)| *was_encrypted)
            .map(|(values, _)| values.clone().into())
            .collect(),
        password: settings
            .password_file
            .as_ref()
            .map(|file| {
                uploaded.map_or_else(
                    || text_file::text(&resolve(file), &run.workspace.home),
                    |content| content.password(file),
                )
            })
            .transpose()?,
    };
    Ok(ChartFiles(chart, layers.into_iter().map(|(values, _)| values).collect()))
}

impl AddonFiles<'_> {
    /// Returns what the add-ons would require of a cluster, as far as that can be told without one.
    pub(super) fn offline_demands(&self) -> BTreeMap<Name, Demands> {
        self.cache.measured.locked().clone()
    }

    /// Returns an add-on's chart with its values merged, or `None` if the add-on is not a chart.
    pub(super) fn chart(&self, addon: &Addon) -> Result<Option<Chart>> {
        let Source::Chart(settings, ours) = &addon.source else { return Ok(None) };
        let known = self.cache.charts.locked().get(&addon.name).cloned();
        let ChartFiles(chart, layers) = known
            .map_or_else(|| read_chart(self.run, settings), Ok)
            .map_err(|error| bad_addon(self.run, addon, error))?;
        self.cache.charts.locked().insert(addon.name.clone(), ChartFiles(chart.clone(), layers.clone()));
        Ok(Some(Chart { values: values(ours, &layers, settings), ..chart }))
    }

    /// Returns the objects of an add-on's manifests or kustomization. The list is empty for a chart.
    pub(super) async fn objects(&self, addon: &Addon) -> Result<Arc<Vec<Object>>> {
        if let Some(known) = self.cache.objects.locked().get(&addon.name) {
            return Ok(known.clone());
        }
        let read = match &addon.source {
            _ if let Some(content) = self.run.uploaded() => content.objects(addon),
            Source::Manifests(paths) => files::manifests(
                &paths.iter().map(|path| self.run.workspace.resolve(path)).collect::<Vec<_>>(),
                &addon.namespace,
                &|| self.run.workspace.home.keyring(),
            ),
            Source::Kustomize(folder) => {
                files::kustomize(
                    &locked_tool(self.run, "kubectl").await?,
                    &self.run.workspace.resolve(folder),
                    &addon.namespace,
                )
                .await
            }
            Source::Chart(..) => Ok(Vec::new()),
        };
        let objects = Arc::new(read.map_err(|error| bad_addon(self.run, addon, error))?);
        self.cache.objects.locked().insert(addon.name.clone(), objects.clone());
        Ok(objects)
    }

    /// Fails with [`TooLarge`] for an add-on that no cluster could store.
    async fn measure(&self, addon: &Addon, observed: &Observed) -> Result<Demands> {
        match self.chart(addon)? {
            None => {
                let objects = self.objects(addon).await?;
                limits::require_objects_fit(&objects)?;
                Record::default().require_room_for(&objects)?;
                demands_of(self.run, objects.iter().collect(), None).await
            }
            // Once there is a cluster, comparing the chart with it gives the exact size.
            Some(chart) if !observed.has_served() && (chart.local.is_some() || addon.may_be_refused()) => {
                preview(self.run, addon, &chart, None).await
            }
            Some(_) => Ok(Demands::default()),
        }
    }

    async fn require_fit(&self, addon: &Addon, observed: &Observed) -> Result<()> {
        if self.cache.measured.locked().contains_key(&addon.name) {
            return Ok(());
        }
        // Other errors are ignored, since a chart may need a cluster to be rendered. The add-on's own step reports
        // them.
        let measured = self.measure(addon, observed).await;
        if let Err(error) = &measured
            && let Some(excess) = error.downcast_ref::<TooLarge>()
        {
            return Err(self.run.explain(addon.refusal_for_size(&excess.explain())));
        }
        self.cache.measured.locked().insert(addon.name.clone(), measured.unwrap_or_default());
        Ok(())
    }

    /// Reads every add-on's files, so that a fault in them stops a run before it has changed anything.
    pub(super) async fn read_addons(&self, observed: &Observed) -> Result<()> {
        let mut holders = BTreeMap::new();
        for addon in declared(self.run.cluster(), observed) {
            self.chart(&addon)?;
            for object in self.objects(&addon).await?.iter() {
                if let Some(holder) = holders.insert(object.id.clone(), addon.name.clone()) {
                    let cause = format!("{} is in the add-on {holder} already", object.id);
                    return Err(self.run.explain(
                        Refusal::new(cause, "list each object once; another add-on can name that one in `dependsOn`")
                            .at(&addon.field),
                    ));
                }
            }
            self.require_fit(&addon, observed).await?;
        }
        Ok(())
    }

    pub(super) async fn wanted(&self, api: &Api, observed: &Observed) -> Result<Wanted> {
        let mut wanted = Wanted::default();
        for addon in declared(self.run.cluster(), observed) {
            match addon.source {
                Source::Chart(..) => wanted.add_release(api, &addon.name, ReleaseId::of(&addon)).await,
                _ => wanted.add_objects(&addon.name, &self.objects(&addon).await?),
            }
        }
        Ok(wanted)
    }

    /// Collects the add-ons' files for the operator, without fetching any chart. A remote chart is included only if
    /// `old` has it or it has been installed from this machine.
    pub(crate) async fn addon_content(&self, old: Option<&Content>, observed: &Observed) -> Result<Content> {
        let mut content = Content::default();
        let resolve = |path: &str| self.run.workspace.resolve(path);
        for addon in declared(self.run.cluster(), observed) {
            let objects = self.objects(&addon).await?;
            content.objects.extend(title(&addon).map(|title| (title, objects.to_vec())));
            let Source::Chart(helm, _) = &addon.source else { continue };
            for file in &helm.values_files {
                content
                    .values
                    .insert(file.clone(), files::values(&resolve(file), &|| self.run.workspace.home.keyring())?);
            }
            if let Some(file) = &helm.password_file {
                content.passwords.insert(file.clone(), text_file::text(&resolve(file), &self.run.workspace.home)?);
            }
            if let Some(chart) = &helm.chart
                && !helm.is_remote()
            {
                content.charts.insert(chart.clone(), files::chart_files(&resolve(chart))?);
            } else {
                let name = archive_name(helm);
                let fetched = || Some(BASE64_STANDARD.encode(std::fs::read(chart_folder(self.run).join(&name)).ok()?));
                let archive = old.and_then(|old| old.archives.get(&name).cloned()).or_else(fetched);
                content.archives.extend(archive.map(|archive| (name, archive)));
            }
        }
        Ok(content)
    }
}

//! Add-ons in a run: reading their files, and the tools that they need.

mod compare;
mod content;
mod status;
mod steps;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use kubestead_addons::chart::Chart;
use kubestead_addons::helm::Helm;
use kubestead_addons::limits::{self, TooLarge};
use kubestead_addons::{Api, Object, Record, ReleaseId, Wanted, demands, files};
use kubestead_plan::addons::{Addon, Demands, Source, declared, values};
use kubestead_plan::{Observed, Refusal};
use kubestead_spec::Locked;
use kubestead_spec::{BadInput, Name, cluster};
use serde_json::{Map, Value};
use tokio::sync::watch;

pub(crate) use self::content::Content;
pub use self::status::AddonStatus;
use crate::secrets_file::keyring;
use crate::{Engine, named};

/// The add-on files that a run has read, and the outcome of each add-on's step.
#[derive(Default)]
pub(crate) struct Addons {
    /// Each file is read once, so that what is applied is what was shown.
    objects: Mutex<BTreeMap<Name, Arc<Vec<Object>>>>,
    charts: Mutex<BTreeMap<Name, ChartFiles>>,
    /// The add-ons whose size has been checked without a cluster, each with what it would require of a cluster.
    measured: Mutex<BTreeMap<Name, Demands>>,
    /// The add-ons whose step has run, each with the error message if the step failed.
    outcomes: watch::Sender<BTreeMap<Name, Option<String>>>,
}

/// A chart and its values files. Kubestead's own values are left out, because they depend on the observed state.
#[derive(Clone)]
struct ChartFiles(Chart, Vec<Map<String, Value>>);

impl Engine {
    fn bad_addon(&self, addon: &Addon, error: anyhow::Error) -> anyhow::Error {
        if error.is::<BadInput>() {
            return error;
        }
        let cure = match self.uploaded() {
            Some(_) => "the operator has only the files of the add-ons in the last `kubestead apply`; run that once",
            None => "nothing was changed; paths are relative to the cluster file",
        };
        self.explain(Refusal::new(format!("{error:#}"), cure).at(&addon.field))
    }

    fn uploaded(&self) -> Option<&Content> {
        self.workspace.mandate.as_ref().map(|mandate| &mandate.addons)
    }

    fn read_chart(&self, settings: &cluster::Helm) -> Result<ChartFiles> {
        let (uploaded, resolve) = (self.uploaded(), |path: &str| self.workspace.resolve(path));
        let place =
            |path: &String| uploaded.map_or_else(|| Ok(resolve(path)), |content| content.chart(path, &resolve("")));
        let path = settings.chart.as_ref().filter(|_| !settings.is_remote()).map(place).transpose()?;
        let layer = |file: &String| {
            uploaded.map_or_else(|| files::values(&resolve(file), &keyring), |content| content.values(file))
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
                .map(|file| uploaded.map_or_else(|| named::text(&resolve(file)), |content| content.password(file)))
                .transpose()?,
        };
        Ok(ChartFiles(chart, layers.into_iter().map(|(values, _)| values).collect()))
    }

    /// Returns an add-on's chart with its values merged, or `None` if the add-on is not a chart.
    fn chart(&self, addon: &Addon) -> Result<Option<Chart>> {
        let Source::Chart(settings, ours) = &addon.source else { return Ok(None) };
        let known = self.addons.charts.locked().get(&addon.name).cloned();
        let ChartFiles(chart, layers) =
            known.map_or_else(|| self.read_chart(settings), Ok).map_err(|error| self.bad_addon(addon, error))?;
        self.addons.charts.locked().insert(addon.name.clone(), ChartFiles(chart.clone(), layers.clone()));
        Ok(Some(Chart { values: values(ours, &layers, settings), ..chart }))
    }

    /// Returns the objects of an add-on's manifests or kustomization. The list is empty for a chart.
    async fn objects(&self, addon: &Addon) -> Result<Arc<Vec<Object>>> {
        if let Some(known) = self.addons.objects.locked().get(&addon.name) {
            return Ok(known.clone());
        }
        let read = match &addon.source {
            _ if let Some(content) = self.uploaded() => content.objects(addon),
            Source::Manifests(paths) => files::manifests(
                &paths.iter().map(|path| self.workspace.resolve(path)).collect::<Vec<_>>(),
                &addon.namespace,
                &keyring,
            ),
            Source::Kustomize(folder) => {
                files::kustomize(&self.tool("kubectl").await?, &self.workspace.resolve(folder), &addon.namespace).await
            }
            Source::Chart(..) => Ok(Vec::new()),
        };
        let objects = Arc::new(read.map_err(|error| self.bad_addon(addon, error))?);
        self.addons.objects.locked().insert(addon.name.clone(), objects.clone());
        Ok(objects)
    }

    async fn demands(&self, objects: Vec<&Object>, api: Option<&Api>) -> Result<Demands> {
        demands::of(&objects, api, self.cluster().spec.version.minor).await
    }

    /// Renders a chart without a cluster, and returns what it would ask of one.
    async fn preview(&self, addon: &Addon, chart: &Chart, api: Option<&Api>) -> Result<Demands> {
        let helm = Helm::offline(self.tool("helm").await?, self.cache.scratch()?, self.chart_folder())?;
        let rendered = chart.render_offline(&helm, addon).await?;
        self.demands(rendered.objects.iter().chain(&rendered.hooks).collect(), api).await
    }

    /// Fails with [`TooLarge`] for an add-on that no cluster could store.
    async fn measure(&self, addon: &Addon, observed: &Observed) -> Result<Demands> {
        match self.chart(addon)? {
            None => {
                let objects = self.objects(addon).await?;
                limits::require_objects_fit(&objects)?;
                Record::default().require_room_for(&objects)?;
                self.demands(objects.iter().collect(), None).await
            }
            // Once there is a cluster, comparing the chart with it gives the exact size.
            Some(chart) if !observed.has_served() && (chart.local.is_some() || addon.may_be_refused()) => {
                self.preview(addon, &chart, None).await
            }
            Some(_) => Ok(Demands::default()),
        }
    }

    async fn require_fit(&self, addon: &Addon, observed: &Observed) -> Result<()> {
        if self.addons.measured.locked().contains_key(&addon.name) {
            return Ok(());
        }
        // Other errors are ignored, since a chart may need a cluster to be rendered. The add-on's own step reports
        // them.
        let measured = self.measure(addon, observed).await;
        if let Err(error) = &measured
            && let Some(excess) = error.downcast_ref::<TooLarge>()
        {
            return Err(self.explain(addon.refusal_for_size(&excess.explain())));
        }
        self.addons.measured.locked().insert(addon.name.clone(), measured.unwrap_or_default());
        Ok(())
    }

    /// Reads every add-on's files, so that a fault in them stops a run before it has changed anything.
    async fn read_addons(&self, observed: &Observed) -> Result<()> {
        let mut holders = BTreeMap::new();
        for addon in declared(self.cluster(), observed) {
            self.chart(&addon)?;
            for object in self.objects(&addon).await?.iter() {
                if let Some(holder) = holders.insert(object.id.clone(), addon.name.clone()) {
                    let cause = format!("{} is in the add-on {holder} already", object.id);
                    return Err(self.explain(
                        Refusal::new(cause, "list each object once; another add-on can name that one in `dependsOn`")
                            .at(&addon.field),
                    ));
                }
            }
            self.require_fit(&addon, observed).await?;
        }
        Ok(())
    }

    async fn addon_api(&self, observed: &Observed) -> Result<Api> {
        Ok(Api::new(self.api_server(observed).await?.client, self.secrets()?.cluster_id))
    }

    async fn wanted(&self, api: &Api, observed: &Observed) -> Result<Wanted> {
        let mut wanted = Wanted::default();
        for addon in declared(self.cluster(), observed) {
            match addon.source {
                Source::Chart(..) => wanted.add_release(api, &addon.name, ReleaseId::of(&addon)).await,
                _ => wanted.add_objects(&addon.name, &self.objects(&addon).await?),
            }
        }
        Ok(wanted)
    }

    fn chart_folder(&self) -> std::path::PathBuf {
        self.cache.folder("charts")
    }

    async fn helm(&self, observed: &Observed) -> Result<Helm> {
        self.uploaded().map(|content| content.write_archives(&self.chart_folder())).transpose()?;
        let (program, access) =
            (self.tool("helm").await?, self.tool_access(self.api_server(observed).await?.route).await?);
        let variables = access.variables(&std::process::id().to_string());
        Ok(Helm {
            program,
            variables,
            kubeconfig: access.kubeconfig,
            scratch: self.cache.scratch()?,
            charts: self.chart_folder(),
        })
    }
}

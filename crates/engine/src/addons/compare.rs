//! Comparing the add-ons with the cluster, for a plan.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use futures::future::join_all;
use kubestead_addons::chart::{Chart, Installation};
use kubestead_addons::limits::TooLarge;
use kubestead_addons::manifests::Manifests;
use kubestead_addons::survey::{Arrival, Survey};
use kubestead_addons::{Api, Effect, Id, Object, Record, Release, ReleaseId, State, Wanted};
use kubestead_plan::addons::{Addon, AddonComparison, Demands, check, declared};
use kubestead_plan::{Action, Observed};
use kubestead_spec::{Diagnostic, Name};

use super::files::AddonFiles;
use super::tools::{addon_api, demands_of, open_helm, preview};
use crate::ui::Event;
use kubestead_addons::digests;

type Records = BTreeMap<Name, Result<Record>>;

/// What applying one add-on of the file would do.
#[derive(Default)]
struct Outlook {
    /// Why the add-on must be applied, or `None` if it need not be.
    work: Option<String>,
    effect: Effect,
    too_large: Option<Diagnostic>,
    arrival: Arrival,
    /// The objects that a chart will have.
    rendered: Vec<Object>,
    demands: Demands,
}

impl Outlook {
    fn fail(&mut self, error: &anyhow::Error) {
        self.work = Some(format!("it cannot be compared: {error:#}"));
        self.too_large = error.downcast_ref::<TooLarge>().map(TooLarge::explain);
    }
}

/// What all comparisons of one plan share.
struct Comparing<'a> {
    files: &'a AddonFiles<'a>,
    api: &'a Api,
    observed: &'a Observed,
    records: &'a Records,
    /// The objects of the add-ons that are not charts.
    listed: BTreeSet<Id>,
}

impl Comparing<'_> {
    async fn manifests(&self, addon: &Addon, mut record: Record, outlook: &mut Outlook) -> Result<()> {
        let objects = &self.files.objects(addon).await?;
        let is_same = record.inputs == Some(digests::of_objects(objects)?);
        let is_repeat = is_same && record.is_applied();
        if !is_repeat {
            record.inherit_jobs(objects, self.records.values().flatten());
            record.require_room_for(objects)?;
        }
        // A Job that has run and expired does not run again.
        let due = objects.iter().filter(|object| !(is_repeat && object.expires())).collect();
        outlook.demands = demands_of(self.files.run, due, Some(self.api)).await?;
        let ids = objects.iter().map(|object| &object.id);
        outlook.arrival.objects = ids.filter(|id| !record.inventory.contains(id)).cloned().collect();
        let manifests = Manifests {
            api: self.api,
            name: &addon.name,
            objects,
            adopt: addon.adopt,
            is_repeat,
            may_lose_claims: false,
            timeout: addon.timeout.duration(),
            seen: &Default::default(),
        };
        let (effect, faults) = manifests.compare(&record).await;
        outlook.work = match faults {
            Some(faults) => Some(format!("it may fail: {faults}")),
            None if record.state == State::Removed => unsettled(addon, &record),
            None if record.inputs.is_none() => Some("it is not installed".into()),
            None if !is_same => Some("its files have changed".into()),
            None if !is_repeat || effect.changes.is_empty() => unsettled(addon, &record),
            None => Some("its objects have drifted from its files".into()),
        };
        outlook.effect = effect;
        Ok(())
    }

    async fn chart(&self, addon: &Addon, chart: &Chart, record: Record, outlook: &mut Outlook) -> Result<()> {
        let id = ReleaseId::of(addon);
        // Until the comparison has shown otherwise, an upgrade may delete anything.
        outlook.effect.deletes = !record.releases.is_empty();
        let is_installed =
            record.release.as_ref().is_some_and(|(own, _)| *own == id) || Release::read(self.api, &id).await?.is_some();
        outlook.arrival.chart = (!is_installed).then(|| chart.likely_name().into());
        let installation = Installation { api: self.api, addon, chart, wanted: &self.listed, may_lose_claims: false };
        let comparison = installation.compare(&record, async || open_helm(self.files.run, self.observed).await).await;
        if comparison.is_err() && !is_installed && addon.may_be_refused() {
            // The API server cannot dry-run a first install that needs the kinds in the chart's own `crds` folder.
            outlook.demands = preview(self.files.run, addon, chart, Some(self.api)).await.unwrap_or_default();
        }
        let comparison = comparison?;
        let due: Vec<&Object> = match &comparison.rendered {
            Some(rendered) => rendered.objects.iter().chain(&rendered.hooks).collect(),
            None => comparison.installed.iter().filter(|object| !object.expires()).collect(),
        };
        outlook.demands = demands_of(self.files.run, due, Some(self.api)).await?;
        outlook.work = comparison.work.or_else(|| unsettled(addon, &record));
        outlook.effect = comparison.effect;
        if let Some(rendered) = comparison.rendered {
            if !is_installed {
                let objects = rendered.objects.iter().map(|object| object.id.clone()).collect();
                outlook.arrival = Arrival { chart: Some(rendered.chart), objects };
            }
            outlook.rendered = rendered.objects;
        }
        Ok(())
    }

    async fn outlook(&self, addon: &Addon) -> Outlook {
        let mut outlook = Outlook::default();
        if self.files.run.desired.orders.tried.contains(&(Action::ApplyAddon, addon.name.clone())) {
            return outlook;
        }
        let compared = async {
            let record = match self.records.get(&addon.name) {
                Some(Ok(record)) => record.clone(),
                Some(Err(error)) => return Err(anyhow!("{error:#}")),
                None => Record::default(),
            };
            match self.files.chart(addon)? {
                Some(chart) => self.chart(addon, &chart, record, &mut outlook).await,
                None => self.manifests(addon, record, &mut outlook).await,
            }
        };
        if let Err(error) = compared.await {
            outlook.fail(&error);
        }
        outlook
    }

    /// Surveys every add-on whose record can be read. A survey that fails is left out, with a warning.
    async fn surveys(&self, wanted: &Wanted) -> BTreeMap<&Name, Survey> {
        let readable = self.records.iter().filter_map(|(name, record)| Some((name, record.as_ref().ok()?)));
        let survey = async |(name, record)| (name, Survey::take(self.api, name, record, wanted).await);
        let mut surveys = BTreeMap::new();
        for (name, survey) in join_all(readable.map(survey)).await {
            match survey {
                Ok(survey) => drop(surveys.insert(name, survey)),
                Err(error) => self.files.run.ui.event(Event::Warning(&format!(
                    "cannot tell what has left the add-on {name}, so all of it stays: {error:#}"
                ))),
            }
        }
        surveys
    }
}

/// Returns why an add-on must be applied although its objects are up to date, or `None` if it need not be.
fn unsettled(addon: &Addon, record: &Record) -> Option<String> {
    match record.state {
        State::Ready => (!record.follows(addon)).then(|| "its settings have changed".into()),
        State::Removed => Some("it is back in the file".into()),
        _ => Some(format!("it is not ready: {}", record.message)),
    }
}

/// Compares the cluster with the add-ons in the file and with those that only have a record. Changes nothing.
async fn compare_addons(
    files: &AddonFiles<'_>,
    observed: &Observed,
) -> Result<(BTreeMap<Name, AddonComparison>, BTreeMap<Name, Demands>)> {
    let api = &addon_api(files.run, observed).await?;
    let addons = declared(files.run.cluster(), observed);
    let (records, mut wanted) = tokio::try_join!(api.records(), files.wanted(api, observed))?;
    let comparing = Comparing { files, api, observed, records: &records, listed: wanted.listed() };
    let outlooks = join_all(addons.iter().map(|addon| comparing.outlook(addon))).await;
    // Objects that a chart is about to take over must not count as removed from the cluster file.
    for (addon, outlook) in addons.iter().zip(&outlooks) {
        wanted.add_chart_objects(&addon.name, &outlook.rendered);
    }
    let surveys = comparing.surveys(&wanted).await;

    let mut comparisons = BTreeMap::new();
    for (name, record) in &records {
        if let (Some(survey), Ok(record)) = (surveys.get(name), record) {
            comparisons.insert(name.clone(), survey.comparison(name, record, &surveys));
        }
    }
    let mut demands = BTreeMap::new();
    for (addon, outlook) in addons.iter().zip(outlooks) {
        demands.insert(addon.name.clone(), outlook.demands);
        let comparison = comparisons.entry(addon.name.clone()).or_default();
        let replaced = surveys.iter().filter(|(_, survey)| survey.is_replaced_by(&outlook.arrival));
        comparison.replaces = replaced.map(|(name, _)| (*name).clone()).collect();
        comparison.work = outlook.work;
        comparison.too_large = outlook.too_large;
        comparison.changes = outlook.effect.changes;
        comparison.deletes = outlook.effect.deletes;
        comparison.lost_claims = outlook.effect.lost_claims.iter().map(Id::to_string).collect();
    }
    Ok((comparisons, demands))
}

/// Reads the add-ons' files and compares them with the cluster.
pub(crate) async fn observe_each_addon(files: &AddonFiles<'_>, observed: &mut Observed) -> Result<()> {
    if files.run.desired.orders.leave_addons || !files.run.desired.faults.is_empty() {
        return Ok(());
    }
    files.read_addons(observed).await?;
    if observed.api.is_ok() {
        match compare_addons(files, observed).await {
            Ok(compared) => (observed.addons, observed.addon_demands) = compared,
            Err(error) => files.run.ui.event(Event::Warning(&format!(
                "cannot compare the add-ons, so nothing of them is deleted: {error:#}"
            ))),
        }
    } else if !observed.has_served() {
        observed.addon_demands = files.offline_demands();
    }
    Ok(())
}

/// Runs the add-on checks that were skipped because the API did not answer when the plan was made.
pub(super) async fn check_late(files: &AddonFiles<'_>, api: &Api, addon: &Addon, observed: &Observed) -> Result<()> {
    if observed.addons.contains_key(&addon.name) {
        return Ok(());
    }
    let addons = declared(files.run.cluster(), observed);
    let may_be_replaced = |name: &Name| *name == addon.name || addons.iter().all(|other| other.name != *name);
    if api.records().await?.keys().any(may_be_replaced) {
        let compared = Observed { addons: compare_addons(files, observed).await?.0, ..observed.clone() };
        check(&files.run.desired, &compared)?;
    }
    Ok(())
}

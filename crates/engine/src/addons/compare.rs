//! How add-ons stand: in full for a plan, and by their records alone for `status`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::future::join_all;
use kubestead_addons::chart::Installation;
use kubestead_addons::manifests::{self, Manifests};
use kubestead_addons::prune::Pruning;
use kubestead_addons::{Api, Id, Record, State};
use kubestead_plan::addons::{Addon, Standing, declared};
use kubestead_plan::{Action, Change, Observed};
use kubestead_spec::Name;
use serde::Serialize;

use crate::{Engine, Event};

#[derive(Debug, Serialize)]
pub struct AddonStatus {
    pub name: Name,
    pub state: State,
    /// Why it is not ready.
    pub message: String,
}

type Work = Option<(String, Vec<Change>)>;

impl Engine {
    async fn compare_manifests(&self, api: &Api, addon: &Addon, record: &Record) -> Result<Work> {
        let objects = &self.objects(addon).await?;
        let is_same = record.inputs == Some(manifests::digest(objects)?);
        let is_repeat = is_same && record.is_applied();
        let (changes, faults) = Manifests {
            api,
            name: &addon.name,
            objects,
            adopt: addon.adopt,
            is_repeat,
            before: record,
            seen: &Default::default(),
        }
        .compare()
        .await;
        let reason = match faults {
            Some(faults) => format!("it may fail: {faults}"),
            None if record.inputs.is_none() || record.state == State::Removed => "it is not installed".into(),
            None if !is_same => "its files have changed".into(),
            None if !is_repeat || changes.is_empty() => {
                return Ok(unsettled(addon, record).map(|reason| (reason, changes)));
            }
            None => "its objects have drifted from its files".into(),
        };
        Ok(Some((reason, changes)))
    }

    async fn compare_addon(
        &self,
        api: &Api,
        addon: &Addon,
        record: &Record,
        wanted: &BTreeSet<Id>,
        observed: &Observed,
    ) -> Result<Work> {
        let Some(chart) = &self.chart(addon)? else { return self.compare_manifests(api, addon, record).await };
        let work =
            Installation { api, addon, chart, wanted }.compare(record, async || self.helm(observed).await).await?;
        Ok(work.or_else(|| Some((unsettled(addon, record)?, Vec::new()))))
    }

    /// Those of the file, and those that only their records remember. It changes nothing.
    pub(crate) async fn compare_addons(&self, observed: &Observed) -> Result<BTreeMap<Name, Standing>> {
        let (api, addons) = (&self.addon_api(observed).await?, declared(self.cluster(), observed));
        let (records, wanted) = tokio::try_join!(api.records(), self.wanted(api, observed))?;
        let (listed, blank) = (wanted.listed(), Ok(Record::default()));
        let compare = async |name: &Name| {
            let (addon, mut standing) = (addons.iter().find(|addon| addon.name == *name), Standing::default());
            let compared = async {
                let record =
                    records.get(name).unwrap_or(&blank).as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?;
                match (Pruning { api, name, wanted: &wanted }).compare(record).await {
                    Ok(found) => standing = found,
                    Err(error) => self.ui.event(Event::Warning(&format!(
                        "cannot tell what has left the add-on {name}, so all of it stays: {error:#}"
                    ))),
                }
                match addon.filter(|_| !self.desired.orders.tried.contains(&(Action::ApplyAddon, name.to_string()))) {
                    Some(addon) => self.compare_addon(api, addon, record, &listed, observed).await,
                    None => Ok(None),
                }
            };
            let compared = compared.await;
            standing.is_blind = compared.is_err()
                && records
                    .get(name)
                    .is_some_and(|record| record.as_ref().is_ok_and(|record| !record.releases.is_empty()));
            let work = compared.unwrap_or_else(|error| Some((format!("it cannot be compared: {error:#}"), Vec::new())));
            let (work, changes) = work.unzip();
            (name.clone(), Standing { work, changes: changes.unwrap_or_default(), ..standing })
        };
        let names: BTreeSet<&Name> = addons.iter().map(|addon| &addon.name).chain(records.keys()).collect();
        Ok(join_all(names.into_iter().map(compare)).await.into_iter().collect())
    }

    pub(crate) async fn observe_each_addon(&self, observed: &mut Observed) -> Result<()> {
        if self.desired.orders.leave_addons || !self.desired.faults.is_empty() {
            return Ok(());
        }
        self.read_addons(observed).await?;
        if observed.api.is_ok() {
            match self.compare_addons(observed).await {
                Ok(addons) => observed.addons = addons,
                Err(error) => self.ui.event(Event::Warning(&format!(
                    "cannot compare the add-ons, so nothing of them is deleted: {error:#}"
                ))),
            }
        }
        Ok(())
    }

    /// Once a run has no steps left. A name that was mistyped would otherwise pass in silence.
    pub(crate) fn warn_of_unused_consent(&self, done: &[kubestead_plan::Step]) {
        let deleted = |title: &String| {
            done.iter()
                .flat_map(|step| &step.changes)
                .any(|change| change.setting.eq_ignore_ascii_case(title) && change.new.is_none())
        };
        for title in self.desired.orders.delete.iter().filter(|title| !deleted(title)) {
            self.ui.event(Event::Warning(&format!(
                "--delete {title} names nothing that has left the file; `kubestead plan` lists what has"
            )));
        }
    }

    pub(crate) async fn addon_statuses(&self, observed: &Observed) -> Result<Vec<AddonStatus>> {
        let mut records = self.addon_api(observed).await?.records().await?;
        for addon in declared(self.cluster(), observed) {
            let mut absent = Record::default();
            absent.set(State::Pending, "it has not been applied yet");
            records.entry(addon.name).or_insert(Ok(absent));
        }
        let status = |(name, record): (Name, Result<Record>)| match record {
            Ok(Record { state, message, .. }) => AddonStatus { name, state, message },
            Err(error) => AddonStatus { name, state: State::Failed, message: format!("{error:#}") },
        };
        Ok(records.into_iter().map(status).collect())
    }
}

/// Why one whose objects are right still needs its step.
fn unsettled(addon: &Addon, record: &Record) -> Option<String> {
    match record.state {
        State::Ready => (!record.follows(addon)).then(|| "its settings have changed".into()),
        State::Removed => Some("it is back in the file".into()),
        _ => Some(format!("it is not ready: {}", record.message)),
    }
}

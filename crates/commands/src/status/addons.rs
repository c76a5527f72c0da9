//! Reports the state of each add-on for `status`, from its record alone.

use anyhow::Result;
use kubestead_addons::{Record, State};
use kubestead_engine::Run;
use kubestead_engine::addons::addon_api;
use kubestead_plan::Observed;
use kubestead_plan::addons::declared;
use kubestead_spec::Name;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct AddonStatus {
    pub name: Name,
    pub state: State,
    /// Why the add-on is not ready.
    pub message: String,
}

pub(super) async fn addon_statuses(run: &Run, observed: &Observed) -> Result<Vec<AddonStatus>> {
    let mut records = addon_api(run, observed).await?.records().await?;
    for addon in declared(run.cluster(), observed) {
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

//! Reports the state of each add-on for `status`. One that has been applied is measured now.

use anyhow::Result;
use futures::future::join_all;
use kubestead_addons::{Api, Record, State, health};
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

async fn addon_status(api: &Api, name: Name, record: Result<Record>) -> AddonStatus {
    let (state, message) = match record {
        Ok(record) if record.is_applied() => match health::measure(api, &record).await {
            Ok(None) => (State::Ready, String::new()),
            Ok(Some(reason)) => (State::Unready, reason),
            Err(error) => (State::Unready, format!("it cannot be measured: {error:#}")),
        },
        Ok(record) => (record.state, record.message),
        Err(error) => (State::Failed, format!("{error:#}")),
    };
    AddonStatus { name, state, message }
}

pub(super) async fn addon_statuses(run: &Run, observed: &Observed) -> Result<Vec<AddonStatus>> {
    let api = addon_api(run, observed).await?;
    let mut records = api.records().await?;
    for addon in declared(run.cluster(), observed) {
        let mut absent = Record::default();
        absent.set(State::Pending, "it has not been applied yet");
        records.entry(addon.name).or_insert(Ok(absent));
    }
    let statuses: Vec<_> = records.into_iter().map(|(name, record)| addon_status(&api, name, record)).collect();
    Ok(join_all(statuses).await)
}

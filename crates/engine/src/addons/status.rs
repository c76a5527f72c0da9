//! Reports the state of each add-on for `status`, from its record alone.

use anyhow::Result;
use kubestead_addons::{Record, State};
use kubestead_plan::Observed;
use kubestead_plan::addons::declared;
use kubestead_spec::Name;
use serde::Serialize;

use crate::Engine;

#[derive(Debug, Serialize)]
pub struct AddonStatus {
    pub name: Name,
    pub state: State,
    /// Why the add-on is not ready.
    pub message: String,
}

impl Engine {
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

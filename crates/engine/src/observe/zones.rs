//! Reads DNS zones: the cluster file's zone, and any zone that the lock says may still hold our records.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kubestead_plan::Observed;
use kubestead_providers::clouds;
use kubestead_spec::cluster::ZoneId;

use crate::run::Run;

pub(crate) fn known_zones(run: &Run) -> BTreeSet<ZoneId> {
    run.desired.lock.zones.iter().cloned().chain(run.cluster().zone()).collect()
}

pub(crate) async fn observe_zones(run: &Run, observed: &mut Observed) -> Result<()> {
    if run.caller.is_operator() && !run.cluster().spec.operator.machines {
        return Ok(());
    }
    for zone in known_zones(run) {
        let title = if run.cluster().zone().as_ref() == Some(&zone) {
            format!("cannot read the zone {}", zone.name)
        } else {
            format!(
                "cannot clear the former zone {}; if it has gone, delete it under `zones` in cluster.lock",
                zone.name
            )
        };
        let records = async { clouds::zone(&zone)?.records().await }.await.context(title)?;
        observed.zones.insert(zone, records);
    }
    Ok(())
}

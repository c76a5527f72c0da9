//! The step that edits DNS zones.

use std::collections::BTreeSet;

use anyhow::Result;
use kubestead_plan::{Observed, Records, dns};
use kubestead_providers::clouds;
use kubestead_spec::Interval;
use kubestead_spec::cluster::ZoneId;
use kubestead_spec::lock::Lock;

use crate::observe::known_zones;
use crate::run::Run;

/// Updates the DNS records and returns the new lock. A zone is in the lock from before its first record is written
/// until its last record is deleted.
pub(super) async fn update_dns(run: &Run, records: &Records, observed: &Observed) -> Result<Lock> {
    let cluster = run.cluster();
    let id = observed.owner.or(run.desired.secrets.as_ref().map(|secrets| secrets.cluster_id));
    let (current, going) = match records {
        Records::All => (cluster.zone(), &[][..]),
        Records::Without(nodes) => (cluster.zone(), nodes.as_slice()),
        Records::None => (None, &[][..]),
    };
    let mut lock = run.desired.lock.clone();
    let mut record = |zones: Vec<ZoneId>| {
        let before = std::mem::replace(&mut lock.zones, zones);
        if before == lock.zones { Ok(()) } else { run.workspace.write_lock(&lock) }
    };
    record(known_zones(run).into_iter().collect())?;
    let ttl =
        cluster.spec.dns.as_ref().and_then(|dns| dns.ttl).unwrap_or(Interval::minutes(5)).duration().as_secs() as u32;
    // If a zone moves to another provider, all records are written there before the old provider's are deleted.
    let (new, old): (Vec<_>, Vec<_>) = known_zones(run).into_iter().partition(|zone| Some(zone) == current.as_ref());
    for zone in new.iter().chain(&old) {
        let client = clouds::zone(zone)?;
        let none = BTreeSet::new();
        let wanted = if new.contains(zone) { dns::wanted(cluster, observed, going)? } else { BTreeSet::new() };
        let edits = dns::edits(zone, id, &client.records().await?, &wanted)?;
        for (remove, add) in [(&none, &edits.announce), (&edits.remove, &edits.add), (&edits.retract, &none)] {
            client.edit(remove, add, ttl).await?;
        }
    }
    record(new).map(|()| lock)
}

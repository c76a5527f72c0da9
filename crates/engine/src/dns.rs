//! Reads and edits DNS zones: the cluster file's zone, and any zone that the lock says may still hold our records.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kubestead_plan::{Observed, Records, dns};
use kubestead_providers::clouds;
use kubestead_spec::Interval;
use kubestead_spec::cluster::ZoneId;
use kubestead_spec::lock::Lock;

use crate::Engine;

impl Engine {
    fn zones(&self) -> BTreeSet<ZoneId> {
        self.desired.lock.zones.iter().cloned().chain(self.cluster().zone()).collect()
    }

    pub(crate) async fn observe_zones(&self, observed: &mut Observed) -> Result<()> {
        for zone in
            self.zones().into_iter().filter(|_| !self.caller.is_operator() || self.cluster().spec.operator.machines)
        {
            let title = match self.cluster().zone().as_ref() == Some(&zone) {
                true => format!("cannot read the zone {}", zone.name),
                false => format!(
                    "cannot clear the former zone {}; if it has gone, delete it under `zones` in cluster.lock",
                    zone.name
                ),
            };
            let records = async { clouds::zone(&zone)?.records().await }.await.context(title)?;
            observed.zones.insert(zone, records);
        }
        Ok(())
    }

    /// Updates the DNS records and returns the new lock. A zone is in the lock from before its first record is written
    /// until its last record is deleted.
    pub(crate) async fn update_dns(&self, records: &Records, observed: &Observed) -> Result<Lock> {
        let (cluster, id) =
            (self.cluster(), observed.owner.or(self.desired.secrets.as_ref().map(|secrets| secrets.cluster_id)));
        let (current, going) = match records {
            Records::All => (cluster.zone(), &[][..]),
            Records::Without(nodes) => (cluster.zone(), nodes.as_slice()),
            Records::None => (None, &[][..]),
        };
        let mut lock = self.desired.lock.clone();
        let mut record = |zones: Vec<ZoneId>| match std::mem::replace(&mut lock.zones, zones) == lock.zones {
            true => Ok(()),
            false => self.workspace.write_lock(&lock),
        };
        record(self.zones().into_iter().collect())?;
        let ttl = cluster.spec.dns.as_ref().and_then(|dns| dns.ttl).unwrap_or(Interval::minutes(5)).duration().as_secs()
            as u32;
        // If a zone moves to another provider, all records are written there before the old provider's are deleted.
        let (new, old): (Vec<_>, Vec<_>) = self.zones().into_iter().partition(|zone| Some(zone) == current.as_ref());
        for zone in new.iter().chain(&old) {
            let (client, none) = (clouds::zone(zone)?, BTreeSet::new());
            let wanted = if new.contains(zone) { dns::wanted(cluster, observed, going)? } else { BTreeSet::new() };
            let edits = dns::edits(zone, id, &client.records().await?, &wanted)?;
            for (remove, add) in [(&none, &edits.announce), (&edits.remove, &edits.add), (&edits.retract, &none)] {
                client.edit(remove, add, ttl).await?;
            }
        }
        record(new).map(|()| lock)
    }
}

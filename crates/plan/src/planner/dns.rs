//! Places the steps that update DNS records among the other steps of a plan.

use std::collections::BTreeSet;

use super::draft::Draft;
use crate::{Action, Operation, Records, Refusal, Setting, Step, dns, nodes_of};

impl Draft<'_> {
    /// Inserts the DNS updates into the plan. A machine's address is removed from the zone before the machine is
    /// deleted, since the cloud then gives the address to somebody else.
    pub fn keep_dns(&mut self) -> Result<(), Refusal> {
        let (cluster, observed, id) =
            (&self.desired.cluster, self.observed, self.desired.secrets.as_ref().map(|secrets| secrets.cluster_id));
        let Some(target) =
            cluster.zone().or(observed.zones.keys().next().cloned()).filter(|_| !observed.zones.is_empty())
        else {
            return Ok(());
        };
        let (wanted, none) = (dns::wanted(cluster, observed, &[])?, BTreeSet::new());
        let (mut changes, mut differs) = (Vec::new(), self.desired.lock.zones != Vec::from_iter(cluster.zone()));
        for (zone, found) in &observed.zones {
            let is_current = Some(zone) == cluster.zone().as_ref();
            self.plan.notes.extend(if is_current { dns::check_names(cluster, found, id)? } else { Vec::new() });
            let edits = dns::edits(zone, id, found, if is_current { &wanted } else { &none })?;
            differs |= edits != dns::Edits::default();
            changes.extend(edits.changes(zone));
        }
        let step =
            |records, reason: &str| Step::new(Operation::UpdateDns { zone: target.name.clone(), records }, reason);
        let follows_nodes = dns::follows_nodes(cluster);
        let lacks_balancer = observed.cloud_state.as_ref().is_some_and(|cloud_state| cloud_state.balancer.is_none());
        let mut addresses_change = false;
        for stage in std::mem::take(&mut self.plan.stages) {
            let mut going = nodes_of(&stage, &[Action::DeleteMachine, Action::WipeHost]);
            going.extend(stage.iter().filter(|step| loses_address(step)).filter_map(Step::node));
            let coming = nodes_of(&stage, &[Action::CreateMachine, Action::ClaimMachine, Action::MoveNode]);
            let balancer = stage.iter().find(|step| step.action() == Action::UpdateBalancer);

            addresses_change |= follows_nodes && !(going.is_empty() && coming.is_empty());
            addresses_change |= balancer.is_some() && lacks_balancer;
            if (follows_nodes && !going.is_empty()) || balancer.is_some_and(loses_address) {
                let records = Records::Without(going.into_iter().cloned().collect());
                self.plan.stage([step(records, "what is about to go gets no more traffic")]);
            }
            self.plan.stages.push(stage);
        }
        if addresses_change {
            self.plan.stage([step(Records::All, "the records follow the new addresses").changing(changes)]);
        } else if differs {
            self.plan.stage([step(Records::All, "some records differ from the file").changing(changes)]);
        }
        Ok(())
    }
}

fn loses_address(step: &Step) -> bool {
    step.changes.iter().any(|change| change.setting == Setting::PublicAddress && change.old.is_some())
}

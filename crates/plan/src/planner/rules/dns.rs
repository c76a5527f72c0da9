//! Places the steps that update DNS records among the other steps of a plan.

use std::collections::BTreeSet;

use crate::planner::wanted::Wanted;
use crate::{Action, Change, Observed, Operation, Plan, Records, Refusal, Setting, Step, dns, nodes_of};

/// How the zones differ from the file, before any machine comes or goes.
struct Comparison {
    differs: bool,
    changes: Vec<Change>,
    notes: Vec<String>,
}

fn compare_zones(wanted: &Wanted<'_>, observed: &Observed) -> Result<Comparison, Refusal> {
    let cluster = wanted.cluster;
    let id = wanted.desired.secrets.as_ref().map(|secrets| secrets.cluster_id);
    let records = dns::wanted(cluster, observed, &[])?;
    let has_other_zone = wanted.desired.lock.zones != Vec::from_iter(cluster.zone());
    let mut comparison = Comparison { differs: has_other_zone, changes: Vec::new(), notes: Vec::new() };
    for (zone, found) in &observed.zones {
        let edits = if Some(zone) == cluster.zone().as_ref() {
            comparison.notes.extend(dns::check_names(cluster, found, id)?);
            dns::edits(zone, id, found, &records)?
        } else {
            dns::edits(zone, id, found, &BTreeSet::new())?
        };
        comparison.differs |= edits != dns::Edits::default();
        comparison.changes.extend(edits.changes(zone));
    }
    Ok(comparison)
}

/// Returns the plan with its DNS updates. A machine's address is removed from the zone before the machine is deleted,
/// since the cloud then gives the address to somebody else.
pub fn keep_records(wanted: &Wanted<'_>, observed: &Observed, mut plan: Plan) -> Result<Plan, Refusal> {
    let Some(first_zone) = observed.zones.keys().next() else { return Ok(plan) };
    let zone = wanted.cluster.zone().unwrap_or(first_zone.clone());
    let comparison = match compare_zones(wanted, observed) {
        Ok(comparison) => comparison,
        Err(refusal) if wanted.orders.leave_addons => {
            plan.notes.push(format!("warning: DNS is left as it is: {}", refusal.why.cause));
            return Ok(plan);
        }
        Err(refusal) => return Err(refusal),
    };
    plan.notes.extend(comparison.notes);

    let update = |records, reason: &str| Step::new(Operation::UpdateDns { zone: zone.name.clone(), records }, reason);
    let follows_nodes = dns::follows_nodes(wanted.cluster);
    let lacks_balancer = observed.cloud_state.as_ref().is_some_and(|cloud_state| cloud_state.balancer.is_none());
    let mut addresses_change = false;
    for stage in std::mem::take(&mut plan.stages) {
        let mut going = nodes_of(&stage, &[Action::DeleteMachine, Action::WipeHost]);
        going.extend(stage.iter().filter(|step| loses_address(step)).filter_map(Step::node));
        let coming = nodes_of(&stage, &[Action::CreateMachine, Action::ClaimMachine, Action::MoveNode]);
        let balancer = stage.iter().find(|step| step.action() == Action::UpdateBalancer);

        addresses_change |= follows_nodes && !(going.is_empty() && coming.is_empty());
        addresses_change |= balancer.is_some() && lacks_balancer;
        if (follows_nodes && !going.is_empty()) || balancer.is_some_and(loses_address) {
            let records = Records::Without(going.into_iter().cloned().collect());
            plan.stage([update(records, "what is about to go gets no more traffic")]);
        }
        plan.stage(stage);
    }
    if addresses_change {
        plan.stage([update(Records::All, "the records follow the new addresses").changing(comparison.changes)]);
    } else if comparison.differs {
        plan.stage([update(Records::All, "some records differ from the file").changing(comparison.changes)]);
    }
    Ok(plan)
}

fn loses_address(step: &Step) -> bool {
    step.changes.iter().any(|change| change.setting == Setting::PublicAddress && change.old.is_some())
}

//! The steps of `reboot`, which applies none of the file's pending changes.

use std::collections::BTreeMap;

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;

use super::guards;
use super::picture::Picture;
use super::rules::rollout::{self, Turn};
use super::segment::Segment;
use super::wanted::Wanted;
use crate::{Desired, Observed, Operation, Plan, Refusal};

/// Refuses to reboot anything but running nodes of the file, under the names that they have themselves.
fn require_running(picture: &Picture<'_>, nodes: &[NodeDecl<'_>], names: &[Name]) -> Result<(), Refusal> {
    let observed = picture.observed;
    for name in names {
        if observed.spec(name).is_none() || nodes.iter().all(|node| node.name != *name) {
            let cause = match picture.why_unreachable(name) {
                Some(why) => format!("cannot reboot {name}: {why}"),
                None => format!("cannot reboot {name}: it is no running node of the file"),
            };
            let cure = "`kubestead status` shows more, and `kubestead apply` starts a stopped machine";
            return Err(Refusal::new(cause, cure));
        }
    }
    for (name, report) in observed.reports() {
        if let Some(enrolment) = report.enrolment.as_ref().filter(|enrolment| enrolment.name != *name) {
            let cause = format!("the file calls the node {} {name}", enrolment.name);
            return Err(Refusal::new(cause, "`kubestead plan` says how to mend that"));
        }
    }
    Ok(())
}

pub fn plan_reboot(desired: &Desired, observed: &Observed, names: &[Name]) -> Result<Plan, Refusal> {
    let nodes = observed.nodes(&desired.cluster);
    let wanted = Wanted::new(desired, observed, &nodes);
    let picture = Picture::new(desired, observed);
    require_running(&picture, &nodes, names)?;

    let mut groups = BTreeMap::<Option<&Name>, Vec<&NodeDecl<'_>>>::new();
    for node in nodes.iter().filter(|node| names.contains(&node.name)) {
        groups.entry(node.pool.map(|pool| &pool.name)).or_default().push(node);
    }
    let turn = |node: &&NodeDecl<'_>| Turn {
        step: rollout::machine_restart(Operation::RebootNode, node, "it was asked for"),
        drain_reason: Some("it reboots".into()),
    };
    let mut segment = Segment::default();
    for group in groups.values() {
        for batch in rollout::in_order(&wanted, &picture, group).chunks(wanted.batch_size(group[0].pool)) {
            segment.append(rollout::batch(&picture, batch.iter().map(turn).collect())?);
        }
    }
    let plan = segment.into_plan();
    guards::not_paused(observed, &plan)?;
    Ok(plan)
}

//! The steps of `reboot`, which applies none of the file's pending changes.

use std::collections::BTreeMap;

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::Component;

use super::draft::Draft;
use super::guards;
use crate::{Desired, Disruption, Observed, Operation, Plan, Refusal, Step};

/// Returns a step in which the whole machine goes down.
pub(super) fn step(operation: fn(Name) -> Operation, node: &NodeDecl<'_>, reason: &str) -> Step {
    let restarts =
        Component::ALL.into_iter().filter(|component| node.is_control_plane() || !component.is_control_plane());
    Step::new(operation(node.name.clone()), reason).restarting(restarts.collect()).disrupting(Disruption::Pods)
}

pub fn plan_reboot(desired: &Desired, observed: &Observed, names: &[Name]) -> Result<Plan, Refusal> {
    let nodes = observed.nodes(&desired.cluster);
    let (mut draft, mut groups) =
        (Draft::new(desired, observed, &nodes), BTreeMap::<Option<&Name>, Vec<&NodeDecl<'_>>>::new());
    if let Some(name) =
        names.iter().find(|name| observed.spec(name).is_none() || nodes.iter().all(|node| node.name != **name))
    {
        let why = draft.why_unreachable(name).unwrap_or("it is no running node of the file".into());
        return Err(Refusal::new(
            format!("cannot reboot {name}: {why}"),
            "`kubestead status` shows more, and `kubestead apply` starts a stopped machine",
        ));
    }
    let stamps = observed.reports().filter_map(|(name, report)| Some((name, &report.enrolment.as_ref()?.name)));
    if let Some((name, own)) = stamps.into_iter().find(|(name, own)| name != own) {
        return Err(Refusal::new(
            format!("the file calls the node {own} {name}"),
            "`kubestead plan` says how to mend that",
        ));
    }
    for node in nodes.iter().filter(|node| names.contains(&node.name)) {
        groups.entry(node.pool.map(|pool| &pool.name)).or_default().push(node);
    }
    let step =
        |node: &&NodeDecl<'_>| (step(Operation::RebootNode, node, "it was asked for"), Some("it reboots".into()));
    for group in groups.values() {
        for batch in draft.in_turn(group).chunks(draft.batch(group[0].pool)) {
            draft.put_batch(batch.iter().map(step).collect())?;
        }
    }
    guards::not_paused(observed, &draft.plan).map(|()| draft.plan)
}

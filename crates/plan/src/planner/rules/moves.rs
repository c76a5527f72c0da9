//! Generations that cannot wait for a rollout: the fix for a first generation that never worked, and a change of
//! address.

use std::net::Ipv4Addr;

use kubestead_protocol::Report;
use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::NodeSpec;

use super::etcd;
use super::generations::Comparer;
use crate::planner::blocker::Blocker;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Binaries, Disruption, Observed, Operation, Part, Refusal, Step};

/// Returns the binaries for a generation that must not upgrade the node. The node gets the file's settings, and gets
/// the file's binaries only if it already runs those versions of Kubernetes and etcd.
fn binaries_without_upgrade(wanted: &Wanted<'_>, observed: &Observed, running: &NodeSpec) -> Binaries {
    let target = wanted.route.target();
    let is_there = target.admits(running.kubernetes) && running.api_version().is_none_or(|api| target.admits(api));
    let etcd = wanted.desired.locked(target, observed.arch(&running.name)).and_then(|release| release.binary("etcd"));
    let same_etcd = running.binary("etcd").is_none_or(|old| etcd.is_some_and(|(version, _)| version == old.version));
    Binaries { release: target, part: if is_there && same_etcd { Part::Whole } else { Part::Agent } }
}

fn has_run_etcd(report: &Report) -> bool {
    report.has_etcd_data || report.had_etcd_data
}

fn has_etcd_started(observed: &Observed) -> bool {
    observed.reports().any(|(_, report)| has_run_etcd(report))
}

/// Returns the address that the roster has for a node, if the node runs with another.
fn new_address(picture: &Picture<'_>, running: &NodeSpec) -> Option<Ipv4Addr> {
    let address = picture.roster.members.get(&running.name)?.address;
    (address != running.address).then_some(address)
}

/// Returns the steps that reconfigure nodes which have never been healthy, while the API does not answer. Such nodes
/// have nothing to lose, so they need no rollout.
pub fn correct_first_generations(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    nodes: &[&NodeDecl<'_>],
) -> Result<Vec<Step>, Blocker> {
    let observed = picture.observed;
    let mut steps = Vec::new();
    if observed.api.is_ok() {
        return Ok(steps);
    }
    let has_etcd_started = has_etcd_started(observed);
    let mut corrected = picture.clone();
    for node in nodes.iter().filter(|node| observed.report(&node.name).is_some_and(|report| !report.proven)) {
        let Some(running) = observed.spec(&node.name) else { continue };
        if has_etcd_started && new_address(picture, running).is_some() {
            continue;
        }
        let binaries = binaries_without_upgrade(wanted, observed, running);
        let Some(step) = Comparer::new(wanted, binaries).step(&corrected, node)? else { continue };
        let operation = Operation::ConfigureNode { node: node.name.clone(), binaries };
        let reason = "it has never been healthy, and its configuration differs".into();
        let step = Step { operation, reason, ..step };
        corrected.apply(&step);
        steps.push(step);
    }
    Ok(steps)
}

/// Plans the generations of the nodes whose addresses have changed: members one at a time, and then all workers.
pub fn move_nodes(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &[&NodeDecl<'_>]) -> Result<Segment, Blocker> {
    let observed = picture.observed;
    let mut segment = Segment::default();
    if !observed.has_served() || !has_etcd_started(observed) {
        return Ok(segment);
    }
    let mut members = Vec::new();
    let mut workers = Vec::new();
    let mut moved = picture.clone();
    for node in nodes {
        let Some((report, running)) = observed.report(&node.name).zip(observed.spec(&node.name)) else { continue };
        let Some(address) = new_address(picture, running) else { continue };
        if node.is_control_plane() {
            require_started_member(observed, &node.name, report, running.address)?;
        }
        let binaries = binaries_without_upgrade(wanted, observed, running);
        let Some(step) = Comparer::new(wanted, binaries).step(&moved, node)? else { continue };
        let operation = Operation::MoveNode { node: node.name.clone(), binaries };
        let reason = format!("its address changes from {} to {address}", running.address);
        let step = Step { operation, reason, disruption: Disruption::Pods, ..step };
        moved.apply(&step);
        if !node.is_control_plane() {
            workers.push(step);
        } else if report.facts.mtu.is_none() {
            // A member that has lost its old address is down already, so it moves first and the others wait for it.
            members.insert(0, step);
        } else {
            members.push(step);
        }
    }
    if !members.is_empty() {
        require_members_can_meet(picture)?;
    }
    for step in members {
        etcd::require_quorum_during(picture, &step)?;
        segment.stage([step]);
    }
    segment.stage(workers);
    Ok(segment)
}

/// Refuses to move a founding member that has never started, since the others expect it at its old address.
fn require_started_member(observed: &Observed, name: &Name, report: &Report, old: Ipv4Addr) -> Result<(), Refusal> {
    if has_run_etcd(report) || observed.etcd_member(name).is_some_and(|member| member.learner) {
        return Ok(());
    }
    Err(Refusal::new(
        format!("etcd was founded with {name} at {old}, and that member has never started"),
        "give it that address until the cluster serves, or run `kubestead destroy` to start afresh",
    ))
}

/// Refuses a move if most members have lost their old addresses. etcd needs a quorum to record a member's new address,
/// and that quorum must form at the old addresses.
fn require_members_can_meet(picture: &Picture<'_>) -> Result<(), Refusal> {
    let observed = picture.observed;
    let has_lost_address = |name: &Name| {
        let survey = observed.machines.get(name).and_then(|machine| machine.survey.as_ref());
        survey.zip(observed.spec(name)).is_some_and(|(survey, spec)| !survey.addresses.contains(&spec.address))
    };
    let members = picture.roster.control_plane().count();
    let moved = picture.roster.control_plane().filter(|(name, _)| has_lost_address(name)).count();
    if members > 1 && moved * 2 > members {
        return Err(Refusal::new(
            format!(
                "{moved} of {members} control-plane nodes have lost their addresses, so etcd has no quorum to learn the new ones"
            ),
            "give those hosts their old addresses as well, declare the new ones as `privateAddress`, and run this again",
        ));
    }
    Ok(())
}

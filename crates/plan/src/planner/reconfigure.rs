//! Changes to nodes that have a configuration already.

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_spec::roster::Roster;

use super::guards;
use crate::{Action, Desired, Disruption, Observed, Refusal, Step, diff, node_spec};

#[derive(Default)]
pub(super) struct Changes {
    /// Nodes that have never been healthy, in a cluster that does not answer. They have nothing to lose.
    pub afresh: Vec<Step>,
    /// Stages.
    pub moves: Vec<Vec<Step>>,
    /// One node at a time, and the control plane first.
    pub rolling: Vec<Step>,
}

/// `nodes` is in the order of `Cluster::nodes`.
pub(super) fn decide(
    desired: &Desired,
    observed: &Observed,
    roster: &Roster,
    nodes: &[&NodeDecl<'_>],
) -> Result<Changes, Refusal> {
    let (mut changes, mut workers) = (Changes::default(), Vec::new());
    let started = observed.reports().any(|(_, report)| report.has_etcd_data || report.had_etcd_data);
    for node in nodes {
        let running = observed.report(&node.name).zip(observed.spec(&node.name)).zip(roster.members.get(&node.name));
        let release = desired.release(observed, observed.arch(&node.name));
        let Some((((report, old), member), release)) = running.zip(release) else { continue };
        let new = node_spec(desired, release, node, member)?.redacted();
        if new == *old {
            continue;
        }
        guards::in_place(old, &new)?;
        let restarts: Vec<Component> = diff::restarts(old, &new, &report.facts);
        let step = |action, reason: String| {
            Step::new(action, &node.name, reason).restarting(restarts).changing(diff::changes(old, &new))
        };

        if old.address != new.address
            && started
            && node.is_control_plane()
            && !report.has_etcd_data
            && !report.had_etcd_data
        {
            let cause =
                format!("etcd was founded with {} at {}, and that member has never started", node.name, old.address);
            return Err(Refusal::new(
                cause,
                "give it that address until the cluster serves, or run `kubestead destroy` to start afresh",
            ));
        }
        if old.address != new.address && started {
            let reason = format!("its address changes from {} to {}", old.address, new.address);
            let step = Step { disruption: Disruption::Pods, ..step(Action::MoveNode, reason) };
            match node.is_control_plane() {
                // One that has lost its old address is down already, and the others must wait for it.
                true if report.facts.mtu.is_none() => changes.moves.insert(0, vec![step]),
                true => changes.moves.push(vec![step]),
                false => workers.push(step),
            }
        } else if !report.proven && observed.api.is_err() {
            changes
                .afresh
                .push(step(Action::ConfigureNode, "it has never been healthy, and its configuration differs".into()));
        } else {
            let rolled_back =
                report.failed.as_ref().map(|failure| format!("; the last change was rolled back: {}", failure.reason));
            changes.rolling.push(step(
                Action::ReconfigureNode,
                format!("its configuration differs{}", rolled_back.unwrap_or_default()),
            ));
        }
    }
    if !changes.moves.is_empty() {
        members_can_meet(observed, roster)?;
    }
    changes.moves.push(workers);
    Ok(changes)
}

/// etcd learns a member's new address only by a majority, which must meet at the old ones.
fn members_can_meet(observed: &Observed, roster: &Roster) -> Result<(), Refusal> {
    let gone = |(name, _): &(&kubestead_spec::Name, _)| {
        let survey = observed.machines.get(*name).and_then(|machine| machine.survey.as_ref());
        survey
            .zip(observed.spec(name))
            .is_some_and(|(survey, spec): (_, &NodeSpec)| !survey.addresses.contains(&spec.address))
    };
    let (members, moved) = (roster.control_plane().count(), roster.control_plane().filter(gone).count());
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

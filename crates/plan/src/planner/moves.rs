//! Generations that cannot wait for a rollout: the fix for a first generation that never worked, and a change of
//! address.

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::NodeSpec;
use kubestead_spec::roster::Roster;

use super::draft::Draft;
use crate::{Binaries, Disruption, Observed, Operation, Part, Refusal, Step};

impl<'a> Draft<'a> {
    /// Returns the binaries for a generation that must not upgrade the node. The node gets the file's settings, and
    /// gets the file's binaries only if it already runs those versions of Kubernetes and etcd.
    fn staying(&self, running: &NodeSpec) -> Binaries {
        let target = self.route.target();
        let is_there = target.admits(running.kubernetes) && running.api_version().is_none_or(|api| target.admits(api));
        let etcd =
            self.desired.locked(target, self.observed.arch(&running.name)).and_then(|release| release.binary("etcd"));
        let same_etcd =
            running.binary("etcd").is_none_or(|old| etcd.is_some_and(|(version, _)| version == old.version));
        Binaries { release: target, part: if is_there && same_etcd { Part::Whole } else { Part::Agent } }
    }

    fn has_started(&self) -> bool {
        self.observed.reports().any(|(_, report)| report.has_etcd_data || report.had_etcd_data)
    }

    fn moves_away(&self, running: &NodeSpec) -> bool {
        self.roster.members.get(&running.name).is_some_and(|member| member.address != running.address)
    }

    /// Returns the steps that reconfigure nodes which have never been healthy, while the API does not answer. Such
    /// nodes have nothing to lose, so they need no rollout.
    pub fn afresh(&mut self, nodes: &[&NodeDecl<'a>]) -> Result<Vec<Step>, Refusal> {
        let (observed, started, mut steps) = (self.observed, self.has_started(), Vec::new());
        for node in nodes
            .iter()
            .filter(|node| observed.api.is_err() && observed.report(&node.name).is_some_and(|report| !report.proven))
        {
            let Some(running) = observed.spec(&node.name).filter(|running| !started || !self.moves_away(running))
            else {
                continue;
            };
            let binaries = self.staying(running);
            if let Some(step) = self.change(node, binaries)? {
                let operation = Operation::ConfigureNode { node: node.name.clone(), binaries };
                let reason = "it has never been healthy, and its configuration differs".into();
                steps.push(Step { operation, reason, ..step });
            }
        }
        Ok(steps)
    }

    pub fn moves(&mut self, nodes: &[&NodeDecl<'a>]) -> Result<(), Refusal> {
        let (observed, mut control_plane_nodes, mut workers) = (self.observed, Vec::new(), Vec::new());
        for node in nodes.iter().filter(|_| observed.has_served()) {
            let running = observed.report(&node.name).zip(observed.spec(&node.name));
            let Some((report, old)) = running.filter(|(_, old)| self.moves_away(old) && self.has_started()) else {
                continue;
            };
            if node.is_control_plane()
                && !report.has_etcd_data
                && !report.had_etcd_data
                && observed.etcd_member(&node.name).is_none_or(|member| !member.learner)
            {
                let cause = format!(
                    "etcd was founded with {} at {}, and that member has never started",
                    node.name, old.address
                );
                return Err(Refusal::new(
                    cause,
                    "give it that address until the cluster serves, or run `kubestead destroy` to start afresh",
                ));
            }
            let binaries = self.staying(old);
            let Some(step) = self.change(node, binaries)? else { continue };
            let reason =
                format!("its address changes from {} to {}", old.address, self.roster.members[&node.name].address);
            let operation = Operation::MoveNode { node: node.name.clone(), binaries };
            let step = Step { operation, reason, disruption: Disruption::Pods, ..step };
            match node.is_control_plane() {
                // A member that has lost its old address is down already, so it moves first and the others wait for it.
                true if report.facts.mtu.is_none() => control_plane_nodes.insert(0, step),
                true => control_plane_nodes.push(step),
                false => workers.push(step),
            }
        }
        if !control_plane_nodes.is_empty() {
            members_can_meet(observed, &self.roster)?;
        }
        for step in control_plane_nodes {
            self.keep_quorum(&step)?;
            self.plan.stage([step]);
        }
        self.plan.stage(workers);
        Ok(())
    }
}

/// Refuses a move if most members have lost their old addresses. etcd needs a quorum to record a member's new address,
/// and that quorum must form at the old addresses.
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

//! The steps just before the first disruption. They settle what a killed run has left, and send nodes their new
//! binaries.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::Component;

use crate::objects::cordon;
use crate::planner::segment::Segment;
use crate::{Action, Binaries, Observed, Operation, Step, nodes_of};

/// The rest of a plan, split into the stages before the preparations and those after them.
pub struct Preparations<'a> {
    pub observed: &'a Observed,
    pub nodes: &'a [&'a NodeDecl<'a>],
    pub before: &'a Segment,
    pub after: &'a Segment,
}

impl<'a> Preparations<'a> {
    /// Plans the preparations. `new_binaries` has, for each node, the generations that bring it new binaries.
    pub fn segment(&self, new_binaries: &BTreeMap<Name, Vec<Binaries>>) -> Segment {
        let mut segment = Segment::of(self.await_trials());
        segment.stage(self.lift_cordons());
        segment.stage(self.send_binaries(new_binaries));
        segment
    }

    fn all_stages(&self) -> impl Iterator<Item = &'a Vec<Step>> {
        self.before.stages().chain(self.after.stages())
    }

    /// Returns the nodes that have not been removed by now.
    fn remaining(&self) -> impl Iterator<Item = &'a Name> {
        let removed = BTreeSet::from_iter(nodes_of(self.before.steps(), &[Action::RemoveNode]));
        self.nodes.iter().map(|node| &node.name).filter(move |name| !removed.contains(name))
    }

    /// Returns the steps that wait for generations on trial. There is no wait if the plan gives the node another
    /// generation anyway, except during an upgrade.
    fn await_trials(&self) -> Vec<Step> {
        let steps = || self.all_stages().flatten();
        let changing = BTreeSet::from_iter(nodes_of(steps(), &[Action::ReconfigureNode, Action::MoveNode]));
        let upgrades =
            steps().flat_map(|step| &step.changes).any(|change| change.setting.is_binary_of(Component::ApiServer));
        let mut waits = Vec::new();
        for name in self.remaining().filter(|name| !self.observed.is_paused(name)) {
            let is_undecided =
                self.observed.report(name).is_some_and(|report| report.trial().is_some() && report.failed.is_none());
            if is_undecided && (upgrades || !changing.contains(name)) {
                waits.push(Step::new(Operation::AwaitNode(name.clone()), "an earlier run's change is on trial"));
            }
        }
        waits
    }

    /// Returns the nodes in the first batch of each pool, and of the control plane, that the plan drains.
    fn drained_first(&self) -> BTreeSet<&'a Name> {
        let pools: BTreeMap<&Name, Option<&Name>> =
            self.nodes.iter().map(|node| (&node.name, node.pool.map(|pool| &pool.name))).collect();
        let mut begun = BTreeSet::new();
        let mut first = BTreeSet::new();
        for stage in self.all_stages() {
            let mut batch = nodes_of(stage, &[Action::DrainNode, Action::CordonNode]);
            batch.retain(|name| pools.get(name).is_some_and(|pool| !begun.contains(pool)));
            begun.extend(batch.iter().map(|name| pools[name]));
            first.extend(batch);
        }
        first
    }

    /// Returns the steps that uncordon nodes which an earlier run cordoned. A node stays cordoned only if it is in the
    /// first batch of its group to be drained.
    fn lift_cordons(&self) -> Vec<Step> {
        let drained_first = self.drained_first();
        let is_cordoned = |name: &&Name| self.observed.node_object(name).is_some_and(cordon::is_ours);
        let lifted = self.remaining().filter(is_cordoned).filter(|name| !drained_first.contains(name));
        lifted.map(|name| Step::new(Operation::UncordonNode(name.clone()), "an earlier run has cordoned it")).collect()
    }

    fn send_binaries(&self, new_binaries: &BTreeMap<Name, Vec<Binaries>>) -> Vec<Step> {
        let still_to_change: BTreeSet<&Name> = self.after.steps().filter_map(Step::node).collect();
        let mut steps = Vec::new();
        for (node, generations) in new_binaries.iter().filter(|(node, _)| still_to_change.contains(node)) {
            let operation = Operation::StageNode { node: node.clone(), generations: generations.clone() };
            steps.push(Step::new(operation, "its new binaries arrive before anything stops"));
        }
        steps
    }
}

//! A plan that is being built, and the cluster as it will be after the steps so far.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::Name;
use kubestead_spec::cluster::{NodeDecl, Pool};
use kubestead_spec::roster::Roster;

use super::changes::Specs;
use super::forecast::Forecasts;
use crate::objects::cordon;
use crate::{Binaries, Desired, Disruption, Observed, Operation, Part, Plan, Route, Step, roster};

pub(super) struct Draft<'a> {
    pub desired: &'a Desired,
    pub observed: &'a Observed,
    /// The roster as it will be once the agents that answer now have received the update.
    pub roster: Roster,
    pub route: Route,
    pub plan: Plan,
    pub specs: Specs<'a>,
    pub forecasts: Forecasts,
    /// etcd's voting members.
    pub voters: BTreeSet<Name>,
    /// Nodes whose entry in etcd is no longer the one that was observed.
    pub dropped: BTreeSet<Name>,
    /// Nodes that this plan makes members of etcd.
    pub rejoined: BTreeSet<Name>,
    /// Nodes whose machines the plan has deleted or wiped, or that it has removed from the cluster.
    pub retired: BTreeSet<Name>,
    /// Nodes whose machines and identities come from this plan.
    pub fresh: BTreeSet<Name>,
    /// New nodes that no step has waited for yet.
    pub unproven: BTreeSet<Name>,
    /// Whether the plan needs a release that is not locked and cannot be guessed.
    pub lacks_forecast: bool,
    /// The number of nodes that each pool is to have.
    sizes: BTreeMap<&'a Name, usize>,
}

impl<'a> Draft<'a> {
    pub fn new(desired: &'a Desired, observed: &'a Observed, nodes: &[NodeDecl<'a>]) -> Self {
        let mut sizes = BTreeMap::new();
        nodes.iter().filter_map(|node| node.pool).for_each(|pool| *sizes.entry(&pool.name).or_default() += 1);
        let recorded = observed.roster.iter().flat_map(Roster::control_plane).map(|(name, _)| name);
        let votes =
            |name: &&Name| observed.etcd.is_err() || observed.etcd_member(name).is_some_and(|member| !member.learner);
        let mut voters: BTreeSet<Name> = recorded.filter(votes).cloned().collect();
        // Nothing is known of a member that someone has added by hand, so it counts as a voter that is down.
        let ours: BTreeSet<u64> = voters.iter().filter_map(|name| Some(observed.etcd_member(name)?.id)).collect();
        let strangers = observed.etcd.iter().flatten().filter(|member| !member.learner && !ours.contains(&member.id));
        voters.extend(strangers.filter_map(|member| format!("member-{:x}", member.id).parse().ok()));
        Self {
            desired,
            observed,
            roster: roster::next(&desired.cluster, observed),
            route: Route::new(desired, observed),
            plan: Plan::default(),
            specs: Specs::default(),
            forecasts: Forecasts::default(),
            voters,
            retired: BTreeSet::new(),
            dropped: BTreeSet::new(),
            rejoined: BTreeSet::new(),
            fresh: BTreeSet::new(),
            unproven: BTreeSet::new(),
            lacks_forecast: false,
            sizes,
        }
    }

    pub fn whole(&self) -> Binaries {
        Binaries { release: self.route.target(), part: Part::Whole }
    }

    /// Returns why no step can be taken on a node, or `None` if the node is reachable.
    pub fn why_unreachable(&self, name: &Name) -> Option<String> {
        let joining = self.observed.is_joined(name) && self.observed.spec(name).is_none();
        let machine = self.observed.machines.get(name).filter(|_| !self.fresh.contains(name))?;
        machine.why_unreachable().or(joining.then(|| "it is still joining".into()))
    }

    /// Returns the nodes that the plan deals with, and adds notes about the nodes that are left out.
    pub fn reachable<'n>(&mut self, nodes: &'n [NodeDecl<'a>]) -> Vec<&'n NodeDecl<'a>> {
        let (observed, orders) = (self.observed, &self.desired.orders);
        let revoked = self.desired.cluster.nodes().into_iter().filter(|node| observed.is_revoked(&node.name));
        self.plan.notes.extend(revoked.map(|node| format!("{} is left out: it has been revoked", node.name)));
        let mut reachable = Vec::new();
        for node in nodes {
            match self.why_unreachable(&node.name).filter(|_| !orders.replace.contains(&node.name)) {
                Some(_) if orders.forget.contains(&node.name) => {}
                Some(why_unreachable) => self.plan.notes.push(format!("{} is left out: {why_unreachable}", node.name)),
                None => reachable.push(node),
            }
        }
        reachable
    }

    pub fn is_cordoned(&self, name: &Name) -> bool {
        self.observed.node_object(name).is_some_and(cordon::is_ours) && !self.retired.contains(name)
    }

    /// Returns whether a node may have pods, and there is another node for them to move to. The API need not answer
    /// now, since a drain waits for it.
    pub fn can_drain(&self, name: &Name) -> bool {
        let mut nodes = self.roster.members.keys().filter(|other| !self.retired.contains(*other)).chain(&self.fresh);
        self.is_configured(name) && self.observed.may_have_pods() && nodes.any(|other| other != name)
    }

    pub fn drain(&self, name: &Name, reason: &str, is_leaving: bool) -> Step {
        Step::new(Operation::DrainNode { node: name.clone(), is_leaving }, reason).disrupting(Disruption::Drain)
    }

    pub fn publish_objects(&self, reason: &str) -> Step {
        Step::new(Operation::PublishObjects { cluster: self.desired.cluster.name().clone() }, reason)
    }

    /// Returns how many nodes of a pool may be down at once. `None` stands for the control plane.
    pub fn batch(&self, pool: Option<&Pool>) -> usize {
        let size = pool.and_then(|pool| self.sizes.get(&pool.name)).copied().unwrap_or(1);
        self.desired.cluster.rollout(pool).max_unavailable.of(size)
    }

    /// Plans a wait for the new nodes, so that they serve before any other node is disrupted.
    pub fn await_unproven(&mut self) {
        let waits = std::mem::take(&mut self.unproven).into_iter();
        self.plan.stage(
            waits.map(|name| Step::new(Operation::AwaitNode(name), "it serves before another node is disrupted")),
        );
    }
}

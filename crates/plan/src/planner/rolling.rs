//! The steps that take a group of nodes to their next generation, either in place or on new machines.

use std::collections::BTreeMap;

use kubestead_spec::Name;
use kubestead_spec::cluster::{NodeDecl, Strategy};
use kubestead_spec::node::Component;

use super::draft::Draft;
use crate::{Binaries, Change, Class, Operation, Refusal, Setting, Step};

/// The most passes that a rollout makes over a group. Most changes take one. A new token issuer takes one pass to be
/// accepted and one to be used, and a new agent may need one before those.
const MAX_PASSES: usize = 3;

/// Returns whether a change installs or runs something on the host, which nothing can undo in place.
fn prepares_the_host(change: &Change) -> bool {
    matches!(change.setting.keys().as_slice(), ["host", "prepare" | "packages", ..])
}

/// Returns whether a change is no reason to replace a machine and lose its disk. New keys and a new agent are examples.
fn keeps_the_machine(change: &Change) -> bool {
    change.class == Class::Live
        || change.setting == Setting::SigningKeys
        || change.setting.is_key_file()
        || change.setting.keys() == ["certificates", "anySigner"]
        || change.setting.is_binary_of(Component::Agent)
}

impl<'a> Draft<'a> {
    /// Returns the nodes in the order of a rollout. Nodes that an earlier run began to change come first, and then
    /// nodes that are unhealthy anyway.
    pub fn in_turn<'n>(&self, nodes: &[&'n NodeDecl<'a>]) -> Vec<&'n NodeDecl<'a>> {
        let mut nodes = nodes.to_vec();
        nodes.sort_by_cached_key(|node| {
            let report = self.observed.report(&node.name);
            let begun = report.is_some_and(|report| report.trial().is_some() || report.failed.is_some());
            let is_last = self.desired.orders.last.as_ref() == Some(&node.name);
            (!self.is_cordoned(&node.name), !begun, is_last, report.is_none_or(|report| report.is_healthy()))
        });
        nodes
    }

    /// Plans one batch: the drains, then the steps, then the uncordons. Each step comes with the reason for draining
    /// its node, or `None` if it needs no drain.
    pub fn put_batch(&mut self, batch: Vec<(Step, Option<String>)>) -> Result<(), Refusal> {
        let drained = batch.iter().filter_map(|(step, reason)| Some((step.node()?, reason.as_ref()?)));
        let drained: Vec<(&Name, &String)> = drained.filter(|(name, _)| self.can_drain(name)).collect();
        if batch.iter().any(|(step, _)| !step.restarts.is_empty()) {
            self.await_unproven();
        }
        let drains: Vec<Step> = drained.iter().map(|(name, reason)| self.drain(name, reason, false)).collect();
        let lifts: Vec<Step> = drained
            .iter()
            .map(|(name, _)| Step::new(Operation::UncordonNode((*name).clone()), "it takes pods again"))
            .collect();
        batch.iter().try_for_each(|(step, _)| self.keep_quorum(step))?;
        [drains, batch.into_iter().map(|(step, _)| step).collect(), lifts]
            .into_iter()
            .for_each(|stage| self.plan.stage(stage));
        Ok(())
    }

    /// Gives the nodes of one group these binaries and the file's settings, in as many passes as their changes need.
    pub fn roll(&mut self, nodes: &[&NodeDecl<'a>], binaries: Binaries) -> Result<(), Refusal> {
        for _ in 0..MAX_PASSES {
            let stages_before = self.plan.stages.len();
            self.roll_once(nodes, binaries)?;
            if self.plan.stages.len() == stages_before {
                break;
            }
        }
        Ok(())
    }

    fn roll_once(&mut self, nodes: &[&NodeDecl<'a>], binaries: Binaries) -> Result<(), Refusal> {
        let (size, mut batch) = (self.batch(nodes.first().and_then(|node| node.pool)), Vec::new());
        for node in self.in_turn(nodes) {
            let Some(step) = self.change(node, binaries)? else { continue };
            let cause = step.changes.iter().rfind(|change| change.class == Class::Drain);
            let reason = cause.map(|change| match &change.setting {
                Setting::KubeletVersion => "its kubelet takes another minor".into(),
                setting => format!("running pods do not follow {setting}"),
            });
            batch.push((step, reason));
            if batch.len() == size {
                self.put_batch(std::mem::take(&mut batch))?;
            }
        }
        self.put_batch(batch)
    }

    pub fn stand_in(&self, node: &NodeDecl<'a>) -> Result<NodeDecl<'a>, Refusal> {
        let name = node.name.stand_in().filter(|name| !self.observed.is_joined(name)).ok_or_else(|| {
            let cause = format!(
                "the name {0}-next, for the machine that stands in for {0}, is too long or is taken",
                node.name
            );
            Refusal::new(cause, "change this node in place")
        })?;
        Ok(NodeDecl { name, ..node.clone() })
    }

    /// Moves these nodes to new machines. Node names are fixed, so new machines are created twice: as stand-ins that
    /// take the pods, and then under the old names. No old machine is touched until every stand-in serves, and none is
    /// deleted until all are drained.
    fn replace(
        &mut self,
        old: &[&NodeDecl<'a>],
        causes: &BTreeMap<Name, Vec<Change>>,
        binaries: Binaries,
        removed_nodes: &mut Vec<Name>,
    ) -> Result<(), Refusal> {
        let stand_ins = old.iter().map(|node| self.stand_in(node)).collect::<Result<Vec<_>, _>>()?;
        let names: Vec<Name> = stand_ins.iter().map(|node| node.name.clone()).collect();
        removed_nodes.retain(|name| !names.contains(name));
        if let Some((name, why_unreachable)) = names
            .iter()
            .find_map(|name| Some((name, self.why_unreachable(name).filter(|_| !self.retired.contains(name))?)))
        {
            return Err(Refusal::new(
                format!("{name} stands in, but {why_unreachable}"),
                format!("bring it back, or pass --forget {name}"),
            ));
        }
        // Stand-ins that a killed run created may have been configured for an earlier edit.
        let mut stale = Vec::new();
        for node in &stand_ins {
            stale.extend(self.peek(node, binaries)?.map(|_| node.name.clone()));
        }
        self.retire(&stale, "it was made for another change")?;
        let new: Vec<&NodeDecl<'a>> = stand_ins.iter().filter(|node| !self.is_configured(&node.name)).collect();
        // A rollback must keep the stand-ins that have served, since they may run the pods of machines that are gone.
        let rollback: Vec<Name> =
            names.iter().filter(|name| !self.is_configured(name) || self.has_never_served(name)).cloned().collect();
        let cordoned = names.iter().filter(|name| self.is_cordoned(name));
        let lifts: Vec<Step> =
            cordoned.map(|name| Step::new(Operation::UncordonNode(name.clone()), "it stands in again")).collect();
        self.add_workers_at(&new, binaries.release, Some(&rollback))?;
        self.unproven.retain(|name| !names.contains(name));
        self.plan.stage(names.iter().map(|name| {
            Step::new(Operation::ProveNode(name.clone()), "it serves before an old machine drains")
                .rolling_back(&rollback)
        }));
        self.copy_images(&new);
        self.plan.stage(lifts);

        self.retire_for(
            &old.iter().map(|node| node.name.clone()).collect::<Vec<_>>(),
            "the pool changes on new machines",
            causes,
        )?;
        self.add_workers_at(old, binaries.release, None)?;
        self.copy_images(old);
        self.retire(&names, "it has stood in")
    }

    /// Returns the changes for which a node needs a new machine under the strategy `replace`, or `None` if it needs
    /// none.
    fn causes(&mut self, node: &NodeDecl<'a>, binaries: Binaries) -> Result<Option<Vec<Change>>, Refusal> {
        let Some(difference) = self.peek(node, binaries)?.filter(|_| !self.observed.is_joined(&node.name)) else {
            return Ok(None);
        };
        let restarts = difference.restarts.iter().any(|component| component.binary() != Component::Agent.binary())
            && !difference.changes.iter().all(keeps_the_machine);
        if !restarts && !difference.changes.iter().any(prepares_the_host) {
            return Ok(None);
        }
        let mut causes = difference.changes.clone();
        for change in &mut causes {
            if change.class != Class::Live || prepares_the_host(change) {
                change.class = Class::Replace;
            }
        }
        Ok(Some(causes))
    }

    /// Rolls out the workers' changes one pool after another, in the file's order.
    pub fn roll_pools(
        &mut self,
        workers: &[&NodeDecl<'a>],
        binaries: Binaries,
        removed_nodes: &mut Vec<Name>,
    ) -> Result<(), Refusal> {
        let (cluster, mut pools) = (&self.desired.cluster, BTreeMap::<&Name, Vec<&NodeDecl<'a>>>::new());
        for (node, pool) in workers.iter().filter_map(|node| Some((node, node.pool?))) {
            pools.entry(&pool.name).or_default().push(node);
        }
        for pool in &cluster.spec.pools {
            let (mut nodes, mut causes) = (pools.remove(&pool.name).unwrap_or_default(), BTreeMap::new());
            for node in nodes.iter().filter(|_| cluster.rollout(Some(pool)).strategy == Strategy::Replace) {
                causes.extend(self.causes(node, binaries)?.map(|changes| (node.name.clone(), changes)));
            }
            let old: Vec<&NodeDecl<'a>> = nodes.extract_if(.., |node| causes.contains_key(&node.name)).collect();
            // Stand-ins cannot take pods that need a node's volume, so a pool with volumes is replaced in batches.
            for batch in old.chunks(if pool.volume.is_some() { self.batch(Some(pool)) } else { usize::MAX }) {
                self.replace(batch, &causes, binaries, removed_nodes)?;
            }
            // Machines with an outdated image or type are replaced in batches, each only once its stand-in exists.
            let outdated: BTreeMap<Name, Vec<Change>> =
                nodes.iter().filter_map(|node| Some((node.name.clone(), self.outdated(node)?))).collect();
            let mut old: Vec<&NodeDecl<'a>> = nodes.extract_if(.., |node| outdated.contains_key(&node.name)).collect();
            old.sort_by_key(|node| node.name.stand_in().is_none_or(|stand_in| !removed_nodes.contains(&stand_in)));
            for batch in old.chunks(self.batch(Some(pool))) {
                self.replace(batch, &outdated, binaries, removed_nodes)?;
            }
            self.roll(&nodes, binaries)?;
            if binaries == self.whole() {
                self.resize(&nodes)?;
            }
        }
        Ok(())
    }
}

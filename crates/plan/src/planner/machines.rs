//! The steps that add machines to a cluster, replace them and remove them.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::roster::Roster;
use kubestead_spec::{Name, VersionRequest};

use super::destroy::host_title;
use super::draft::Draft;
use crate::roster::Holding;
use crate::{Action, BackupReason, Change, Class, Disruption, MachineState, Operation, Refusal, Setting, Step};

impl<'a> Draft<'a> {
    fn borrows(&self) -> bool {
        self.desired.cluster.spec.provider.borrows()
    }

    /// Returns the nodes that have left the file and can be removed now. Adds a note for each one that is out of reach.
    pub fn removed_nodes(&mut self, nodes: &[NodeDecl<'_>]) -> Result<Vec<Name>, Refusal> {
        let (observed, listed) = (self.observed, self.desired.cluster.nodes());
        let staying: BTreeSet<&Name> = nodes.iter().chain(&listed).map(|node| &node.name).collect();
        let held = observed.machines.iter().filter(|(_, machine)| !self.borrows() || machine.owner().is_some());
        let names: BTreeSet<&Name> = held.map(|(name, _)| name).chain(self.roster.members.keys()).collect();
        let mut removed_nodes = Vec::new();
        for name in names.difference(&staying).copied() {
            match observed
                .out_of_reach(&self.desired.cluster, name)
                .filter(|_| !self.desired.orders.forget.contains(name))
            {
                Some(why) => self.plan.notes.push(format!(
                    "{name} has left the file, but {why}. If it is gone for good, pass --forget {name}."
                )),
                None => removed_nodes.push(name.clone()),
            }
        }
        // No running node is removed while a new node is unreachable, since that is how a mistyped address looks.
        let is_unmet = |name: &&Name| !self.roster.members.contains_key(*name) && !observed.is_revoked(name);
        let silent = listed
            .iter()
            .map(|node| &node.name)
            .filter(is_unmet)
            .find_map(|name| Some((name, self.why_unreachable(name)?)));
        match silent.zip(removed_nodes.iter().find(|name| observed.spec(name).is_some() && !observed.is_revoked(name)))
        {
            Some(((new, why_unreachable), old)) => Err(Refusal::new(
                format!(
                    "{old} would be removed, but {new}, which is new, is not there to take over: {why_unreachable}"
                ),
                "nothing was changed; bring the new one up, or correct its entry",
            )),
            None => Ok(removed_nodes),
        }
    }

    /// Retires the nodes that have left the file, after waiting for any nodes that an earlier run created in their
    /// place.
    pub fn retire_after(&mut self, staying: &[&NodeDecl<'_>], removed_nodes: &[Name]) -> Result<(), Refusal> {
        let observed = self.observed;
        let unproven = |name: &&Name| {
            observed.spec(name).is_some()
                && self.has_never_served(name)
                && !self.retired.contains(*name)
                && !self.rejoined.contains(*name)
        };
        let waiting: Vec<Name> = staying
            .iter()
            .map(|node| &node.name)
            .filter(|_| !removed_nodes.is_empty())
            .filter(unproven)
            .cloned()
            .collect();
        self.unproven.extend(waiting);
        self.retire(removed_nodes, "it is no longer in the file")
    }

    /// Retires at once the nodes that a drain would not help, such as forgotten, revoked or unconfigured ones. Returns
    /// the nodes that are still to be replaced.
    pub fn clear_the_dead(
        &mut self,
        nodes: &[&NodeDecl<'a>],
        removed_nodes: &mut Vec<Name>,
    ) -> Result<BTreeSet<Name>, Refusal> {
        let (observed, orders) = (self.observed, &self.desired.orders);
        let is_idle = |name: &Name| observed.spec(name).is_none() || observed.is_revoked(name);
        let mut dead: Vec<Name> =
            removed_nodes.extract_if(.., |name| is_idle(name) || orders.forget.contains(name)).collect();
        dead.extend(
            orders
                .forget
                .iter()
                .filter(|name| self.roster.members.contains_key(*name) && !dead.contains(name))
                .cloned()
                .collect::<Vec<_>>(),
        );
        self.retire(&dead, "it has left the cluster")?;

        let changes_role = |node: &NodeDecl<'_>| {
            observed.spec(&node.name).is_some_and(|spec| spec.components.etcd.is_some() != node.is_control_plane())
        };
        // An outdated machine that runs no node yet is simply created again.
        let is_unfit = |node: &NodeDecl<'a>| is_idle(&node.name) && self.outdated(node).is_some();
        let replaced =
            nodes.iter().filter(|node| orders.replace.contains(&node.name) || changes_role(node) || is_unfit(node));
        let is_used = |name: &Name| {
            observed.machines.get(name).is_some_and(|machine| !self.borrows() || machine.owner().is_some())
        };
        // A worker that becomes a control-plane node is retired early, since it must be blank before new members join.
        let (early, late): (Vec<&&NodeDecl<'_>>, Vec<_>) = replaced
            .filter(|node| is_used(&node.name))
            .partition(|node| is_idle(&node.name) || (changes_role(node) && node.is_control_plane()));
        self.retire(&early.iter().map(|node| node.name.clone()).collect::<Vec<_>>(), "it is replaced")?;
        Ok(late.iter().map(|node| node.name.clone()).collect())
    }

    /// Plans machines, volumes, agents and roster entries for these nodes. Returns whether the roster gains a new
    /// identity or a new volume.
    pub fn provide(&mut self, nodes: &[&NodeDecl<'_>]) -> bool {
        let (observed, borrows) = (self.observed, self.borrows());
        let report = |name: &Name| observed.report(name).filter(|_| !self.retired.contains(name));
        let is_absent =
            |name: &Name| !borrows && (self.retired.contains(name) || !observed.machines.contains_key(name));
        let names = || nodes.iter().map(|node| &node.name);
        let creations: Vec<Step> = names()
            .filter(|name| is_absent(name))
            .map(|name| Step::new(Operation::CreateMachine(name.clone()), "it does not exist"))
            .collect();
        let blank = names().filter(|name| report(name).is_none_or(|report| report.enrolment.is_none()));
        let installs: Vec<Step> =
            blank.map(|name| Step::new(Operation::InstallAgent(name.clone()), "it is blank")).collect();
        let fresh: Vec<Name> = names().filter(|name| report(name).is_none()).cloned().collect();
        let volumes: Vec<Step> = nodes.iter().filter_map(|node| self.keep_volume(node)).collect();
        let is_first = !self.plan.has(Action::UpdateRoster);
        let has_new_device = |step: &Step| match (&step.operation, &observed.cloud_state) {
            (Operation::UpdateVolume(name), Some(cloud_state)) => !cloud_state.volumes.contains_key(name),
            _ => false,
        };
        let grows =
            !fresh.is_empty() || volumes.iter().chain(self.plan.steps().filter(|_| is_first)).any(has_new_device);
        self.fresh.extend(fresh);

        // A node that waits for its turn may have had an agent all along. The first call to this function has then put
        // it in the roster already.
        let current = Holding::of(&self.roster);

        let is_member = |name: &Name| {
            self.roster.members.contains_key(name)
                && !self.retired.contains(name)
                && self.why_unreachable(name).is_none()
        };
        let behind = observed
            .reports()
            .filter(|(name, report)| is_member(name) && (grows || (is_first && !current.is_shown_by(report))));
        let told: BTreeSet<&Name> = behind.map(|(name, _)| name).chain(self.fresh.iter().filter(|_| grows)).collect();
        let reason = |name: &Name| {
            let stages = |roster: &Roster| Some(roster.members.get(name)?.tunnel.map(|tunnel| tunnel.stages));
            match observed.roster.as_ref().and_then(stages).zip(stages(&self.roster)) {
                Some((old, new)) if old != new => {
                    crate::encryption::describe(old.unwrap_or_default(), new.unwrap_or_default())
                }
                _ => "it must know who the members are",
            }
        };
        let updates: Vec<Step> =
            told.into_iter().map(|name| Step::new(Operation::UpdateRoster(name.clone()), reason(name))).collect();
        [creations, volumes, installs, updates].into_iter().for_each(|stage| self.plan.stage(stage));
        grows
    }

    /// Returns whether a node lacks some of the images from `image load`. Only a node that was configured before this
    /// plan, and has not been retired, counts.
    pub fn lacks_images(&self, name: &Name) -> bool {
        let observed = self.observed;
        let loaded = observed.loaded_images(&self.desired.cluster).map_or(&[][..], |(_, images)| images);
        let own = observed.report(name).filter(|report| !report.status.paused && !observed.is_joined(name));
        own.is_some_and(|report| loaded.iter().any(|image| !report.images.contains(image)))
            && observed.spec(name).is_some()
            && !self.retired.contains(name)
    }

    pub fn copy_images(&mut self, nodes: &[&NodeDecl<'_>]) {
        let holder = self.observed.loaded_images(&self.desired.cluster).filter(|(_, images)| !images.is_empty());
        let steps = nodes.iter().filter(|node| {
            holder.as_ref().is_some_and(|(holder, _)| self.observed.arch(holder) == self.observed.arch(&node.name))
        });
        self.plan.stage(steps.map(|node| {
            Step::new(Operation::CopyImages(node.name.clone()), "the other nodes have images from `image load`")
        }));
    }

    /// Adds workers that run `release`, at a later point than the plan's first new nodes. `rollback` names the nodes to
    /// remove again if one of these workers fails to start.
    pub fn add_workers_at(
        &mut self,
        nodes: &[&NodeDecl<'_>],
        release: VersionRequest,
        rollback: Option<&[Name]>,
    ) -> Result<(), Refusal> {
        if nodes.is_empty() {
            return Ok(());
        }
        self.provide(nodes);
        let steps = nodes
            .iter()
            .map(|node| Ok(Step { rollback: rollback.map(Into::into), ..self.first_generation_at(node, release)? }));
        let steps = steps.collect::<Result<Vec<_>, Refusal>>()?;
        self.plan.stage(steps);
        self.plan.stage([self.publish_objects("the members change")]);
        self.unproven.extend(nodes.iter().map(|node| node.name.clone()));
        Ok(())
    }

    pub fn add_workers(&mut self, nodes: &[&NodeDecl<'_>]) -> Result<(), Refusal> {
        self.add_workers_at(nodes, self.route.target(), None)?;
        self.copy_images(nodes);
        Ok(())
    }

    /// Replaces workers one at a time. A control-plane node that becomes a worker has been retired by now.
    pub fn replace_workers(&mut self, workers: &[&NodeDecl<'_>], replaced: &BTreeSet<Name>) -> Result<(), Refusal> {
        // An earlier hop of an upgrade may have given a worker a new machine already.
        let due: Vec<_> =
            workers.iter().filter(|node| replaced.contains(&node.name) && !self.fresh.contains(&node.name)).collect();
        for node in due {
            if !self.retired.contains(&node.name) {
                self.retire(std::slice::from_ref(&node.name), "it is replaced")?;
            }
            self.add_workers(&[node])?;
        }
        Ok(())
    }

    fn evacuate(&mut self, names: &[&Name], reason: &str) {
        let names: Vec<&Name> = names.iter().copied().filter(|name| self.can_drain(name)).collect();
        if names.is_empty() {
            return;
        }
        self.await_unproven();
        if names.len() > 1 {
            self.plan.stage(
                names
                    .iter()
                    .map(|name| Step::new(Operation::CordonNode((*name).clone()), "no evicted pod is to land on it")),
            );
        }
        let mut pools = BTreeMap::<Option<Name>, Vec<&Name>>::new();
        for name in names {
            let original = name.stands_in_for().filter(|_| !self.roster.members.contains_key(name));
            let member = self.roster.members.get(original.as_ref().unwrap_or(name));
            pools.entry(member.and_then(|member| member.pool.clone())).or_default().push(name);
        }
        for (pool, names) in pools {
            let cluster = &self.desired.cluster;
            let size = match pool.as_ref().map(|pool| cluster.pool(pool)) {
                Some(None) => cluster.spec.rollout.max_unavailable.of(names.len()),
                listed => self.batch(listed.flatten()),
            };
            for batch in names.chunks(size) {
                let drains: Vec<Step> = batch.iter().map(|name| self.drain(name, reason, true)).collect();
                self.plan.stage(drains);
            }
        }
    }

    /// Takes nodes out of the cluster. They leave the roster last, since the roster is how the next run finds them if
    /// this one is killed.
    pub fn retire(&mut self, names: &[Name], reason: &str) -> Result<(), Refusal> {
        self.retire_for(names, reason, &BTreeMap::new())
    }

    /// Retires nodes as `retire` does. `causes` holds, for each node, the changes that call for a new machine, which
    /// the plan shows.
    pub fn retire_for(
        &mut self,
        names: &[Name],
        reason: &str,
        causes: &BTreeMap<Name, Vec<Change>>,
    ) -> Result<(), Refusal> {
        let (observed, forgotten) = (self.observed, &self.desired.orders.forget);
        let is_up = |name: &Name| {
            self.why_unreachable(name).is_none() && !observed.is_revoked(name) && !forgotten.contains(name)
        };
        // Members that are down leave first, since they raise the quorum and do not help to reach it.
        let mut order: Vec<&Name> = names.iter().collect();
        order.sort_by_key(|name| self.is_voting(name));
        self.evacuate(&order.iter().copied().filter(|name| is_up(name)).collect::<Vec<_>>(), reason);
        if order.iter().any(|name| self.is_voting(name) && !self.has_never_served(name)) {
            self.back_up_once(BackupReason::BeforeRemoval, names);
        }
        self.hand_on_backups(names);
        for name in &order {
            self.drop_member(name, reason)?;
        }

        let (cluster, lock) = (&self.desired.cluster, &self.desired.lock);
        let mut endings = Vec::new();
        for name in names {
            let machine = observed.machines.get(name);
            let operation = match self.borrows() {
                false if machine.is_some() || self.fresh.contains(name) => {
                    Operation::DeleteMachine { node: name.clone(), keeps_volume: true }
                }
                true if machine.is_some_and(|machine| machine.owner().is_some()) && !forgotten.contains(name) => {
                    Operation::WipeHost(name.clone())
                }
                _ => continue,
            };
            let loss = match self.borrows() {
                true => format!("{} is left blank", host_title(cluster, observed, lock.hosts.get(name), name)),
                false => "all data on its disk goes".into(),
            };
            let step = Step::new(operation, format!("{reason}; {loss}")).disrupting(Disruption::Destroy);
            endings.push(step.changing(causes.get(name).cloned().unwrap_or_else(|| self.role_change(name))));
        }
        self.plan.stage(endings);
        let members = names.iter().filter(|name| self.roster.members.contains_key(*name) || self.fresh.contains(*name));
        let removals: Vec<Step> = members
            .map(|name| Step::new(Operation::RemoveNode(name.clone()), "its identity is revoked, and its Node goes"))
            .collect();
        self.plan.stage(removals.into_iter().filter(|_| observed.has_served()));

        for name in names {
            let is_left =
                observed.machines.get(name).is_some_and(|machine| !matches!(machine.state, MachineState::Blank));
            if self.borrows() && forgotten.contains(name) && is_left {
                self.plan.notes.push(format!(
                    "{name} is left as it is, with what it holds. If it comes back, run `kubestead agent wipe` there."
                ));
            }
            self.forget_spec(name);
            self.fresh.remove(name);
            self.unproven.remove(name);
            self.retired.insert(name.clone());
        }
        Ok(())
    }

    fn role_change(&self, name: &Name) -> Vec<Change> {
        let role = |is_control_plane: bool| Some(if is_control_plane { "control-plane" } else { "worker" }.to_owned());
        let was = self.observed.spec(name).map(|spec| spec.components.etcd.is_some()).filter(|_| self.borrows());
        let will_be =
            was.and_then(|_| self.observed.describe(&self.desired.cluster, name)).map(|node| node.is_control_plane());
        let differs = was.zip(will_be).filter(|(old, new)| old != new);
        differs
            .map(|(old, new)| Change {
                setting: Setting::other("role"),
                old: role(old),
                new: role(new),
                class: Class::Replace,
            })
            .into_iter()
            .collect()
    }

    /// Plans the removal from the lock of the hosts that have left, so that other hosts can take their names.
    pub fn record_departures(&mut self) {
        let listed = self.desired.cluster.nodes();
        let has_left =
            |name: &Name| self.desired.lock.hosts.contains_key(name) && listed.iter().all(|node| node.name != *name);
        if self.retired.iter().any(has_left) {
            self.plan.stage([Step::new(Operation::PinHostKeys, "it forgets the hosts that have left")]);
        }
    }
}

//! The order of the steps in an ordinary plan, which makes a cluster match its file.

use std::collections::BTreeSet;

use kubestead_protocol::RestoreState;
use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;

use super::draft::Draft;
use super::preparations::Preparations;
use super::{founding, guards};
use crate::job::Job;
use crate::{Action, Refusal, Step, addons, encryption, objects};

/// The nodes that a plan deals with, by what is to become of them.
struct Nodes<'n, 'a> {
    /// The file's nodes that can be reached. The next two lists divide them.
    all: Vec<&'n NodeDecl<'a>>,
    control_plane: Vec<&'n NodeDecl<'a>>,
    workers: Vec<&'n NodeDecl<'a>>,
    /// The nodes that have left the file, and whose removal is not planned yet.
    removed: Vec<Name>,
    /// The nodes that are to get a new machine.
    replaced: BTreeSet<Name>,
    /// The control-plane nodes that are to join a running etcd.
    joiners: Vec<&'n NodeDecl<'a>>,
    /// The new nodes that can start without waiting for an upgrade.
    early: Vec<&'n NodeDecl<'a>>,
    /// The new workers that wait until the API servers run the file's version, since they start with that version.
    late: Vec<&'n NodeDecl<'a>>,
}

impl<'a> Draft<'a> {
    /// Plans an ordinary run. New nodes come first, then the objects that they need, then every step that disrupts a
    /// running node, and add-ons last.
    pub fn converge(&mut self, declared: &[NodeDecl<'a>]) -> Result<(), Refusal> {
        let cluster = &self.desired.cluster;
        let observed = self.observed;
        guards::not_half_restored(cluster, observed)?;
        let founding = founding::decide(observed, declared, cluster.name())?;
        let mut nodes = self.sort_nodes(declared)?;
        let has_new_identity = self.start_new_nodes(&nodes, founding)?;

        // Objects are written last if the API is down or accepts no writes, since the change may be meant to fix that.
        let publishes_last = (observed.api.is_err() || observed.is_full()) && self.plan.is_empty();
        let mut publication = self.publish(has_new_identity || !self.retired.is_empty())?;
        if !publishes_last {
            self.write_objects(publication.take());
        }
        let lacking_images = nodes.all.iter().copied().filter(|node| self.lacks_images(&node.name));
        let (starting, serving): (Vec<_>, Vec<_>) = lacking_images.partition(|node| self.has_never_served(&node.name));
        self.copy_images(&[nodes.early.as_slice(), &serving].concat());
        if observed.api.is_ok() {
            self.unproven.extend(nodes.early.iter().map(|node| node.name.clone()));
        }

        let first_disruption = self.plan.stages.len();
        self.change_running_nodes(&mut nodes)?;
        let outdates_objects = |step: &Step| {
            step.action() == Action::RemoveNode || (step.action() == Action::ReconfigureNode && !self.route.is_settled)
        };
        if publication.is_none() && self.plan.stages[first_disruption..].iter().flatten().any(outdates_objects) {
            publication = Some(self.publish_objects("they follow the members and their version"));
        }
        if publishes_last {
            self.write_objects(publication);
        } else {
            self.plan.stage(publication);
        }
        // A node that a killed run has configured may need the steps above before its runtime accepts images.
        self.copy_images(&starting.into_iter().filter(|node| self.lacks_images(&node.name)).collect::<Vec<_>>());
        self.record_departures();
        self.drop_volumes()?;
        addons::check(self.desired, observed)?;
        self.plan.notes.extend(addons::check_demands(self.desired, observed)?);
        self.keep_addons();

        // The preparations come before the first disruption, and depend on the steps after it.
        let (before, after) = self.plan.stages.split_at(first_disruption);
        let preparations = Preparations { observed, nodes: &nodes.all, before, after };
        let stages = preparations.stages(std::mem::take(&mut self.specs.staged));
        self.plan.stages.splice(first_disruption..first_disruption, stages);

        let mut waits = encryption::await_stage(cluster, observed, &self.roster);
        waits.retain(|step| step.node().is_some_and(|node| !self.retired.contains(node)));
        self.plan.stage(waits);
        Ok(())
    }

    /// Returns whether machines may be created, resized or deleted to match the file. A rotation counts as an `apply`
    /// here, since it is refused while any such edit is unfinished.
    fn changes_machines(&self) -> bool {
        matches!(self.desired.orders.job, None | Some(Job::Keys))
    }

    /// Sorts the nodes by what is to become of them. Also plans the removal of dead nodes, since they block other
    /// steps.
    fn sort_nodes<'n>(&mut self, declared: &'n [NodeDecl<'a>]) -> Result<Nodes<'n, 'a>, Refusal> {
        let all = self.reachable(declared);
        let (control_plane, workers): (Vec<_>, Vec<_>) = all.iter().copied().partition(|node| node.is_control_plane());
        let mut removed = self.removed_nodes(declared)?;
        if !self.changes_machines() {
            removed.retain(|name| self.is_left_by_job(name));
        }
        let replaced = self.clear_the_dead(&all, &mut removed)?;
        let joiners = self.joiners(&control_plane, &removed, &replaced)?;
        let new = all.iter().copied().filter(|node| !self.is_configured(&node.name) && !joiners.contains(node));
        let (early, late) = new.partition(|node| node.is_control_plane() || self.route.is_settled);
        Ok(Nodes { all, control_plane, workers, removed, replaced, joiners, early, late })
    }

    /// Plans machines, agents and first generations, and the new addresses of nodes that have moved. Returns whether
    /// the roster gains an identity or a volume.
    fn start_new_nodes(&mut self, nodes: &Nodes<'_, 'a>, founding: Option<Step>) -> Result<bool, Refusal> {
        // A node that already has a machine learns of its volume from the roster update that is planned below.
        let keeps_machine =
            |node: &&&NodeDecl<'a>| self.is_configured(&node.name) && !nodes.replaced.contains(&node.name);
        let volumes: Vec<Step> =
            nodes.all.iter().filter(keeps_machine).filter_map(|node| self.keep_volume(node)).collect();
        self.plan.stage(volumes);

        let mut new = nodes.early.clone();
        new.extend(nodes.joiners.iter().filter(|node| !self.is_configured(&node.name)));
        let has_new_identity = self.provide(&new);
        self.plan.stage(founding);
        let corrections = self.afresh(&nodes.all)?;
        let first = nodes.early.iter().map(|node| self.first_generation(node)).collect::<Result<Vec<_>, _>>()?;
        self.plan.stage(first.into_iter().chain(corrections));
        self.moves(&nodes.all)?;
        Ok(has_new_identity)
    }

    /// Plans the writes to the API that nodes need in order to serve.
    fn write_objects(&mut self, publication: Option<Step>) {
        if !self.observed.restoring(&self.desired.cluster, RestoreState::Started).is_empty() {
            self.plan.stage([self.settle_restore()]);
        }
        self.plan.stage(publication);
        self.install_network();
    }

    /// Plans the changes to etcd's members, the control plane and the workers. The node that the run itself is on comes
    /// last.
    fn change_running_nodes(&mut self, nodes: &mut Nodes<'_, 'a>) -> Result<(), Refusal> {
        let Nodes { all, control_plane, workers, removed, replaced, joiners, late, .. } = nodes;
        let orders = &self.desired.orders;
        // A command that replaces or rebuilds named nodes does not reconfigure the other nodes.
        let reconfigures = orders.job != Some(Job::Nodes);
        let is_own = |node: &&NodeDecl<'a>| orders.last.as_ref() == Some(&node.name);
        let (own, others): (Vec<_>, Vec<_>) = control_plane.iter().copied().partition(is_own);

        self.join(joiners)?;
        self.replace_members(control_plane, replaced, removed)?;
        if self.changes_machines() {
            self.renew_members(control_plane, removed)?;
        }
        self.retire_members(control_plane, removed)?;
        if reconfigures {
            self.upgrade(control_plane, workers, removed)?;
            self.roll(&others, self.whole())?;
        }
        if self.changes_machines() {
            self.resize(control_plane)?;
        }

        self.add_workers(late)?;
        self.replace_workers(workers, replaced)?;
        if self.changes_machines() {
            self.roll_pools(workers, self.whole(), removed)?;
        } else if reconfigures {
            for pool in workers.chunk_by(|one, other| one.pool == other.pool) {
                self.roll(pool, self.whole())?;
            }
        }
        self.retire_after(all, removed)?;
        if reconfigures {
            self.roll(&own, self.whole())?;
        }
        Ok(())
    }

    /// Returns whether the job itself should remove a node that is not in the file. That is so for a stand-in for the
    /// control plane, a node named with `--forget`, and a member that a restore has stopped.
    fn is_left_by_job(&self, name: &Name) -> bool {
        let orders = &self.desired.orders;
        let is_control_plane = self.roster.members.get(name).is_some_and(|member| member.is_control_plane());
        let stands_in =
            name.stands_in_for().is_some_and(|node| self.desired.cluster.control_plane_nodes().contains(&node));
        stands_in || orders.forget.contains(name) || (orders.job == Some(Job::Restore) && is_control_plane)
    }

    fn publish(&self, reshaped: bool) -> Result<Option<Step>, Refusal> {
        let (desired, observed) = (self.desired, self.observed);
        let step = |reason: String| self.publish_objects(&reason);
        let api = match &observed.api {
            Ok(api) => api,
            Err(_) if !observed.has_served() => {
                return Ok(Some(step("the nodes need their Node objects, DNS and access rules".into())));
            }
            Err(reason) => return Ok(Some(step(format!("they cannot be compared now: {reason}")))),
        };
        let changes: Vec<_> = objects::writes(desired, observed, &self.roster, api)?
            .into_iter()
            .flat_map(|write| write.changes)
            .collect();
        let reason = if reshaped { "the members change" } else { "some differ from the file" };
        Ok((reshaped || !changes.is_empty()).then(|| step(reason.into()).changing(changes)))
    }
}

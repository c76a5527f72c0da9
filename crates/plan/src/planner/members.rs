//! Changes to etcd's membership. The plan makes one change at a time, adds each member as a learner first, and never
//! loses the quorum.

use std::collections::BTreeSet;

use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::Component;

use super::draft::Draft;
use crate::{Disruption, Operation, Refusal, Step};

fn names<'n>(names: impl IntoIterator<Item = &'n Name>) -> String {
    names.into_iter().map(Name::as_str).collect::<Vec<_>>().join(", ")
}

impl<'a> Draft<'a> {
    /// Returns whether a node has undamaged etcd data, or has a founding record and is still to start for the first
    /// time.
    fn holds_its_place(&self, name: &Name) -> bool {
        let report = self
            .observed
            .report(name)
            .filter(|_| !self.retired.contains(name) && !self.desired.orders.rebuild.contains(name));
        report
            .filter(|report| report.upkeep.damage.is_none())
            .is_some_and(|report| report.has_etcd_data || (report.founding.is_some() && !report.had_etcd_data))
    }

    /// Returns whether a member counts toward the quorum. A member that answers but is not healthy counts, since the
    /// run waits for it when its vote is needed.
    pub fn is_voting(&self, name: &Name) -> bool {
        self.voters.contains(name)
            && (self.fresh.contains(name) || self.rejoined.contains(name) || self.holds_its_place(name))
    }

    /// Returns whether a node is new or has never been healthy, and so holds none of the user's data yet.
    pub fn has_never_served(&self, name: &Name) -> bool {
        self.fresh.contains(name) || self.observed.report(name).is_some_and(|report| !report.proven)
    }

    /// The voters that are down.
    pub fn absent(&self) -> Vec<&Name> {
        self.voters.iter().filter(|name| !self.is_voting(name)).collect()
    }

    /// Refuses a step that restarts a member's etcd while another member is down, unless the remaining members are a
    /// majority. If no member is down, the restart is allowed even in a cluster too small to keep its quorum.
    pub fn keep_quorum(&self, step: &Step) -> Result<(), Refusal> {
        let (absent, voters) = (self.absent(), self.voters.len());
        let stops = step.restarts.contains(&Component::Etcd) && step.node().is_some_and(|name| self.is_voting(name));
        if stops && !absent.is_empty() && (voters - absent.len() - 1) * 2 <= voters {
            let cause =
                format!("etcd would lose its quorum while {} restarts, since {} is down", step.target(), names(absent));
            return Err(Refusal::new(
                cause,
                "nothing was changed; bring that back, replace it, or drop it with --forget",
            ));
        }
        Ok(())
    }

    fn no_quorum(&self, what: String) -> Refusal {
        let reason = self.observed.etcd.as_ref().err().map_or("too few members are up", String::as_str);
        Refusal::new(
            format!("{what}, and etcd has no quorum to agree to that: {reason}"),
            "no new cluster is founded over the old one: bring a majority of the members back with their disks, \
             or run `kubestead etcd recover` or `kubestead restore`",
        )
    }

    /// Plans the removal of a node's member from etcd. Does nothing for a node that is not a member.
    pub fn drop_member(&mut self, name: &Name, reason: &str) -> Result<(), Refusal> {
        let observed = self.observed;
        let is_learner =
            observed.etcd_member(name).is_some_and(|member| member.learner) && !self.dropped.contains(name);
        if !observed.has_served() || !(self.voters.contains(name) || is_learner) {
            return Ok(());
        }
        let up = self.voters.iter().filter(|voter| self.is_voting(voter)).count();
        if observed.etcd.is_err() {
            return Err(self.no_quorum(format!("{name} is to leave the control plane")));
        }
        if self.is_voting(name) && (up - 1) * 2 < self.voters.len() {
            let cause = match self.absent().as_slice() {
                [] => format!("{name} is the only member of etcd, and all data would go with it"),
                absent => format!(
                    "etcd would lose its quorum without {name}, since {} is down",
                    names(absent.iter().copied())
                ),
            };
            return Err(Refusal::new(cause, "nothing was changed; first have the other members up, or add some"));
        }
        if !self.is_voting(name) && self.voters.contains(name) && up * 2 < self.voters.len() {
            return Err(self.no_quorum(format!("{name} is to leave etcd")));
        }
        let serves = self.desired.orders.rebuild.contains(name)
            && observed.report(name).is_some_and(|report| report.runs(Component::Etcd));
        let disruption = if self.is_voting(name) || serves { Disruption::Restart } else { Disruption::None };
        self.plan.stage([Step::new(Operation::RemoveMember(name.clone()), reason).disrupting(disruption)]);
        self.voters.remove(name);
        self.dropped.insert(name.clone());
        Ok(())
    }

    /// Returns the file's control-plane nodes that must join etcd. First plans the removal of members that are of no
    /// more use, such as those that have lost their data.
    pub fn joiners<'n>(
        &mut self,
        control_plane_nodes: &[&'n NodeDecl<'a>],
        removed_nodes: &[Name],
        replaced: &BTreeSet<Name>,
    ) -> Result<Vec<&'n NodeDecl<'a>>, Refusal> {
        let observed = self.observed;
        if !observed.has_served() {
            return Ok(Vec::new());
        }
        let Ok(members) = &observed.etcd else {
            // A member that has lost its data is not refused here, since the node itself reports that and offers a
            // restore.
            let was_member = |name: &Name| {
                !self.desired.orders.rebuild.contains(name)
                    && (self.holds_its_place(name) || observed.report(name).is_some_and(|report| report.had_etcd_data))
            };
            return match control_plane_nodes.iter().find(|node| !was_member(&node.name)) {
                Some(node) if self.voters.contains(&node.name) => {
                    Err(self.no_quorum(format!("{} has lost its disk and must join anew", node.name)))
                }
                Some(node) => Err(self.no_quorum(format!("{} is to join the control plane", node.name))),
                None => Ok(Vec::new()),
            };
        };
        // A learner that is no longer wanted would keep the next learner from joining.
        for name in removed_nodes.iter().filter(|name| !self.is_voting(name)).cloned().collect::<Vec<_>>() {
            self.drop_member(&name, "it is no longer in the file")?;
        }
        let workers = self.desired.cluster.nodes().into_iter().filter(|node| !node.is_control_plane());
        for node in
            workers.filter(|node| self.voters.contains(&node.name) && !self.is_voting(&node.name)).collect::<Vec<_>>()
        {
            if self.why_unreachable(&node.name).is_none() {
                self.drop_member(&node.name, "it has lost its data, and is to be a worker")?;
            }
        }
        let mut joiners = Vec::new();
        for node in control_plane_nodes {
            let waits = observed.etcd_member(&node.name).is_some_and(|member| member.name.is_empty());
            let waits = waits && observed.report(&node.name).is_some();
            if !self.holds_its_place(&node.name) && !waits {
                let has_data = observed.report(&node.name).is_some_and(|report| report.has_etcd_data);
                self.drop_member(
                    &node.name,
                    if has_data { "its data is rebuilt from the others'" } else { "it has lost its data" },
                )?;
            }
            if !self.voters.contains(&node.name) && !replaced.contains(&node.name) {
                joiners.push(*node);
            }
        }
        // etcd allows only one learner, so a node that is already a learner goes first.
        joiners.sort_by_key(|node| observed.etcd_member(&node.name).is_none() || self.dropped.contains(&node.name));
        let ours: BTreeSet<u64> = observed
            .control_plane_nodes(&self.desired.cluster)
            .iter()
            .filter_map(|name| Some(observed.etcd_member(name)?.id))
            .collect();
        if let Some(stranger) = members.iter().find(|member| !ours.contains(&member.id)).filter(|_| !joiners.is_empty())
        {
            let cause = format!("etcd has a member that is no node of this cluster, {:x}", stranger.id);
            return Err(Refusal::new(
                cause,
                "if you do not need it, run `etcdctl member remove` on a control-plane node",
            ));
        }
        Ok(joiners)
    }

    /// Plans the steps by which these nodes join etcd, one at a time. Their machines must have agents by now.
    pub fn join(&mut self, joiners: &[&NodeDecl<'a>]) -> Result<(), Refusal> {
        if let Some((node, absent)) = joiners.first().zip(Some(self.absent()).filter(|absent| !absent.is_empty())) {
            let cause = format!("etcd takes no new member such as {} while {} is down", node.name, names(absent));
            return Err(Refusal::new(
                cause,
                "nothing was changed; bring that back, replace it, or drop it with --forget",
            ));
        }
        for (index, node) in joiners.iter().enumerate() {
            let name = &node.name;
            // An even number of members tolerates no more failures than one member fewer. So if the count is even now,
            // a rollback also removes the previous joiner.
            let first = if self.voters.len().is_multiple_of(2) { index.saturating_sub(1) } else { index };
            let rollback: Vec<Name> = joiners[first..]
                .iter()
                .map(|node| node.name.clone())
                .filter(|name| self.has_never_served(name))
                .collect();
            let step = |operation: fn(Name) -> Operation, reason| {
                [Step::new(operation(name.clone()), reason).rolling_back(&rollback)]
            };
            let has_begun = self.observed.etcd_member(name).is_some_and(|member| !member.name.is_empty());
            if !has_begun || self.dropped.contains(name) {
                self.plan.stage(step(Operation::AddLearner, "it copies etcd's data, and has no vote yet"));
            }
            let is_configured = self.is_configured(name);
            if !is_configured {
                let first = self.first_generation(node)?.rolling_back(&rollback);
                self.plan.stage([first]);
            }
            self.plan.stage(step(Operation::PromoteMember, "it gets its vote once it has caught up"));
            self.plan.stage(step(Operation::ProveNode, "it serves before the control plane changes again"));
            self.copy_images(if is_configured { &[] } else { std::slice::from_ref(node) });
            self.voters.insert(name.clone());
            self.rejoined.insert(name.clone());
            self.dropped.insert(name.clone());
        }
        Ok(())
    }

    fn add_member(&mut self, node: &NodeDecl<'a>) -> Result<(), Refusal> {
        self.provide(&[node]);
        self.plan.stage([self.publish_objects("the members change")]);
        self.join(&[node])
    }

    /// Gives a new machine to each control-plane node in `replaced`. If etcd has only one member, that member first
    /// hands its data to a stand-in, provided that the provider can create one.
    pub fn replace_members(
        &mut self,
        control_plane_nodes: &[&NodeDecl<'a>],
        replaced: &BTreeSet<Name>,
        removed_nodes: &[Name],
    ) -> Result<(), Refusal> {
        for node in control_plane_nodes.iter().filter(|node| replaced.contains(&node.name)) {
            let alone = self.voters.len() == 1
                && self.voters.contains(&node.name)
                && !self.desired.cluster.spec.provider.borrows();
            let stand_in = alone.then(|| self.stand_in(node)).transpose()?;
            if let Some(taken) = stand_in.as_ref().filter(|stand_in| removed_nodes.contains(&stand_in.name)) {
                return Err(Refusal::new(
                    format!("an earlier run has left {} half made", taken.name),
                    "run `kubestead apply` first",
                ));
            }
            stand_in.iter().try_for_each(|stand_in| self.add_member(stand_in))?;
            self.retire(std::slice::from_ref(&node.name), "it is replaced")?;
            self.add_member(node)?;
            self.retire(&Vec::from_iter(stand_in.map(|stand_in| stand_in.name)), "it has stood in")?;
        }
        // These members become workers.
        let former: Vec<Name> = replaced
            .iter()
            .filter(|name| self.voters.contains(*name) && control_plane_nodes.iter().all(|node| node.name != **name))
            .cloned()
            .collect();
        self.retire(&former, "it is replaced")
    }

    /// Gives a new machine to each member whose image or type calls for one. A stand-in joins first, so the old machine
    /// is not lost if the cloud turns out to be unable to supply the new one.
    pub fn renew_members(
        &mut self,
        control_plane_nodes: &[&NodeDecl<'a>],
        removed_nodes: &mut Vec<Name>,
    ) -> Result<(), Refusal> {
        let outdated: std::collections::BTreeMap<Name, _> =
            control_plane_nodes.iter().filter_map(|node| Some((node.name.clone(), self.outdated(node)?))).collect();
        if !outdated.is_empty() {
            // First remove any stand-ins that a killed run has left behind.
            self.retire_members(control_plane_nodes, removed_nodes)?;
            let is_unjoined = |name: &mut Name| {
                name.stands_in_for().is_some_and(|node| {
                    control_plane_nodes.iter().any(|control_plane_node| control_plane_node.name == node)
                })
            };
            self.retire(&removed_nodes.extract_if(.., is_unjoined).collect::<Vec<_>>(), "it has stood in")?;
        }
        for node in control_plane_nodes.iter().filter(|node| outdated.contains_key(&node.name)) {
            let stand_in = self.stand_in(node)?;
            self.add_member(&stand_in)?;
            self.retire_for(std::slice::from_ref(&node.name), "it changes on a new machine", &outdated)?;
            self.add_member(node)?;
            self.retire(&[stand_in.name], "it has stood in")?;
        }
        Ok(())
    }

    pub fn retire_members(&mut self, staying: &[&NodeDecl<'a>], removed_nodes: &mut Vec<Name>) -> Result<(), Refusal> {
        let is_control_plane =
            |name: &mut Name| self.roster.members.get(name).is_some_and(|member| member.is_control_plane());
        let control_plane_nodes: Vec<Name> = removed_nodes.extract_if(.., is_control_plane).collect();
        self.retire_after(staying, &control_plane_nodes)
    }
}

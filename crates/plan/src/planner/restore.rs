//! The steps that replace the control plane's data with a backup.

use std::collections::BTreeSet;

use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::{Name, layout};

use super::draft::Draft;
use super::rotation;
use crate::{Action, Disruption, KeyChange, Operation, Refusal, Restoring, Step};

impl<'a> Draft<'a> {
    /// Refuses a restore if an old member cannot be stopped, since it would go on serving the old data beside the
    /// restored data. Also refuses if the file changes a node's role.
    fn require_old_members(&self) -> Result<(), Refusal> {
        let (cluster, orders) = (&self.desired.cluster, &self.desired.orders);
        // Without a roster, any host in the lock may have been a member.
        let mut old = self.observed.control_plane_nodes(cluster);
        old.extend(self.desired.lock.hosts.keys().filter(|_| self.observed.roster.is_none()).cloned());
        old.retain(|name| {
            self.why_unreachable(name).is_some() && !orders.forget.contains(name) && !orders.replace.contains(name)
        });
        if let Some((name, why_unreachable)) = old.first().and_then(|name| Some((name, self.why_unreachable(name)?))) {
            let flags: String = old.iter().map(|name| format!(" --forget {name}")).collect();
            let cure = format!("nothing was changed; bring it back, or for what is gone for good, pass{flags}");
            return Err(Refusal::new(
                format!("every old member must stop first, but for {name} {why_unreachable}"),
                cure,
            ));
        }
        let changes_role = |node: &NodeDecl<'_>| {
            self.observed.spec(&node.name).is_some_and(|spec| spec.components.etcd.is_some() != node.is_control_plane())
        };
        match cluster.nodes().into_iter().find(changes_role) {
            Some(node) => Err(Refusal::new(
                format!("{} has another role than the file gives it", node.name),
                "put its role back until the restore is done",
            )),
            None => Ok(()),
        }
    }

    /// Plans a restore. No member stops until every new member has its data ready. Running nodes that have left the
    /// file are removed by the next plan.
    pub fn restore(&mut self, nodes: &[NodeDecl<'a>], restoring: &Restoring) -> Result<(), Refusal> {
        let (cluster, observed, orders) = (&self.desired.cluster, self.observed, &self.desired.orders);
        self.require_old_members()?;
        self.voters.clear();
        let (nodes, mut dead) = (self.reachable(nodes), self.removed_nodes(nodes)?);
        dead.retain(|name| observed.spec(name).is_none());
        let given_up = orders
            .forget
            .iter()
            .chain(&orders.replace)
            .filter(|name| self.roster.members.contains_key(*name) || observed.machines.contains_key(*name));
        // Nodes that joined by a token accept a roster only from a control-plane node that they know.
        let is_known = self
            .roster
            .control_plane()
            .any(|(name, _)| observed.spec(name).is_some() && cluster.control_plane_nodes().contains(name));
        let stranded = self.roster.joined().map(|(name, _)| name).filter(|_| !is_known);
        let dead: BTreeSet<Name> = given_up.chain(stranded).cloned().chain(dead).collect();
        let nodes: Vec<_> =
            nodes.into_iter().filter(|node| !(observed.is_joined(&node.name) && dead.contains(&node.name))).collect();
        self.retire(&Vec::from_iter(dead), "it cannot come back")?;
        self.provide(&nodes);

        let control_plane_nodes: Vec<Name> =
            nodes.iter().filter(|node| node.is_control_plane()).map(|node| node.name.clone()).collect();
        if control_plane_nodes.is_empty() {
            return Err(Refusal::new(
                "no control-plane node is left to restore onto",
                "put another host into the file",
            ));
        }
        let (binaries, taken_at) = (self.whole(), restoring.taken_at);
        self.plan.stage(nodes.iter().map(|node| {
            let operation = Operation::StageNode { node: node.name.clone(), generations: vec![binaries] };
            Step::new(operation, "the backup's binaries arrive before anything stops")
        }));
        self.plan.stage(control_plane_nodes.iter().map(|node| {
            let operation =
                Operation::PrepareMember { node: node.clone(), binaries, members: control_plane_nodes.clone() };
            Step::new(operation, "it builds etcd's data from the backup")
        }));
        let has_data = |name: &Name| {
            observed.report(name).is_some_and(|report| report.has_etcd_data) && !self.retired.contains(name)
        };
        let stop = |name: &Name| {
            let is_leaving = !control_plane_nodes.contains(name);
            let operation = Operation::StopMember { node: name.clone(), is_leaving };
            if !has_data(name) {
                return Step::new(operation, "it waits for the others");
            }
            let reason = if is_leaving {
                "it has left the file, so the next plan removes it with its old data".into()
            } else {
                format!("its data moves aside, to {}/member.replaced-*", layout::ETCD_DATA)
            };
            Step::new(operation, reason).disrupting(Disruption::Restart)
        };
        let stops: Vec<Step> = observed
            .control_plane_nodes(cluster)
            .iter()
            .filter(|name| control_plane_nodes.contains(name) || has_data(name))
            .map(stop)
            .collect();
        // The old data is saved as late as possible, so that undoing the restore loses the fewest writes.
        self.save_before_restore();
        self.plan.stage(stops);
        let mut generations = Vec::new();
        for node in &nodes {
            let (runs, first) = (self.is_configured(&node.name), self.first_generation_at(node, binaries.release)?);
            let reason = format!("it runs Kubernetes {}, as the backup did", binaries.release);
            generations.push(Step {
                reason,
                disruption: if runs { Disruption::Restart } else { Disruption::None },
                ..first
            });
        }
        self.plan.stage(generations);
        self.plan.stage(
            control_plane_nodes.into_iter().map(|node| Step::new(Operation::StartMember(node), "all start together")),
        );
        self.plan.stage([self.settle_restore()]);
        self.plan.stage([self.publish_objects("they follow the nodes and the keys of today")]);
        self.plan.notes.push(format!("The cluster goes back to {taken_at}. What was written since is not in it."));
        Ok(())
    }

    pub fn settle_restore(&self) -> Step {
        Step::new(
            Operation::SettleRestore { cluster: self.desired.cluster.name().clone() },
            "Nodes whose machines are gone are dropped, and tokens are reissued",
        )
    }

    /// Puts the steps that write the secrets file and the lock before all others. Otherwise a killed run would leave
    /// machines that the user's files know nothing of.
    pub fn save_files(&mut self, restoring: &Restoring) {
        let secrets = restoring
            .saves_secrets
            .then(|| rotation::update(KeyChange::Save, "it takes the keys that the backup's data needs"));
        let locks = restoring.saves_lock && !self.plan.has(Action::LockArtifacts) && self.plan.has(Action::StartMember);
        let lock = locks.then(|| Step::new(Operation::LockArtifacts, "it takes the backup's release"));
        for step in lock.into_iter().chain(secrets) {
            self.plan.stages.insert(0, vec![step]);
            self.plan.certain.iter_mut().for_each(|count| *count += 1);
        }
    }
}

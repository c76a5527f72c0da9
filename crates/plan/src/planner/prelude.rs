//! The steps at the start of a plan. Most depend on the steps that change nodes, so they are planned after those.

use std::collections::BTreeSet;

use kubestead_spec::lock::Arch;
use kubestead_spec::node::Component;
use kubestead_spec::{Name, VersionRequest};

use super::draft::Draft;

use crate::{Action, Change, Machine, MachineState, Operation, Setting, Step, hosts, settings};

impl<'a> Draft<'a> {
    fn prepare_provider(&self) -> Option<Step> {
        let (observed, claims) = (
            self.observed,
            (!self.claims().is_empty()).then_some("the claimed servers need the network and the firewall"),
        );
        let step = Step::new(
            Operation::PrepareProvider { cluster: self.desired.cluster.name().clone() },
            observed.provider_work.as_deref().or(claims)?,
        );
        Some(
            step.changing(
                observed
                    .cloud_state
                    .iter()
                    .flat_map(|cloud_state| super::cloud::changes(&cloud_state.shared_edits))
                    .collect(),
            ),
        )
    }

    /// Plans the start of stopped machines and of agents that are down. What such a machine holds is unknown, so
    /// nothing else is planned until it has reported. All start together, since etcd's members wait for each other.
    /// Returns whether there are any such steps.
    pub fn wake(&mut self) -> bool {
        let (observed, orders) = (self.observed, &self.desired.orders);
        let step = |(name, machine): (&Name, &Machine)| match &machine.state {
            _ if orders.forget.contains(name) || orders.replace.contains(name) || observed.is_barred(name) => None,
            MachineState::Stopped if !orders.leave_stopped => {
                Some(Step::new(Operation::StartMachine(name.clone()), "it is stopped"))
            }
            MachineState::AgentDown(reason) => {
                Some(Step::new(Operation::InstallAgent(name.clone()), format!("its agent does not answer: {reason}")))
            }
            _ => None,
        };
        let mut steps: Vec<Step> = observed.machines.iter().filter_map(step).collect();
        if !steps.is_empty() {
            let listed: BTreeSet<Name> = self.desired.cluster.nodes().into_iter().map(|node| node.name).collect();
            steps.retain(|step| step.node().is_some_and(|name| listed.contains(name) || !observed.is_revoked(name)));
        }
        // A cloud firewall that blocks this run is opened before anything else is asked of the machines.
        let is_silent = |machine: &Machine| matches!(machine.state, MachineState::Unknown(_));
        let is_shut = observed.cloud_state.as_ref().is_some_and(|cloud_state| {
            !cloud_state.shared_edits.is_empty()
                && cloud_state.servers.keys().any(|name| observed.machines.get(name).is_some_and(is_silent))
        });
        if !steps.is_empty() || is_shut {
            self.plan.stage(self.prepare_provider());
            self.plan.stage(steps);
            self.plan.notes.push("These nodes cannot say what they hold. The rest is planned once they can.".into());
            self.plan.certain = Some(self.plan.stages.len());
        }
        !self.plan.is_empty()
    }

    fn artifacts(&mut self) -> Option<Step> {
        let (desired, observed) = (self.desired, self.observed);
        let (at_stake, mut arches) = (settings::are_at_stake(desired, &self.plan), BTreeSet::new());
        arches.extend(observed.nodes(&desired.cluster).iter().map(|node| observed.arch(&node.name)));
        arches.extend(observed.arches.values().filter(|_| self.plan.has(Action::CreateMachine)));
        arches.extend(desired.runs_tools().then_some(Arch::OURS));
        let mut versions: BTreeSet<VersionRequest> = self.plan.releases.iter().map(|(version, _)| *version).collect();
        versions.extend(&self.route.hops);
        versions
            .extend(desired.cluster.spec.operator.versions.iter().filter(|_| desired.cluster.spec.operator.enabled));
        self.plan.releases = versions.iter().flat_map(|version| arches.iter().map(|arch| (*version, *arch))).collect();

        versions.retain(|version| arches.iter().any(|arch| desired.locked(*version, *arch).is_none()));
        if !versions.is_empty() {
            let names = versions.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            let reason =
                format!("Kubernetes {names} {} not locked yet", if versions.len() == 1 { "is" } else { "are" });
            return Some(Step::new(Operation::LockArtifacts, reason));
        }
        let lacking = |(version, arch): &(VersionRequest, Arch)| {
            let release = desired.locked(*version, *arch)?;
            desired.extras(*arch).into_iter().find(|package| !release.has(package))
        };
        if let Some(package) = self.plan.releases.iter().find_map(lacking) {
            return Some(Step::new(Operation::LockArtifacts, format!("{package} is not locked yet")));
        }
        let is_download = |change: &Change| {
            matches!(change.setting, Setting::Binary(_)) && !change.setting.is_binary_of(Component::Agent)
        };
        let needed = at_stake
            || self.plan.has(Action::ConfigureNode)
            || self.plan.steps().flat_map(|step| &step.changes).any(is_download);
        let reason = format!("the cache lacks {} of its binaries", observed.uncached.len());
        (needed && !observed.uncached.is_empty()).then(|| Step::new(Operation::FetchArtifacts, reason))
    }

    /// Puts at the start of the plan the steps that write the user's files, and those that prepare what the machines
    /// share.
    pub fn put_prelude(&mut self) {
        let (desired, observed, artifacts) = (self.desired, self.observed, self.artifacts());
        let rest = std::mem::take(&mut self.plan.stages);
        if observed.has_served() && artifacts.as_ref().is_some_and(|step| step.action() == Action::LockArtifacts) {
            self.plan.certain = Some(1);
            self.plan
                .notes
                .push("The steps after the lock are planned anew once it says which binaries change.".into());
        }
        let keys = Step::new(Operation::GenerateSecrets, "there is no cluster and no secrets file");
        self.plan.stage(desired.secrets.is_none().then_some(keys).into_iter().chain(artifacts));
        if desired.cluster.spec.provider.borrows() {
            self.plan.stage(hosts::pin(desired, observed));
        }
        self.plan.stage(self.claims());
        self.plan.stage(self.prepare_provider());
        self.plan.stage(self.update_balancer());
        self.plan.stages.extend(rest);
    }
}

//! Observes the state of a cluster. Observing changes nothing and takes no lease.

mod members;
mod namespaces;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::stream::{self, StreamExt};
use kubestead_pki::Secrets;
use kubestead_plan::job::Job;
use kubestead_plan::{Machine, MachineState, Observed, Route, preflight};
use kubestead_protocol::{EtcdCall, EtcdMember, Report};
use kubestead_providers::borrowed::closed_paths;
use kubestead_providers::{Inventory, MachineInfo, Reach};
use kubestead_spec::lock::Arch;
use kubestead_spec::node::Component;
use kubestead_spec::{ClusterId, Diagnostic, Name};

use crate::api::Server;
use crate::link::RESTART;
use crate::{Engine, Event, PARALLEL};

/// What is known of a machine before its agent has been asked.
pub(crate) fn unasked(info: MachineInfo) -> Machine {
    let unasked = || MachineState::Unknown("it was not asked".into());
    match info {
        MachineInfo::Made { address, running } => {
            Machine::new(Some(address), if running { unasked() } else { MachineState::Stopped })
        }
        MachineInfo::Rented(server) => {
            // The label is removed before anything is put on the machine, so a labelled one is blank even if it has not
            // booted.
            let is_new = server.labels.contains_key(kubestead_spec::cloud_state::label::UNOPENED);
            let state = match (server.running, is_new) {
                (false, _) => MachineState::Stopped,
                (true, true) => MachineState::Blank,
                (true, false) => unasked(),
            };
            Machine { arch: server.arch, ..Machine::new(server.private, state) }
        }
        MachineInfo::Borrowed(Err(reason)) => Machine::new(None, MachineState::Unknown(reason)),
        MachineInfo::Borrowed(Ok(survey)) => Machine {
            address: None,
            arch: survey.machine.parse().unwrap_or(Arch::OURS),
            state: if survey.owner.is_some() { unasked() } else { MachineState::Blank },
            survey: Some(survey.into()),
        },
    }
}

/// Treats a host that has left the file as blank if it now has another cluster's or node's stamp. Such a host has been
/// wiped, and is no longer ours.
fn disown(name: &Name, machine: &mut Machine, cluster: Option<ClusterId>) {
    if machine.owner().is_some_and(|stamp| Some(stamp.cluster) != cluster || stamp.name != *name) {
        *machine = Machine::new(None, MachineState::Blank);
    }
}

impl Engine {
    pub(crate) async fn observe(&self) -> Result<Observed> {
        let mut observed = self.observe_machines().await?;
        if self.desired.orders.restore.is_some() {
            // A restore ignores what the old data says, so that no member is left out of the lease either.
            (observed.api, observed.etcd) = (Err("it is being restored".into()), Err("it is being restored".into()));
        } else if observed.has_served() {
            let api = async { self.observe_api(&self.api_server(&observed).await?, &observed).await };
            let (api, etcd) = tokio::join!(api, self.observe_etcd(&observed));
            (observed.api, observed.etcd) =
                (api.map_err(|error| format!("{error:#}")), etcd.map_err(|error| format!("{error:#}")));
        }
        let mut arches: BTreeSet<Arch> =
            observed.nodes(self.cluster()).iter().map(|node| observed.arch(&node.name)).collect();
        arches.extend(observed.arches.values());
        arches.extend(self.desired.runs_tools().then_some(Arch::OURS));
        let hops = Route::new(&self.desired, &observed).hops;
        let releases = hops.iter().flat_map(|hop| arches.iter().filter_map(|arch| self.desired.locked(*hop, *arch)));
        observed.uncached = releases.flat_map(|release| self.cache.missing(release)).collect();
        Ok(observed)
    }

    async fn observe_etcd(&self, observed: &Observed) -> Result<Vec<EtcdMember>> {
        let mut failure = anyhow!("no member is healthy");
        // While one member is known to be corrupt, all members fail their health checks, but still agree on the member
        // list.
        let is_alarmed = observed.reports().any(|(_, report)| report.upkeep.damage.is_some());
        let may_know = |report: &Report| {
            report.runs(Component::Etcd) || (is_alarmed && report.has_etcd_data && report.upkeep.damage.is_none())
        };
        for (node, _) in
            self.control_plane(observed).into_iter().filter(|(_, machine)| machine.report().is_some_and(may_know))
        {
            match self.links.etcd(node, EtcdCall::List).await {
                Ok(members) => return Ok(members),
                Err(error) => failure = error.context(format!("on {node}")),
            }
        }
        Err(failure)
    }

    /// Observes the cluster, its record and its DNS zones, and tests the network paths between new hosts and the rest.
    pub(crate) async fn observe_for_plan(&mut self) -> Result<Observed> {
        let mut observed = self.observe().await?;
        if !std::mem::replace(&mut self.hosts_are_named, true) && self.rename_hosts(&observed) {
            observed = self.observe().await?;
        }
        self.learn(&observed);
        self.observe_record(&mut observed).await?;
        match self.observe_zones(&mut observed).await {
            Err(error) if self.desired.orders.leave_addons => {
                observed.zones.clear();
                self.ui.event(Event::Warning(&format!("DNS is left as it is: {error:#}")))
            }
            seen => seen?,
        }
        let closed = closed_paths(self.provider.as_ref(), &preflight::paths(self.cluster(), &observed, false)).await;
        Ok(Observed { closed, ..observed })
    }

    /// Observes what is in the cluster because of files that the cluster file names: the add-ons and the operator's
    /// copy.
    pub(crate) async fn observe_addons(&self, observed: &mut Observed) -> Result<()> {
        self.observe_each_addon(observed).await?;
        if self.caller.is_command_line() && self.desired.orders.job.is_none() && self.desired.faults.is_empty() {
            observed.addon_files = Some(self.addon_content(None, observed).await?.digest()?);
        }
        if self.desired.orders.job != Some(Job::Nodes) {
            observed.operator = self.compare_resource(observed).await?;
        }
        Ok(())
    }

    /// Observes only what the provider knows, without asking any agent.
    pub(crate) async fn observe_provider(&self) -> Result<Observed> {
        self.brief_provider()?;
        let mut observed = self.observed_from(self.provider.inventory().await?);
        self.take_cloud_state(&mut observed);
        Ok(observed)
    }

    /// Asks the provider for just enough to reach the machines.
    pub(crate) async fn glance_at_provider(&self) -> Result<Observed> {
        let Some(rented) = self.provider.rented() else { return self.observe_provider().await };
        self.brief_provider()?;
        Ok(self.observed_from(rented.glance().await?))
    }

    fn observed_from(&self, inventory: Inventory) -> Observed {
        let mut machines: BTreeMap<Name, Machine> =
            inventory.machines.into_iter().map(|(name, info)| (name, unasked(info))).collect();
        let ours = self.desired.secrets.as_ref().map(|secrets| secrets.cluster_id);
        if self.cluster().spec.provider.borrows() && ours.is_some() {
            let listed: BTreeSet<Name> = self.cluster().nodes().into_iter().map(|node| node.name).collect();
            machines
                .iter_mut()
                .filter(|(name, _)| !listed.contains(*name))
                .for_each(|(name, machine)| disown(name, machine, ours));
        }
        // With borrowed hosts, the stamps say which cluster ID has this cluster's name.
        let stamps = || machines.values().filter_map(Machine::owner);
        let stamp = stamps()
            .find(|owner| Some(owner.cluster) == ours)
            .or(stamps().find(|owner| owner.cluster_name.as_ref() == Some(self.cluster().name())));
        let owner = inventory.owner.or(stamp.map(|owner| owner.cluster));
        Observed {
            at: jiff::Timestamp::now(),
            owner,
            provider_work: inventory.work,
            network_id: self.workspace.mandate.as_ref().and_then(|mandate| mandate.network_id.clone()),
            machines,
            ..Observed::default()
        }
    }

    /// Observes the provider, the agents and the roster, but not the Kubernetes API.
    pub(crate) async fn observe_machines(&self) -> Result<Observed> {
        let mut observed = self.observe_provider().await?;
        let owner = observed.owner;
        let has_agent = |machine: &Machine| match &machine.survey {
            Some(survey) => survey.owner.as_ref().is_some_and(|stamp| Some(stamp.cluster) == owner),
            None => {
                matches!(machine.state, MachineState::Unknown(_))
                    && (!self.caller.is_command_line()
                        || self.cluster().is_pulled()
                        || !self.cluster().spec.provider.borrows())
            }
        };
        let observe = async |(name, machine): (&Name, &mut Machine)| {
            *machine = self.observe_machine(name, machine, RESTART).await
        };
        stream::iter(observed.machines.iter_mut().filter(|(_, machine)| has_agent(machine)))
            .for_each_concurrent(PARALLEL, observe)
            .await;
        for (name, reason) in &self.unwakeable {
            let dormant = observed.machines.get_mut(name).filter(|machine| machine.why_unreachable().is_some());
            dormant.into_iter().for_each(|machine| machine.state = MachineState::Unknown(reason.clone()));
        }
        self.observe_members(&mut observed).await?;
        for node in self.cluster().nodes() {
            let recorded = observed.recorded_address(&node.name);
            if let Some(machine) = observed.machines.get_mut(&node.name).filter(|machine| machine.address.is_none()) {
                let chosen = machine
                    .survey
                    .as_ref()
                    .and_then(|survey| preflight::address(self.cluster(), &node, survey, recorded).ok());
                machine.address = chosen.or(recorded);
            }
        }
        Ok(observed)
    }

    /// Returns `known`, updated with what the machine's agent says now.
    pub(crate) async fn observe_machine(&self, node: &Name, known: &Machine, wait_timeout: Duration) -> Machine {
        let unknown = |error: anyhow::Error| (known.arch, MachineState::Unknown(format!("{error:#}")));
        let (arch, state) = match self.links.connect(node, wait_timeout).await {
            Ok(Some(Reach::Blank(arch))) => (arch, MachineState::Blank),
            Ok(Some(Reach::AgentDown(arch, reason))) => (arch, MachineState::AgentDown(reason)),
            Ok(Some(Reach::Unreachable(reason))) => (known.arch, MachineState::Unknown(reason)),
            Ok(_) => self
                .links
                .report(node, None)
                .await
                .map_or_else(unknown, |report| (report.facts.arch, MachineState::Reporting(report))),
            Err(error) => unknown(error),
        };
        Machine { address: known.address, arch, state, survey: known.survey.clone() }
    }

    pub(crate) fn secrets(&self) -> Result<&Secrets> {
        let cure = "run `kubestead apply` to make the cluster; if it exists, get the file back from git or by `kubestead secrets recover`";
        self.desired.secrets.as_ref().with_context(|| Diagnostic::new("secrets.sops.yaml does not exist", cure))
    }

    /// The control-plane machines that exist, running or not.
    pub(crate) fn control_plane<'a>(&self, observed: &'a Observed) -> Vec<(&'a Name, &'a Machine)> {
        let control_plane_nodes = observed.control_plane_nodes(self.cluster());
        let exists = |(_, machine): &(&Name, &Machine)| !matches!(machine.state, MachineState::Blank);
        control_plane_nodes.iter().filter_map(|name| observed.machines.get_key_value(name)).filter(exists).collect()
    }

    pub(crate) async fn api_server(&self, observed: &Observed) -> Result<Server> {
        let running = self
            .control_plane(observed)
            .into_iter()
            .filter(|(_, machine)| !matches!(machine.state, MachineState::Stopped));
        self.api_server_among(running.map(|(name, _)| name)).await
    }

    pub(crate) async fn api_server_among(&self, nodes: impl Iterator<Item = &Name>) -> Result<Server> {
        let route = |node: &str| {
            let node = node.parse::<Name>();
            async move { self.provider.api(&node?).await }
        };
        self.api.ready(&nodes.map(Name::to_string).collect::<Vec<_>>(), route, self.secrets()?).await
    }
}

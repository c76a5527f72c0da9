//! Finding out what there is. It changes nothing and takes no lease.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream::{self, StreamExt};
use kubestead_pki::Secrets;
use kubestead_plan::{Machine, MachineState, Observed};
use kubestead_protocol::{Request, Response};
use kubestead_providers::{MachineInfo, Reach};
use kubestead_spec::Name;
use kubestead_spec::lock::Arch;
use kubestead_spec::roster::Roster;

use crate::api::Server;
use crate::link::RESTART;
use crate::{Engine, PARALLEL};

impl Engine {
    pub(crate) async fn observe(&self) -> Result<Observed> {
        let mut observed = self.observe_machines().await?;
        if observed.has_served() {
            let api = async { self.api_server(&observed).await?.observe().await };
            observed.api = api.await.map_err(|error| format!("{error:#}"));
        }
        let arches: BTreeSet<Arch> = self.cluster().nodes().iter().map(|node| observed.arch(&node.name)).collect();
        let releases = arches.into_iter().filter_map(|arch| self.desired.release(&observed, arch));
        observed.uncached = releases.flat_map(|release| self.cache.missing(release)).collect();
        Ok(observed)
    }

    /// What the provider alone can say.
    pub(crate) async fn observe_provider(&self) -> Result<Observed> {
        let inventory = self.provider.inventory().await?;
        let machine = |(name, info): (Name, MachineInfo)| {
            let state =
                if info.running { MachineState::Unknown("it was not asked".into()) } else { MachineState::Stopped };
            (name, Machine { address: info.address, arch: Arch::OURS, state })
        };
        let machines = inventory.machines.into_iter().map(machine).collect();
        Ok(Observed { owner: inventory.owner, provider_work: inventory.work, machines, ..Observed::default() })
    }

    /// Everything but the Kubernetes API.
    pub(crate) async fn observe_machines(&self) -> Result<Observed> {
        let mut observed = self.observe_provider().await?;
        let running =
            observed.machines.iter_mut().filter(|(_, machine)| !matches!(machine.state, MachineState::Stopped));
        let look = async |(name, machine): (&Name, &mut Machine)| {
            *machine = self.observe_machine(name, machine.address, RESTART).await
        };
        stream::iter(running).for_each_concurrent(PARALLEL, look).await;
        observed.roster = self.newest_roster(&observed).await?;
        self.observe_through_relay(&mut observed).await;
        Ok(observed)
    }

    pub(crate) async fn observe_machine(&self, node: &Name, address: Ipv4Addr, patience: Duration) -> Machine {
        let (arch, state) = match self.links.connect(node, patience).await {
            Ok(Some(Reach::Blank(arch))) => (arch, MachineState::Blank),
            Ok(Some(Reach::AgentDown(arch, reason))) => (arch, MachineState::AgentDown(reason)),
            Ok(Some(Reach::Unreachable(reason))) => (Arch::OURS, MachineState::Unknown(reason)),
            Ok(_) => match self.links.report(node, None).await {
                Ok(report) => (report.facts.arch, MachineState::Reporting(report)),
                Err(error) => (Arch::OURS, MachineState::Unknown(format!("{error:#}"))),
            },
            Err(error) => (Arch::OURS, MachineState::Unknown(format!("{error:#}"))),
        };
        Machine { address, arch, state }
    }

    /// A member whose own transport fails may still answer on its agent's port.
    async fn observe_through_relay(&self, observed: &mut Observed) {
        let Some(roster) = observed.roster.clone() else { return };
        let Some((relay, _)) = roster.control_plane().find(|(name, _)| observed.report(name).is_some()) else { return };
        let unknown =
            observed.machines.iter_mut().filter(|(_, machine)| matches!(machine.state, MachineState::Unknown(_)));
        let look = async |(name, machine): (&Name, &mut Machine)| {
            self.links.relay(name, Some(relay)).await;
            match self.observe_machine(name, machine.address, Duration::ZERO).await {
                relayed if relayed.report().is_some() => *machine = relayed,
                _ => self.links.relay(name, None).await,
            }
        };
        stream::iter(unknown.filter(|(name, _)| roster.members.contains_key(name)))
            .for_each_concurrent(PARALLEL, look)
            .await;
    }

    async fn newest_roster(&self, observed: &Observed) -> Result<Option<Roster>> {
        let Some(secrets) = &self.desired.secrets else { return Ok(None) };
        let ours = observed
            .reports()
            .filter(|(_, report)| report.enrolment.as_ref().is_some_and(|own| own.cluster == secrets.cluster_id));
        let Some((_, node)) = ours.filter_map(|(name, report)| Some((report.roster?.0, name))).max() else {
            return Ok(None);
        };
        let answer = self
            .links
            .call(node, &Request::GetRoster, &[])
            .await
            .with_context(|| format!("cannot read the roster on {node}"))?;
        let Response::Roster(Some(signed)) = answer else { anyhow::bail!("{node} has lost its roster meanwhile") };
        let foreign = |error| {
            anyhow::anyhow!("on {node}, {error}\nhelp: check that secrets.sops.yaml is this cluster's current one")
        };
        signed.open(secrets.cluster_id, &secrets.trusted_signers()?).map(Some).map_err(foreign)
    }

    pub(crate) fn secrets(&self) -> Result<&Secrets> {
        let cure = "run `kubestead apply` to make the cluster, or get the file back from git if the cluster exists";
        self.desired.secrets.as_ref().with_context(|| format!("secrets.sops.yaml does not exist\nhelp: {cure}"))
    }

    /// The control-plane machines that exist, running or not.
    pub(crate) fn control_plane<'a>(&self, observed: &'a Observed) -> Vec<(&'a Name, &'a Machine)> {
        let planes = self.cluster().nodes().into_iter().take_while(|node| node.is_control_plane());
        planes.filter_map(|node| observed.machines.get_key_value(&node.name)).collect()
    }

    pub(crate) async fn api_server(&self, observed: &Observed) -> Result<Server> {
        let running = self
            .control_plane(observed)
            .into_iter()
            .filter(|(_, machine)| !matches!(machine.state, MachineState::Stopped));
        self.api.ready(&running.map(|(_, machine)| machine.address).collect::<Vec<_>>(), self.secrets()?).await
    }
}

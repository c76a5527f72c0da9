//! The provider through which one user's runs reach the model. It makes machines, as the `local` provider does.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use kubestead_protocol::{Channel, Holder, Stream};
use kubestead_providers::{
    ApiInProcess, ApiRoute, Claim, Inventory, MachineInfo, Machines, Provider, Reach, Transport,
};
use kubestead_spec::lock::Arch;
use kubestead_spec::node::Component;
use kubestead_spec::{ClusterId, Locked, Name, layout};
use kubestead_sys::store::Store;
use tokio::io::DuplexStream;
use tokio::time::{Instant, sleep, timeout};

use crate::api::server;
use crate::model::{Model, SharedModel};
use crate::wire::{self, Gate};

/// The pause between two tries to reach an agent that does not run.
const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct SimProvider {
    pub model: SharedModel,
    /// Nothing crosses this user's connections while the gate is closed.
    pub network: Gate,
}

impl SimProvider {
    fn connection(&self, model: &mut Model) -> (DuplexStream, DuplexStream) {
        wire::connection(Duration::from_millis(model.random.u64(1..=20)), &self.network)
    }

    /// Makes a change that takes time both before and after it takes effect, so that a run can die on either side.
    async fn change<T>(&self, what: String, change: impl FnOnce(&mut Model) -> Result<T>) -> Result<T> {
        let delay = Duration::from_millis(self.model.locked().random.u64(20..=300));
        sleep(delay).await;
        let outcome = {
            let mut model = self.model.locked();
            let outcome = change(&mut model)?;
            model.check_invariants();
            model.journal.record_write(format!("provider: {what}"));
            outcome
        };
        sleep(delay).await;
        Ok(outcome)
    }

    /// Connects to a node's agent. The error says what was found instead.
    pub fn connect_agent(&self, node: &Name) -> Result<DuplexStream, Box<Reach>> {
        let mut model = self.model.locked();
        let (client, server) = self.connection(&mut model);
        let Some(machine) = model.machines.get_mut(node).filter(|machine| machine.is_on) else {
            return Err(Reach::Unreachable("the machine does not run".into()).into());
        };
        let agent = match &machine.agent {
            Some(agent) => agent.clone(),
            None if machine.is_agent_installed => return Err(Reach::AgentDown(Arch::OURS, "it is down".into()).into()),
            None => return Err(Reach::Blank(Arch::OURS).into()),
        };
        let gate = machine.agent_gate.clone();
        machine.sessions.spawn(crate::agent::serve(self.model.clone(), node.clone(), agent, gate, server));
        Ok(client)
    }

    fn connect_api(&self, node: &Name) -> Result<Box<dyn Stream>> {
        let mut model = self.model.locked();
        let (client, server) = self.connection(&mut model);
        let units = &mut model.machine(node)?.units;
        ensure!(units.has_started(Component::ApiServer), "connection refused");
        let acceptor = server::acceptor(units.spec().context("connection refused")?)?;
        units.serve(Component::ApiServer, server::serve(self.model.clone(), node.clone(), acceptor, server));
        Ok(Box::new(client))
    }
}

struct ApiOfNode {
    provider: SimProvider,
    node: Name,
}

impl fmt::Debug for ApiOfNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the API server on {}", self.node)
    }
}

impl ApiInProcess for ApiOfNode {
    fn connect(&self) -> Result<Box<dyn Stream>> {
        self.provider.connect_api(&self.node)
    }
}

fn require_owner(model: &Model, id: ClusterId) -> Result<()> {
    ensure!(model.owner.is_none_or(|owner| owner == id), "the machines belong to another cluster");
    Ok(())
}

#[async_trait]
impl Provider for SimProvider {
    async fn inventory(&self) -> Result<Inventory> {
        let model = self.model.locked();
        let work = model.owner.is_none().then(|| "the machines need a network".into());
        let mut inventory = Inventory { owner: model.owner, work, ..Inventory::default() };
        for (name, machine) in &model.machines {
            inventory
                .machines
                .insert(name.clone(), MachineInfo::Made { address: machine.address, running: machine.is_on });
        }
        Ok(inventory)
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Keeps nobody away, as between runs on two laptops. That leaves the lease alone to keep runs apart.
    fn claim(&self, _: &Holder) -> Result<Claim> {
        Ok(Box::new(()))
    }

    fn machines(&self) -> Result<&dyn Machines> {
        Ok(self)
    }

    async fn transport(&self, _: &Name) -> Result<Transport> {
        bail!("a simulated machine runs no commands")
    }

    async fn install_agent(&self, node: &Name, program: &str, _: Duration) -> Result<()> {
        self.change(format!("install the agent on {node}"), |model| {
            let machine = model.machine(node)?;
            ensure!(machine.is_on, "the machine does not run");
            ensure!(program.starts_with(layout::SEED) && machine.root.at(program).is_file(), "{program} is missing");
            machine.is_agent_installed = true;
            machine.start_agent();
            Ok(())
        })
        .await
    }

    async fn reach(&self, node: &Name, answer: Duration, wait_timeout: Duration) -> Result<Reach> {
        let started = Instant::now();
        let stream = loop {
            match self.connect_agent(node).map_err(|found| *found) {
                Ok(stream) => break stream,
                Err(Reach::AgentDown(..)) if started.elapsed() < wait_timeout => sleep(RETRY).await,
                Err(found) => return Ok(found),
            }
        };
        Ok(match timeout(answer + wait_timeout, Channel::open(stream)).await {
            Ok(Ok(channel)) => Reach::Agent(channel, None),
            Ok(Err(error)) => Reach::AgentDown(Arch::OURS, error.to_string()),
            Err(_) => Reach::AgentDown(Arch::OURS, "no answer".into()),
        })
    }

    async fn api(&self, node: &Name) -> Result<ApiRoute> {
        Ok(ApiRoute::InProcess(Arc::new(ApiOfNode { provider: self.clone(), node: node.clone() })))
    }

    fn seed(&self) -> Option<Store> {
        Some(Store::new(self.model.locked().seed_folder()))
    }
}

#[async_trait]
impl Machines for SimProvider {
    async fn prepare(&self, id: ClusterId) -> Result<()> {
        self.change("prepare".into(), |model| {
            require_owner(model, id)?;
            model.owner = Some(id);
            Ok(())
        })
        .await
    }

    async fn create(&self, node: &Name) -> Result<Ipv4Addr> {
        self.change(format!("create {node}"), |model| {
            ensure!(model.owner.is_some(), "the provider has not been prepared");
            ensure!(!model.machines.contains_key(node), "{node} exists already");
            Ok(model.add_machine(node))
        })
        .await
    }

    async fn start(&self, node: &Name) -> Result<()> {
        self.change(format!("start {node}"), |model| model.machine(node).map(|machine| machine.switch_on())).await
    }

    async fn stop(&self, node: &Name) -> Result<()> {
        self.change(format!("stop {node}"), |model| model.machine(node).map(|machine| machine.switch_off())).await
    }

    async fn delete(&self, id: ClusterId, node: &Name) -> Result<()> {
        self.change(format!("delete {node}"), |model| {
            require_owner(model, id)?;
            model.machines.remove(node);
            Ok(())
        })
        .await
    }

    async fn release(&self, id: ClusterId) -> Result<()> {
        self.change("release".into(), |model| {
            require_owner(model, id)?;
            ensure!(model.machines.is_empty(), "machines are left");
            model.owner = None;
            model.etcds.clear();
            Ok(())
        })
        .await
    }
}

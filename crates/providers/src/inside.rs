//! The provider for a run on a control-plane node. It reaches the other nodes through that node's agent, and can manage
//! machines only if it was given another provider for them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use kubestead_protocol::{Channel, Holder};
use kubestead_spec::roster::Roster;
use kubestead_spec::{ClusterId, Diagnostic, Name, layout};
use tokio::net::UnixStream;

use crate::rented::Rented;
use crate::{ApiRoute, Claim, Inventory, MachineInfo, Machines, Provider, Reach, Transport};

pub struct Inside {
    cluster: ClusterId,
    own: Name,
    addresses: BTreeMap<Name, Ipv4Addr>,
    machines: Option<Arc<dyn Provider>>,
}

pub async fn own_agent() -> Result<Channel> {
    Ok(Channel::open(UnixStream::connect(layout::AGENT_SOCKET).await.context("this node's agent is not running")?)
        .await?)
}

impl Inside {
    pub fn new(cluster: ClusterId, own: Name, roster: &Roster, machines: Option<Arc<dyn Provider>>) -> Self {
        let listed = roster.members.iter().filter(|(_, member)| !member.joined);
        Self {
            cluster,
            own,
            addresses: listed.map(|(name, member)| (name.clone(), member.address)).collect(),
            machines,
        }
    }

    fn outside(&self) -> Result<&dyn Provider> {
        self.machines
            .as_deref()
            .with_context(|| Diagnostic::new("the operator has no way to machines", "run `kubestead apply`"))
    }

    async fn relay(&self, node: &Name, answer: Duration) -> Result<Channel> {
        let channel = own_agent().await?;
        if *node == self.own {
            return Ok(channel);
        }
        Ok(channel.relay_to(node, answer).await?)
    }
}

#[async_trait]
impl Provider for Inside {
    async fn inventory(&self) -> Result<Inventory> {
        if let Some(machines) = &self.machines {
            return machines.inventory().await;
        }
        let info = |(name, address): (&Name, &Ipv4Addr)| {
            (name.clone(), MachineInfo::Made { address: *address, running: true })
        };
        Ok(Inventory { owner: Some(self.cluster), work: None, machines: self.addresses.iter().map(info).collect() })
    }

    fn check(&self) -> Result<()> {
        self.machines.as_ref().map_or(Ok(()), |machines| machines.check())
    }

    /// Takes no lock. Agents exist here, so the lease keeps other runs away.
    fn claim(&self, _: &Holder) -> Result<Claim> {
        Ok(Box::new(()))
    }

    fn machines(&self) -> Result<&dyn Machines> {
        self.outside()?.machines()
    }

    async fn transport(&self, node: &Name) -> Result<Transport> {
        self.outside()?.transport(node).await
    }

    /// Reaches a node through this node's agent, and falls back to the machines' provider, because a machine that is
    /// not yet a member accepts no connection on its agent's port.
    async fn reach(&self, node: &Name, answer: Duration, wait_timeout: Duration) -> Result<Reach> {
        let relayed =
            tokio::time::timeout(answer, self.relay(node, answer)).await.unwrap_or_else(|late| Err(late.into()));
        match (relayed, &self.machines) {
            (Ok(channel), _) => Ok(Reach::Agent(channel, None)),
            (Err(_), Some(machines)) => machines.reach(node, answer, wait_timeout).await,
            (Err(error), None) => Ok(Reach::Unreachable(format!("{error:#}"))),
        }
    }

    async fn api(&self, node: &Name) -> Result<ApiRoute> {
        Ok(ApiRoute::Direct(self.addresses.get(node).with_context(|| format!("{node} is no member yet"))?.to_string()))
    }

    fn rented(&self) -> Option<&Rented> {
        self.machines.as_ref()?.rented()
    }
}

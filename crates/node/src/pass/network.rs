//! The pass's work on the built-in pod network. The pass saves the wanted state, and asks the network service, which
//! is the agent or the DaemonSet's pod, to apply it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_network::calls::{self, Answer, Call, Orders};
use kubestead_network::{Netlink, Topology, forwarding, service};
use kubestead_protocol::NetworkStatus;
use kubestead_spec::cluster::RunAs;
use kubestead_spec::facts::Facts;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Leaf, NodeSpec};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::tunnels::Tunnels;
use super::{Drift, Findings};
use crate::Agent;
use crate::wait::{RosterReader, Wait};

/// The timeout for a call to the network service. It is shorter than the watchdog's timeout.
const CALL: Duration = Duration::from_secs(20);
/// How often a call is tried. This is enough for a network service that has just been started, or is taking over.
const TRIES: u32 = 8;

pub(super) struct Network {
    netlink: Netlink,
    /// The agent maintains the WireGuard tunnels even when the DaemonSet runs, because its pods hold no key.
    tunnels: Tunnels,
    /// The task in which the agent itself keeps the network. It waits while a pod holds the lock.
    own: Option<JoinHandle<Result<()>>>,
}

async fn call() -> Result<Result<Answer>> {
    for _ in 1..TRIES {
        match calls::call(&Call::Keep).await {
            Err(_) => sleep(Duration::from_millis(25)).await,
            answered => return answered,
        }
    }
    calls::call(&Call::Keep).await
}

impl Network {
    pub fn new(netlink: Netlink) -> Self {
        Self { netlink, tunnels: Tunnels::default(), own: None }
    }

    async fn take_or_yield(&mut self, agent: &Arc<Agent>, run_as: RunAs) -> Result<()> {
        if let Some(ended) = self.own.take_if(|task| task.is_finished()) {
            ended.await??;
        }
        // The agent keeps the network until the DaemonSet's pod is ready to take over, so that no new pod has to wait.
        let has_successor = async || TcpStream::connect((Ipv4Addr::LOCALHOST, port::NETWORK_HTTP)).await.is_ok();
        if run_as == RunAs::Host && self.own.is_none() {
            let agent = agent.clone();
            self.own =
                Some(tokio::spawn(
                    async move { service::run(|| agent.api(Leaf::KubeProxy), &agent.network, false).await },
                ));
        } else if run_as == RunAs::DaemonSet && self.own.is_some() && has_successor().await {
            self.own.take().inspect(|task| task.abort());
            *agent.network.figures() = Default::default();
        }
        Ok(())
    }

    /// Keeps the network working during a pass that makes no repairs. Following policies, new pods and nodes that come
    /// or go is not a repair, and neither is setting the network up after a boot.
    pub async fn stand_by(&mut self, agent: &Arc<Agent>, spec: &NodeSpec, facts: &Facts, findings: &mut Findings) {
        let Some(pods) = spec.network else { return };
        if !agent.state().generations.is_proven() {
            return;
        }
        let has_roster = |orders: &Orders| {
            let now =
                agent.roster().map(|roster| Topology::new(orders.topology.address, orders.topology.pods, &roster));
            now.is_none_or(|now| now == orders.topology)
        };
        let outcome = match Orders::load() {
            Ok(orders) if has_roster(&orders) => self.take_or_yield(agent, pods.run_as).await,
            _ => self.keep(agent, spec, facts, true, findings).await,
        };
        findings.attempt(outcome);
    }

    pub async fn keep(
        &mut self,
        agent: &Arc<Agent>,
        spec: &NodeSpec,
        facts: &Facts,
        confirmed: bool,
        findings: &mut Findings,
    ) -> Result<()> {
        let mtu = facts.overlay_mtu().ok_or(Wait::AddressMissing(spec.address))?;
        let Some(pods) = spec.network else { return Ok(()) };
        let roster = agent.roster().ok_or(Wait::Roster(RosterReader::PodNetwork))?;
        let silent = self.tunnels.keep(agent, &self.netlink, spec, &roster, facts, findings).await;
        Orders { node: spec.name.clone(), topology: Topology::new(spec.address, pods, &roster), mtu }.save()?;
        for change in forwarding::keep(pods.cluster6.is_some())? {
            findings.changed(Drift::Network, change);
        }
        self.take_or_yield(agent, pods.run_as).await?;
        let answer = match timeout(CALL, call()).await.unwrap_or_else(|late| Err(late.into())) {
            Err(_) if pods.run_as == RunAs::DaemonSet => {
                findings.wait_last(Wait::NetworkPod);
                return Ok(());
            }
            answered => answered.context("the pod network's keeper does not answer")??,
        };
        for change in answer.changes {
            findings.changed(Drift::Network, change);
        }
        findings.network = Some(NetworkStatus { roster: roster.serial, silent });
        if pods.run_as == RunAs::DaemonSet && !answer.apart {
            findings.wait_last(Wait::NetworkPod);
        }
        // A generation on trial does not wait if the API forbids the reads. That generation may be what brings the API
        // back, and only then can a run write the role.
        if let Some(reason) = answer.waiting
            && (confirmed || !answer.forbidden)
        {
            findings.wait_last(Wait::NetworkPolicies(reason));
        }
        Ok(())
    }
}

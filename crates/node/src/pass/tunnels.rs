//! The pass's work on WireGuard: the programs that it needs, the node's key, and the link.

use std::sync::Arc;

use anyhow::{Context, Result};
use kubestead_network::Netlink;
use kubestead_network::wireguard::{self, NoDriver, Settings};
use kubestead_spec::Name;
use kubestead_spec::facts::Facts;
use kubestead_spec::node::{HostSetup, NodeSpec};
use kubestead_spec::roster::{Member, Roster};
use kubestead_sys::process;

use super::job::Job;
use super::{Drift, Findings, prepare};
use crate::Agent;
use crate::wait::{Wait, Work};

pub(super) struct Tunnels {
    /// Installs WireGuard's programs. This happens only once the node has a peer to encrypt for, which the node's spec
    /// does not show.
    installation: Job<HostSetup>,
}

impl Default for Tunnels {
    fn default() -> Self {
        Self { installation: Job::new(1) }
    }
}

fn settings(agent: &Agent, own: &Member, facts: &Facts, peers: Vec<wireguard::Peer>) -> Result<Settings> {
    // The roster decides which key is used, so that a node and its peers change to a new key together.
    let identity = agent.state().identities.with_tunnel_key(own.tunnel.context("the roster has no key")?.key);
    let mtu = facts.tunnel_mtu().context("no link has the node's address")?;
    Ok(Settings {
        secret: identity.tunnel_secret(),
        key: identity.tunnel_key(),
        address: own.pod_range.nth(0),
        mtu,
        peers,
    })
}

impl Tunnels {
    async fn install(&mut self, agent: &Arc<Agent>, spec: &NodeSpec, program: &'static str, findings: &mut Findings) {
        let setup = HostSetup { needs: vec![program.into()], packages: Vec::new(), ..spec.host.clone() };
        let root = agent.root.clone();
        let input = setup.clone();
        let work = || async move { prepare::install(&root, &setup).await };
        if self.installation.drive(agent, &input, Work::InstallWireGuard, findings, work).await {
            findings.wait(Wait::WireGuardProgram(program));
            findings.retry = true;
        }
    }

    /// Maintains the WireGuard link, and returns the peers that have had no recent handshake. If the link cannot be set
    /// up, it returns all peers.
    pub async fn keep(
        &mut self,
        agent: &Arc<Agent>,
        netlink: &Netlink,
        spec: &NodeSpec,
        roster: &Roster,
        facts: &Facts,
        findings: &mut Findings,
    ) -> Vec<Name> {
        let peers = wireguard::peers(roster, &spec.name);
        let all: Vec<Name> = peers.iter().map(|peer| peer.name.clone()).collect();
        let own = if peers.is_empty() { None } else { roster.members.get(&spec.name) };
        let Some(own) = own else {
            if findings.attempt(wireguard::remove(netlink).await) == Some(true) {
                findings.changed(Drift::Network, format!("removed the link {}", kubestead_network::devices::WIREGUARD));
            }
            return all;
        };
        if process::find("wg").is_none() {
            self.install(agent, spec, "wg", findings).await;
            return all;
        }
        let mut changes = Vec::new();
        let kept = async { wireguard::keep(netlink, &settings(agent, own, facts, peers)?, &mut changes).await }.await;
        for change in changes {
            findings.changed(Drift::Network, change);
        }
        if kept.as_ref().is_err_and(|error| error.is::<NoDriver>()) {
            self.install(agent, spec, "wireguard-go", findings).await;
            return all;
        }
        findings.attempt(kept.context("cannot set up WireGuard")).unwrap_or(all)
    }
}

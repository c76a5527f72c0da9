//! Finds faults of running processes that no file shows: an expired certificate in memory, or rules that the kernel has
//! lost.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use jiff::Timestamp;
use kubestead_pki::Certificate;
use kubestead_protocol::{Fault, FaultKind};
use kubestead_render::Probe;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Component, Leaf, NodeSpec};
use tokio::time::Instant;

use super::{Findings, restarts};
use crate::Agent;
use crate::peek::{self, Served};
use crate::probe::Prober;

const RECHECK: Duration = Duration::from_secs(20);
/// When the API server starts, it makes a certificate with this name for calls to itself. It never renews that one.
const LOOPBACK: &str = "apiserver-loopback-client";
/// The length of a turn, in seconds. Control-plane nodes take turns by the clock to restart their API servers. Each
/// node uses only the first half of its turn, in case their clocks differ.
const TURN: i64 = 600;

#[derive(Default)]
pub(super) struct StaleState {
    checked: Option<Instant>,
    /// The PID of the kube-proxy that was last seen to have its rules in place.
    proven_proxy: Option<u32>,
}

fn uses_iptables(spec: &NodeSpec) -> bool {
    spec.components.kube_proxy.as_ref().is_some_and(|proxy| proxy.config["mode"] == "iptables")
}

async fn has_service_rules(spec: &NodeSpec) -> bool {
    if uses_iptables(spec) {
        kubestead_network::has_iptables_rules().await
    } else {
        kubestead_network::has_service_rules().await
    }
}

fn is_void(certificate: &Certificate, now: Timestamp) -> bool {
    !(certificate.not_before..certificate.not_after).contains(&now)
}

fn is_turn(place: usize, count: usize, now: Timestamp) -> bool {
    now.as_second() / TURN % count as i64 == place as i64 && now.as_second() % TURN < TURN / 2
}

/// Returns whether a restart of the API server that is not urgent may happen now. Such restarts happen on one node at a
/// time, and only while all API servers are ready.
async fn may_restart_api(agent: &Agent, spec: &NodeSpec, prober: &Prober, now: Timestamp) -> bool {
    let Some(roster) = agent.roster() else { return false };
    let Some(place) = roster.control_plane().position(|(name, _)| *name == spec.name) else { return false };
    if !is_turn(place, roster.control_plane().count(), now) {
        return false;
    }
    for (_, member) in roster.control_plane() {
        if prober.run(&Probe::api_ready((member.address, port::API).into())).await.is_err() {
            return false;
        }
    }
    true
}

impl StaleState {
    pub async fn check(&mut self, agent: &Agent, spec: &NodeSpec, prober: &Prober, findings: &mut Findings) {
        let unit = |component| findings.components.iter().find(|unit| unit.name == component);
        let pid = |component| unit(component).and_then(|unit| unit.pid);
        let mut owed = Vec::new();
        let proxy = pid(Component::KubeProxy);

        // CoreDNS is healthy only once it has answered through its Service, which shows that kube-proxy's rules work.
        // On a node without CoreDNS, the rules themselves are checked, but less often.
        let is_due = self.checked.get_or_insert_with(Instant::now).elapsed() >= RECHECK;
        let checks_rules =
            proxy.is_some() && if spec.components.coredns.is_some() { proxy == self.proven_proxy } else { is_due };
        if findings.runs(Component::CoreDns) || (checks_rules && has_service_rules(spec).await) {
            self.proven_proxy = proxy;
        } else if checks_rules && proxy == self.proven_proxy {
            self.proven_proxy = None;
            owed.push((
                Component::KubeProxy,
                if uses_iptables(spec) { "its rules were lost" } else { "its nftables table was lost" },
            ));
        }

        // A look at a hung component would only wait for its deadline.
        let answers = |component| {
            let is_hung = |fault: &Fault| fault.kind == FaultKind::Hung && fault.component == Some(component);
            pid(component).is_some() && !findings.faults.iter().any(is_hung)
        };
        if is_due {
            self.checked = Some(Instant::now());
            let now = Timestamp::now();
            let leaves = &findings.certificates;
            let has_better = leaves.iter().any(|leaf| leaf.name == Leaf::KubeletServer.name() && leaf.not_after > now);
            let lacks = |served| !matches!(served, Served::Certificate(own) if own.not_after > now);
            if has_better
                && answers(Component::Kubelet)
                && peek::served((spec.address, port::KUBELET).into(), spec.name.as_str()).await.is_some_and(lacks)
            {
                owed.push((Component::Kubelet, "it held an expired certificate"));
            }
            if answers(Component::ApiServer)
                && let Some(Served::Certificate(own)) =
                    peek::served(SocketAddr::from((Ipv4Addr::LOCALHOST, port::API)), LOOPBACK).await
                && own.profile.serves.contains(LOOPBACK)
                && (is_void(&own, now) || (now >= own.renew_at() && may_restart_api(agent, spec, prober, now).await))
            {
                owed.push((Component::ApiServer, "only that renews the certificate by which it calls itself"));
            }
        }
        for (component, reason) in owed {
            findings.attempt(restarts::owe(&agent.root, component, reason));
            agent.wake.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn served_certificates_are_looked_at_on_time_whatever_kube_proxy_does() {
        let folder = tempfile::tempdir().unwrap();
        let agent = Agent::open(crate::Root(folder.path().into()), 0).unwrap();
        let spec = serde_json::json!({"name": "one", "address": "192.0.2.1", "kubernetes": "1.34.3", "binaries": {}, "components": {}});
        let spec: NodeSpec = serde_json::from_value(spec).unwrap();
        let prober = Prober::new(agent.root.clone());
        let mut stale = StaleState::default();
        let start = Instant::now();
        for last_look in [0, 0, 20, 20, 40] {
            stale.check(&agent, &spec, &prober, &mut Findings::default()).await;
            assert_eq!(stale.checked, Some(start + Duration::from_secs(last_look)));
            tokio::time::advance(RECHECK / 2).await;
        }
    }

    #[test]
    fn turns_never_meet_even_on_clocks_that_differ() {
        let at = |second| Timestamp::from_second(1_800_000_000 + second).unwrap();
        for count in [3, 5] {
            let turns = |second| {
                (0..count)
                    .filter(|place| (-120..=120).any(|skew| is_turn(*place, count, at(second + skew))))
                    .collect::<Vec<_>>()
            };
            let seen: Vec<Vec<usize>> = (0..TURN * 5).step_by(20).map(turns).collect();
            assert!(seen.iter().all(|places| places.len() <= 1));
            assert!((0..count).all(|place| seen.contains(&vec![place])));
        }
    }
}

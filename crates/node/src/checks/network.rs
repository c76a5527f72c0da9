//! Runs the checks of the network in rounds. With the built-in network they start from the check pod. With another
//! plugin, which gives addresses only to real pods, they start from the host.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use kubestead_network::Netlink;
use kubestead_network::check_pod::CheckPod;
use kubestead_protocol::{CheckKind, CheckResult, CheckState};
use kubestead_render::Probe;
use kubestead_spec::Cidr;
use kubestead_spec::layout::port;
use kubestead_spec::node::NodeSpec;
use kubestead_spec::roster::Roster;
use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep};

use super::record::Record;
use super::targets::{self, Provider, Target};
use super::{Subject, echo, publish};
use crate::peek::{self, Served};
use crate::probe::Prober;
use crate::{Agent, Root, peers};

/// The time between rounds while every check passes.
const PERIOD: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(2);
/// A cause is sought for a check that has failed for this long, so that it is known by the time the check counts as
/// failing.
const WORTH_TRACING: Duration = Duration::from_secs(6);

/// Returns the results for a node's status. Before the first round, that is one result which says so.
pub(super) fn results(subject: &Subject, last_round: &[CheckResult]) -> Vec<CheckResult> {
    if subject.has_worked && !last_round.is_empty() {
        return last_round.into();
    }
    let state = CheckState::Pending("the pods' network has not been checked yet".into());
    vec![CheckResult { kind: CheckKind::Api, peer: None, state }]
}

async fn make_pod(netlink: &Netlink, range: Cidr, mtu: u32) -> Result<CheckPod> {
    let pod = CheckPod::make(netlink, range, mtu).await?;
    let listen = async move {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, echo::PORT)).await?;
        tokio::spawn(echo::serve(socket, packet_size(mtu)));
        Ok(())
    };
    pod.run(listen).await.map(|()| pod)
}

fn packet_size(mtu: u32) -> u16 {
    mtu.try_into().unwrap_or(u16::MAX)
}

/// Makes the check pod, or makes it anew if the host has lost its link or its route.
async fn keep_pod(pod: &mut Option<CheckPod>, netlink: &Netlink, subject: &Subject) -> Result<()> {
    let Some(network) = subject.spec().network else {
        *pod = None;
        return Ok(());
    };
    let mtu = subject.pod_mtu.context("the pods' MTU is not known")?;
    if let Some(existing) = pod.as_ref()
        && existing.is_wired(netlink, network.range, mtu).await?
    {
        return Ok(());
    }
    *pod = None;
    *pod = Some(make_pod(netlink, network.range, mtu).await?);
    Ok(())
}

/// Fails unless the ports of the kubelet and the agent lead to them, and not to a pod or a Service.
async fn own_ports(agent: &Agent, spec: &NodeSpec, roster: &Roster) -> Result<()> {
    let NodeSpec { name, address, .. } = spec;
    let is_kubelet = match peek::served((*address, port::KUBELET).into(), name.as_str()).await {
        Some(Served::Certificate(certificate)) => certificate.profile.serves.contains(address.to_string().as_str()),
        Some(Served::Nothing) | None => false,
    };
    ensure!(is_kubelet, "the kubelet does not answer at {address}:{}, which `kubectl logs` needs", port::KUBELET);
    if let Some(member) = roster.members.get(name).filter(|member| member.address == *address) {
        let answers = peers::answers_at(agent, name, member).await.is_ok();
        ensure!(answers, "the agent does not answer at {address}:{}, which the other nodes need", agent.port);
    }
    Ok(())
}

/// Runs a probe on a new connection, since a firewall treats that differently from one that it knows.
async fn probe(root: Root, pod: Option<&CheckPod>, probe: Probe) -> Result<()> {
    let work = async move { Prober::new(root).run(&probe).await };
    match pod {
        Some(pod) => pod.run(work).await,
        None => work.await,
    }
}

async fn attempt(
    agent: &Agent,
    subject: &Subject,
    roster: &Roster,
    pod: Option<&CheckPod>,
    target: &Target,
) -> Result<(), String> {
    let root = agent.root.clone();
    let (outcome, what) = match target {
        Target::OwnPorts => return own_ports(agent, subject.spec(), roster).await.map_err(|error| error.to_string()),
        Target::Api(address) => {
            let livez = Probe::https(*address, kubestead_kubeapi::SERVER_NAME, "/livez", None);
            (probe(root, pod, livez).await, format!("reach the API at {address}"))
        }
        Target::Dns { server, name } => {
            let query = Probe::Dns { server: (*server, port::DNS).into(), name: name.clone() };
            (probe(root, pod, query).await, format!("resolve names at {server}"))
        }
        Target::Peer { node, pod: address } => {
            let Some((pod, mtu)) = pod.zip(subject.pod_mtu) else { return Ok(()) };
            (pod.run(echo::reach(*address, packet_size(mtu))).await, format!("reach the pods on {node}"))
        }
    };
    outcome.map_err(|error| format!("pods cannot {what}: {}", error.root_cause()))
}

#[derive(Default)]
struct Rounds {
    pod: Option<CheckPod>,
    records: BTreeMap<Target, Record>,
}

impl Rounds {
    /// Tries each check once. Returns the results, and for how long each check that fails has done so.
    async fn run(
        &mut self,
        agent: &Agent,
        netlink: &Netlink,
        subject: &Subject,
        roster: &Roster,
    ) -> (Vec<CheckResult>, Vec<Duration>) {
        let targets = targets::all(subject.spec(), roster);
        self.records.retain(|old, _| targets.iter().any(|(target, _)| target == old));
        let wired = keep_pod(&mut self.pod, netlink, subject).await;
        let wired = wired.map_err(|error| format!("the node cannot give a pod its network: {error:#}"));
        let pod = self.pod.as_ref();
        let attempts = targets.iter().map(|(target, _)| async {
            wired.clone()?;
            attempt(agent, subject, roster, pod, target).await
        });
        let outcomes = join_all(attempts).await;

        let now = Instant::now();
        let mut results = Vec::new();
        let mut failing = Vec::new();
        for ((target, provider), outcome) in targets.into_iter().zip(outcomes) {
            let record = self.records.entry(target.clone()).or_default();
            record.note(outcome, now);
            if provider == Provider::Kubestead || record.has_passed() {
                results.push(CheckResult { kind: target.kind(), peer: target.peer(), state: record.state(now) });
                failing.extend(record.failing_for(now));
            }
        }
        (results, failing)
    }
}

pub(super) async fn keep(agent: &Arc<Agent>, netlink: &Netlink) {
    let checks = &agent.checks;
    let mut subjects = checks.subject.subscribe();
    let mut rounds = Rounds::default();
    loop {
        let subject = subjects.borrow_and_update().clone().filter(|subject| subject.has_worked);
        let mut pause = PERIOD;
        if let Some((subject, roster)) = subject.zip(agent.roster()) {
            let (results, failing) = rounds.run(agent, netlink, &subject, &roster).await;
            publish(&checks.is_network_failing, failing.iter().any(|time| *time >= WORTH_TRACING));
            if publish(&checks.network, results) {
                agent.wake.notify_one();
            }
            if let Some(shortest) = failing.into_iter().min() {
                pause = (shortest / 10).clamp(FIRST_RETRY, LAST_RETRY);
            }
        } else {
            rounds = Rounds::default();
        }
        tokio::select! {
            () = sleep(pause) => {}
            _ = subjects.changed() => {}
        }
    }
}

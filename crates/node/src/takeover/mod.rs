//! Taking a host over from kubeadm, and giving it back if its first generation is not healthy in time.
//!
//! The pass does both from a record on disk, so either continues after the command, the agent or the host has died.

mod aside;
mod processes;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_k8s::{Condition, Lease, Node};
use kubestead_protocol::{Response, TakeOverCall};
use kubestead_render::unit_path;
use kubestead_spec::kubeadm::KUBELET_CONFIG;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, Generation, Leaf, NodeSpec};
use kubestead_sys::files::{self, Record};
use serde::{Deserialize, Serialize};

pub(crate) use self::processes::unbar_kubelet;
use crate::wait::Wait;
use crate::{Agent, Root, backup, systemd, written};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Phase {
    /// Nothing of kubeadm's has been touched.
    Asked,
    /// The copy of kubeadm's files is complete.
    Leaving,
    /// kubeadm's processes have ended.
    Trial,
    Returning,
    /// kubeadm's files are back in place, so the copy may be removed.
    Returned,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Takeover {
    phase: Phase,
    since: Timestamp,
    /// Whether kubeadm's kubelet started at boot.
    was_enabled: bool,
}

impl Record for Takeover {
    const FORMAT: u32 = 1;
}

impl Takeover {
    fn read(root: &Root) -> Result<Option<Self>> {
        Self::load(&root.at(layout::TAKEOVER))
    }

    fn enter(&mut self, root: &Root, phase: Phase) -> Result<()> {
        self.phase = phase;
        self.since = Timestamp::now();
        self.save(&root.at(layout::TAKEOVER)).map(drop)
    }
}

fn end(root: &Root) -> Result<()> {
    let path = root.at(layout::TAKEOVER);
    files::remove(&path).and_then(|()| Ok(files::sync_parent(&path)?))
}

pub(crate) fn is_under_way(root: &Root) -> bool {
    root.at(layout::TAKEOVER).exists()
}

/// Refuses a first generation on a kubeadm node unless a takeover is under way. That generation would overwrite
/// kubeadm's files, with no copy and no way back.
pub(crate) fn admit(root: &Root, generation: &Generation) -> Result<()> {
    let is_kubeadms = generation.replaces.is_none() && root.at(KUBELET_CONFIG).exists();
    ensure!(!is_kubeadms || is_under_way(root), "this host is a node of kubeadm's; run `kubestead adopt`");
    Ok(())
}

pub(crate) async fn answer(
    agent: &Agent,
    call: TakeOverCall,
    ready: impl FnOnce(&Generation) -> Result<()>,
) -> Result<Response> {
    let root = &agent.root;
    match call {
        TakeOverCall::BackUp { generation, reason, cluster, lock } => {
            let own = agent.state().enrolment().cloned().context("this node belongs to no cluster yet")?;
            let generation: Generation = generation.open(own.cluster, &own.signers)?;
            ensure!(generation.spec.binary("etcd").is_some(), "this node is to run no etcd");
            backup::make_under(agent, &generation, Some(&reason), Some((cluster, lock))).await.map(Response::Made)
        }
        TakeOverCall::Switch(generation) => {
            let was_enabled = processes::kubelet_is_enabled().await;
            agent.change(|state| {
                if state.generations.current().is_none() {
                    ensure!(root.at(KUBELET_CONFIG).exists(), "this host is no node of kubeadm's");
                    ensure!(!is_under_way(root), "this host is still going back to kubeadm's files");
                    Takeover { phase: Phase::Asked, since: Timestamp::now(), was_enabled }.enter(root, Phase::Asked)?;
                }
                // If this fails, the next pass drops the record.
                state.put_generation(generation, ready).map(|()| Response::Done)
            })
        }
    }
}

/// Ends kubeadm's processes and moves its files aside. Nothing of ours is written until this has succeeded.
pub(crate) async fn make_way(agent: &Agent, spec: &NodeSpec) -> Result<()> {
    let root = &agent.root;
    let Some(mut takeover) = Takeover::read(root)? else { return Ok(()) };
    if takeover.phase == Phase::Asked {
        aside::save(root).context("cannot copy kubeadm's files")?;
        takeover.enter(root, Phase::Leaving)?;
    }
    if takeover.phase == Phase::Leaving {
        // The kubelet stops first, or it would start the static pods again.
        processes::stop_kubelet(root).await.context("cannot stop kubeadm's kubelet")?;
        aside::clear(root)?;
        processes::stop_static_pods(root, spec).await.context("cannot stop kubeadm's static pods")?;
        takeover.enter(root, Phase::Trial)?;
        agent.state().generations.restart_trial();
        tracing::info!("moved kubeadm's files aside");
    }
    ensure!(takeover.phase == Phase::Trial, "the node is going back to kubeadm's files");
    Ok(())
}

/// During a takeover, fails unless the Node is Ready. The Node was Ready under kubeadm too, so the condition counts
/// only once our kubelet has renewed its Lease.
pub(crate) async fn prove(agent: &Agent, spec: &NodeSpec) -> Result<()> {
    let Some(takeover) = Takeover::read(&agent.root)? else { return Ok(()) };
    let client = agent.api(Leaf::KubeletClient).await?;
    let name = &spec.name;
    let lease = client
        .get_as::<Lease>(&format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}"))
        .await?;
    let renewed = lease.and_then(|lease| lease.spec.renew_time?.parse::<Timestamp>().ok());
    ensure!(renewed > Some(takeover.since), Wait::KubeletLease);
    let node: Node = client.get_as(&format!("/api/v1/nodes/{name}")).await?.unwrap_or_default();
    let ready = node.ready_condition();
    let why = ready.map(Condition::message).unwrap_or_default();
    ensure!(ready.is_some_and(Condition::is_true), Wait::NodeNotReady(why.into()));
    Ok(())
}

/// Ends a takeover whose generation has been confirmed or has failed. After an error, the pass must leave the host
/// alone.
pub(crate) async fn settle(agent: &Agent) -> Result<()> {
    let root = &agent.root;
    let (mut takeover, generation) = {
        let state = agent.state();
        let Some(takeover) = Takeover::read(root)? else { return Ok(()) };
        let generations = &state.generations;
        match generations.current() {
            _ if generations.is_proven() => return end(root),
            None if takeover.phase == Phase::Asked => return end(root),
            Some(_) if generations.failure().is_none() => return Ok(()),
            generation => (takeover, generation),
        }
    };
    let give_back = async {
        if !matches!(takeover.phase, Phase::Asked | Phase::Returned) {
            takeover.enter(root, Phase::Returning)?;
            stop_ours(root).await?;
            aside::put_back(root)?;
            if let Some(generation) = &generation {
                remove_ours(root, &generation.spec)?;
            }
            processes::start_kubelet(root, takeover.was_enabled).await?;
            takeover.enter(root, Phase::Returned)?;
            tracing::warn!("went back to kubeadm's files");
        }
        if takeover.phase == Phase::Returned {
            aside::discard(root)?;
        }
        agent.change(|state| state.give_back().and_then(|()| end(root)))
    };
    give_back.await.context("cannot go back to kubeadm's files")
}

async fn stop_ours(root: &Root) -> Result<()> {
    let is_ours = |component: &Component| *component != Component::Agent && root.at(unit_path(*component)).exists();
    let units: Vec<Component> = Component::ALL.into_iter().filter(is_ours).collect();
    units.iter().try_for_each(|unit| files::remove(&root.at(systemd::boot_link(*unit))))?;
    // etcd stops gracefully, so that it can transfer its leadership. The other units are killed first, so that none of
    // them waits for etcd.
    let (etcd, rest): (Vec<Component>, Vec<Component>) = units.iter().partition(|unit| **unit == Component::Etcd);
    systemd::kill(rest).await?;
    systemd::stop(etcd).await?;
    units.iter().try_for_each(|unit| files::remove(&root.at(unit_path(*unit))))
}

/// Removes the files that a generation has written where kubeadm had none.
fn remove_ours(root: &Root, spec: &NodeSpec) -> Result<()> {
    // The kubelet's certificates are behind symlinks, each in a file with a date in its name.
    let is_dated = |name: &String| {
        [Leaf::KubeletClient, Leaf::KubeletServer].iter().any(|leaf| name.starts_with(&format!("{}-2", leaf.name())))
    };
    let dated = files::list(&root.at(layout::KUBELET_PKI))?
        .into_iter()
        .filter(is_dated)
        .map(|name| format!("{}/{name}", layout::KUBELET_PKI));
    written::paths(root, spec)?
        .into_iter()
        .chain(dated)
        .filter(|path| !aside::has(root, path))
        .try_for_each(|path| files::remove(&root.at(path)))
}

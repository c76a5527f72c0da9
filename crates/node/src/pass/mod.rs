//! The agent's loop. Each pass compares the host with the current generation, changes only what
//! differs, and says what it still waits for.

pub(crate) mod binaries;

pub(crate) mod etcd;
mod images;
mod job;
mod kernel;
pub(crate) mod leaves;
pub(crate) mod managed;
mod moved;
pub(crate) mod prepare;
mod rest;
mod servers;
mod units;

use std::collections::BTreeSet;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use kubestead_network::{Keeper, Netlink, Topology};
use kubestead_protocol::{ComponentState, Failure, Status};
use kubestead_render::{Probe, render};
use kubestead_spec::facts::Facts;
use kubestead_spec::lock::Artifact;
use kubestead_spec::node::{Component, Generation, HostSetup, NodeSpec};
use kubestead_sys::store;

use self::job::Job;
use crate::agent::Outcome;
use crate::probe::Prober;
use crate::{Agent, facts, install};

/// What one pass found.
#[derive(Default)]
struct Findings {
    status: Status,
    /// The probes that failed. The next pass starts as soon as one of them passes.
    pending: BTreeSet<Probe>,
    /// Whether something failed that only trying again can test.
    retry: bool,
    /// Whether a job is under way, which has a deadline of its own.
    working: bool,
}

impl Findings {
    fn wait(&mut self, reason: impl Into<String>) {
        self.status.waiting.push(reason.into());
    }

    /// A failure that the user must mend. `tries` tells a waiting run whether it is news.
    fn block(&mut self, reason: String, tries: u32) {
        self.status.blocked.get_or_insert((reason.clone(), tries));
        self.wait(reason);
    }

    /// A part that fails is a reason to wait, and holds up no other part.
    fn attempt<T>(&mut self, result: Result<T>) -> Option<T> {
        self.retry |= result.is_err();
        result.map_err(|error| self.wait(format!("{error:#}"))).ok()
    }
}

/// What the loop remembers. None of it is needed after a restart.
struct Pass {
    agent: Arc<Agent>,
    netlink: Netlink,
    network: Keeper,
    prober: Prober,
    images: images::Images,
    kernel: kernel::Kernel,
    preparation: Job<HostSetup>,

    own_binary: Artifact,
    /// The generation whose predecessors' leftovers have been removed.
    swept: Option<u64>,
}

/// Returns only when the generation names another agent binary, for systemd to start that one.
pub(crate) async fn keep(agent: Arc<Agent>, netlink: Netlink) -> Result<()> {
    let mut pass = Pass {
        netlink,
        network: Keeper::default(),
        prober: Prober::new(agent.root.clone()),
        images: Default::default(),
        kernel: Default::default(),
        preparation: Job::new(1),

        own_binary: store::measure(install::OWN_BINARY.as_ref())?,
        swept: None,
        agent: agent.clone(),
    };
    let mut pace = rest::Pace::default();
    loop {
        let (request, epoch) = (*agent.requests.borrow(), agent.state().epoch);
        let (generation, mut findings) = (agent.state().generations.current(), Findings::default());
        let mtu = match &generation {
            Some(generation) => findings.attempt(pass.netlink.mtu_at(generation.spec.address).await).flatten(),
            None => None,
        };
        let facts = facts::measure(&agent.root, mtu);
        match &generation {
            Some(generation) => {
                if findings.attempt(pass.must_hand_over(&generation.spec)) == Some(true) {
                    tracing::info!("making way for the agent of generation {}", generation.number);
                    return Ok(());
                }
                pass.converge(generation, &facts, &mut findings).await;
                let judged = pass.judge(generation, &findings);
                findings.attempt(judged);
            }
            None => findings.wait("the node has no configuration yet"),
        }
        pace.note(&findings.status.waiting, epoch);
        agent.outcome.send_modify(|last| {
            let changed = (&last.status, last.epoch) != (&findings.status, epoch);
            let (revision, status) = (last.revision + u64::from(changed), findings.status.clone());
            *last = Outcome { epoch, request, revision, facts, status };
        });
        pace.rest(&agent, &pass.prober, &findings).await;
    }
}

impl Pass {
    /// The agent changes first, so that the rest is rendered by the release that wrote the generation.
    fn must_hand_over(&self, spec: &NodeSpec) -> Result<bool> {
        let Some((name, binary)) = spec.binaries.iter().find(|(name, _)| name.as_str() == Component::Agent.binary())
        else {
            return Ok(false);
        };
        let (root, store) = (&self.agent.root, self.agent.root.store());
        if binary.file == self.own_binary || !store.has(name, &binary.file) {
            return Ok(false);
        }
        kubestead_sys::files::ensure_link(&root.at(kubestead_spec::layout::AGENT), &store.path(name, &binary.file))?;
        Ok(true)
    }

    async fn converge(&mut self, generation: &Generation, facts: &Facts, findings: &mut Findings) {
        let (agent, spec) = (self.agent.clone(), &generation.spec);
        let restored = agent.state().restore(&agent.identity);
        for path in findings.attempt(restored).unwrap_or_default() {
            tracing::info!("wrote {path} again");
        }
        findings.attempt(binaries::keep(&agent, spec).await);
        let work = || prepare::prepare(agent.root.clone(), spec.host.clone());
        let doing = "the host is being prepared: packages, then the commands of `prepare`";
        // A generation that has been healthy is kept whole, whatever has become of the host's packages.
        if !self.preparation.drive(&agent, &spec.host, doing, findings, work).await
            && !agent.state().generations.is_confirmed()
        {
            return;
        }
        let Some(rendered) = findings.attempt(render(spec, facts).map_err(Into::into)) else { return };
        let units_changed = managed::keep(&agent.root, &rendered, findings);
        if self.swept != Some(generation.number) {
            let kept = agent.state().generations.kept();
            self.swept = findings
                .attempt(managed::sweep(&agent.root, &rendered, &kept, facts).await)
                .map(|()| generation.number);
        }
        findings.attempt(servers::keep(&agent, spec));
        if leaves::keep(&agent, spec, findings).await {
            self.prober.reset();
        }
        findings.attempt(self.keep_network(spec, facts).await);
        self.kernel.keep(&agent.root, &spec.host, facts, findings).await;
        let held_back = findings.attempt(etcd::keep(&agent, spec)).is_none().then_some(Component::Etcd);
        let kept = units::keep(&agent.root, &self.prober, &rendered, units_changed, held_back, findings).await;
        findings.attempt(kept);
        let settled = moved::keep(&agent.root, spec, &findings.status).await;
        findings.status.address = findings.attempt(settled).map(|()| spec.address);
        self.images.keep(&agent, spec, findings).await;
    }

    async fn keep_network(&mut self, spec: &NodeSpec, facts: &Facts) -> Result<()> {
        let mtu = facts.pod_mtu().with_context(|| format!("no link has the node's address, {}", spec.address))?;
        let Some(pods) = spec.network else { return Ok(()) };
        let roster = self.agent.state().roster().context("the pod network waits for the roster")?;
        for change in self.network.keep(&self.netlink, &Topology::new(spec.address, pods, &roster), mtu).await? {
            tracing::info!("{change}");
        }
        Ok(())
    }

    /// Confirms a generation that is healthy, and gives up one that has had its time.
    fn judge(&self, generation: &Generation, findings: &Findings) -> Result<()> {
        let (number, status, mut state) = (generation.number, &findings.status, self.agent.state());
        if findings.working {
            state.generations.restart_trial();
        }
        if status.waiting.is_empty() {
            if state.generations.confirm(number)? {
                tracing::info!("generation {number} is healthy");
                let kept = state.generations.kept();
                let used: BTreeSet<_> =
                    kept.iter().flat_map(|kept| kept.spec.binaries.values()).map(|binary| binary.file.sha256).collect();
                self.agent.root.store().retain(|digest| used.contains(digest) || *digest == self.own_binary.sha256)?;
            }
            return Ok(());
        }
        let unhealthy = status.components.iter().filter(|unit| unit.state != ComponentState::Running);
        let failure = Failure {
            number,
            reason: status.waiting.join("; "),
            components: unhealthy.map(|unit| unit.name).collect(),
        };
        let hopeless = status.blocked.as_ref().map(|_| generation.health_timeout.duration());
        if let Some(confirmed) =
            state.generations.revert_if_late(failure, Instant::now() + hopeless.unwrap_or_default())?
        {
            tracing::warn!("generation {number} was not healthy in time; returning to generation {confirmed}");
            state.epoch += 1;
            self.agent.wake.notify_one();
        }
        Ok(())
    }
}

//! Proves that the node can start a pod, by having its runtime start a sandbox.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, ensure};
use kubestead_protocol::{CheckKind, CheckResult, CheckState};
use kubestead_spec::node::NodeSpec;
use kubestead_spec::{Digest, layout};
use kubestead_sys::backoff::Backoff;
use kubestead_sys::files;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Subject;
use crate::{Agent, Root, cri};

/// The time between starts while they succeed. The runtime logs each one, so an idle node makes few.
const PERIOD: Duration = Duration::from_secs(300);
/// A report asks for a new start if the last one is older than this.
const FRESH: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(20);
/// A start is tried this often before it counts as failed, since the runtime may be restarting at that moment.
const TRIES: u32 = 3;
/// A start that takes this long counts as failed until it ends.
const SLOW: Duration = Duration::from_secs(20);
const BETWEEN_TRIES: Duration = Duration::from_millis(500);

/// The outcome of starting a container.
#[derive(Clone)]
pub(crate) struct RuntimeProof {
    made_with: Makers,
    at: Instant,
    /// Why the runtime has started no container.
    pub failure: Option<String>,
    /// Why a new pod would get no address.
    shortage: Option<String>,
}

/// The runtime's PID and the node's binaries. A proof holds only while these stay the same.
type Makers = (Option<u32>, Vec<Digest>);

fn makers(subject: &Subject) -> Makers {
    (subject.runtime, subject.spec().binaries.values().map(|binary| binary.file.sha256).collect())
}

impl RuntimeProof {
    fn reason(&self) -> Option<String> {
        self.failure.clone().or_else(|| self.shortage.clone())
    }

    pub(super) fn is_of(&self, subject: &Subject) -> bool {
        self.made_with == makers(subject)
    }

    pub(super) fn is_stale(&self) -> bool {
        self.at.elapsed() >= FRESH
    }
}

pub(super) fn result(proof: Option<&RuntimeProof>) -> CheckResult {
    let state = match proof {
        None => CheckState::Pending("the runtime has not started a container yet".into()),
        Some(proof) => proof.reason().map_or(CheckState::Passing, CheckState::Failing),
    };
    CheckResult { kind: CheckKind::Runtime, peer: None, state }
}

/// Fails if the built-in network has given out every address of the node's pod range.
fn require_free_address(root: &Root, spec: &NodeSpec) -> Result<()> {
    let Some(range) = spec.network.map(|network| network.range) else { return Ok(()) };
    let folder = format!("{}/ipam/kubestead", layout::RUN);
    let taken = files::list(&root.at(&folder))?.iter().filter(|name| name.parse::<Ipv4Addr>().is_ok()).count();
    // The first two addresses and the last are not for pods.
    let capacity = (1usize << (32 - range.length())).saturating_sub(3);
    ensure!(taken < capacity, "{folder} lists every address of {range} as taken");
    Ok(())
}

/// Returns why the runtime cannot start a container, if it cannot.
async fn start_failure(spec: &NodeSpec) -> Option<String> {
    let began = Instant::now();
    let mut tries = 1;
    loop {
        let error = cri::start_sandbox(spec).await.err()?;
        if tries == TRIES || began.elapsed() >= SLOW {
            return Some(format!("the runtime cannot start a container: {error:#}"));
        }
        tries += 1;
        sleep(BETWEEN_TRIES).await;
    }
}

/// Starts a container and publishes the outcome. A start that hangs is reported before its own deadline.
async fn prove(agent: &Agent, subject: &Subject) -> RuntimeProof {
    let publish = |failure| {
        let shortage = require_free_address(&agent.root, subject.spec()).err();
        let shortage = shortage.map(|error| format!("a new pod can get no address: {error:#}"));
        let proof = RuntimeProof { made_with: makers(subject), at: Instant::now(), failure, shortage };
        agent.checks.runtime.send_replace(Some(proof.clone()));
        agent.wake.notify_one();
        proof
    };
    let mut start = pin!(start_failure(subject.spec()));
    if let Ok(failure) = timeout(SLOW, &mut start).await {
        return publish(failure);
    }
    publish(Some(format!("the runtime cannot start a container within {} s", SLOW.as_secs())));
    publish(start.await)
}

pub(super) async fn keep(agent: &Agent) {
    let checks = &agent.checks;
    let mut subjects = checks.subject.subscribe();
    let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
    loop {
        let runs = subjects.wait_for(|subject| subject.as_ref().is_some_and(|subject| subject.runtime.is_some()));
        let Some(subject) = runs.await.ok().and_then(|subject| subject.clone()) else { return };
        let proof = prove(agent, &subject).await;
        let pause = if proof.reason().is_some() {
            backoff.after_failure()
        } else {
            backoff.reset();
            PERIOD
        };
        let is_outdated =
            |now: &Option<Subject>| now.as_ref().is_some_and(|now| now.runtime.is_some() && !proof.is_of(now));
        tokio::select! {
            () = sleep_until(proof.at + pause) => {}
            () = checks.prove_runtime.notified() => {}
            () = async { drop(subjects.wait_for(is_outdated).await) } => {}
        }
    }
}

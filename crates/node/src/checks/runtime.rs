//! Proves that the node can start a pod, by having its runtime start a sandbox.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, ensure};
use kubestead_protocol::{CheckKind, CheckResult, CheckState};
use kubestead_spec::node::NodeSpec;
use kubestead_spec::{Digest, layout};
use kubestead_sys::backoff::Backoff;
use kubestead_sys::files;
use tokio::time::{Instant, sleep, sleep_until};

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
const BETWEEN_TRIES: Duration = Duration::from_millis(500);

/// The outcome of starting a container.
#[derive(Clone)]
pub(crate) struct RuntimeProof {
    made_with: Makers,
    at: Instant,
    pub failure: Option<String>,
}

/// The runtime's PID and the node's binaries. A proof holds only while these stay the same.
type Makers = (Option<u32>, Vec<Digest>);

fn makers(subject: &Subject) -> Makers {
    (subject.runtime, subject.spec().binaries.values().map(|binary| binary.file.sha256).collect())
}

impl RuntimeProof {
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
        Some(proof) => proof.failure.clone().map_or(CheckState::Passing, CheckState::Failing),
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

/// Returns why no pod can start, if none can.
async fn failure(root: &Root, spec: &NodeSpec) -> Option<String> {
    if let Err(error) = require_free_address(root, spec) {
        return Some(format!("a new pod can get no address: {error:#}"));
    }
    for _ in 1..TRIES {
        cri::start_sandbox(spec).await.err()?;
        sleep(BETWEEN_TRIES).await;
    }
    let error = cri::start_sandbox(spec).await.err()?;
    Some(format!("the runtime cannot start a container: {error:#}"))
}

pub(super) async fn keep(agent: &Agent) {
    let checks = &agent.checks;
    let mut subjects = checks.subject.subscribe();
    let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
    loop {
        let runs = subjects.wait_for(|subject| subject.as_ref().is_some_and(|subject| subject.runtime.is_some()));
        let Some(subject) = runs.await.ok().and_then(|subject| subject.clone()) else { return };
        let failure = failure(&agent.root, subject.spec()).await;
        let pause = if failure.is_some() {
            backoff.after_failure()
        } else {
            backoff.reset();
            PERIOD
        };
        let proof = RuntimeProof { made_with: makers(&subject), at: Instant::now(), failure };
        checks.runtime.send_replace(Some(proof.clone()));
        agent.wake.notify_one();
        let is_outdated =
            |now: &Option<Subject>| now.as_ref().is_some_and(|now| now.runtime.is_some() && !proof.is_of(now));
        tokio::select! {
            () = sleep_until(proof.at + pause) => {}
            () = checks.prove_runtime.notified() => {}
            () = async { drop(subjects.wait_for(is_outdated).await) } => {}
        }
    }
}

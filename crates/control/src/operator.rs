//! Decides when the operator runs, and on which node. The operator runs in a new process each time, so the agent stays
//! small.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_k8s::{AnyObject, EventKind, ObjectMeta};
use kubestead_node::Agent;
use kubestead_protocol::Duty;
use kubestead_spec::layout;
use kubestead_spec::resource::{COLLECTION, DEFINITION, DEFINITIONS};
use kubestead_sys::backoff::Backoff;
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::{Instant, sleep};

use crate::election;
use crate::failures::Failures;

const ROUND: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_secs(6);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

/// The parts of the Cluster resource that change when a user edits it, and not when its status is written.
#[derive(PartialEq)]
pub(crate) struct Edit {
    uid: Option<String>,
    generation: u64,
    annotations: BTreeMap<String, String>,
}

/// Sends each edit of the Cluster resource to `edits`, ignoring changes to its status. The value is `None` while the
/// resource does not exist.
pub(crate) async fn watch(agent: &Agent, edits: &Sender<Option<Edit>>) -> Result<()> {
    let client = agent.api_as_admin().await?;
    let mut definitions = client.watch(&format!("{DEFINITIONS}?fieldSelector=metadata.name%3D{DEFINITION}")).await?;
    if definitions.next_as::<AnyObject>().await?.is_none() {
        return Ok(());
    }
    drop(definitions);
    let mut watch = client.watch(COLLECTION).await?;
    while let Some(event) = watch.next_as::<AnyObject>().await? {
        let ObjectMeta { uid, generation, annotations, .. } = event.object.metadata;
        let edit = (event.kind != EventKind::Deleted).then_some(Edit { uid, generation, annotations });
        edits.send_if_modified(|last| std::mem::replace(last, edit) != *last);
    }
    Ok(())
}

/// Runs the operator once, and returns the time until it should run again. The operator writes its own errors to the
/// journal.
async fn run_once(agent: &Agent) -> Result<Duration> {
    let proxy = agent.generation().and_then(|own| Some(own.spec.host.proxy.as_ref()?.variables())).unwrap_or_default();
    let mut command = tokio::process::Command::new(layout::OWN_BINARY);
    command.args(["agent", "operate"]).env("HOME", "/root").env_remove("NOTIFY_SOCKET").kill_on_drop(true);
    command.envs(proxy.iter().map(|(name, value)| (name, value.expose())));
    let ended = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?.wait_with_output().await?;
    ensure!(ended.status.success(), "it has ended with {}, and the agent's log has its error", ended.status);
    Ok(Duration::from_secs(String::from_utf8_lossy(&ended.stdout).trim().parse().context("it printed no time")?))
}

pub(crate) async fn run(agent: &Agent, mut edits: Receiver<Option<Edit>>) -> Result<()> {
    let mut due = Instant::now();
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    let mut failures = Failures::new(agent, Duty::Operator, "run the operator");
    loop {
        let exists = edits.borrow().is_some();
        tokio::select! {
            edit = edits.changed() => {
                edit?;
                due = Instant::now();
                backoff.reset();
            }
            () = sleep(ROUND), if exists => {}
        }
        if edits.borrow().is_none() || !election::is_elected(agent).await {
            failures.clear();
            due = Instant::now();
        } else if agent.is_leased() {
            due = Instant::now();
        } else if due <= Instant::now() {
            let pause = match run_once(agent).await {
                Ok(pause) => {
                    failures.clear();
                    backoff.reset();
                    pause
                }
                Err(error) => {
                    // The lease ends a moment after the process, and a failure under it would be excused.
                    sleep(ROUND).await;
                    failures.fail(&error);
                    backoff.after_failure()
                }
            };
            due = Instant::now() + pause;
        }
    }
}

//! What the agents of the control plane do for the cluster between runs: they answer certificate requests, let
//! machines into pools, and keep Node objects, add-ons and LoadBalancer Services as the last applied file says.
//! They also maintain etcd, and take scheduled backups.
//!
//! All of these agents work at once, with no leader. When their writes conflict, the API server accepts only the first,
//! and the lease guards everything else. Only the operator runs on a single agent.

mod addons;
mod approver;
mod backups;
mod balancers;
mod election;
mod lease;
mod nodes;
mod operator;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kubestead_k8s::ConfigMap;
use kubestead_kubeapi::Client;
use kubestead_node::Agent;
use kubestead_plan::objects::{self, APPLIED};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::node::Component;
use kubestead_spec::roster::Roster;
use tokio::time::{Instant, sleep};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// A failure is logged once it has lasted this long, and after that only when its reason changes.
const WORTH_LOGGING: Duration = Duration::from_secs(30);

/// The unbroken run of failures of one piece of work. It spaces out the retries, and logs a failure that lasts.
#[derive(Default)]
struct Failures {
    since: Option<Instant>,
    logged: String,
}

impl Failures {
    async fn pause_after(&mut self, doing: &str, error: anyhow::Error) {
        let lasted = self.since.get_or_insert_with(Instant::now).elapsed();
        let reason = format!("{error:#}");
        if lasted >= WORTH_LOGGING && reason != self.logged {
            tracing::warn!("cannot {doing}: {reason}");
            self.logged = reason;
        }
        // Add jitter, so that this agent does not retry in step with the others, which may want the lease too.
        let spread = 1.0 + f64::from(jiff::Timestamp::now().subsec_microsecond() % 100) / 200.0;
        sleep((lasted / 4).clamp(FIRST_RETRY, LAST_RETRY).mul_f64(spread)).await;
    }
}

async fn applied(client: &Client) -> Result<Cluster> {
    let found: ConfigMap = client.get_as(APPLIED.0).await?.context("the cluster has no record of its file yet")?;
    let text = found.text(APPLIED.1).unwrap_or_default();
    // A copy written by an older release contains the commands of `prepare`. serde's error could quote one of them, so
    // it is discarded.
    serde_json::from_str(text).ok().context("the last applied file cannot be read; `kubestead apply` writes it again")
}

/// Writes the objects that follow from the roster's members. The caller must hold the lease, so that the objects of an
/// older roster never overwrite those of a newer one.
async fn publish(client: &Client, roster: &Roster) -> Result<()> {
    try_join_all(objects::member_writes(roster).iter().map(|write| client.write(write.request())).collect::<Vec<_>>())
        .await
        .map(drop)
}

/// Restarts a watch whenever it ends. The watch waits for the local API server, so it never starts on a worker.
async fn for_ever(agent: &Agent, doing: &str, mut watch: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let mut failures = Failures::default();
    loop {
        agent.await_running(Component::ApiServer).await;
        let started = Instant::now();
        let ended = watch().await;
        if started.elapsed() >= WORTH_LOGGING {
            failures = Failures::default();
        }
        failures.pause_after(doing, ended.err().unwrap_or_else(|| anyhow::anyhow!("the watch has ended"))).await;
    }
}

pub async fn run(agent: Arc<Agent>) -> Result<()> {
    // These need no API server, and the end of one of them does not end the agent.
    tokio::spawn(backups::on_schedule(agent.clone()));
    tokio::spawn(backups::keep_on_workers(agent.clone()));
    tokio::spawn(upkeep::keep(agent.clone()));
    let requests = for_ever(&agent, "answer certificate requests", async || approver::watch(&agent).await);
    let nodes = for_ever(&agent, "keep the Node objects", async || nodes::watch(&agent).await);
    let addons = for_ever(&agent, "keep the add-ons", async || addons::watch(&agent).await);
    let balancers = for_ever(&agent, "give Services the nodes' addresses", async || balancers::watch(&agent).await);
    let (edits, edited) = tokio::sync::watch::channel(None);
    let resource = for_ever(&agent, "watch the Cluster resource", async || operator::watch(&agent, &edits).await);
    tokio::try_join!(requests, nodes, Box::pin(addons), balancers, resource, operator::run(&agent, edited)).map(drop)
}

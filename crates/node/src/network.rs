//! `kubestead network`: the built-in network in a process of its own, as its DaemonSet runs it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kubestead_kubeapi::Config;
use kubestead_network::calls::{self, Orders};
use kubestead_network::service::{self, Gauges};
use kubestead_spec::layout::port;
use kubestead_spec::{BadInput, Digest};
use kubestead_sys::files;
use tokio::signal::unix::{SignalKind, signal};

use crate::http;
use crate::metrics::Metrics;

/// The environment variable that holds the hash of the binary in an image that a node has built.
pub(crate) const BUILD_VARIABLE: &str = "KUBESTEAD_BUILD";
const BUILD_FILE: &str = "build";

/// Records which build the network's image now holds.
pub(crate) fn announce_build(build: Digest) -> Result<()> {
    files::ensure(&calls::path(BUILD_FILE), build.to_string(), files::PRIVATE).map(drop)
}

/// Returns once the node has built a newer image than the one that this process runs from. The image keeps its name, so
/// a pod that exits restarts with the new build.
async fn outdated() {
    let own = std::env::var(BUILD_VARIABLE);
    while own
        .as_ref()
        .ok()
        .zip(std::fs::read_to_string(calls::path(BUILD_FILE)).ok())
        .is_none_or(|(own, current)| *own == current)
    {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    tracing::info!("making way for the node's new build");
}

pub(crate) fn metrics(gauges: &Gauges) -> Metrics {
    let figures = gauges.figures().clone();
    let mut metrics = Metrics::default();
    metrics.add([
        ("network_active", "Whether this process keeps the pod network.", figures.active.into()),
        ("network_api_connected", "Whether it follows the API.", figures.connected.into()),
        ("network_policies", "The NetworkPolicies that it knows.", figures.policies),
        ("network_pods", "The pods that it knows.", figures.pods),
        ("network_updates_total", "Times that it has loaded new rules.", figures.updates),
        ("network_failures_total", "Times that loading them has failed.", figures.failures),
    ]);
    metrics
}

pub async fn keep_network(kubeconfig: Option<&Path>) -> Result<()> {
    let config = || match kubeconfig {
        Some(path) => Config::from_kubeconfig(path).map_err(|error| {
            BadInput::new(
                format!("cannot use {}: {error:#}", path.display()),
                "name a kubeconfig with a certificate or a token",
            )
        }),
        None => Config::in_cluster()
            .map_err(|error| BadInput::new(format!("there is no service account: {error:#}"), "pass --kubeconfig")),
    };
    config()?;
    Orders::load().map_err(|error| {
        BadInput::new(format!("{error:#}"), "run this as root on a node of a cluster with the built-in network")
    })?;
    let gauges = Arc::new(Gauges::default());
    let mut terminate = signal(SignalKind::terminate())?;
    let shown = gauges.clone();
    tokio::spawn(http::serve(port::NETWORK_HTTP, move |_, path| {
        let figures = shown.figures().clone();
        // A pod that is waiting for the agent to hand the network over counts as ready.
        http::answer(path, true, figures.healthy || !figures.active, || metrics(&shown))
    }));
    tokio::select! {
        failed = service::run(|| async { config()?.connect().await }, &gauges, true) => failed,
        () = outdated() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

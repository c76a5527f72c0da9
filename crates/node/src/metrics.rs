//! The agent's plain HTTP port: its health, its metrics, and its own binary for machines that are about to join.
//!
//! Anyone who reaches the port may read these, so no reason or path is among them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use futures::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use kubestead_protocol::ComponentState;
use kubestead_spec::layout::port;
use kubestead_spec::node::Component;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::pass::Drift;
use crate::{Agent, balancer, watchdog};

const MAX_CONNECTIONS: usize = 64;
const HEADER: Duration = Duration::from_secs(5);
const CONNECTION: Duration = Duration::from_secs(300);
const PIECE: usize = 64 << 10;

/// Since the agent started.
pub(crate) struct Counts {
    pub passes: u64,
    pub last_pass: Instant,
    pub renewals: u64,
    pub repairs: BTreeMap<Drift, u64>,
    pub restarts: BTreeMap<Component, u64>,
}

impl Default for Counts {
    fn default() -> Self {
        let repairs = Drift::ALL.map(|kind| (kind, 0)).into();
        Self { passes: 0, last_pass: Instant::now(), renewals: 0, repairs, restarts: BTreeMap::new() }
    }
}

/// In Prometheus' text format. Each label's value is a fixed word of ours.
fn metrics(agent: &Agent) -> String {
    let (status, generation) =
        (agent.outcome.borrow().status.clone(), agent.generation().map_or(0, |running| running.number));
    let (counts, mut text) = (agent.counts(), String::new());
    let mut add = |name: &str, help: &str, label: &str, samples: Vec<(&str, u64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP kubestead_{name} {help}\n# TYPE kubestead_{name} {kind}");
        for (value, sample) in samples {
            let labels = if label.is_empty() { String::new() } else { format!("{{{label}={value:?}}}") };
            let _ = writeln!(text, "kubestead_{name}{labels} {sample}");
        }
    };
    for (name, help, sample) in [
        ("healthy", "Whether the node waits for nothing.", status.waiting.is_empty().into()),
        ("paused", "Whether repairs are paused.", status.paused.into()),
        ("generation", "The number of the configuration that the node runs.", generation),
        ("passes_total", "Times that the agent has checked the node.", counts.passes),
        ("renewals_total", "Certificates that the agent has renewed in time.", counts.renewals),
    ] {
        add(name, help, "", vec![("", sample)]);
    }
    let repairs = counts.repairs.iter().map(|(kind, count)| (kind.name(), *count));
    add("repairs_total", "Things that the agent has put right.", "kind", repairs.collect());
    let restarts = counts.restarts.iter().map(|(component, count)| (component.name(), *count));
    add("restarts_total", "Times that a component was seen with a new process.", "component", restarts.collect());
    let up = status.components.iter().map(|unit| (unit.name.name(), (unit.state == ComponentState::Running).into()));
    add("component_up", "Whether a component passes its checks.", "component", up.collect());
    let ends =
        status.certificates.iter().map(|leaf| (leaf.name.as_str(), leaf.not_after.as_second().max(0).unsigned_abs()));
    add("certificate_expiry_timestamp_seconds", "When a certificate ends.", "certificate", ends.collect());
    text
}

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

/// The machine checks it against the hash in its pool's ConfigMap.
fn own_binary(agent: &Agent, hash: &str) -> Option<Body> {
    let kept = agent.state().generations.kept();
    let mut binaries = kept.iter().flat_map(|generation| &generation.spec.binaries);
    let (name, binary) = binaries
        .find(|(name, binary)| name.as_str() == Component::Agent.binary() && binary.file.sha256.to_string() == hash)?;
    let (store, name, file) = (agent.root.store(), name.clone(), binary.file);
    let pieces = (0..file.size)
        .step_by(PIECE)
        .map(move |offset| Ok(Frame::data(store.piece(&name, &file, offset, PIECE)?.into())));
    Some(StreamBody::new(stream::iter(pieces)).boxed_unsync())
}

fn answer(agent: &Agent, path: &str) -> hyper::http::Result<hyper::Response<Body>> {
    if let Some(binary) = path.strip_prefix("/agent/").and_then(|hash| own_binary(agent, hash)) {
        return hyper::Response::builder().body(binary);
    }
    let verdict =
        |good| if good { (200, "ok\n".into()) } else { (503, "not ok; `kubestead status` says why\n".into()) };
    let (code, text): (u16, String) = match path {
        "/metrics" => (200, metrics(agent)),
        "/livez" => verdict(watchdog::is_live(agent)),
        "/healthz" => verdict(watchdog::is_live(agent) && agent.outcome.borrow().status.waiting.is_empty()),
        _ => (404, "there are /healthz, /livez and /metrics\n".into()),
    };
    let response =
        hyper::Response::builder().status(code).header("content-type", "text/plain; version=0.0.4; charset=utf-8");
    response.body(Full::from(text).map_err(Into::into).boxed_unsync())
}

pub(crate) async fn serve(agent: Arc<Agent>) {
    let listen = || balancer::listen((Ipv4Addr::UNSPECIFIED, port::AGENT_HTTP).into());
    let mut listening = listen().inspect_err(|error| tracing::warn!("there are no metrics: {error:#}"));
    while listening.is_err() {
        sleep(Duration::from_secs(10)).await;
        listening = listen();
    }
    let (Ok(listener), room) = (listening, Arc::new(Semaphore::new(MAX_CONNECTIONS))) else { return };
    while let Ok(permit) = room.clone().acquire_owned().await {
        let (stream, agent) = (balancer::accept(&listener).await, agent.clone());
        let service =
            service_fn(move |request: hyper::Request<_>| std::future::ready(answer(&agent, request.uri().path())));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEADER).keep_alive(false).max_buf_size(PIECE);
        let connection = timeout(CONNECTION, server.serve_connection(TokioIo::new(stream), service));
        tokio::spawn(async move {
            let _ = connection.await;
            drop(permit);
        });
    }
}

//! The agent's health and metrics. This file has the plain HTTP port, which also serves the agent's own binary to
//! machines that are about to join. The TLS port is in `secure`.
//!
//! Every pod may read the plain port, so its answers contain no reason for waiting and no secret.

mod access;
mod component;
mod expiry;
mod health;
mod secure;
mod text;
mod upkeep;

use std::net::IpAddr;
use std::sync::Arc;

use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use jiff::Timestamp;
use kubestead_spec::layout::port;
use kubestead_spec::node::Component;

pub(crate) use self::text::Metrics;
use crate::http::{self, Body, Downloads, PIECE};
use crate::{Agent, backup, disks, network, watchdog};

/// The answer of a configured node to a caller that may only download the agent's binary.
pub const CLOSED_TO_STRANGERS: &str = "this node shows its health and metrics to nodes, pods and network.trusted\n";

fn add_counts(metrics: &mut Metrics, agent: &Agent) {
    let generation = agent.generation().map_or(0, |running| running.number);
    let counts = agent.counts();
    metrics.add([
        ("generation", "The number of the configuration that the node runs.", generation),
        ("passes_total", "Times that the agent has checked the node.", counts.passes),
        ("renewals_total", "Certificates that the agent has renewed in time.", counts.renewals),
    ]);
    let repairs = counts.repairs.iter().map(|(kind, count)| ([kind.name()], *count));
    metrics.labelled("repairs_total", "Things that the agent has put right.", ["kind"], repairs);
    let restarts = counts.restarts.iter().map(|(component, count)| ([component.name()], *count));
    metrics.labelled("restarts_total", "Times that a component was seen with a new process.", ["component"], restarts);
}

fn metrics(agent: &Agent) -> Metrics {
    let status = agent.status();
    let mut metrics = network::metrics(&agent.network);
    add_counts(&mut metrics, agent);
    health::add(&mut metrics, &status);
    health::add_disks(&mut metrics, &disks::measure(&agent.root));
    let Some(generation) = agent.generation() else { return metrics };
    let spec = &generation.spec;
    expiry::add_certificates(&mut metrics, &agent.root, spec, &status, Timestamp::now());
    expiry::add_versions(&mut metrics, spec, &status);
    if let Some(rules) = &spec.backup {
        let upkeep = agent.upkeep().clone();
        let files = backup::list(&agent.root).unwrap_or_default();
        upkeep::add_backups(&mut metrics, rules, &files, &upkeep, Timestamp::now());
        upkeep::add_duties(&mut metrics, &upkeep);
    }
    metrics
}

/// Streams the agent binary with this hash. The joining machine checks it against the hash in its pool's ConfigMap.
fn own_binary(agent: &Agent, hash: &str) -> Option<Body> {
    let kept = agent.state().generations.kept();
    let mut binaries = kept.iter().flat_map(|generation| &generation.spec.binaries);
    let (name, binary) = binaries
        .find(|(name, binary)| name.as_str() == Component::Agent.binary() && binary.file.sha256.to_string() == hash)?;
    let store = agent.root.store();
    let name = name.clone();
    let file = binary.file;
    let pieces = (0..file.size)
        .step_by(PIECE)
        .map(move |offset| Ok(Frame::data(store.piece(&name, &file, offset, PIECE)?.into())));
    Some(StreamBody::new(stream::iter(pieces)).boxed_unsync())
}

/// Returns whether the caller may only download the agent's binary. Such callers get in where the firewall opens this
/// port to joining machines.
fn is_stranger(agent: &Agent, caller: IpAddr) -> bool {
    let (Some(generation), Some(roster)) = (agent.generation(), agent.roster()) else { return false };
    let Some(firewall) = &generation.spec.firewall else { return false };
    firewall.openings.iter().any(|opening| opening.port == port::AGENT_HTTP)
        && !caller.is_loopback()
        && !roster.addresses().any(|address| address == caller)
        && !firewall.pods.iter().chain(&firewall.trusted).any(|range| range.contains(caller))
}

fn answer(agent: &Agent, downloads: &Downloads, caller: IpAddr, path: &str) -> http::Response {
    if let Some(binary) = path.strip_prefix("/agent/").and_then(|hash| own_binary(agent, hash)) {
        return downloads.begin(binary);
    }
    if is_stranger(agent, caller) {
        return http::plain(403, CLOSED_TO_STRANGERS.into());
    }
    let is_live = watchdog::is_live(agent);
    // Upkeep has a path of its own, because a balancer must not drop a node that serves for the sake of a bucket.
    if path == "/healthz/upkeep" {
        return http::verdict(is_live && upkeep::succeeds(&agent.upkeep()));
    }
    let healthy = health::is_healthy(&agent.outcome.borrow().status);
    http::answer(path, is_live, healthy, || metrics(agent))
}

pub(crate) async fn serve(agent: Arc<Agent>) {
    tokio::spawn(secure::serve(agent.clone()));
    let downloads = Downloads::new();
    http::serve(port::AGENT_HTTP, move |caller, path| answer(&agent, &downloads, caller, path)).await;
}

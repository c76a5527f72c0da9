//! The agent's plain HTTP port: its health, its metrics, and its own binary for machines that are about to join.
//!
//! Every pod may read this port, so its answers contain no reason for waiting and no file path.

use std::net::IpAddr;
use std::sync::Arc;

use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kubestead_protocol::ComponentState;
use kubestead_spec::layout::port;
use kubestead_spec::node::Component;

use crate::http::{self, Body, Downloads, Metrics, PIECE};
use crate::{Agent, network, watchdog};

/// The answer of a configured node to a caller that may only download the agent's binary.
pub const CLOSED_TO_STRANGERS: &str = "this node shows its health and metrics to nodes, pods and network.trusted\n";

fn metrics(agent: &Agent) -> Metrics {
    let status = agent.outcome.borrow().status.clone();
    let generation = agent.generation().map_or(0, |running| running.number);
    let counts = agent.counts();
    let mut metrics = network::metrics(&agent.network);
    metrics.add([
        ("healthy", "Whether the node waits for nothing.", status.waiting.is_empty().into()),
        ("paused", "Whether repairs are paused.", status.paused.into()),
        ("generation", "The number of the configuration that the node runs.", generation),
        ("passes_total", "Times that the agent has checked the node.", counts.passes),
        ("renewals_total", "Certificates that the agent has renewed in time.", counts.renewals),
    ]);
    let repairs = counts.repairs.iter().map(|(kind, count)| (kind.name(), *count));
    metrics.labelled("repairs_total", "Things that the agent has put right.", "kind", repairs);
    let restarts = counts.restarts.iter().map(|(component, count)| (component.name(), *count));
    metrics.labelled("restarts_total", "Times that a component was seen with a new process.", "component", restarts);
    let up = status.components.iter().map(|unit| (unit.name.name(), (unit.state == ComponentState::Running).into()));
    metrics.labelled("component_up", "Whether a component passes its checks.", "component", up);
    let ends =
        status.certificates.iter().map(|leaf| (leaf.name.as_str(), leaf.not_after.as_second().max(0).unsigned_abs()));
    metrics.labelled("certificate_expiry_timestamp_seconds", "When a certificate ends.", "certificate", ends);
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
    let healthy = agent.outcome.borrow().status.waiting.is_empty();
    http::answer(path, watchdog::is_live(agent), healthy, || metrics(agent))
}

pub(crate) async fn serve(agent: Arc<Agent>) {
    let downloads = Downloads::new();
    http::serve(port::AGENT_HTTP, move |caller, path| answer(&agent, &downloads, caller, path)).await;
}

//! Reaches other agents for a caller that cannot reach them itself.
//!
//! A caller that has a connection to spare gives it up to one other node, with `Relay`. One that has not, because sshd
//! allows only a few, has single requests passed on with `Forward`, or many nodes asked at once with `Reports`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use kubestead_protocol::{Channel, Report, Request, Response, Stream, call};
use kubestead_spec::Name;

use crate::{Agent, peers};

/// The timeout for a forwarded request. The caller has its own timeout, so this one only frees the connection.
const FORWARD: Duration = Duration::from_secs(3600);
const REPORT: Duration = Duration::from_secs(12);

/// Answers a `Relay`, and then copies bytes between the caller and the other agent until they disconnect.
pub(super) async fn splice(mut caller: Channel, mut onward: impl Stream) -> kubestead_protocol::Result<()> {
    caller.send(&Response::Done, &[]).await?;
    tokio::io::copy_bidirectional(&mut caller.into_stream(), &mut onward).await?;
    Ok(())
}

pub(super) async fn forward(agent: &Agent, node: &Name, request: &Request, body: &[u8]) -> Result<(Response, Vec<u8>)> {
    Ok(peers::open(agent, node).await?.call(request, body, FORWARD).await?)
}

pub(super) async fn reports(agent: &Agent, nodes: Vec<Name>) -> BTreeMap<Name, Result<Report, String>> {
    let ask = |node: Name| async move {
        let report = peers::ask(agent, &node, &call::report(None), REPORT).await;
        (node, report.map(|report| *report).map_err(|error| format!("{error:#}")))
    };
    join_all(nodes.into_iter().map(ask)).await.into_iter().collect()
}

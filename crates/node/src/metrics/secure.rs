//! The TLS port on which the agent serves its own metrics and the components' to authorised tokens.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request};
use hyper_util::rt::TokioIo;
use kubestead_pki::Key;
use kubestead_protocol::tls;
use kubestead_spec::Secret;
use kubestead_spec::layout::port;
use kubestead_spec::metrics::MetricsSource;
use kubestead_spec::node::{Authority, Leaf};
use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::access::{self, Access, Verdict};
use super::component::Endpoint;
use crate::http::{self, Response};
use crate::{Agent, Root};

/// No scrape takes this long, so a component or a caller that hangs cannot keep a connection.
const CONNECTION: Duration = Duration::from_secs(60);

/// Returns whether the node's generation has a firewall that closes this port to strangers. A blank host, and a node
/// that runs a `NodeSpec` by itself, have none and so open no port.
fn is_guarded(agent: &Agent) -> bool {
    let Some(generation) = agent.generation() else { return false };
    generation.spec.firewall.as_ref().is_some_and(|firewall| firewall.closed_ports.contains(&port::METRICS))
}

/// Returns an acceptor with the kubelet's serving certificate, which names the node and its address. The file is read
/// for each connection, so a renewed certificate or one from a new CA is served at once.
fn acceptor(root: &Root) -> Result<TlsAcceptor> {
    let pair = Secret::new(root.read(&Leaf::KubeletServer.cert_path())?);
    let chain = kubestead_kubeapi::certificates(pair.expose())?;
    let builder = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain, Key::parse(&pair)?.der()?)?;
    // No later connection shares this configuration, so none could resume a session.
    config.send_tls13_tickets = 0;
    Ok(TlsAcceptor::from(Arc::new(config)))
}

fn bearer_token(headers: &HeaderMap) -> Option<Secret> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let token = token.trim();
    (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty()).then(|| Secret::new(token))
}

async fn scrape(agent: &Agent, source: MetricsSource, headers: &HeaderMap) -> Response {
    if source == MetricsSource::Agent {
        return http::plain(200, super::metrics(agent).into_text());
    }
    let generation = agent.generation();
    let spec = generation.as_ref().map(|generation| &generation.spec);
    let Some(endpoint) = spec.and_then(|spec| Endpoint::of(source, spec)) else {
        return http::plain(404, "this node does not run that component\n".into());
    };
    let trust = spec.and_then(|spec| spec.file(&Authority::Kubernetes.trust_path())).unwrap_or_default();
    match endpoint.fetch(trust, headers).await {
        Ok(response) => Ok(response),
        Err(error) => http::plain(502, format!("the component gives no metrics: {error:#}\n")),
    }
}

async fn answer(agent: Arc<Agent>, access: Arc<Access>, request: Request<Incoming>) -> Response {
    let (head, _) = request.into_parts();
    let verdict = match bearer_token(&head.headers) {
        Some(token) => access.check(&token, access::review(&agent, &token)).await,
        None => Verdict::Unauthenticated,
    };
    match verdict {
        Verdict::Allowed => {}
        Verdict::Unauthenticated => return http::plain(401, "send a valid bearer token\n".into()),
        Verdict::Forbidden => return http::plain(403, "this token may not get the non-resource URL /metrics\n".into()),
        Verdict::Unknown => return http::plain(503, "the API has not reviewed this token; try again\n".into()),
    }
    match MetricsSource::at(head.uri.path()) {
        Some(source) if head.method == Method::GET => scrape(&agent, source, &head.headers).await,
        Some(_) => http::plain(405, "use GET\n".into()),
        None => http::plain(404, format!("there are {}\n", MetricsSource::ALL.map(MetricsSource::path).join(", "))),
    }
}

async fn serve_connection(agent: Arc<Agent>, access: Arc<Access>, stream: TcpStream) -> Result<()> {
    let handshake = acceptor(&agent.root)?.accept(stream);
    let stream = timeout(http::HEADER, handshake).await??;
    let service = service_fn(move |request: Request<Incoming>| answer(agent.clone(), access.clone(), request));
    let connection = http::one_request().serve_connection(TokioIo::new(stream), service);
    Ok(connection.await?)
}

pub(super) async fn serve(agent: Arc<Agent>) {
    let mut outcomes = agent.outcome.subscribe();
    while !is_guarded(&agent) {
        if outcomes.changed().await.is_err() {
            return;
        }
    }
    let access = Arc::new(Access::default());
    let listener = http::listen(port::METRICS).await;
    let handle = move |stream| serve_connection(agent.clone(), access.clone(), stream);
    http::each_connection(listener, CONNECTION, handle).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bearer_token_is_reviewed() {
        let token = |value: &str| bearer_token(&HeaderMap::from_iter([(AUTHORIZATION, value.parse().unwrap())]));
        assert_eq!(token("Bearer abc"), Some(Secret::new("abc")));
        assert_eq!(token("bearer  abc"), Some(Secret::new("abc")));
        assert_eq!(["Basic abc", "Bearer ", "Bearer", "abc"].map(token), [None, None, None, None]);
        assert_eq!(bearer_token(&HeaderMap::new()), None);
    }
}

//! Fetches the metrics of a component on this node, and streams them on.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Empty};
use hyper::HeaderMap;
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::{ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use kubestead_protocol::Stream;
use kubestead_spec::cluster::RunAs;
use kubestead_spec::layout::port;
use kubestead_spec::metrics::MetricsSource;
use kubestead_spec::node::{Component, NodeSpec};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;

use crate::http::{Body, PIECE};

/// Where a component serves its metrics.
pub(super) struct Endpoint {
    address: SocketAddr,
    path: &'static str,
    /// The name in the component's certificate, if the component uses TLS and reviews the caller's token itself.
    server_name: Option<&'static str>,
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Returns the address at which this node reaches a server that listens as a user's setting says.
fn bound_at(setting: &str, default_port: u16) -> SocketAddr {
    let address = if let Ok(address) = setting.parse::<SocketAddr>() {
        address
    } else if let Ok(ip) = setting.parse::<IpAddr>() {
        SocketAddr::new(ip, default_port)
    } else {
        loopback(setting.rsplit_once(':').and_then(|(_, port)| port.parse().ok()).unwrap_or(default_port))
    };
    if address.ip().is_unspecified() { loopback(address.port()) } else { address }
}

impl Endpoint {
    fn plain(address: SocketAddr) -> Self {
        Self { address, path: "/metrics", server_name: None }
    }

    fn with_tls(component: Component, port: u16) -> Self {
        Self { server_name: Some(component.name()), ..Self::plain(loopback(port)) }
    }

    /// Returns where the source serves its metrics, or `None` if the node runs no such process beside the agent. Only
    /// kube-proxy and containerd can be moved, since the others must pass the agent's probes at their usual ports.
    pub fn of(source: MetricsSource, spec: &NodeSpec) -> Option<Self> {
        let components = &spec.components;
        match source {
            MetricsSource::Agent => None,
            MetricsSource::Etcd => components.etcd.as_ref().map(|_| Self::plain(loopback(port::ETCD_METRICS))),
            MetricsSource::ControllerManager => {
                let endpoint = Self::with_tls(Component::ControllerManager, port::CONTROLLER_MANAGER);
                components.controller_manager.is_some().then_some(endpoint)
            }
            MetricsSource::Scheduler => {
                components.scheduler.is_some().then_some(Self::with_tls(Component::Scheduler, port::SCHEDULER))
            }
            MetricsSource::KubeProxy => {
                let setting = components.kube_proxy.as_ref()?.config["metricsBindAddress"].as_str();
                Some(Self::plain(bound_at(setting.unwrap_or_default(), port::PROXY_METRICS)))
            }
            MetricsSource::CoreDns => components.coredns.as_ref().map(|_| Self::plain(loopback(port::DNS_METRICS))),
            MetricsSource::Containerd => {
                let setting = components.containerd.as_ref()?.config.get("metrics")?["address"].as_str()?;
                Some(Self { path: "/v1/metrics", ..Self::plain(bound_at(setting, port::CONTAINERD_METRICS)) })
            }
            MetricsSource::Network => {
                (spec.network?.run_as == RunAs::DaemonSet).then_some(Self::plain(loopback(port::NETWORK_HTTP)))
            }
        }
    }

    async fn connect(&self, trust: &str) -> Result<Box<dyn Stream>> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let Some(name) = self.server_name else { return Ok(Box::new(stream)) };
        let config = kubestead_kubeapi::trusting(trust)?.with_no_client_auth();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        Ok(Box::new(connector.connect(ServerName::try_from(name.to_owned())?, stream).await?))
    }

    /// Asks the component for its metrics, in the format and the compression that the caller's `headers` ask for.
    /// The path is always ours, so a caller reaches nothing else that the component serves.
    pub async fn fetch(&self, trust: &str, headers: &HeaderMap) -> Result<hyper::Response<Body>> {
        let mut request = hyper::Request::get(self.path).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
        // The token goes only to a server that has proved its name, since any process could hold a plain port.
        let token = self.server_name.map(|_| AUTHORIZATION);
        for name in [ACCEPT, ACCEPT_ENCODING].into_iter().chain(token) {
            if let Some(value) = headers.get(&name) {
                request.headers_mut().insert(name, value.clone());
            }
        }
        let stream = self.connect(trust).await.context("cannot connect")?;
        let mut client = http1::Builder::new();
        client.max_buf_size(PIECE);
        let (mut sender, connection) = client.handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        ensure!(head.status.is_success(), "HTTP status {}", head.status.as_u16());

        let mut response = hyper::Response::new(body.map_err(anyhow::Error::from).boxed_unsync());
        for name in [CONTENT_TYPE, CONTENT_ENCODING] {
            if let Some(value) = head.headers.get(&name) {
                response.headers_mut().insert(name, value.clone());
            }
        }
        Ok(response)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::task::JoinHandle;

    use super::*;
    use crate::tcp;

    /// Starts a component that gives one answer, and returns the request that it got.
    fn component(answer: &'static str) -> (Endpoint, JoinHandle<String>) {
        let listener = tcp::listen(loopback(0)).unwrap();
        let endpoint = Endpoint::plain(listener.local_addr().unwrap());
        let request = tokio::spawn(async move {
            let mut stream = tcp::accept(&listener).await;
            let mut request = Vec::new();
            while !request.ends_with(b"\r\n\r\n") {
                request.push(stream.read_u8().await.unwrap());
            }
            stream.write_all(answer.as_bytes()).await.unwrap();
            String::from_utf8(request).unwrap()
        });
        (endpoint, request)
    }

    #[tokio::test]
    async fn a_plain_port_gets_the_wish_for_compression_and_never_the_token() {
        let (endpoint, request) = component("HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\nx-other: 1\r\n\r\npacked");
        let mut headers = HeaderMap::new();
        headers.insert(AUTHORIZATION, "Bearer canary".parse().unwrap());
        headers.insert(ACCEPT_ENCODING, "gzip".parse().unwrap());
        let (head, body) = endpoint.fetch("", &headers).await.unwrap().into_parts();

        assert_eq!(request.await.unwrap(), "GET /metrics HTTP/1.1\r\nhost: localhost\r\naccept-encoding: gzip\r\n\r\n");
        assert_eq!(head.headers.len(), 1);
        assert_eq!(head.headers[CONTENT_ENCODING], "gzip");
        assert_eq!(body.collect().await.unwrap().to_bytes(), "packed");
    }

    #[tokio::test]
    async fn an_error_is_not_passed_on_as_metrics() {
        let (endpoint, _request) = component("HTTP/1.1 500 Oops\r\ncontent-length: 0\r\n\r\n");
        let error = endpoint.fetch("", &HeaderMap::new()).await.err().unwrap();
        assert_eq!(error.to_string(), "HTTP status 500");
    }

    #[test]
    fn a_port_that_the_user_has_moved_is_followed() {
        let settings = ["", "0.0.0.0", "0.0.0.0:7", "[::]:7", ":7", "localhost:7", "192.0.2.1", "192.0.2.1:7"];
        let found = settings.map(|setting| bound_at(setting, 9).to_string());
        assert_eq!(found[..2], ["127.0.0.1:9"; 2]);
        assert_eq!(found[2..6], ["127.0.0.1:7"; 4]);
        assert_eq!(found[6..], ["192.0.2.1:9", "192.0.2.1:7"]);
    }
}

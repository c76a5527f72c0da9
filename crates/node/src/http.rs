//! A plain HTTP port for health and metrics, which anyone may reach.

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::tcp;

const MAX_CONNECTIONS: usize = 64;
const HEADER: Duration = Duration::from_secs(5);
const CONNECTION: Duration = Duration::from_secs(300);
pub(crate) const PIECE: usize = 64 << 10;

pub(crate) type Body = UnsyncBoxBody<Bytes, anyhow::Error>;
pub(crate) type Response = hyper::http::Result<hyper::Response<Body>>;

/// In Prometheus' text format. Each label's value is a fixed word of ours.
#[derive(Default)]
pub(crate) struct Metrics(String);

impl Metrics {
    pub fn labelled<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP kubestead_{name} {help}\n# TYPE kubestead_{name} {kind}");
        for (value, sample) in samples {
            let labels = if label.is_empty() { String::new() } else { format!("{{{label}={value:?}}}") };
            let _ = writeln!(self.0, "kubestead_{name}{labels} {sample}");
        }
    }

    pub fn add<'a>(&mut self, samples: impl IntoIterator<Item = (&'a str, &'a str, u64)>) {
        samples.into_iter().for_each(|(name, help, sample)| self.labelled(name, help, "", [("", sample)]));
    }
}

pub(crate) fn answer(path: &str, live: bool, healthy: bool, metrics: impl FnOnce() -> Metrics) -> Response {
    let verdict =
        |good| if good { (200, "ok\n".into()) } else { (503, "not ok; `kubestead status` says why\n".into()) };
    let (code, text): (u16, String) = match path {
        "/metrics" => (200, metrics().0),
        "/livez" => verdict(live),
        "/healthz" => verdict(live && healthy),
        _ => (404, "there are /healthz, /livez and /metrics\n".into()),
    };
    let response =
        hyper::Response::builder().status(code).header("content-type", "text/plain; version=0.0.4; charset=utf-8");
    response.body(Full::from(text).map_err(Into::into).boxed_unsync())
}

pub(crate) async fn serve(port: u16, answer: impl Fn(&str) -> Response + Clone + Send + 'static) {
    let listen = || tcp::listen((Ipv4Addr::UNSPECIFIED, port).into());
    let mut listening = listen().inspect_err(|error| tracing::warn!("there are no metrics: {error:#}"));
    while listening.is_err() {
        sleep(Duration::from_secs(10)).await;
        listening = listen();
    }
    let (Ok(listener), room) = (listening, Arc::new(Semaphore::new(MAX_CONNECTIONS))) else { return };
    while let Ok(permit) = room.clone().acquire_owned().await {
        let (stream, answer) = (tcp::accept(&listener).await, answer.clone());
        let service = service_fn(move |request: hyper::Request<_>| std::future::ready(answer(request.uri().path())));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEADER).keep_alive(false).max_buf_size(PIECE);
        let connection = timeout(CONNECTION, server.serve_connection(TokioIo::new(stream), service));
        tokio::spawn(async move {
            let _ = connection.await;
            drop(permit);
        });
    }
}

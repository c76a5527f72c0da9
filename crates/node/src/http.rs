//! A plain HTTP port for health and metrics.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::tcp;

const MAX_CONNECTIONS: usize = 128;
/// Downloads may stall, so they must leave room for health checks.
const MAX_DOWNLOADS: usize = MAX_CONNECTIONS / 4;
const HEADER: Duration = Duration::from_secs(5);
const CONNECTION: Duration = Duration::from_secs(300);
pub(crate) const PIECE: usize = 64 << 10;

pub(crate) type Body = UnsyncBoxBody<Bytes, anyhow::Error>;
pub(crate) type Response = hyper::http::Result<hyper::Response<Body>>;

/// Metrics in Prometheus' text format. Each label's value is a fixed word from our own code.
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
        for (name, help, sample) in samples {
            self.labelled(name, help, "", [("", sample)]);
        }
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
    plain(code, text)
}

pub(crate) fn plain(code: u16, text: String) -> Response {
    let response =
        hyper::Response::builder().status(code).header("content-type", "text/plain; version=0.0.4; charset=utf-8");
    response.body(Full::from(text).map_err(Into::into).boxed_unsync())
}

/// Limits the number of downloads that run at once.
#[derive(Clone)]
pub(crate) struct Downloads(Arc<Semaphore>);

impl Downloads {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_DOWNLOADS)))
    }

    /// Starts a download, or answers 503 if too many are running. A download counts until its body is dropped.
    pub fn begin(&self, body: Body) -> Response {
        let Ok(place) = self.0.clone().try_acquire_owned() else {
            return plain(503, "too many downloads are under way; try again\n".into());
        };
        let body = body.map_frame(move |frame| {
            let _held = &place;
            frame
        });
        hyper::Response::builder().body(body.boxed_unsync())
    }
}

pub(crate) async fn serve(port: u16, answer: impl Fn(IpAddr, &str) -> Response + Clone + Send + 'static) {
    let listen = || tcp::listen((Ipv4Addr::UNSPECIFIED, port).into());
    let mut listening = listen().inspect_err(|error| tracing::warn!("there are no metrics: {error:#}"));
    while listening.is_err() {
        sleep(Duration::from_secs(10)).await;
        listening = listen();
    }
    if let Ok(listener) = listening {
        accept(listener, answer).await;
    }
}

async fn accept(listener: TcpListener, answer: impl Fn(IpAddr, &str) -> Response + Clone + Send + 'static) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let stream = tcp::accept(&listener).await;
        let answer = answer.clone();
        let Ok(peer) = stream.peer_addr() else { continue };
        let service =
            service_fn(move |request: hyper::Request<_>| std::future::ready(answer(peer.ip(), request.uri().path())));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEADER).keep_alive(false).max_buf_size(PIECE);
        let connection = timeout(CONNECTION, server.serve_connection(TokioIo::new(stream), service));
        tokio::spawn(async move {
            let _ = connection.await;
            drop(permit);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;
    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn health_answers_while_downloads_stall() {
        let listener = tcp::listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let downloads = Downloads::new();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept(listener, move |_, path| {
            let endless = stream::repeat_with(|| Ok(Frame::data(Bytes::from(vec![0; PIECE]))));
            match path {
                "/agent" => downloads.begin(StreamBody::new(endless).boxed_unsync()),
                _ => answer(path, true, true, Metrics::default),
            }
        }));
        let ask = async |path: &str| {
            let mut stream = TcpStream::connect(address).await.unwrap();
            let mut start = [0; 12];
            stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
            timeout(CONNECTION / 5, stream.read_exact(&mut start)).await.expect("an answer").unwrap();
            (stream, start.ends_with(b"200"))
        };
        let mut stalled = Vec::new();
        for _ in 0..2 * MAX_CONNECTIONS {
            stalled.push(ask("/agent").await);
        }
        assert_eq!(stalled.iter().filter(|(_, has_begun)| *has_begun).count(), MAX_DOWNLOADS);
        assert!(ask("/livez").await.1);
    }
}

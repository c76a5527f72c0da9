//! Running the probes that rendering describes.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use kubestead_protocol::{Stream, tls};
use kubestead_render::{Probe, Tls};
use kubestead_spec::Locked;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket, UnixStream};
use tokio::time::{Instant, timeout_at};

use crate::{Root, cri};

const DEADLINE: Duration = Duration::from_secs(3);
/// A lost datagram is sent again after this long.
const DNS_RETRY: Duration = Duration::from_millis(250);
const MAX_BODY: usize = 1 << 20;

type Connection = SendRequest<Empty<Bytes>>;

/// What became of a liveness probe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pulse {
    /// The process reacted, if only with a refusal.
    Answers,
    /// The process answered with the HTTP status 500.
    Fails,
    /// The kernel accepted the connection, and the process said nothing.
    Silent,
    /// No connection came about, which may be a firewall's doing.
    Unreachable,
}

/// Runs probes. It keeps HTTP connections open, since a handshake costs both sides more than the probe does.
pub(crate) struct Prober {
    root: Root,
    idle: Mutex<BTreeMap<Probe, Connection>>,
}

impl Prober {
    pub fn new(root: Root) -> Self {
        Self { root, idle: Mutex::default() }
    }

    fn idle(&self) -> std::sync::MutexGuard<'_, BTreeMap<Probe, Connection>> {
        self.idle.locked()
    }

    /// Closes the open connections, so that the next probes use the certificates now on disk.
    pub fn reset(&self) {
        self.idle().clear();
    }

    pub async fn run(&self, probe: &Probe) -> Result<()> {
        let run = async {
            match probe {
                Probe::Http { address, path, tls } => self.get(probe, *address, path, tls.as_ref()).await,
                Probe::Runtime(path) => cri::Client::connect(&self.root.at(path)).await?.require_ready().await,
                Probe::Exists(path) => self.root.at(path).metadata().map(drop).map_err(|_| anyhow!("no {path} yet")),
                Probe::Dns { server, name } => resolve(*server, name).await,
            }
        };
        tokio::time::timeout(DEADLINE, run).await.map_err(|_| anyhow!("no answer within {} s", DEADLINE.as_secs()))?
    }

    /// Finds out whether the process behind a probe reacts at all. A name server is asked over TCP, because a lost
    /// datagram would not show whose fault it is.
    pub async fn pulse(&self, probe: &Probe) -> Pulse {
        let deadline = Instant::now() + DEADLINE;
        let open = async {
            let stream: Box<dyn Stream> = match probe {
                Probe::Http { address, .. } | Probe::Dns { server: address, .. } => Box::new(dial(*address).await?),
                Probe::Runtime(path) | Probe::Exists(path) => Box::new(UnixStream::connect(self.root.at(path)).await?),
            };
            anyhow::Ok(stream)
        };
        let Ok(Ok(stream)) = timeout_at(deadline, open).await else { return Pulse::Unreachable };
        match timeout_at(deadline, self.ask(probe, stream)).await {
            Ok(pulse) => pulse.unwrap_or(Pulse::Answers),
            Err(_) => Pulse::Silent,
        }
    }

    async fn ask(&self, probe: &Probe, mut stream: Box<dyn Stream>) -> Result<Pulse> {
        match probe {
            Probe::Http { path, tls, .. } => {
                let (status, _) = exchange(&mut self.handshake(stream, tls.as_ref()).await?, path).await?;
                if status == 500 {
                    return Ok(Pulse::Fails);
                }
            }
            Probe::Runtime(_) => cri::Client::over(stream).await?.require_ready().await?,
            Probe::Dns { name, .. } => {
                let query = query(kubestead_pki::random(), name);
                let length = u16::try_from(query.len())?.to_be_bytes();
                stream.write_all(&[length.as_slice(), query.as_slice()].concat()).await?;
                stream.read_u16().await?;
            }
            Probe::Exists(_) => {}
        }
        Ok(Pulse::Answers)
    }

    async fn get(&self, probe: &Probe, address: SocketAddr, path: &str, tls: Option<&Tls>) -> Result<()> {
        let idle = self.idle().remove(probe);
        let reused = match idle {
            Some(mut connection) => exchange(&mut connection, path).await.ok().map(|answer| (connection, answer)),
            None => None,
        };
        let (connection, (status, body)) = match reused {
            Some(reused) => reused,
            None => {
                let mut connection = self.handshake(Box::new(dial(address).await?), tls).await?;
                let answer = exchange(&mut connection, path).await?;
                (connection, answer)
            }
        };
        // A connection keeps its client certificate, so it is dropped after a 401. The refused certificate may have
        // been replaced on disk.
        if status != 401 {
            self.idle().insert(probe.clone(), connection);
        }
        // Kubernetes marks each failing check with a minus.
        let failing: Vec<&str> = body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
        match (status, failing.as_slice()) {
            (200, _) => Ok(()),
            (_, []) => bail!("HTTP status {status}"),
            (_, [first, ..]) => bail!("{first} has not passed"),
        }
    }

    async fn handshake(&self, stream: Box<dyn Stream>, tls: Option<&Tls>) -> Result<Connection> {
        let stream: Box<dyn Stream> = match tls {
            Some(tls) => {
                let connector = tokio_rustls::TlsConnector::from(Arc::new(self.client_config(tls)?));
                Box::new(connector.connect(ServerName::try_from(tls.server_name.clone())?, stream).await?)
            }
            None => stream,
        };
        let (connection, driver) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(driver);
        Ok(connection)
    }

    fn client_config(&self, tls: &Tls) -> Result<rustls::ClientConfig> {
        let certificates = |path: &str| -> Result<Vec<CertificateDer<'static>>> {
            let all = CertificateDer::pem_file_iter(self.root.at(path)).and_then(Iterator::collect);
            all.with_context(|| format!("cannot read {path}"))
        };
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&tls.trust)?);
        let builder = rustls::ClientConfig::builder_with_provider(tls::provider());
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let Some(leaf) = tls.client else { return Ok(builder.with_no_client_auth()) };
        let key = PrivateKeyDer::from_pem_file(self.root.at(leaf.key_path())).ok();
        let key = key.with_context(|| format!("cannot read {}", leaf.key_path()))?;
        Ok(builder.with_client_auth_cert(certificates(&leaf.cert_path())?, key)?)
    }
}

async fn dial(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn exchange(connection: &mut Connection, path: &str) -> Result<(u16, String)> {
    connection.ready().await?;
    let request = hyper::Request::get(path).header("host", "localhost").header("user-agent", "kubestead");
    let response = connection.send_request(request.body(Empty::new())?).await?;
    let status = response.status().as_u16();
    let body = Limited::new(response.into_body(), MAX_BODY).collect().await.map_err(|error| anyhow!(error))?;
    Ok((status, String::from_utf8_lossy(&body.to_bytes()).into_owned()))
}

/// Returns a DNS query for a name's address.
fn query(id: [u8; 2], name: &str) -> Vec<u8> {
    let mut query = [id.as_slice(), &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
    for label in name.split('.') {
        query.push(label.len() as u8);
        query.extend(label.bytes());
    }
    query.extend([0, 0, 1, 0, 1]);
    query
}

/// Asks a DNS server for a name's address, and fails unless the reply has at least one answer.
async fn resolve(server: SocketAddr, name: &str) -> Result<()> {
    let id: [u8; 2] = kubestead_pki::random();
    let query = query(id, name);
    loop {
        // Each try uses a new source port, or conntrack would treat it as it treated the last try.
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
        socket.connect(server).await?;
        socket.send(&query).await.map_err(|_| anyhow!("kube-proxy has no rule for {} yet", server.ip()))?;
        let mut answer = [0; 512];
        let Ok(received) = tokio::time::timeout(DNS_RETRY, socket.recv(&mut answer)).await else { continue };
        let found = received? >= 12 && answer[..2] == id && answer[3] & 0xf == 0 && answer[6..8] != [0, 0];
        ensure!(found, "{name} is not known yet");
        return Ok(());
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn the_balancer_answers_for_itself_and_a_port_that_only_accepts_is_silent() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(folder.path().into());
        let prober = Prober::new(root.clone());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let probe = Probe::Http { address: listener.local_addr().unwrap(), path: "/livez".into(), tls: None };
        assert_eq!(prober.pulse(&probe).await, Pulse::Silent);

        // The balancer has no API server to send anything to.
        let balancer = tokio::spawn(crate::balancer::serve(root, listener));
        assert_eq!(prober.pulse(&probe).await, Pulse::Answers);
        prober.run(&probe).await.unwrap();
        prober.run(&probe).await.unwrap();

        balancer.abort();
        let _ = balancer.await;
        assert_eq!(prober.pulse(&probe).await, Pulse::Unreachable);
    }
}

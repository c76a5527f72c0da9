//! Workers that have booted with an agent and the binaries. They speak the protocol, take their time, and run nothing.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use kubestead_kubeapi::{Client, MERGE, Method};
use kubestead_pki::{Key, Secrets, Signed};
use kubestead_protocol::{Channel, ComponentState, ComponentStatus, Report, Request, Response, Running};
use kubestead_sim::world;
use kubestead_spec::Digest;
use kubestead_spec::node::{Authority, Generation};
use kubestead_spec::roster::Roster;
use kubestead_testkit::{Cluster, credential, eventually};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const LOGIN: Duration = Duration::from_millis(200);
const ROUND_TRIP: Duration = Duration::from_millis(20);
const SYNCED_WRITE: Duration = Duration::from_millis(10);
/// A generation is confirmed this long after it arrives, as on a real worker.
const HEALTHY: Duration = Duration::from_secs(4);
const LONG_POLL: Duration = Duration::from_secs(1);

type Host = Arc<watch::Sender<Report>>;

struct Hosts {
    secrets: Secrets,
    api: Client,
    hosts: Mutex<BTreeMap<String, Host>>,
    /// The last roster, with what a report says of it. It is cached because real hosts would each open it on their own
    /// CPU.
    roster: Mutex<Option<(Signed, (u64, Digest))>>,
}

pub fn allow_many_files() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

impl Hosts {
    fn open<T: kubestead_pki::Signable>(&self, signed: &Signed) -> Result<T> {
        Ok(signed.open(self.secrets.cluster_id, &self.secrets.trusted_signers()?)?)
    }

    /// Simulates what the agent and the kubelet do with a new generation.
    async fn come_up(self: Arc<Self>, host: Host, Generation { spec, .. }: Generation) {
        sleep(HEALTHY).await;
        let now = format!("{:.0}", jiff::Timestamp::now());
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now});
        let status =
            json!({"status": {"conditions": [ready], "nodeInfo": {"kubeletVersion": format!("v{}", spec.kubernetes)}}});
        while self
            .api
            .send(Method::PATCH, &format!("/api/v1/nodes/{}/status", spec.name), MERGE, &status)
            .await
            .is_err()
        {
            sleep(HEALTHY).await;
        }
        let units = kubestead_render::render(&spec, &world::server_facts()).unwrap().units.into_keys();
        let components =
            units.map(|name| ComponentStatus { name, state: ComponentState::Running, pid: Some(1) }).collect();
        host.send_modify(|report| {
            report.status.waiting = Vec::new();
            report.status.components = components;
            report.status.address = Some(spec.address);
            report.proven = true;
            report.revision += 1;
            report.generation.as_mut().unwrap().confirmed = true;
        });
    }

    async fn answer(self: &Arc<Self>, host: &Host, request: Request) -> Result<Response> {
        match request {
            Request::Report { since } => {
                let _ = timeout(LONG_POLL, host.subscribe().wait_for(|report| Some(report.revision) != since)).await;
                return Ok(Response::Report(host.borrow().clone().into()));
            }
            Request::Stage(_) => return Ok(Response::Missing(BTreeMap::new())),
            Request::GetRoster => {
                return Ok(Response::Roster(self.roster.lock().unwrap().clone().map(|(signed, _)| signed)));
            }
            Request::Enrol(enrolment) => host.send_modify(|report| report.enrolment = Some(enrolment)),
            Request::PutRoster(signed) => {
                let mut last = self.roster.lock().unwrap();
                if last.as_ref().is_none_or(|(known, _)| *known != signed) {
                    let roster: Roster = self.open(&signed)?;
                    *last = Some((signed, (roster.serial, roster.digest())));
                }
                host.send_modify(|report| report.roster = last.as_ref().map(|(_, said)| *said));
            }
            Request::PutGeneration(signed) => {
                let generation: Generation = self.open(&signed)?;
                host.send_modify(|report| {
                    report.generation =
                        Some(Running { number: generation.number, confirmed: false, spec: generation.spec.redacted() });
                    report.last_generation = generation.number;
                    report.revision += 1;
                    report.status.waiting = vec!["kubelet is starting".into()];
                });
                tokio::spawn(self.clone().come_up(host.clone(), generation));
            }
            other => bail!("a simulated host cannot do {other:?}"),
        }
        sleep(SYNCED_WRITE).await;
        Ok(Response::Done)
    }

    /// Serves one connection. The caller first sends the host's name on a line.
    async fn converse(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let mut stream = BufReader::new(stream);
        let mut name = String::new();
        stream.read_line(&mut name).await?;
        let blank = || Arc::new(watch::Sender::new(world::blank_report(Key::generate().unwrap().public())));
        let host = self.hosts.lock().unwrap().entry(name).or_insert_with(blank).clone();
        sleep(LOGIN).await;
        let mut channel = Channel::open(stream).await?;
        loop {
            let (request, _) = channel.receive().await?;
            sleep(ROUND_TRIP).await;
            let response =
                self.answer(&host, request).await.unwrap_or_else(|error| Response::Refused(error.to_string()));
            channel.send(&response, &[]).await?;
        }
    }
}

/// Starts the simulated workers, which answer on `socket` until the returned runtime is dropped.
pub fn serve(cluster: &Cluster, socket: &Path) -> Runtime {
    allow_many_files();
    let runtime = Runtime::new().unwrap();
    let secrets = cluster.secrets();
    let server = cluster.address("cp-1");
    let trust = secrets.trust(Authority::Kubernetes);
    let admin = credential(&secrets, Authority::Kubernetes, Some("system:masters"));
    let connect = async || Client::open(TcpStream::connect((server.as_str(), 6443)).await?, &trust, &admin).await;
    let api = eventually("the API", || runtime.block_on(connect()).map_err(|error| error.to_string()));
    let hosts = Arc::new(Hosts { secrets, api, hosts: Mutex::default(), roster: Mutex::default() });
    let listener = runtime.block_on(async { UnixListener::bind(socket) }).unwrap();
    runtime.spawn(async move {
        loop {
            tokio::spawn(hosts.clone().converse(listener.accept().await.unwrap().0));
        }
    });
    runtime
}

//! A client that keeps writing to the Kubernetes API, and records each write that is acknowledged.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use kubestead_kubeapi::{Client, Credential, JSON, Method, refusal};
use kubestead_spec::node::Authority;
use kubestead_sys::files;
use serde_json::json;
use tokio::net::TcpStream;

use crate::{Cluster, Kubeadm, Output, eventually};

/// The client writes ConfigMaps to this path, whose namespace exists from the start of every cluster.
pub(crate) const MAPS: &str = "/api/v1/namespaces/kube-node-lease/configmaps";
const REQUEST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Record {
    pub acknowledged: Vec<u64>,
    pub retried: usize,
    /// The writes that failed twice. Each has the number of API servers that the client could choose from, and the
    /// errors.
    pub failures: Vec<(usize, String)>,
}

pub(crate) struct Access {
    /// The paths of the user's secrets file and age key. `made` holds the stamp of the secrets file, and the CA
    /// certificates and the credential that were made from it. Without paths, `made` never changes.
    paths: Option<[PathBuf; 2]>,
    made: Option<(files::Stamp, String, Credential)>,
}

impl Access {
    pub fn of(cluster: &Cluster) -> Self {
        Self {
            paths: Some([cluster.path("secrets.sops.yaml"), cluster.environment["SOPS_AGE_KEY_FILE"].clone()]),
            made: None,
        }
    }

    pub fn of_kubeadm(kubeadm: &Kubeadm) -> Self {
        let (trust, credential) = kubeadm.admin();
        Self { paths: None, made: Some((None, trust, credential)) }
    }

    /// Makes a new credential if the secrets file has changed, so that it stays current as a merged kubeconfig does.
    fn renew(&mut self) {
        let Some([secrets, age_key]) = &self.paths else { return };
        let stamp = files::stamp(secrets);
        if self.made.as_ref().is_none_or(|(known, ..)| *known != stamp) && stamp.is_some() {
            let secrets = crate::cluster::open_secrets(secrets, age_key);
            let credential = crate::leaves::credential(&secrets, Authority::Kubernetes, Some("system:masters"));
            self.made = Some((stamp, secrets.trust(Authority::Kubernetes), credential));
        }
    }

    /// Creates one ConfigMap over a new connection, as a client with a plain list of API servers would. It then updates
    /// `servers` from the endpoints of the `kubernetes` Service.
    async fn write(&mut self, servers: &mut Vec<String>, number: u64, turn: usize) -> Result<(), String> {
        self.renew();
        let (_, trust, credential) = self.made.as_ref().ok_or("there are no secrets yet")?;
        let server = servers[turn % servers.len()].clone();
        let write = async {
            let stream = TcpStream::connect((server.as_str(), 6443)).await?;
            let client = Client::open(stream, trust, credential).await?;
            match client.send(Method::POST, MAPS, JSON, &json!({"metadata": {"name": format!("n{number}")}})).await {
                // A conflict means that an earlier attempt was stored after all, so it counts as a success.
                Err(error) if refusal(&error) != Some(409) => Err(error),
                _ => Ok(client.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes").await),
            }
        };
        let slice = tokio::time::timeout(REQUEST, write).await.map_err(|late| format!("{server}: {late}"))?;
        let slice = slice.map_err(|error| format!("{server}: {error:#}"))?.ok().flatten().unwrap_or_default();
        let listed = slice["endpoints"].as_array().into_iter().flatten();
        let listed: Vec<String> =
            listed.filter_map(|endpoint| Some(endpoint["addresses"][0].as_str()?.into())).collect();
        if !listed.is_empty() {
            *servers = listed;
        }
        Ok(())
    }
}

/// A thread that keeps writing to the API. Dropping this stops the thread.
pub(crate) struct Writer {
    record: Arc<Mutex<Record>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    pub fn start(mut access: Access, mut servers: Vec<String>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let mut writer = Self { record: Arc::default(), stop: Arc::default(), thread: None };
        let record = writer.record.clone();
        let stop = writer.stop.clone();
        let write = async move {
            while !stop.load(Ordering::Relaxed) {
                let number = NEXT.fetch_add(1, Ordering::Relaxed);
                let first = access.write(&mut servers, number, number as usize).await;
                let outcome = match &first {
                    Err(first) => access
                        .write(&mut servers, number, number as usize + 1)
                        .await
                        .map_err(|second| format!("{first}; then {second}")),
                    Ok(()) => Ok(()),
                };
                {
                    let mut record = record.lock().unwrap();
                    record.retried += usize::from(first.is_err());
                    outcome
                        .map(|()| record.acknowledged.push(number))
                        .unwrap_or_else(|failure| record.failures.push((servers.len(), failure)));
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        writer.thread = Some(std::thread::spawn(move || runtime.block_on(write)));
        writer
    }

    /// Ends the writes, and waits for the last one.
    pub fn stop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }

    /// Returns the record of the writes since the last call, and starts a new record.
    pub fn take(&self) -> Record {
        std::mem::take(&mut *self.record.lock().unwrap())
    }

    /// Waits for at least one acknowledged write, and returns those since the record was last taken.
    pub fn await_some(&self) -> Vec<u64> {
        eventually("a write", || {
            let Record { acknowledged, mut failures, .. } = self.take();
            if acknowledged.is_empty() { Err(failures.pop().unwrap_or_default().1) } else { Ok(acknowledged) }
        })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Returns the acknowledged writes that are missing from the cluster.
pub(crate) fn lost(acknowledged: &[u64], kubectl: impl Fn(&[&str]) -> Output) -> Vec<u64> {
    let stored = kubectl(&["get", "--raw", MAPS]).json();
    let stored: BTreeSet<&str> =
        stored["items"].as_array().unwrap().iter().filter_map(|map| map["metadata"]["name"].as_str()).collect();
    acknowledged.iter().copied().filter(|number| !stored.contains(format!("n{number}").as_str())).collect()
}

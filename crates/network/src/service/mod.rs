//! The process that maintains a node's network, which is either the agent or `kubestead network` in a pod. A file lock
//! lets only one of them work at a time.
//!
//! The rules are in the kernel, so they stay in force while neither process runs. The next process starts from the
//! rules of the previous one.

mod follow;

use std::fs::{File, TryLockError};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::stream::{self, StreamExt};
use kubestead_kubeapi::{Client, refusal};
use kubestead_spec::Locked;
use kubestead_sys::files;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use self::follow::{Fresh, Picture};
use crate::calls::{self, Answer, Call, Claim, Orders, SOCKET, path};
use crate::policy::{self, Scope};
use crate::{KernelReconciler, Netlink};

const POLICY: &str = "policy.nft";
const CLAIMS: &str = "claims.json";
const POLL: Duration = Duration::from_millis(100);
/// How often the `kubestead network` pod checks for drift without being asked by an agent.
const ROUND: Duration = Duration::from_secs(5);
/// The time limit for admitting a pod. It is below the CNI plugin's own timeout, so that the kubelet gets the reason
/// for a failure.
const ADMISSION: Duration = Duration::from_secs(30);

/// The values that health checks and metrics report.
#[derive(Debug, Clone, Default)]
pub struct Figures {
    /// Whether this process maintains the network. It is false while another process does.
    pub active: bool,
    /// Whether the last attempt to reconcile the kernel succeeded, and the policies were known at the time.
    pub healthy: bool,
    pub connected: bool,
    pub policies: u64,
    pub pods: u64,
    pub updates: u64,
    pub failures: u64,
}

#[derive(Default)]
pub struct Gauges(Mutex<Figures>);

impl Gauges {
    pub fn figures(&self) -> MutexGuard<'_, Figures> {
        self.0.locked()
    }
}

struct Kernel {
    reconciler: KernelReconciler,
    orders: Orders,
    /// The revision of the picture that was last loaded into the nftables table.
    loaded: Option<u64>,
}

struct Service<'a> {
    netlink: Netlink,
    picture: watch::Sender<Picture>,
    kernel: tokio::sync::Mutex<Kernel>,
    gauges: &'a Gauges,
    apart: bool,
}

fn scope(Orders { node, topology, .. }: &Orders) -> Scope {
    Scope {
        node: node.to_string(),
        own: topology.ranges(topology.pods.range),
        cluster: topology.cluster(),
        isolate: topology.pods.isolate_namespaces,
        tunnels: topology.peers.iter().map(|(node, range)| ((*node).into(), range.nth(0).into())).collect(),
    }
}

impl Service<'_> {
    /// Brings the table up to date with the picture as it was at the time of the call. If the picture is incomplete, it
    /// loads nothing and returns false.
    async fn enforce(&self, kernel: &mut Kernel) -> Result<bool> {
        let (revision, text) = {
            let picture = self.picture.borrow();
            if !picture.is_whole() || kernel.loaded == Some(picture.revision) {
                return Ok(picture.is_whole());
            }
            let mut figures = self.gauges.figures();
            figures.policies = picture.world.policies.len() as u64;
            figures.pods = picture.world.pods.len() as u64;
            (picture.revision, policy::compile(&picture.world, &scope(&kernel.orders)))
        };
        if text != kernel.reconciler.policy {
            let before = std::mem::replace(&mut kernel.reconciler.policy, text);
            if let Err(error) = kernel.reconciler.keep_table(&kernel.orders.topology).await {
                kernel.reconciler.policy = before;
                self.gauges.figures().failures += 1;
                return Err(error.context("cannot load the network policies"));
            }
            self.gauges.figures().updates += 1;
            files::write(&path(POLICY), &kernel.reconciler.policy, files::PRIVATE)?;
        }
        kernel.loaded = Some(revision);
        Ok(true)
    }

    async fn keep(&self) -> Result<Answer> {
        let mut kernel = self.kernel.lock().await;
        let orders = Orders::load()?;
        if kernel.orders != orders {
            self.picture.send_modify(|picture| {
                picture.isolate = orders.topology.pods.isolate_namespaces;
                picture.revision += 1;
            });
            kernel.orders = orders;
        }
        let Kernel { reconciler, orders, .. } = &mut *kernel;
        let kept = reconciler.keep(&self.netlink, &orders.topology, orders.mtu).await;
        let enforced = self.enforce(&mut kernel).await;
        let source = self.picture.borrow().source.clone();
        let mut figures = self.gauges.figures();
        figures.healthy = kept.is_ok() && matches!(enforced, Ok(true));
        figures.connected = matches!(source, Some(Ok(_)));
        let (reason, forbidden) = source.and_then(Result::err).unwrap_or(("they are being read".into(), false));
        Ok(Answer { changes: kept?, waiting: (!enforced?).then_some(reason), forbidden, apart: self.apart })
    }

    /// Waits until the picture has the pod, and has the policies that a fresh read of the pod's namespace returns. Pods
    /// and policies arrive through different watches, so a pod could overtake a policy.
    async fn catch_up(&self, claim: &Claim) -> Result<()> {
        let mut seen = self.picture.subscribe();
        let started = Instant::now();
        loop {
            let source = seen.borrow().source.clone();
            let fresh = match source {
                Some(Ok(client)) => {
                    timeout(ROUND, Fresh::read(&client, &claim.namespace)).await.unwrap_or_else(|late| Err(late.into()))
                }
                Some(Err((reason, _))) => Err(anyhow::anyhow!(reason)),
                None => Err(anyhow::anyhow!("the API has not been asked yet")),
            };
            // A watch continues after its client certificate has expired, but new requests fail, so reconnect.
            if fresh.as_ref().is_err_and(|error| refusal(error) == Some(401)) {
                self.picture.send_modify(|picture| picture.source = None);
            }
            // If the fresh read failed, accept a pod that already has addresses: it has run before under these same
            // rules.
            let is_current = |picture: &Picture| {
                picture.is_whole()
                    && picture.pod(claim).is_some_and(|pod| {
                        fresh.as_ref().map_or(!pod.addresses.is_empty(), |fresh| fresh.is_in(&picture.world))
                    })
            };
            if timeout(POLL * 5, seen.wait_for(is_current)).await.is_ok() {
                return Ok(());
            }
            if started.elapsed() >= ADMISSION {
                return fresh.and_then(|_| bail!("the API does not list it on this node"));
            }
        }
    }

    async fn admit(&self, claim: &Claim) -> Result<Answer> {
        loop {
            self.catch_up(claim).await?;
            let mut kernel = self.kernel.lock().await;
            self.picture.send_modify(|picture| {
                let world = &mut picture.world;
                world.claims.retain(|_, (key, uid)| world.pods.get(key).is_some_and(|pod| pod.uid == *uid));
                world.claims.extend(claim.addresses.iter().map(|address| (*address, (claim.key(), claim.uid.clone()))));
                picture.revision += 1;
            });
            let claims = serde_json::to_vec(&self.picture.borrow().world.claims)?;
            files::write(&path(CLAIMS), claims, files::PRIVATE)?;
            // The first policy may have arrived meanwhile. The picture is then incomplete until it has every node's
            // pods.
            if self.enforce(&mut kernel).await? {
                return Ok(Answer::default());
            }
        }
    }

    async fn answer(&self, mut stream: UnixStream) -> Result<()> {
        let answer = match timeout(ROUND, calls::receive(&mut stream)).await?? {
            Call::Keep => self.keep().await,
            Call::Admit(claim) => self.admit(&claim).await,
        };
        calls::send(&mut stream, &answer.map_err(|error| format!("{error:#}"))).await
    }

    /// Loads the table whenever the picture changes. Changes that arrive during a load are handled together.
    async fn enforce_changes(&self) -> Result<()> {
        let mut seen = self.picture.subscribe();
        loop {
            seen.changed().await?;
            let started = Instant::now();
            // After an error, the next call to `keep` tries again and reports it.
            let _ = self.enforce(&mut *self.kernel.lock().await).await;
            // The pause keeps this loop to at most half a core, however busy the cluster is.
            sleep(started.elapsed().min(ROUND)).await;
        }
    }

    async fn keep_unasked(&self) {
        loop {
            let pause = if self.gauges.figures().healthy { ROUND } else { ROUND / 10 };
            match self.keep().await {
                Ok(answer) => answer.changes.iter().for_each(|change| tracing::info!("{change}")),
                Err(error) => tracing::warn!("{error:#}"),
            }
            sleep(pause).await;
        }
    }
}

async fn take_over() -> Result<File> {
    let lock = File::create(path("lock")).context("cannot make the network's lock")?;
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => sleep(POLL).await,
            taken => return Ok(taken.map(|()| lock)?),
        }
    }
}

/// Waits for the lock, and then maintains the network until the future is dropped. `apart` is true in a process other
/// than the agent.
pub async fn run<F: Future<Output = Result<Client>>>(
    connect: impl Fn() -> F,
    gauges: &Gauges,
    apart: bool,
) -> Result<()> {
    let _lock = take_over().await?;
    let orders = Orders::load()?;
    files::remove(&path(SOCKET))?;
    let listener = UnixListener::bind(path(SOCKET)).context("cannot make the network's socket")?;
    let node = orders.node.to_string();
    let mut picture = Picture::default();
    picture.isolate = orders.topology.pods.isolate_namespaces;
    picture.world.claims =
        files::read(&path(CLAIMS))?.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    let reconciler = KernelReconciler {
        policy: std::fs::read_to_string(path(POLICY)).unwrap_or_default(),
        ..KernelReconciler::default()
    };
    let kernel = Kernel { reconciler, orders, loaded: None }.into();
    let service = &Service { netlink: Netlink::open()?, picture: watch::Sender::new(picture), kernel, gauges, apart };
    gauges.figures().active = true;
    let callers = stream::poll_fn(|context| listener.poll_accept(context).map(Result::ok));
    // Errors are ignored, because a caller that has lost its connection calls again.
    let answers = callers.for_each_concurrent(None, |(stream, _)| async move { drop(service.answer(stream).await) });
    tokio::select! {
        never = follow::for_ever(&service.picture, &node, connect) => match never {},
        () = answers => bail!("cannot listen on the network's socket"),
        () = service.keep_unasked(), if apart => Ok(()),
        failed = service.enforce_changes() => failed,
    }
}

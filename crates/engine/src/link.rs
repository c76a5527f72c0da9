//! Connections to agents: one for each node, made again when it breaks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kubestead_protocol::{
    BackupCall, Channel, Error, EtcdCall, EtcdMember, Holder, Report, Request, Response, RestoreCall, TakeOverCall,
};
use kubestead_providers::{Provider, Reach};
use kubestead_spec::Locked;
use kubestead_spec::Name;
use tokio::process::Child;

/// How much longer than a query a request may take that writes to a slow disk.
const CALL_FACTOR: u32 = 10;
const WHOLE_DATABASE: Duration = Duration::from_secs(2 * 3600);
/// The least that an agent gets for what it answers from memory, or within a bounded wait of its own.
const QUERY: Duration = Duration::from_secs(12);
/// An agent that systemd is restarting is back within this time.
pub(crate) const RESTART: Duration = Duration::from_secs(3);

struct Connection {
    channel: Channel,
    _carrier: Option<Box<Child>>,
}

#[derive(Default)]
struct Link {
    connection: Option<Connection>,
    /// The control-plane node that relays, where the node's own transport fails.
    via: Option<Name>,
    /// A relay that has failed is not tried again in this run, since each try takes its time.
    relay_failed: bool,
    /// Presented again on each new connection, since the lease ends with the old one.
    lease: Option<Holder>,
}

pub(crate) struct Links {
    provider: Mutex<Arc<dyn Provider>>,
    query: Duration,
    links: Mutex<BTreeMap<Name, Arc<tokio::sync::Mutex<Link>>>>,
    /// The nodes that no provider knows, each with the control-plane node that passes requests on to it.
    /// They share its connection, since sshd allows only a few.
    forwarded: Mutex<BTreeMap<Name, Name>>,
}

/// Another run has the lease.
#[derive(Debug, thiserror::Error)]
#[error("the cluster is being changed by {0}\nhelp: wait for it to end, or stop it; the lease ends with it")]
pub(crate) struct Held(pub Holder);

impl Links {
    /// `patience` is the run's limit on waits. On hosts that need more of it, answers take longer too.
    pub fn new(provider: Arc<dyn Provider>, patience: Duration) -> Self {
        Self {
            provider: provider.into(),
            query: (patience / 20).max(QUERY),
            links: Mutex::default(),
            forwarded: Mutex::default(),
        }
    }

    fn link(&self, node: &Name) -> Arc<tokio::sync::Mutex<Link>> {
        self.links.locked().entry(node.clone()).or_default().clone()
    }

    /// For hosts that go by other names from now on.
    pub fn start_over(&self, provider: Arc<dyn Provider>) {
        *self.provider.locked() = provider;
        self.links.locked().clear();
        self.forwarded().clear();
    }

    /// Drops all that is known of the way to a node, whose machine has stopped or gone.
    pub fn forget(&self, node: &Name) {
        self.links.locked().remove(node);
    }

    fn forwarded(&self) -> MutexGuard<'_, BTreeMap<Name, Name>> {
        self.forwarded.locked()
    }

    pub fn forward(&self, node: &Name, via: &Name) {
        self.forwarded().insert(node.clone(), via.clone());
    }

    pub fn is_forwarded(&self, node: &Name) -> bool {
        self.forwarded().contains_key(node)
    }

    /// Returns false, and changes nothing, where a relay has failed before.
    pub async fn relay(&self, node: &Name, via: &Name) -> bool {
        let link = self.link(node);
        let mut link = link.lock().await;
        link.via = Some(via.clone()).filter(|_| !link.relay_failed);
        link.via.is_some()
    }

    pub async fn give_up_relay(&self, node: &Name) {
        let link = self.link(node);
        let mut link = link.lock().await;
        (link.via, link.relay_failed) = (None, true);
    }

    async fn open(&self, node: &Name, link: &mut Link, patience: Duration) -> Result<Option<Reach>> {
        let provider = self.provider.locked().clone();
        let (mut channel, carrier) =
            match provider.reach(link.via.as_ref().unwrap_or(node), self.query, patience).await? {
                Reach::Agent(channel, carrier) => (channel, carrier),
                _ if link.via.is_some() => bail!("the node that relays for it cannot be reached"),
                other => return Ok(Some(other)),
            };
        if link.via.is_some() {
            channel.call(&Request::Relay(node.clone()), &[], self.query).await?;
            channel = tokio::time::timeout(self.query, Channel::open(channel.into_stream()))
                .await
                .context("the relay is silent")??;
        }
        if let Some(holder) = &link.lease
            && let (Response::Held(other), _) = channel.call(&Request::Lease(holder.clone()), &[], self.query).await?
        {
            bail!(Held(other));
        }
        link.connection = Some(Connection { channel, _carrier: carrier });
        Ok(None)
    }

    /// Connects if need be. Where there is no agent to connect to, it returns what there is instead.
    pub async fn connect(&self, node: &Name, patience: Duration) -> Result<Option<Reach>> {
        let link = self.link(node);
        let mut link = link.lock().await;
        if link.connection.is_some() { Ok(None) } else { self.open(node, &mut link, patience).await }
    }

    pub async fn call(&self, node: &Name, request: &Request, body: &[u8]) -> Result<Response> {
        Ok(self.exchange(node, request, body).await?.0)
    }

    /// Every request can be repeated, so one that meets a dead connection is sent once more.
    pub async fn exchange(&self, node: &Name, request: &Request, body: &[u8]) -> Result<(Response, Vec<u8>)> {
        let quick = matches!(
            request,
            Request::Report { .. } | Request::Lease(_) | Request::GetRoster | Request::Etcd(EtcdCall::List)
        );
        let forward =
            self.forwarded().get(node).map(|via| (via.clone(), Request::Forward(node.clone(), request.clone().into())));
        let (node, request) = forward.as_ref().map_or((node, request), |(via, request)| (via, request));
        let mut link = self.link(node);
        let slow = matches!(
            request,
            Request::Backup(BackupCall::Create { .. } | BackupCall::Salvage)
                | Request::Restore(RestoreCall::Prepare { .. })
                | Request::CountSecrets
                | Request::TakeOver(TakeOverCall::BackUp { .. })
        );
        if slow {
            // On a connection of its own, or the lease could not be renewed meanwhile.
            let Link { via, lease, .. } = &*link.clone().lock_owned().await;
            link = Arc::new(Link { via: via.clone(), lease: lease.clone(), ..Link::default() }.into());
        }
        let limit = if slow { WHOLE_DATABASE } else { self.query * if quick { 1 } else { CALL_FACTOR } };
        let mut link = link.lock().await;
        let mut may_retry = link.connection.is_some();
        loop {
            if link.connection.is_none() {
                match self.open(node, &mut link, RESTART).await? {
                    Some(Reach::Unreachable(reason)) => bail!("the machine cannot be reached: {reason}"),
                    Some(Reach::AgentDown(_, reason)) => bail!("the agent does not answer: {reason}"),
                    Some(_) => bail!("the machine has no agent"),
                    None => {}
                }
            }
            // Taken out meanwhile, so that a call that is cancelled leaves no half-used channel behind.
            let mut connection = link.connection.take().context("no connection")?;
            match connection.channel.call(request, body, limit).await {
                Err(Error::Io(_) | Error::Closed) if may_retry => may_retry = false,
                answer @ (Ok(_) | Err(Error::Refused(_))) => {
                    link.connection = Some(connection);
                    if let (Request::Lease(holder), Ok((Response::Done, _))) = (request, &answer) {
                        link.lease = Some(holder.clone());
                    }
                    return Ok(answer?);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub async fn tell(&self, node: &Name, request: Request) -> Result<()> {
        match self.call(node, &request, &[]).await? {
            Response::Done => Ok(()),
            Response::Held(holder) => Err(Held(holder).into()),
            _ => Err(Error::Malformed.into()),
        }
    }

    pub async fn etcd(&self, node: &Name, call: EtcdCall) -> Result<Vec<EtcdMember>> {
        match self.call(node, &Request::Etcd(call), &[]).await? {
            Response::Members(members) => Ok(members),
            _ => Err(anyhow!(Error::Malformed)),
        }
    }

    pub async fn report(&self, node: &Name, since: Option<u64>) -> Result<Box<Report>> {
        match self.call(node, &Request::Report { since }, &[]).await? {
            Response::Report(report) => Ok(report),
            _ => Err(anyhow!(Error::Malformed)),
        }
    }
}

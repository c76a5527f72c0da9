//! Connections to agents: one for each node, made again when it breaks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kubestead_protocol::lease::{Lapsed, LeaseHeld, Ticket, Voters};
use kubestead_protocol::{
    BackupCall, Call, Channel, Error, EtcdCall, Holder, Request, Response, RestoreCall, TakeOverCall, Term, call,
};
use kubestead_providers::{Provider, Reach};
use kubestead_spec::{Locked, Name};
use tokio::process::Child;
use tokio::time::{Instant, sleep, timeout};

use crate::progress::Tracker;

/// The factor by which the timeout of a request that may write to a slow disk exceeds that of a query.
const CALL_FACTOR: u32 = 10;

const WHOLE_DATABASE: Duration = Duration::from_secs(2 * 3600);

/// The shortest timeout for a request that an agent answers from memory, or after a bounded wait of its own.
const QUERY: Duration = Duration::from_secs(12);

/// How long a renewal of the lease waits for a connection that is in use.
const BUSY: Duration = Duration::from_secs(5);

/// An agent that systemd is restarting is back within this time.
pub(crate) const RESTART: Duration = Duration::from_secs(3);

struct Connection {
    channel: Channel,
    _carrier: Option<Box<Child>>,
    /// The vote that has been presented on this connection, so that the agent accepts writes over it.
    presented: Option<Ticket>,
}

#[derive(Default)]
struct Link {
    connection: Option<Connection>,
}

/// The route through another node to a node whose own transport fails.
#[derive(Clone)]
enum Relay {
    Via(Name),
    /// The relay has failed. It is not tried again in this run, since each try is slow.
    Failed,
}

type SharedLink = Arc<tokio::sync::Mutex<Link>>;

pub struct Links {
    provider: Mutex<Arc<dyn Provider>>,
    query: Duration,
    links: Mutex<BTreeMap<Name, SharedLink>>,
    relays: Mutex<BTreeMap<Name, Relay>>,
    tickets: Mutex<BTreeMap<Name, Ticket>>,
    /// The nodes that no provider knows, each with the control-plane node that forwards requests to it. They share that
    /// node's connection, since sshd allows only a few.
    forwarded: Mutex<BTreeMap<Name, Name>>,
    /// The run's progress, which goes to the agents with each request for their vote.
    pub(crate) tracker: Arc<Mutex<Tracker>>,
}

impl Links {
    /// Derives the request timeout from the run's `wait_timeout`, since hosts that need longer waits also answer
    /// slower.
    pub fn new(provider: Arc<dyn Provider>, wait_timeout: Duration) -> Self {
        Self {
            provider: provider.into(),
            query: (wait_timeout / 20).max(QUERY),
            links: Mutex::default(),
            relays: Mutex::default(),
            tickets: Mutex::default(),
            forwarded: Mutex::default(),
            tracker: Arc::default(),
        }
    }

    fn link(&self, node: &Name) -> SharedLink {
        self.links.locked().entry(node.clone()).or_default().clone()
    }

    /// Switches to another provider and drops all connections and routes, as is needed when hosts get other names.
    pub fn start_over(&self, provider: Arc<dyn Provider>) {
        *self.provider.locked() = provider;
        self.links.locked().clear();
        self.relays.locked().clear();
        self.forwarded().clear();
    }

    /// Drops the connection and the relay of a node whose machine has stopped or gone.
    pub fn forget(&self, node: &Name) {
        self.links.locked().remove(node);
        self.relays.locked().remove(node);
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

    /// Reaches `node` through `via` from now on. Returns false, and changes nothing, if a relay to it has failed
    /// before.
    pub fn relay(&self, node: &Name, via: &Name) -> bool {
        let mut relays = self.relays.locked();
        if matches!(relays.get(node), Some(Relay::Failed)) {
            return false;
        }
        relays.insert(node.clone(), Relay::Via(via.clone()));
        true
    }

    /// Returns whether a node is reached through another, because its own transport has failed.
    pub fn is_relayed(&self, node: &Name) -> bool {
        matches!(self.relays.locked().get(node), Some(Relay::Via(_)))
    }

    pub fn give_up_relay(&self, node: &Name) {
        self.relays.locked().insert(node.clone(), Relay::Failed);
    }

    async fn open(&self, node: &Name, link: &mut Link, wait_timeout: Duration) -> Result<Option<Reach>> {
        let provider = self.provider.locked().clone();
        let via = match self.relays.locked().get(node) {
            Some(Relay::Via(via)) => Some(via.clone()),
            Some(Relay::Failed) | None => None,
        };
        let (mut channel, carrier) =
            match provider.reach(via.as_ref().unwrap_or(node), self.query, wait_timeout).await? {
                Reach::Agent(channel, carrier) => (channel, carrier),
                _ if via.is_some() => bail!("the node that relays for it cannot be reached"),
                other => return Ok(Some(other)),
            };
        if via.is_some() {
            channel = channel.relay_to(node, self.query).await?;
        }
        link.connection = Some(Connection { channel, _carrier: carrier, presented: None });
        Ok(None)
    }

    /// Connects to a node's agent unless it is connected already. If no agent answers, returns what was found instead.
    pub async fn connect(&self, node: &Name, wait_timeout: Duration) -> Result<Option<Reach>> {
        let link = self.link(node);
        let mut link = link.lock().await;
        if link.connection.is_some() { Ok(None) } else { self.open(node, &mut link, wait_timeout).await }
    }

    /// Makes a call to a node's agent, and returns the answer. Every request is safe to repeat, so one that meets a
    /// dead connection is sent once more.
    pub async fn ask<T>(&self, node: &Name, call: &Call<T>) -> Result<T> {
        let (response, body) = self.exchange(node, &call.request, &call.body).await?;
        Ok(call.answer(response, body)?)
    }

    async fn exchange(&self, node: &Name, request: &Request, body: &[u8]) -> Result<(Response, Vec<u8>)> {
        let quick = matches!(
            request,
            Request::Report { .. }
                | Request::Lease(_)
                | Request::GetRoster
                | Request::GetApplied
                | Request::MemberStatus
                | Request::TryApi(_)
                | Request::Etcd(EtcdCall::List)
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
            // A slow request gets its own connection, so that the node can be asked other things meanwhile.
            link = SharedLink::default();
        }
        let limit = if slow { WHOLE_DATABASE } else { self.query * if quick { 1 } else { CALL_FACTOR } };
        let started = Instant::now();
        loop {
            let answer = self.exchange_on(&mut *link.lock().await, node, request, body, limit).await;
            // A node that has not joined yet has no say in the lease, but another agent may hold its vote briefly, so
            // retry.
            let passes = |LeaseHeld(holder): &LeaseHeld| {
                holder.command == Holder::AGENT && !self.tickets.locked().contains_key(node)
            };
            if started.elapsed() >= self.query
                || !answer.as_ref().is_err_and(|error| error.downcast_ref().is_some_and(passes))
            {
                return answer;
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    fn lease_call(&self, holder: &Holder) -> Call<Term> {
        call::lease_with_progress(holder.clone(), &self.tracker.locked().progress())
    }

    /// Presents the vote on a connection that has not presented it yet. That also regains the vote at once from an
    /// agent that has restarted. If another run has had the vote, only a write fails.
    async fn present(&self, node: &Name, connection: &mut Connection, request: &Request) -> Result<()> {
        let ticket = self.tickets.locked().get(node).cloned();
        if ticket == connection.presented || matches!(request, Request::Lease(_)) {
            return Ok(());
        }
        let Some(ticket) = ticket else { return Ok(()) };
        match connection.channel.ask(&self.lease_call(&ticket.holder), self.query).await {
            Ok(term) if term.continues(ticket.term) => connection.presented = Some(ticket),
            Ok(_) | Err(Error::Held(_)) if !request.needs_lease() => {}
            Ok(_) => bail!(Lapsed::Superseded),
            Err(Error::Held(other)) => bail!(LeaseHeld(other)),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn exchange_on(
        &self,
        link: &mut Link,
        node: &Name,
        request: &Request,
        body: &[u8],
        limit: Duration,
    ) -> Result<(Response, Vec<u8>)> {
        let mut may_retry = link.connection.is_some();
        loop {
            if link.connection.is_none() {
                match self.open(node, link, RESTART).await? {
                    Some(Reach::Unreachable(reason)) => bail!("the machine cannot be reached: {reason}"),
                    Some(Reach::AgentDown(_, reason)) => bail!("the agent does not answer: {reason}"),
                    Some(_) => bail!("the machine has no agent"),
                    None => {}
                }
            }
            // The connection is taken out of the link during the call, so that a cancelled call leaves no half-used
            // channel.
            let mut connection = link.connection.take().context("no connection")?;
            let answer = match self.present(node, &mut connection, request).await {
                Ok(()) => connection.channel.call(request, body, limit).await,
                Err(error) => Err(error.downcast::<Error>()?),
            };
            match answer {
                Err(Error::Io(_) | Error::Closed) if may_retry => may_retry = false,
                answer @ (Ok(_) | Err(Error::Refused(_))) => {
                    link.connection = Some(connection);
                    return match answer? {
                        (Response::Held(holder), _) => Err(LeaseHeld(holder).into()),
                        answer => Ok(answer),
                    };
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Voters for Links {
    /// Takes or renews an agent's vote. If a slow request occupies the usual connection, a second one is opened. It is
    /// not kept, since sshd may allow only a few.
    async fn vote(&self, node: &Name, holder: &Holder) -> Result<Term> {
        let mut link = match timeout(BUSY, self.link(node).lock_owned()).await {
            Ok(link) => link,
            Err(_) => SharedLink::default().lock_owned().await,
        };
        let call = self.lease_call(holder);
        let (response, body) = self.exchange_on(&mut link, node, &call.request, &call.body, self.query).await?;
        Ok(call.answer(response, body)?)
    }

    /// Makes every connection to a node present this vote before it writes there.
    fn set_ticket(&self, node: &Name, ticket: Ticket) {
        self.tickets.locked().insert(node.clone(), ticket);
    }

    /// Stops presenting a node's vote. The node may come back on another machine, which has its own terms.
    fn drop_ticket(&self, node: &Name) {
        self.tickets.locked().remove(node);
    }

    /// Releases every vote, by closing the connections on which it was presented.
    fn release(&self) {
        for node in std::mem::take(&mut *self.tickets.locked()).keys() {
            self.links.locked().remove(node);
        }
    }
}

//! The agent's two listeners: a Unix socket for root on this host, and a TLS port for other agents.

mod relay;
pub(crate) mod report;
mod requests;
mod workers;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_protocol::tls::Acceptor;
use kubestead_protocol::{Channel, Error, Request, Response, Stream};
use kubestead_spec::{PublicKey, layout};
use kubestead_sys::files;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Semaphore;

use crate::{Agent, peers};

const HANDSHAKE: Duration = Duration::from_secs(10);
/// The most TLS handshakes that may be open at once, which limits what unauthenticated callers can hold.
const MAX_HANDSHAKES: usize = 256;

/// The party at the other end of a connection.
#[derive(Debug, Clone)]
pub enum Caller {
    Root,
    /// A caller on the TLS port. Its rights are looked up for each request, so they end when it leaves the roster.
    Peer(PublicKey),
}

pub(crate) fn bind_socket(agent: &Agent) -> Result<UnixListener> {
    let path = agent.root.at(layout::AGENT_SOCKET);
    let bind = || -> Result<UnixListener> {
        let folder = path.parent().context("it has no folder")?;
        files::make_private_folder(folder)?;
        files::remove(&path)?;
        Ok(UnixListener::bind(&path)?)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}

pub(crate) fn bind_port(agent: &Agent) -> Result<TcpListener> {
    crate::tcp::listen((Ipv4Addr::UNSPECIFIED, agent.port).into())
}

pub(crate) async fn listen_socket(agent: Arc<Agent>, listener: UnixListener) -> Result<()> {
    loop {
        let (stream, _) = listener.accept().await.context("cannot accept on the agent's socket")?;
        tokio::spawn(session(agent.clone(), stream, Caller::Root));
    }
}

/// Serves the agents that the roster lists.
pub async fn listen_tls(agent: Arc<Agent>, listener: TcpListener) -> Result<()> {
    let judge = agent.clone();
    let known = move |key: &PublicKey| {
        judge.is_signer(key) || judge.roster().is_some_and(|roster| roster.by_identity(key).is_some())
    };
    let mut shown = agent.identity();
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    let mut acceptor = Acceptor::new(&shown, known.clone())?;
    loop {
        let permit = handshakes.clone().acquire_owned().await?;
        let stream = crate::tcp::accept(&listener).await;
        if !Arc::ptr_eq(&shown, &agent.identity()) {
            shown = agent.identity();
            acceptor = Acceptor::new(&shown, known.clone())?;
        }
        let agent = agent.clone();
        let acceptor = acceptor.clone();
        tokio::spawn(async move {
            let accepted = tokio::time::timeout(HANDSHAKE, acceptor.accept(stream)).await;
            drop(permit);
            if let Ok(Ok((stream, peer))) = accepted {
                session(agent, stream, Caller::Peer(peer)).await;
            }
        });
    }
}

/// Opens a channel to an agent in this process, with root's rights.
pub async fn connect_in_process(agent: Arc<Agent>) -> Result<Channel> {
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    tokio::spawn(session(agent, theirs, Caller::Root));
    Ok(Channel::open(ours).await?)
}

/// Answers one connection's requests until it ends.
pub async fn session(agent: Arc<Agent>, stream: impl Stream + 'static, caller: Caller) {
    if let Err(error) = converse(&agent, stream, &caller).await {
        tracing::debug!("a connection ended: {error}");
    }
}

async fn converse(
    agent: &Arc<Agent>,
    stream: impl Stream + 'static,
    caller: &Caller,
) -> kubestead_protocol::Result<()> {
    let mut channel = Channel::open(stream).await?;
    // The connection's grip on the lease and its hold on the node last as long as the connection.
    let mut grip = None;
    let mut hold = None;
    let refusal = |error: anyhow::Error| (Response::Refused(format!("{error:#}")), Vec::new());
    loop {
        let (request, body) = match channel.receive::<Request>().await {
            Err(Error::Malformed) => {
                channel.send(&Response::Refused(Error::Malformed.to_string()), &[]).await?;
                continue;
            }
            other => other?,
        };
        let rival = agent.vote.rival(grip.as_ref()).filter(|_| request.needs_lease());
        let (response, body) = match (requests::authorise(agent, caller, &request), request) {
            (Err(error), _) => refusal(error),
            _ if let Some(rival) = rival => (Response::Held(rival), Vec::new()),
            (Ok(()), Request::Lease(holder)) => match agent.vote.take(&agent.root, holder) {
                Ok(taken) => {
                    agent.vote.note_progress(&taken, &body);
                    (Response::Done, grip.insert(taken).term.to_body())
                }
                Err(other) => (Response::Held(other), Vec::new()),
            },
            (Ok(()), Request::Relay(node)) => match peers::dial(agent, &node).await {
                Ok(onward) => return relay::splice(channel, onward).await,
                Err(error) => refusal(error),
            },
            (Ok(()), request) => {
                let writer = if request.needs_lease() { grip.as_ref() } else { None };
                let _write = writer.and_then(|grip| agent.vote.begin_write(grip));
                let mut answer = Box::pin(requests::answer(agent, caller, request, body, &mut hold));
                let answered = tokio::select! {
                    answered = &mut answer => answered,
                    // The caller has died. Work that has begun is finished, but no longer in that caller's name.
                    () = channel.closed() => {
                        grip = None;
                        answer.await
                    }
                };
                answered.unwrap_or_else(refusal)
            }
        };
        channel.send(&response, &body).await?;
    }
}

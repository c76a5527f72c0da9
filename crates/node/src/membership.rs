//! Maintains the roster between runs. Every agent fetches newer rosters, and a control-plane agent may change it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use futures::stream::{self, StreamExt};
use jiff::Timestamp;
use kubestead_protocol::{Channel, Holder, Request, Response, Status, Term};
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use kubestead_spec::roster::Roster;

use crate::{Agent, Caller, peers, session};

/// How often an agent asks for a newer roster. Changes are pushed to every node, so this only serves a node that missed
/// a push.
const CATCH_UP: Duration = Duration::from_secs(60);
const CALL: Duration = Duration::from_secs(5);
/// How often the lease is renewed, and how long an agent has to answer a renewal.
const RENEWAL: Duration = Duration::from_secs(10);
const PARALLEL: usize = 64;

async fn take_newer(agent: &Agent, channel: &mut Channel) -> Result<()> {
    let serial = agent.roster().map_or(0, |roster| roster.serial);
    match channel.call(&Request::RosterAfter(serial), &[], CALL).await?.0 {
        // The error is ignored, because the roster is refused if a still newer one has arrived meanwhile.
        Response::Roster(Some(signed)) => drop(agent.change(|state| state.put_roster(signed))),
        Response::Roster(None) => {}
        _ => bail!(kubestead_protocol::Error::Malformed),
    }
    Ok(())
}

fn own(agent: &Agent) -> Result<(Name, Arc<Roster>)> {
    let state = agent.state();
    state.enrolment().map(|own| own.name.clone()).zip(state.roster()).context("this node has no roster yet")
}

/// Fetches the newest roster from the control-plane agents that answer. A worker asks only until one has answered.
pub async fn refresh(agent: &Agent) {
    let Ok((name, roster)) = own(agent) else { return };
    if roster.members.get(&name).is_some_and(|member| member.is_control_plane()) {
        let others: Vec<Name> =
            roster.control_plane().map(|(other, _)| other.clone()).filter(|other| *other != name).collect();
        join_all(
            others
                .into_iter()
                .map(|other| async move { take_newer(agent, &mut peers::open(agent, &other).await?).await }),
        )
        .await;
    } else {
        let ask = |mut channel| async move { take_newer(agent, &mut channel).await };
        let is_lost = peers::ask_control_plane(agent, &name, ask).await.is_err();
        agent.lost_control_plane.store(is_lost, Ordering::Relaxed);
    }
}

pub(crate) async fn follow(agent: Arc<Agent>) {
    // The first pauses are shorter, since the other agents may be starting too.
    let mut pause = Duration::from_secs(2);
    loop {
        refresh(&agent).await;
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(CATCH_UP);
    }
}

/// Returns whether this is the first control-plane node that answers, is not paused, and has a working API server. Two
/// nodes may both get `true` for a while, and then the lease decides between them.
pub async fn is_elected(agent: &Agent) -> bool {
    let is_fit = |status: &Status| status.runs(Component::ApiServer) && !status.paused;
    let Some((name, roster)) = own(agent).ok().filter(|_| is_fit(&agent.outcome.borrow().status)) else { return false };
    for (other, _) in roster.control_plane().take_while(|(other, _)| **other != name) {
        let ask = async {
            anyhow::Ok(
                peers::open(agent, other).await?.call(&Request::Report { since: Some(u64::MAX) }, &[], CALL).await?,
            )
        };
        if matches!(ask.await, Ok((Response::Report(report), _)) if is_fit(&report.status)) {
            return false;
        }
    }
    true
}

/// The lease, which this agent holds until the value is dropped.
pub struct Turn {
    agent: Arc<Agent>,
    holder: Holder,
    /// The connection to each agent that has granted the lease, with the term of that agent's vote.
    granted: Vec<(Channel, Term)>,
    voters: usize,
}

async fn connect(agent: Arc<Agent>, node: Name, is_own: bool) -> Result<Channel> {
    if !is_own {
        return peers::open(&agent, &node).await;
    }
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    tokio::spawn(session(agent, theirs, Caller::Root));
    Ok(Channel::open(ours).await?)
}

impl Turn {
    /// Takes the lease, asking the agents in the same order as the command line does. Afterwards this node has the
    /// newest roster that a majority has.
    pub async fn take(agent: &Arc<Agent>) -> Result<Self> {
        let (name, roster) = own(agent)?;
        let holder = Holder {
            run: u64::from_be_bytes(kubestead_pki::random()),
            command: Holder::AGENT.into(),
            user: "root".into(),
            host: name.to_string(),
            pid: std::process::id(),
            since: Timestamp::now(),
        };
        let channels: Vec<_> =
            roster.control_plane().map(|(node, _)| connect(agent.clone(), node.clone(), *node == name)).collect();
        let mut turn =
            Self { agent: agent.clone(), holder: holder.clone(), granted: Vec::new(), voters: channels.len() };
        for mut channel in join_all(channels).await.into_iter().flatten() {
            match channel.call(&Request::Lease(holder.clone()), &[], CALL).await {
                Ok((Response::Held(other), _)) => bail!("the cluster is being changed by {other}"),
                Ok((_, term)) if take_newer(agent, &mut channel).await.is_ok() => {
                    turn.granted.push((channel, Term::from_body(&term)))
                }
                _ => {}
            }
        }
        turn.require_majority(turn.granted.len()).map(|()| turn)
    }

    fn require_majority(&self, count: usize) -> Result<()> {
        ensure!(count * 2 > self.voters, "only {count} of {} control-plane agents answer", self.voters);
        Ok(())
    }

    /// Renews the lease. Fails unless a majority confirms that no other run has held it meanwhile.
    async fn renew(&mut self) -> Result<()> {
        let request = &Request::Lease(self.holder.clone());
        let ask = |(mut channel, term): (Channel, Term)| async move {
            match channel.call(request, &[], RENEWAL).await {
                Ok((Response::Done, now)) if Term::from_body(&now) == term => Some((channel, term)),
                _ => None,
            }
        };
        self.granted =
            join_all(std::mem::take(&mut self.granted).into_iter().map(ask)).await.into_iter().flatten().collect();
        self.require_majority(self.granted.len()).context("the lease is lost")
    }

    /// Keeps renewing the lease while `work` runs, and cancels the work if the lease is lost.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.renew().await?;
        let keep = async {
            loop {
                tokio::time::sleep(RENEWAL).await;
                self.renew().await?;
            }
        };
        tokio::select! { done = work => done, lost = keep => lost }
    }

    pub(crate) fn is_unanimous(&self) -> bool {
        self.granted.len() == self.voters
    }

    pub fn roster(&self) -> Result<Roster> {
        Ok(own(&self.agent)?.1.as_ref().clone())
    }

    /// Writes the roster under the next serial, and returns once a majority has stored it. The workers get it in the
    /// background.
    pub async fn write(&mut self, mut roster: Roster) -> Result<()> {
        roster.serial += 1;
        let request = Request::PutRoster(self.agent.state().sign(&roster)?);
        let mut stored = 0;
        for (channel, _) in &mut self.granted {
            stored += usize::from(matches!(channel.call(&request, &[], CALL).await, Ok((Response::Done, _))));
        }
        self.require_majority(stored)?;
        let workers = roster.members.into_iter().filter(|(_, member)| !member.is_control_plane()).map(|(name, _)| name);
        let (agent, request, workers) = (self.agent.clone(), Arc::new(request), workers.collect::<Vec<_>>());
        tokio::spawn(
            stream::iter(workers).for_each_concurrent(PARALLEL, move |node| push(agent.clone(), node, request.clone())),
        );
        Ok(())
    }
}

async fn push(agent: Arc<Agent>, node: Name, request: Arc<Request>) {
    if let Ok(mut channel) = peers::open(&agent, &node).await {
        let _ = channel.call(&request, &[], CALL).await;
    }
}

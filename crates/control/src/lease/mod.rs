//! The lease in the hands of a control-plane agent, and the changes to the roster that it allows.
//!
//! An agent differs from a run in two ways. It never waits for another holder, and it renews the lease only for work
//! that is known to take long. So an agent that is stuck cannot keep runs out.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::join_all;
use futures::stream::{self, StreamExt};
use kubestead_node::{Agent, connect_in_process, membership, peers};
use kubestead_pki::Signed;
use kubestead_protocol::lease::{Lapsed, Lease, LeaseHeld, Voters};
use kubestead_protocol::{Channel, Error, Holder, Term, call};
use kubestead_spec::roster::Roster;
use kubestead_spec::{Locked, Name};

use crate::failures::Postponed;

const CALL: Duration = Duration::from_secs(5);
/// The limit on confirming the lease. It is short, since a run that wants the lease waits for an agent only so long.
const CONFIRMATION: Duration = Duration::from_secs(10);
/// The time limit for repairs under the lease. It is well below the time that a run waits for the lease, because that
/// run may be the one that fixes the cause.
const HOLD: Duration = Duration::from_secs(25);
/// How many workers are sent a new roster at once.
const PARALLEL: usize = 64;

/// This agent's connections to the agents that vote, itself included.
struct Connections {
    agent: Arc<Agent>,
    /// A channel is taken out while it is in use, and is put back only if it still works.
    idle: Mutex<BTreeMap<Name, Channel>>,
}

impl Connections {
    async fn open(&self, node: &Name) -> Result<Channel> {
        if self.agent.name().as_ref() == Some(node) {
            connect_in_process(self.agent.clone()).await
        } else {
            peers::open(&self.agent, node).await
        }
    }

    fn take(&self, node: &Name) -> Option<Channel> {
        self.idle.locked().remove(node)
    }

    fn put(&self, node: &Name, channel: Channel) {
        self.idle.locked().insert(node.clone(), channel);
    }

    async fn take_newer_roster(&self, node: &Name) -> Result<()> {
        let mut channel = self.take(node).context("there is no connection")?;
        membership::take_newer(&self.agent, &mut channel).await?;
        self.put(node, channel);
        Ok(())
    }

    /// Sends a roster over the connection that has the vote. A new connection would not be fenced by the vote's term.
    async fn put_roster(&self, node: &Name, roster: Signed) -> Result<()> {
        let mut channel = self.take(node).context("there is no connection")?;
        let answer = channel.ask(&call::put_roster(roster), CALL).await;
        if matches!(answer, Ok(()) | Err(Error::Refused(_))) {
            self.put(node, channel);
        }
        Ok(answer?)
    }
}

impl Voters for Connections {
    async fn vote(&self, node: &Name, holder: &Holder) -> Result<Term> {
        let mut channel = match self.take(node) {
            Some(channel) => channel,
            None => self.open(node).await?,
        };
        match channel.ask(&call::lease(holder.clone()), CALL).await {
            Ok(term) => {
                self.put(node, channel);
                Ok(term)
            }
            Err(Error::Held(other)) => Err(LeaseHeld(other).into()),
            Err(error) => Err(error.into()),
        }
    }

    fn release(&self) {
        self.idle.locked().clear();
    }
}

/// The lease, which this agent holds until the value is dropped or the lease expires.
pub(crate) struct AgentLease {
    lease: Lease<Connections>,
    connections: Arc<Connections>,
    voters: usize,
}

impl AgentLease {
    /// Takes the lease, asking the agents in the same order as a run does. Afterwards this node has the newest roster
    /// that a majority has.
    pub async fn take(agent: &Arc<Agent>) -> Result<Self> {
        let (name, roster) = agent.name().zip(agent.roster()).context("this node has no roster yet")?;
        let voters: Vec<Name> = roster.control_plane().map(|(node, _)| node.clone()).collect();
        let connections = Arc::new(Connections { agent: agent.clone(), idle: Mutex::default() });
        let opening: Vec<_> = voters.iter().map(|node| connections.open(node)).collect();
        let channels = join_all(opening).await;

        let lease = Lease::new(Holder::new(Holder::AGENT, "root".into(), name.to_string()), connections.clone());
        lease.set_voters(voters.len(), |_| true);
        for (node, channel) in voters.iter().zip(channels) {
            let Ok(channel) = channel else { continue };
            connections.put(node, channel);
            if let Err(error) = lease.take_vote(node).await {
                if let Some(LeaseHeld(other)) = error.downcast_ref() {
                    bail!(Postponed(format!("the cluster is being changed by {other}")));
                }
            } else if connections.take_newer_roster(node).await.is_err() {
                lease.set_voters(voters.len(), |other| other != node);
            }
        }
        let taken = Self { lease, connections, voters: voters.len() };
        taken.require_majority(taken.lease.granted_by().len())?;
        Ok(taken)
    }

    fn require_majority(&self, count: usize) -> Result<()> {
        ensure!(count * 2 > self.voters, "only {count} of {} control-plane agents answer", self.voters);
        Ok(())
    }

    pub fn is_unanimous(&self) -> bool {
        self.lease.granted_by().len() == self.voters
    }

    /// Renews the lease from now on, and runs `work` once it is certain that no other run has held it meanwhile. The
    /// work is cancelled if the lease is lost.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        for node in self.lease.granted_by() {
            self.lease.keep_renewing(&node);
        }
        let outcome = match self.lease.confirm_within(CONFIRMATION).await {
            Ok(()) => self.lease.guard(work).await,
            Err(error) => Err(error),
        };
        // The cure that a lapse names is for the user of a run.
        outcome
            .map_err(|error| if error.is::<Lapsed>() { anyhow!(Postponed("the lease is lost".into())) } else { error })
    }

    /// Does what [`Self::during`] does, but gives the work up before a run that waits for the lease would.
    pub async fn briefly<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| anyhow!("it has not finished within {} s", HOLD.as_secs());
        self.during(async { tokio::time::timeout(HOLD, work).await.map_err(late)? }).await
    }

    pub fn roster(&self) -> Result<Roster> {
        Ok(self.connections.agent.roster().context("this node has no roster yet")?.as_ref().clone())
    }

    /// Writes the roster under the next serial, and returns once a majority has stored it. The workers get it in the
    /// background.
    pub async fn write(&self, mut roster: Roster) -> Result<()> {
        let agent = &self.connections.agent;
        roster.serial += 1;
        let signed = agent.sign(&roster)?;
        let mut stored = 0;
        for node in self.lease.granted_by() {
            if self.connections.put_roster(&node, signed.clone()).await.is_ok() {
                stored += 1;
            }
        }
        self.require_majority(stored)?;
        let workers = roster.members.into_iter().filter(|(_, member)| !member.is_control_plane());
        tokio::spawn(push(agent.clone(), workers.map(|(name, _)| name).collect(), signed));
        Ok(())
    }
}

/// Sends a roster to workers. Failures are ignored, because a worker that misses the roster fetches it later.
async fn push(agent: Arc<Agent>, workers: Vec<Name>, roster: Signed) {
    let agent = &agent;
    let call = &call::put_roster(roster);
    let send = |node: Name| async move {
        let _ = peers::ask(agent, &node, call, CALL).await;
    };
    stream::iter(workers).for_each_concurrent(PARALLEL, send).await;
}

//! The client of the lease, which allows one writer at a time. A majority of the control-plane agents grants it.
//!
//! Runs and control-plane agents both hold the lease through [`Lease`]. Each brings its own way to reach the agents.

mod errors;
#[cfg(test)]
mod tests;
mod votes;

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, ensure};
use kubestead_spec::{Diagnostic, Locked, Name};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

pub use self::errors::{Lapsed, LeaseHeld, is_lost};
use self::votes::Votes;
use crate::fence::{LEASE_EXPIRY, Term};
use crate::holder::Holder;

const RENEWAL: Duration = Duration::from_secs(10);
/// The interval for asking an agent again that has not answered, and for checking the clock.
const TICK: Duration = Duration::from_secs(1);
/// How long to wait for another holder's vote. The connections of a run that was just killed take a moment to close.
const HANDOVER: Duration = Duration::from_secs(2);

/// An agent's vote for a holder, which a connection presents before it writes.
#[derive(Clone, PartialEq)]
pub struct Ticket {
    pub holder: Holder,
    pub term: Term,
}

/// A holder's connections to the agents that vote. A vote lasts only as long as the connection on which it was given.
pub trait Voters: Send + Sync + 'static {
    /// Takes or renews an agent's vote. If another holder has the vote, the error is a [`LeaseHeld`].
    fn vote(&self, node: &Name, holder: &Holder) -> impl Future<Output = Result<Term>> + Send;

    /// Is told of a vote that is known to be ours, for connections that are opened later to present.
    fn set_ticket(&self, _node: &Name, _ticket: Ticket) {}

    /// Is told that a node no longer votes. It may come back on another machine, which has its own terms.
    fn drop_ticket(&self, _node: &Name) {}

    /// Releases every vote, by closing the connections on which it was given.
    fn release(&self);
}

fn since_boot() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// Returns the time since boot. Unlike the clock that timers use, it keeps running while a laptop sleeps. It is never
/// behind the timers either, which run ahead where a test skips time.
fn now() -> Duration {
    static START: LazyLock<(Duration, std::time::Instant)> =
        LazyLock::new(|| (since_boot(), std::time::Instant::now()));
    let (since_boot_at_start, start) = *START;
    since_boot().max(since_boot_at_start + Instant::now().into_std().saturating_duration_since(start))
}

/// What the holder shares with the tasks that renew its votes.
struct Shared<V> {
    holder: Holder,
    voters: Arc<V>,
    votes: watch::Sender<Votes>,
    /// Asks every task to renew at once.
    hurry: watch::Sender<()>,
}

impl<V: Voters> Shared<V> {
    fn change(&self, change: impl FnOnce(&mut Votes)) {
        self.votes.send_modify(|votes| {
            votes.tick(now());
            change(votes);
            votes.tick(now());
        });
    }

    fn update_ticket(&self, node: &Name) {
        if let Some(term) = self.votes.borrow().term(node) {
            self.voters.set_ticket(node, Ticket { holder: self.holder.clone(), term });
        }
    }

    /// Renews one agent's vote. Each agent has its own task, so that an agent that hangs delays no other renewal.
    async fn renew(self: Arc<Self>, node: Name, mut hurry: watch::Receiver<()>) {
        let mut pause = RENEWAL;
        loop {
            let _ = timeout(pause, hurry.changed()).await;
            let asked = now();
            if self.votes.borrow().lapse(asked).is_some() {
                return;
            }
            if !self.votes.borrow().has(&node) {
                continue;
            }
            let answer = self.voters.vote(&node, &self.holder).await;
            pause = if answer.is_ok() { RENEWAL } else { TICK };
            match answer {
                Ok(term) => self.change(|votes| votes.renewed(&node, term, asked, now())),
                Err(error) if error.is::<LeaseHeld>() => self.change(|votes| votes.taken(&node)),
                Err(error) => tracing::debug!("{node} did not renew the lease: {error:#}"),
            }
            self.update_ticket(&node);
        }
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            sleep(TICK).await;
            self.change(|_| {});
        }
    }
}

/// A hold on the lease. Dropping it releases the lease.
pub struct Lease<V: Voters> {
    shared: Arc<Shared<V>>,
    clock: AbortHandle,
    renewals: Mutex<BTreeMap<Name, AbortHandle>>,
}

impl<V: Voters> Drop for Lease<V> {
    fn drop(&mut self) {
        self.clock.abort();
        self.renewals.locked().values().for_each(AbortHandle::abort);
        self.shared.voters.release();
    }
}

impl<V: Voters> Lease<V> {
    /// Makes a lease that has no votes yet.
    pub fn new(holder: Holder, voters: Arc<V>) -> Self {
        let votes = watch::Sender::new(Votes::new(now()));
        let shared = Arc::new(Shared { holder, voters, votes, hurry: watch::Sender::new(()) });
        let clock = tokio::spawn(shared.clone().keep_time()).abort_handle();
        Self { shared, clock, renewals: Mutex::default() }
    }

    pub fn holder(&self) -> &Holder {
        &self.shared.holder
    }

    /// Sets the number of agents that vote, and gives up the votes of the nodes that do not stay among them.
    pub fn set_voters(&self, count: usize, stays: impl Fn(&Name) -> bool) {
        self.shared.change(|votes| {
            votes.voters = count;
            votes.retain(&stays);
        });
        // The renewal tasks of dropped voters stay, idle. Aborting one in the middle of a call would cut a connection
        // that a step relies on.
        for node in self.renewals.locked().keys().filter(|node| !stays(node)) {
            self.shared.voters.drop_ticket(node);
        }
    }

    /// Asks one agent for its vote, once. The vote expires unless [`Lease::keep_renewing`] is called too.
    pub async fn take_vote(&self, node: &Name) -> Result<()> {
        let asked = now();
        let term = self.shared.voters.vote(node, self.holder()).await?;
        self.shared.change(|votes| votes.add(node.clone(), term, asked));
        self.shared.update_ticket(node);
        Ok(())
    }

    /// Renews an agent's vote from now on.
    pub fn keep_renewing(&self, node: &Name) {
        let renewal = self.shared.clone().renew(node.clone(), self.shared.hurry.subscribe());
        self.renewals.locked().entry(node.clone()).or_insert_with(|| tokio::spawn(renewal).abort_handle());
    }

    /// Takes one agent's vote. If another holder is about to release the vote, waits for that.
    async fn await_vote(&self, node: &Name) -> Result<()> {
        let started = Instant::now();
        loop {
            let Err(error) = self.take_vote(node).await else { return Ok(()) };
            let Some(LeaseHeld(other)) = error.downcast_ref() else { return Err(error) };
            // An agent holds the lease only for a moment, and a rival without a majority gives up.
            let ends_soon = other.command == Holder::AGENT || self.has_majority();
            let limit = if ends_soon { LEASE_EXPIRY + HANDOVER } else { HANDOVER };
            if started.elapsed() >= limit {
                return Err(error);
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Takes and keeps the vote of each voter that answers and has not granted it yet, and returns whether any did now.
    /// Every holder asks in the order of the names, so the first agent decides between two that compete.
    pub async fn gather(&self, voters: BTreeSet<Name>, answers: impl Fn(&Name) -> bool) -> Result<bool> {
        self.set_voters(voters.len(), |node| voters.contains(node));
        let mut grew = false;
        for node in voters {
            if self.shared.votes.borrow().has(&node) || !answers(&node) {
                continue;
            }
            match self.await_vote(&node).await {
                Ok(()) => {
                    self.keep_renewing(&node);
                    grew = true;
                }
                Err(error) if error.is::<LeaseHeld>() && !self.has_majority() => return Err(error),
                Err(error) => tracing::debug!("{node} did not grant the lease: {error:#}"),
            }
        }
        Ok(grew)
    }

    /// Gives up the vote of a node that is about to reboot or be removed. The next `gather` asks it again.
    pub fn excuse(&self, node: &Name) {
        let votes = self.shared.votes.borrow().clone();
        self.set_voters(votes.voters - usize::from(votes.has(node)), |other| other != node);
    }

    /// Returns the nodes whose votes are known to have been ours all along.
    pub fn granted_by(&self) -> Vec<Name> {
        self.shared.votes.borrow().granted_by()
    }

    fn has_majority(&self) -> bool {
        self.shared.votes.borrow().is_majority()
    }

    pub fn require_majority(&self) -> Result<()> {
        let votes = self.shared.votes.borrow();
        let granted = votes.count();
        let voters = votes.voters;
        ensure!(
            voters == 0 || votes.is_majority(),
            Diagnostic::new(
                format!("only {granted} of {voters} control-plane agents answer, and a change needs a majority"),
                "bring the others back; `kubestead status` says what is wrong"
            )
        );
        Ok(())
    }

    /// Returns once the agents have said that no other holder has had the lease since this one took it.
    pub async fn confirm(&self) -> Result<()> {
        let since = now();
        self.shared.hurry.send_replace(());
        let mut votes = self.shared.votes.subscribe();
        self.guard(async { Ok(votes.wait_for(|votes| votes.is_confirmed_since(since)).await.map(drop)?) }).await
    }

    /// Does what [`Self::confirm`] does, but counts the lease as lost if the agents take longer than `limit` to answer.
    pub async fn confirm_within(&self, limit: Duration) -> Result<()> {
        tokio::time::timeout(limit, self.confirm()).await.map_err(|_| Lapsed::Unanswered)?
    }

    /// Runs `work` for as long as the lease is certainly held. The clock is read before each poll of the work, so a run
    /// that wakes from a long sleep does nothing more at an agent, at the API or at a provider.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut votes = self.shared.votes.subscribe();
        let mut alarm = pin!(async { drop(votes.wait_for(|votes| votes.lapse(now()).is_some()).await) });
        let mut work = Box::pin(work);
        poll_fn(|context| {
            // Polling the alarm makes the task wake up if the lease lapses while the work is waiting.
            let has_rung = alarm.as_mut().poll(context).is_ready();
            let lapse = self.shared.votes.borrow().lapse(now());
            match lapse.or(has_rung.then_some(Lapsed::Unanswered)) {
                Some(lapsed) => Poll::Ready(Err(lapsed.into())),
                None => work.as_mut().poll(context),
            }
        })
        .await
    }
}

//! The lease, which allows one writer at a time. A majority of the existing control-plane agents grants it.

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
use jiff::Timestamp;
use kubestead_plan::{MachineState, Observed};
use kubestead_protocol::{Holder, LEASE_EXPIRY, Term};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::{Diagnostic, Locked, Name};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use self::votes::Votes;
use crate::lease_loss::{Lapsed, LeaseHeld};
use crate::link::{Links, Ticket};

const RENEWAL: Duration = Duration::from_secs(10);

/// The interval for asking an agent again that has not answered, and for checking the clock.
const TICK: Duration = Duration::from_secs(1);

/// How long to wait for another holder's vote. The connections of a run that was just killed take a moment to close.
const HANDOVER: Duration = Duration::from_secs(2);

pub fn holder(command: &str) -> Holder {
    let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    Holder {
        run: u64::from_be_bytes(kubestead_pki::random()),
        command: command.into(),
        user: user.unwrap_or_else(|| match rustix::process::getuid().as_raw() {
            0 => "root".into(),
            id => format!("user {id}"),
        }),
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        pid: std::process::id(),
        since: Timestamp::now(),
    }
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

/// What the run shares with the tasks that renew its votes.
struct Shared {
    holder: Holder,
    links: Arc<Links>,
    votes: watch::Sender<Votes>,
    /// Asks every task to renew at once.
    hurry: watch::Sender<()>,
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut Votes)) {
        self.votes.send_modify(|votes| {
            votes.tick(now());
            change(votes);
            votes.tick(now());
        });
    }

    fn show(&self, node: &Name) {
        if let Some(term) = self.votes.borrow().term(node) {
            self.links.set_ticket(node, Ticket { holder: self.holder.clone(), term });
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
            let answer = self.links.vote(&node, &self.holder).await;
            pause = if answer.is_ok() { RENEWAL } else { TICK };
            match answer {
                Ok(term) => self.change(|votes| votes.renewed(&node, term, asked, now())),
                Err(error) if error.is::<LeaseHeld>() => self.change(|votes| votes.taken(&node)),
                Err(error) => tracing::debug!("{node} did not renew the lease: {error:#}"),
            }
            self.show(&node);
        }
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            sleep(TICK).await;
            self.change(|_| {});
        }
    }
}

/// A run's hold on the lease. Dropping it releases the lease.
pub struct Lease {
    shared: Arc<Shared>,
    clock: AbortHandle,
    renewals: Mutex<BTreeMap<Name, AbortHandle>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.clock.abort();
        self.renewals.locked().values().for_each(AbortHandle::abort);
        self.shared.links.end_lease();
    }
}

impl Lease {
    /// Makes a lease that has no votes until `extend` is called.
    pub fn new(holder: Holder, links: Arc<Links>) -> Self {
        let votes = watch::Sender::new(Votes::new(now()));
        let shared = Arc::new(Shared { holder, links, votes, hurry: watch::Sender::new(()) });
        let clock = tokio::spawn(shared.clone().keep_time()).abort_handle();
        Self { shared, clock, renewals: Mutex::default() }
    }

    pub fn holder(&self) -> &Holder {
        &self.shared.holder
    }

    /// Asks one agent for its vote. If another holder is about to release the vote, waits for that.
    async fn ask(&self, node: &Name) -> Result<(Term, Duration)> {
        let started = Instant::now();
        loop {
            let asked = now();
            let error = match self.shared.links.vote(node, self.holder()).await {
                Ok(term) => return Ok((term, asked)),
                Err(error) => error,
            };
            let Some(LeaseHeld(other)) = error.downcast_ref() else { return Err(error) };
            // An agent holds the lease only for a moment, and a rival without a majority gives up.
            let ends_soon = other.command == Holder::AGENT || self.shared.votes.borrow().is_majority();
            if started.elapsed() >= if ends_soon { LEASE_EXPIRY + HANDOVER } else { HANDOVER } {
                return Err(error);
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Asks each control-plane agent that has not granted its vote yet, and returns whether any did now. Every run asks
    /// in the same order, so the first agent decides between two competing runs.
    pub async fn extend(&self, cluster: &Cluster, observed: &Observed) -> Result<bool> {
        let exists = |name: &Name| {
            observed.machines.get(name).is_some_and(|machine| !matches!(machine.state, MachineState::Blank))
        };
        // A node that has not joined etcd yet, or has left it, has no vote. It could only block the run that fixes
        // that.
        let is_member =
            |name: &Name| observed.etcd.is_err() || observed.etcd_member(name).is_some_and(|member| !member.learner);
        let voters: BTreeSet<Name> =
            observed.control_plane_nodes(cluster).into_iter().filter(exists).filter(is_member).collect();
        self.gather(voters, |node| observed.report(node).is_some()).await
    }

    async fn gather(&self, voters: BTreeSet<Name>, answers: impl Fn(&Name) -> bool) -> Result<bool> {
        self.set_voters(voters.len(), |node| voters.contains(node));
        let mut grew = false;
        for node in voters {
            if self.shared.votes.borrow().has(&node) || !answers(&node) {
                continue;
            }
            match self.ask(&node).await {
                Ok((term, asked)) => {
                    self.shared.change(|votes| votes.add(node.clone(), term, asked));
                    self.shared.show(&node);
                    let renewal = self.shared.clone().renew(node.clone(), self.shared.hurry.subscribe());
                    self.renewals.locked().entry(node).or_insert_with(|| tokio::spawn(renewal).abort_handle());
                    grew = true;
                }
                Err(error) if error.is::<LeaseHeld>() && !self.shared.votes.borrow().is_majority() => {
                    return Err(error);
                }
                Err(error) => tracing::debug!("{node} did not grant the lease: {error:#}"),
            }
        }
        Ok(grew)
    }

    /// Gives up the vote of a node that is about to reboot or be removed. The next `extend` asks it again.
    pub fn excuse(&self, node: &Name) {
        let votes = self.shared.votes.borrow().clone();
        self.set_voters(votes.voters - usize::from(votes.has(node)), |other| other != node);
    }

    fn set_voters(&self, count: usize, stays: impl Fn(&Name) -> bool) {
        self.shared.change(|votes| {
            votes.voters = count;
            votes.retain(&stays);
        });
        // The renewal tasks of dropped voters stay, idle. Aborting one in the middle of a call would cut a connection
        // that a step relies on.
        for node in self.renewals.locked().keys().filter(|node| !stays(node)) {
            self.shared.links.drop_ticket(node);
        }
    }

    pub fn require_majority(&self) -> Result<()> {
        let votes = self.shared.votes.borrow();
        let (granted, voters) = (votes.count(), votes.voters);
        ensure!(
            voters == 0 || votes.is_majority(),
            Diagnostic::new(
                format!("only {granted} of {voters} control-plane agents answer, and a change needs a majority"),
                "bring the others back; `kubestead status` says what is wrong"
            )
        );
        Ok(())
    }

    /// Returns once the agents have said that no other run has had the lease since this one took it.
    pub async fn confirm(&self) -> Result<()> {
        let since = now();
        self.shared.hurry.send_replace(());
        let mut votes = self.shared.votes.subscribe();
        self.guard(async { Ok(votes.wait_for(|votes| votes.is_confirmed_since(since)).await.map(drop)?) }).await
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

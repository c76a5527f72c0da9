//! This agent's vote for the lease, which admits one writer. The vote is held in memory, and ends with the run's
//! connections.

use std::sync::{Arc, Mutex, Weak};

use kubestead_protocol::{ActiveRun, Holder, LEASE_EXPIRY, Progress, Term};
use kubestead_spec::{Locked, layout};
use kubestead_sys::files;
use tokio::time::Instant;

use crate::Root;

/// A handle on the vote. Each connection of the run that has the vote keeps one.
#[derive(Clone)]
pub(crate) struct Grip {
    pub term: Term,
    _connection: Arc<()>,
}

/// The last run that has had the vote.
struct Grant {
    holder: Holder,
    term: Term,
    renewed: Instant,
    progress: Progress,
    connections: Weak<()>,
    /// Counts the run's writes that are still being carried out.
    writes: Weak<()>,
}

impl Grant {
    /// Returns who has the vote now. A run that has died keeps it until its last write is done. During that time, the
    /// next run is told that it is waiting for the agent.
    fn current(&self) -> Option<Holder> {
        if self.renewed.elapsed() >= LEASE_EXPIRY {
            None
        } else if self.connections.strong_count() > 0 {
            Some(self.holder.clone())
        } else if self.writes.strong_count() > 0 {
            Some(Holder { command: Holder::AGENT.into(), ..self.holder.clone() })
        } else {
            None
        }
    }
}

/// Returns a new strong reference to the counter, and starts a new counter if no reference is left.
fn join(count: &mut Weak<()>) -> Arc<()> {
    let member = count.upgrade().unwrap_or_default();
    *count = Arc::downgrade(&member);
    member
}

/// Returns the term in which a run gets the vote. The term is saved in a file, because many runs restart the agent.
fn next_term(root: &Root, last: Option<&Grant>, run: u64) -> Term {
    let path = root.at(layout::RUN).join("lease");
    let noted = || serde_json::from_slice(&std::fs::read(&path).ok()?).ok();
    let term = match last.map(|grant| (grant.term.0, grant.holder.run)).or_else(noted) {
        Some((term, last_run)) if last_run == run => return Term(term),
        Some((term, _)) => term + 1,
        None => 1,
    };
    // If the file cannot be written, the only cost is that a run plans again after this agent restarts.
    if let Err(error) = files::write(&path, serde_json::json!([term, run]).to_string(), files::PRIVATE) {
        tracing::warn!("cannot note the lease's term: {error:#}");
    }
    Term(term)
}

#[derive(Default)]
pub(crate) struct Vote(Mutex<Option<Grant>>);

impl Vote {
    /// Takes or renews the vote. If another run has the vote, the error names that run.
    pub fn take(&self, root: &Root, holder: Holder) -> Result<Grip, Holder> {
        let mut last = self.0.locked();
        if let Some(other) = last.as_ref().and_then(Grant::current).filter(|other| other.run != holder.run) {
            return Err(other);
        }
        let term = next_term(root, last.as_ref(), holder.run);
        let renewed = Instant::now();
        let grant = match last.take().filter(|grant| grant.term == term) {
            Some(same) => Grant { renewed, ..same },
            None => Grant {
                holder,
                term,
                renewed,
                progress: Progress::default(),
                connections: Weak::new(),
                writes: Weak::new(),
            },
        };
        Ok(Grip { term, _connection: join(&mut last.insert(grant).connections) })
    }

    /// Keeps the progress that a run has sent with its request for the vote. A body that holds none changes nothing.
    pub fn note_progress(&self, grip: &Grip, body: &[u8]) {
        if let Ok(progress) = serde_json::from_slice(body)
            && let Some(grant) = self.0.locked().as_mut().filter(|grant| grant.term == grip.term)
        {
            grant.progress = progress;
        }
    }

    /// Returns the run that has the vote now. An agent that holds the lease for a moment is no run.
    pub fn active_run(&self) -> Option<ActiveRun> {
        let last = self.0.locked();
        let grant = last.as_ref()?;
        let holder = grant.current().filter(|holder| holder.command != Holder::AGENT)?;
        Some(ActiveRun { holder, progress: grant.progress.clone() })
    }

    /// Returns the run that blocks a connection's write, if any. A grip from an earlier term never becomes valid again,
    /// even once the run that came after it has ended.
    pub fn rival(&self, grip: Option<&Grip>) -> Option<Holder> {
        let last = self.0.locked();
        let grant = last.as_ref()?;
        match grip {
            Some(grip) if grip.term == grant.term => None,
            Some(_) => Some(grant.holder.clone()),
            None => grant.current(),
        }
    }

    /// Keeps other runs out until the returned guard is dropped, even if the connection that sent the write ends.
    pub fn begin_write(&self, grip: &Grip) -> Option<Arc<()>> {
        let mut last = self.0.locked();
        last.as_mut().filter(|grant| grant.term == grip.term).map(|grant| join(&mut grant.writes))
    }
}

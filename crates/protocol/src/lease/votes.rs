//! Decides whether a run's votes still amount to the lease. It does no I/O: callers pass in the time since boot.

use std::collections::BTreeMap;
use std::time::Duration;

use kubestead_spec::Name;

use super::errors::Lapsed;
use crate::fence::{LEASE_EXPIRY, Term};

/// How long a confirmed vote counts. A run gives up the lease a little before the agents would grant it to another.
const VALIDITY: Duration = LEASE_EXPIRY.saturating_sub(Duration::from_secs(10));

#[derive(Debug, Clone)]
struct Vote {
    term: Term,
    /// When the last request that the agent granted was sent.
    confirmed: Duration,
    state: State,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Ours,
    /// Another run has the vote.
    Taken,
    /// The vote came back at this time, after another run may have had it. It counts again once enough of the other
    /// votes are known to have been ours until then, which proves that the other run had no majority.
    Regained(Duration),
}

#[derive(Debug, Clone)]
pub(super) struct Votes {
    /// How many control-plane machines have an agent, or may have.
    pub voters: usize,
    votes: BTreeMap<Name, Vote>,
    /// When this process was last seen to run.
    awake: Duration,
    /// Why the lease has lapsed. Once this is set, it is never cleared.
    lapsed: Option<Lapsed>,
}

impl Votes {
    pub fn new(now: Duration) -> Self {
        Self { voters: 0, votes: BTreeMap::new(), awake: now, lapsed: None }
    }

    pub fn has(&self, node: &Name) -> bool {
        self.votes.contains_key(node)
    }

    pub fn count(&self) -> usize {
        self.votes.len()
    }

    pub fn is_majority(&self) -> bool {
        self.count() * 2 > self.voters
    }

    /// Returns how many votes the run must keep. A run with no majority, such as a restore, must keep all that it has.
    fn needed(&self) -> usize {
        (self.voters / 2 + 1).min(self.count())
    }

    fn ours(&self) -> impl Iterator<Item = &Vote> {
        self.votes.values().filter(|vote| vote.state == State::Ours)
    }

    /// Whether enough agents have said, at this time or later, that their votes have been ours all along.
    pub fn is_confirmed_since(&self, time: Duration) -> bool {
        self.ours().filter(|vote| vote.confirmed >= time).count() >= self.needed()
    }

    /// Why the run may no longer have the lease, if so.
    pub fn lapse(&self, now: Duration) -> Option<Lapsed> {
        if self.lapsed.is_some() {
            self.lapsed
        } else if now.saturating_sub(self.awake) >= VALIDITY {
            Some(Lapsed::Suspended)
        } else if self.ours().count() < self.needed() {
            Some(Lapsed::Superseded)
        } else if !self.is_confirmed_since(now.saturating_sub(VALIDITY)) {
            Some(Lapsed::Unanswered)
        } else {
            None
        }
    }

    /// Notes that the process is running. Any lapse is recorded first, so that no later answer can hide it.
    pub fn tick(&mut self, now: Duration) {
        self.lapsed = self.lapse(now);
        self.awake = now;
    }

    pub fn add(&mut self, node: Name, term: Term, asked: Duration) {
        self.votes.insert(node, Vote { term, confirmed: asked, state: State::Ours });
    }

    pub fn retain(&mut self, keep: impl Fn(&Name) -> bool) {
        self.votes.retain(|node, _| keep(node));
    }

    pub fn taken(&mut self, node: &Name) {
        if let Some(vote) = self.votes.get_mut(node) {
            vote.state = State::Taken;
        }
    }

    /// Records that an agent granted its vote again at `now`, in answer to a request that was sent at `asked`.
    pub fn renewed(&mut self, node: &Name, term: Term, asked: Duration, now: Duration) {
        if let Some(vote) = self.votes.get_mut(node) {
            if vote.state == State::Taken || !term.continues(vote.term) {
                vote.state = State::Regained(now);
            }
            vote.term = term;
            vote.confirmed = asked;
        }
        let before = self.clone();
        for vote in self.votes.values_mut() {
            if matches!(vote.state, State::Regained(since) if before.is_confirmed_since(since)) {
                vote.state = State::Ours;
            }
        }
    }

    pub fn granted_by(&self) -> Vec<Name> {
        self.votes.keys().filter(|node| self.term(node).is_some()).cloned().collect()
    }

    /// Returns the term of a node's vote, if the vote is known to be ours.
    pub fn term(&self, node: &Name) -> Option<Term> {
        self.votes.get(node).filter(|vote| vote.state == State::Ours).map(|vote| vote.term)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn name(text: &str) -> Name {
        text.parse().unwrap()
    }

    fn votes(voters: usize, granted: &[&str]) -> Votes {
        let mut votes = Votes::new(at(0));
        votes.voters = voters;
        granted.iter().for_each(|node| votes.add(name(node), Term(4), at(0)));
        votes
    }

    fn renew(votes: &mut Votes, nodes: &[&str], term: u64, seconds: u64) {
        for node in nodes {
            votes.tick(at(seconds));
            votes.renewed(&name(node), Term(term), at(seconds), at(seconds));
        }
    }

    #[test]
    fn a_run_that_has_slept_does_not_get_the_lease_back_by_renewing() {
        for granted in [&["a", "b", "c"][..], &[]] {
            let mut votes = votes(granted.len(), granted);
            assert_eq!(votes.lapse(at(49)), None);
            assert_eq!(votes.lapse(at(62)), Some(Lapsed::Suspended));
            renew(&mut votes, granted, 4, 62);
            votes.tick(at(63));
            assert_eq!(votes.lapse(at(63)), Some(Lapsed::Suspended));
        }
    }

    #[test]
    fn one_silent_agent_of_three_costs_nothing_and_two_cost_the_lease() {
        let mut votes = votes(3, &["a", "b", "c"]);
        (1..=30).for_each(|round| renew(&mut votes, &["a", "b"], 4, round * 10));
        assert_eq!(votes.lapse(at(300)), None);
        (31..=36).for_each(|round| renew(&mut votes, &["a"], 4, round * 10));
        assert_eq!(votes.lapse(at(360)), Some(Lapsed::Unanswered));
    }

    #[test]
    fn a_rival_with_one_vote_of_three_ends_nothing_and_the_vote_counts_again() {
        let mut votes = votes(3, &["a", "b", "c"]);
        votes.taken(&name("c"));
        renew(&mut votes, &["c"], 6, 10);
        assert_eq!((votes.lapse(at(10)), votes.term(&name("c"))), (None, None));
        renew(&mut votes, &["a", "b"], 4, 11);
        assert_eq!(votes.term(&name("c")), Some(Term(6)));
    }

    #[test]
    fn a_rival_that_has_come_and_gone_is_known_by_the_terms() {
        let mut lone = votes(1, &["a"]);
        renew(&mut lone, &["a"], 6, 10);
        assert_eq!(lone.lapse(at(10)), Some(Lapsed::Superseded));

        let mut three = votes(3, &["a", "b", "c"]);
        renew(&mut three, &["a"], 6, 10);
        renew(&mut three, &["c"], 4, 11);
        renew(&mut three, &["b"], 6, 12);
        assert_eq!(three.lapse(at(12)), Some(Lapsed::Superseded));
    }
}

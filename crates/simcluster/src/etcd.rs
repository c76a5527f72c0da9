//! A model of etcd's membership. It refuses the changes that etcd refuses.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_protocol::{EtcdCall, EtcdMember};
use kubestead_spec::roster::Founding;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::api::Store;

/// etcd counts a member as connected for a change of membership only after this long.
const SETTLED: Duration = Duration::from_secs(5);
/// The time that a learner takes to catch up.
const CATCH_UP: Duration = Duration::from_secs(2);

/// What a member's data folder says of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberData {
    /// The token with which the member's cluster was founded or restored.
    pub cluster: String,
    pub id: u64,
}

pub(crate) struct Etcd {
    pub members: Vec<EtcdMember>,
    pub store: Store,
    /// The members that run, each with the time since when it has been connected.
    connected: BTreeMap<u64, Instant>,
    last_id: u64,
}

fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

impl Etcd {
    pub fn new(founding: &Founding, store: Store) -> Self {
        let mut etcd = Self { members: Vec::new(), store, connected: BTreeMap::new(), last_id: 0 };
        for (name, address) in &founding.members {
            etcd.add(name.to_string(), *address, false);
        }
        etcd
    }

    fn add(&mut self, name: String, address: Ipv4Addr, learner: bool) {
        self.last_id += 1;
        self.members.push(EtcdMember { id: self.last_id, name, address: Some(address), learner });
    }

    pub fn member_at(&mut self, address: Ipv4Addr) -> Option<&mut EtcdMember> {
        self.members.iter_mut().find(|member| member.address == Some(address))
    }

    pub fn voters(&self) -> impl Iterator<Item = &EtcdMember> {
        self.members.iter().filter(|member| !member.learner)
    }

    /// Records which members run now.
    pub fn connect(&mut self, running: &[u64]) {
        self.connected.retain(|id, _| running.contains(id));
        for id in running {
            self.connected.entry(*id).or_insert_with(Instant::now);
        }
    }

    fn has_been_connected(&self, id: u64, time: Duration) -> bool {
        self.connected.get(&id).is_some_and(|since| since.elapsed() >= time)
    }

    fn count_voters_connected_for(&self, time: Duration) -> usize {
        self.voters().filter(|voter| self.has_been_connected(voter.id, time)).count()
    }

    pub fn has_quorum(&self) -> bool {
        self.count_voters_connected_for(Duration::ZERO) >= majority(self.voters().count())
    }

    /// Returns whether a member answers clients. A learner does not, and neither does a member that has been removed.
    pub fn serves(&self, id: u64) -> bool {
        self.has_quorum() && self.connected.contains_key(&id) && self.voters().any(|voter| voter.id == id)
    }

    /// Carries out a call that has reached the member `through`, and returns the members as they are afterwards.
    pub fn answer(&mut self, through: u64, call: &EtcdCall) -> Result<Vec<EtcdMember>> {
        ensure!(self.serves(through), "etcd does not answer");
        match *call {
            EtcdCall::List => {}
            EtcdCall::AddLearner(address) => self.add_learner(address)?,
            EtcdCall::Promote(address) => self.promote(address)?,
            EtcdCall::Remove(id) => self.remove(id)?,
        }
        Ok(self.members.clone())
    }

    fn add_learner(&mut self, address: Ipv4Addr) -> Result<()> {
        if self.member_at(address).is_some() {
            return Ok(());
        }
        ensure!(self.members.iter().all(|member| !member.learner), "etcd takes only one learner at a time");
        ensure!(self.count_voters_connected_for(SETTLED) == self.voters().count(), "a voter is not connected");
        self.add(String::new(), address, true);
        Ok(())
    }

    fn promote(&mut self, address: Ipv4Addr) -> Result<()> {
        let member = self.member_at(address).with_context(|| format!("etcd has no member at {address}"))?.clone();
        ensure!(!member.learner || self.has_been_connected(member.id, CATCH_UP), "the learner has not caught up");
        self.member_at(address).unwrap().learner = false;
        Ok(())
    }

    fn remove(&mut self, id: u64) -> Result<()> {
        if self.serves(id) {
            let others = self.voters().filter(|voter| voter.id != id);
            let settled = others.filter(|voter| self.has_been_connected(voter.id, SETTLED)).count();
            ensure!(settled >= majority(self.voters().count() - 1), "the other members would have no quorum");
        }
        self.members.retain(|member| member.id != id);
        Ok(())
    }
}

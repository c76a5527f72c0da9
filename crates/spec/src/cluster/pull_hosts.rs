//! The hosts that a cluster file lists for the provider `pull`.

use std::net::Ipv4Addr;

use super::{Cluster, Pool, Provider, Pull};
use crate::roster::Member;
use crate::{Cidr, Name};

/// This is a host's entry in a cluster file with the provider `pull`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Listed<'a> {
    pub name: &'a Name,
    pub address: Ipv4Addr,
    /// The pool is None for a control-plane node.
    pub pool: Option<&'a Name>,
}

impl Cluster {
    pub fn pull(&self) -> Option<&Pull> {
        match &self.spec.provider {
            Provider::Pull(pull) => Some(pull),
            _ => None,
        }
    }

    pub fn is_pulled(&self) -> bool {
        self.pull().is_some()
    }

    /// Returns the hosts that the provider `pull` lists, the control plane first. [`Self::nodes`] leaves the workers
    /// out, since they join by a token.
    pub fn listed(&self) -> impl Iterator<Item = Listed<'_>> {
        self.groups().filter(|_| self.is_pulled()).flat_map(|group| {
            let pool = group.pool.map(|pool| &pool.name);
            let hosts = group.hosts.unwrap_or_default().iter();
            hosts.filter_map(move |host| {
                Some(Listed { name: host.name.as_ref()?, address: host.address.parse().ok()?, pool })
            })
        })
    }

    /// Returns the range of the pods or of the Services, if it holds this address.
    pub fn range_around(&self, address: Ipv4Addr) -> Option<Cidr> {
        [self.spec.network.pod_cidr, self.spec.network.service_cidr].into_iter().find(|range| range.contains(address))
    }

    /// Returns whether any machine may join this pool by a token, even if only the listed hosts may.
    pub fn takes_tokens(&self, pool: &Pool) -> bool {
        pool.allow_join || (self.is_pulled() && pool.hosts.as_ref().is_some_and(|hosts| !hosts.is_empty()))
    }

    /// Returns whether a member that joined by a token has lost its entry, in a pool that takes only listed hosts.
    pub fn has_dropped(&self, name: &Name, member: &Member) -> bool {
        let pool = member.pool.as_ref().and_then(|pool| self.pool(pool));
        self.is_pulled()
            && pool.is_some_and(|pool| {
                !pool.allow_join && pool.hosts.iter().flatten().all(|host| host.name.as_ref() != Some(name))
            })
    }
}

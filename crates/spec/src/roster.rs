//! Who belongs to a cluster, and who founded it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cluster::{Fixed, Host, NODE_RANGE_LENGTH};
use crate::tunnel::{Stage, Tunnel};
use crate::{Cidr, Digest, Name, PublicKey};

/// The roster lists the members of a cluster. It is signed, and a higher serial replaces a lower one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Roster {
    pub serial: u64,
    pub pod_cidr: Cidr,
    pub service_cidr: Cidr,
    pub members: BTreeMap<Name, Member>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revoked: Vec<Revoked>,
    #[serde(default, skip_serializing_if = "Fixed::is_default")]
    pub fixed: Fixed,
    /// This is true if any member routes pods' packets directly, so that the others must accept such packets from their
    /// link.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub direct_routing: bool,
}

/// This records a former member. Its identity is no longer accepted, but Kubernetes cannot revoke its certificates.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revoked {
    pub name: Name,
    pub identity: PublicKey,
    /// The last of the former member's certificates expires at this time.
    pub until: Timestamp,
    pub joined: bool,
    /// This is true if the machine has been deleted or wiped, and so cannot come back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gone: bool,
    /// The bar is None where the other fields imply it. [`Self::bar`] returns it in either case.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bar: Option<Bar>,
    /// This is the address of a node that `kubestead revoke` has named. No machine may join from it while the bar
    /// lasts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Ipv4Addr>,
}

/// A bar says for how long no machine may take the name of a former member, whatever identity it presents.
///
/// A host can make itself a new identity, and Kubernetes knows a node by its name alone. So a new member of that name
/// would give the old certificates their rights back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Bar {
    /// The node was removed in the ordinary way, and its name is free.
    Lifted,
    /// The node was revoked, and has been in the cluster file ever since.
    WhileListed,
    /// The node was revoked, and its name is free once its certificates have expired.
    UntilExpiry,
}

impl Revoked {
    pub fn bar(&self) -> Bar {
        // Older releases recorded no bar. A node of the file whose machine stayed counts as revoked.
        self.bar.unwrap_or(if self.joined || self.gone { Bar::Lifted } else { Bar::WhileListed })
    }

    pub fn is_barred(&self, now: Timestamp) -> bool {
        match self.bar() {
            Bar::Lifted => false,
            Bar::WhileListed => true,
            Bar::UntilExpiry => self.until > now,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The pool is None for a control-plane node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<Name>,
    pub address: Ipv4Addr,
    pub pod_range: Cidr,
    pub identity: PublicKey,
    /// While identities are rotated, this is the one that the member will present next, or has presented before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_identity: Option<PublicKey>,
    /// This is true if the member joined its pool by a token, and so is not among the cluster file's nodes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub joined: bool,
    /// The login of a user's own host is kept, so that the host can still be reached once it has left the cluster file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<Host>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloud: Option<InCloud>,
    /// The host's packets may also come from these addresses, so the other nodes' firewalls admit them too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub other_addresses: BTreeSet<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
}

/// This holds what a cloud has assigned to a member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InCloud {
    pub provider_id: String,
    pub public: Option<Ipv4Addr>,
    /// This is the block device of the member's volume.
    pub volume: Option<String>,
    /// This is true if the volume was created for this very machine, so that no other has written to it.
    pub volume_is_own: bool,
}

impl Member {
    /// Returns the placeholder for a Node that has no pod range, because its network plugin chooses addresses by
    /// itself.
    pub fn no_range() -> Cidr {
        Cidr::around([0; 4], 32)
    }

    /// Returns a member with only the required fields set.
    pub fn new(pool: Option<Name>, address: Ipv4Addr, pod_range: Cidr, identity: PublicKey) -> Self {
        Self {
            pool,
            address,
            pod_range,
            identity,
            other_identity: None,
            joined: false,
            login: None,
            cloud: None,
            other_addresses: BTreeSet::new(),
            tunnel: None,
        }
    }

    /// Returns how far the pods' traffic between this member and another is encrypted.
    pub fn stage_with(&self, other: &Self) -> Stage {
        let stage = |member: &Self| {
            member.tunnel.map_or(Stage::Off, |tunnel| tunnel.stages.between(self.address, other.address))
        };
        stage(self).min(stage(other))
    }

    pub fn range(&self) -> Option<Cidr> {
        Some(self.pod_range).filter(|range| *range != Self::no_range())
    }

    pub fn is_control_plane(&self) -> bool {
        self.pool.is_none()
    }

    pub fn is(&self, identity: &PublicKey) -> bool {
        self.identity == *identity || self.other_identity.as_ref() == Some(identity)
    }
}

/// Returns the pod ranges that are free for new nodes. Adopted nodes may have ranges of another size. Where no existing
/// node has a range, new nodes get none either.
pub fn free_ranges(pods: Cidr, taken: BTreeSet<Cidr>) -> impl Iterator<Item = Cidr> {
    let has_none = !taken.is_empty() && taken.iter().all(|range| *range == Member::no_range());
    let odd: Vec<Cidr> = taken.iter().copied().filter(|range| range.length() != NODE_RANGE_LENGTH).collect();
    let is_free = move |range: &Cidr| !taken.contains(range) && !odd.iter().any(|other| other.overlaps(*range));
    pods.subnets(NODE_RANGE_LENGTH).filter(is_free).map(move |range| if has_none { Member::no_range() } else { range })
}

impl Roster {
    /// Returns a roster with only the required fields set.
    pub fn new(serial: u64, pod_cidr: Cidr, service_cidr: Cidr, members: BTreeMap<Name, Member>) -> Self {
        let fixed = Fixed::default();
        Self { serial, pod_cidr, service_cidr, members, revoked: Vec::new(), fixed, direct_routing: false }
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&serde_json::to_vec(self).expect("a roster has text keys"))
    }

    pub fn control_plane(&self) -> impl Iterator<Item = (&Name, &Member)> {
        self.members.iter().filter(|(_, member)| member.is_control_plane())
    }

    /// Returns every address that a member's packets may come from.
    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.members.values().flat_map(|member| member.other_addresses.iter().copied().chain([member.address]))
    }

    pub fn joined(&self) -> impl Iterator<Item = (&Name, &Member)> {
        self.members.iter().filter(|(_, member)| member.joined)
    }

    pub fn free_range(&self) -> Option<Cidr> {
        free_ranges(self.pod_cidr, self.members.values().map(|member| member.pod_range).collect()).next()
    }

    /// Removes a member and records it as revoked. It may just have been given a certificate that lasts for `lifetime`.
    pub fn revoke(&mut self, name: &Name, now: Timestamp, lifetime: Duration) {
        // A machine from the cluster file stays in this list, or the next `apply` would admit it again.
        self.revoked.retain(|former| former.until > now || former.is_barred(now) || !(former.joined || former.gone));
        if let Some(Member { identity, joined, .. }) = self.members.remove(name) {
            let until = Timestamp::from_second(now.as_second().saturating_add_unsigned(lifetime.as_secs()));
            self.revoked.push(Revoked {
                name: name.clone(),
                identity,
                until: until.unwrap_or(Timestamp::MAX),
                joined,
                gone: false,
                bar: (!joined).then_some(Bar::Lifted),
                address: None,
            });
        }
    }

    pub fn revocation(&self, identity: &PublicKey) -> Option<&Revoked> {
        self.revoked.iter().find(|former| former.identity == *identity)
    }

    /// Returns the names that were revoked, and that no member has now.
    pub fn banned(&self) -> BTreeSet<&Name> {
        self.revoked.iter().map(|former| &former.name).filter(|name| !self.members.contains_key(name)).collect()
    }

    /// Returns the last former member of this name, if no machine may take its place now.
    pub fn barred(&self, name: &Name, now: Timestamp) -> Option<&Revoked> {
        let last = self.revoked.iter().rfind(|former| former.name == *name)?;
        (last.is_barred(now) && !self.members.contains_key(name)).then_some(last)
    }

    /// Returns until when a revoked node may hold a certificate in this name, if that time is in the future.
    pub fn contested(&self, name: &Name, now: Timestamp) -> Option<Timestamp> {
        let ends = self.revoked.iter().filter(|former| former.name == *name).map(|former| former.until);
        ends.max().filter(|until| *until > now)
    }

    pub fn by_identity(&self, identity: &PublicKey) -> Option<(&Name, &Member)> {
        self.members.iter().find(|(_, member)| member.is(identity))
    }
}

/// This is the one-time request that bootstraps etcd, as every initial member records it, or a later member's request
/// to join.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Founding {
    pub token: String,
    pub members: BTreeMap<Name, Ipv4Addr>,
    /// This is true if the etcd cluster runs already. The token is then the ID that etcd has given the new member.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub existing: bool,
}

/// A control-plane host uses an introduction to claim an identity before any roster lists it. Its signature proves that
/// the host holds the secrets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    pub name: Name,
    pub identity: PublicKey,
}

//! Who belongs to a cluster, and who founded it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::{Cidr, Digest, Name, PublicKey};

/// The members of a cluster. It travels signed, and a higher serial replaces a lower one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Roster {
    pub serial: u64,
    pub pod_cidr: Cidr,
    pub service_cidr: Cidr,
    pub members: BTreeMap<Name, Member>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// None for a control-plane node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<Name>,
    pub address: Ipv4Addr,
    pub pod_range: Cidr,
    pub identity: PublicKey,
}

impl Member {
    pub fn is_control_plane(&self) -> bool {
        self.pool.is_none()
    }
}

impl Roster {
    pub fn digest(&self) -> Digest {
        Digest::of(&serde_json::to_vec(self).expect("a roster has text keys"))
    }

    pub fn control_plane(&self) -> impl Iterator<Item = (&Name, &Member)> {
        self.members.iter().filter(|(_, member)| member.is_control_plane())
    }

    pub fn by_identity(&self, identity: &PublicKey) -> Option<(&Name, &Member)> {
        self.members.iter().find(|(_, member)| member.identity == *identity)
    }
}

/// The one-time call that starts etcd, as every founding member records it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Founding {
    pub token: String,
    pub members: BTreeMap<Name, Ipv4Addr>,
}

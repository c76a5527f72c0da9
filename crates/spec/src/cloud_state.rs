//! What a cloud holds for one cluster, and what a zone holds, in words that suit every provider.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use crate::lock::Arch;
use crate::{ClusterId, Diagnostic, Name};

pub type Labels = BTreeMap<String, String>;

/// The labels or tags that Kubestead puts on what it makes.
pub mod label {
    pub const PREFIX: &str = "kubestead.dev/";
    /// On everything. Nothing without it is ever changed or deleted.
    pub const CLUSTER: &str = "kubestead.dev/cluster";
    /// On everything, so that it is found without the secrets file.
    pub const CLUSTER_NAME: &str = "kubestead.dev/cluster-name";
    /// On a server and on its volume.
    pub const NODE: &str = "kubestead.dev/node";
    /// On a server: its pool, or `cp`.
    pub const GROUP: &str = "kubestead.dev/group";
    /// On a server: its image, as the file or the default named it.
    pub const IMAGE: &str = "kubestead.dev/image";
    /// On a server that nobody has logged in to yet, and whose host key is still the one in its user data.
    pub const UNOPENED: &str = "kubestead.dev/unopened";
    /// On a server that was the user's before. It goes only by a plan that has been shown.
    pub const CLAIMED: &str = "kubestead.dev/claimed";
    /// On a volume: the ID of the server that it was made for.
    pub const MADE_FOR: &str = "kubestead.dev/made-for";
    /// With a number after it: a piece of a server's public host key, in hexadecimal.
    pub const HOST_KEY: &str = "kubestead.dev/host-key-";
}

/// The two labels that everything has.
pub fn stamp(id: ClusterId, cluster: &Name) -> Labels {
    [(label::CLUSTER.into(), id.to_string()), (label::CLUSTER_NAME.into(), cluster.to_string())].into()
}

/// Of the IDs on all that bears a cluster's name: ours if it is among them, and else the first.
pub fn owner(found: impl IntoIterator<Item = ClusterId>, ours: Option<ClusterId>) -> Option<ClusterId> {
    let found: BTreeSet<ClusterId> = found.into_iter().collect();
    ours.filter(|ours| found.contains(ours)).or(found.first().copied())
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct CloudState {
    /// See [`owner`]. All below has this ID.
    pub owner: Option<ClusterId>,
    /// By their nodes' names.
    pub servers: BTreeMap<Name, Server>,
    /// The servers that the file claims and that are not ours yet, likewise.
    pub claimable: BTreeMap<Name, Server>,
    pub volumes: BTreeMap<Name, Volume>,
    pub network_id: Option<String>,
    /// What it takes to make the network, the firewall and the like match the file.
    pub shared_edits: Vec<Edit>,
    pub balancer: Option<Balancer>,
    /// The same for the balancer, making and deleting it included.
    pub balancer_edits: Vec<Edit>,
    /// The public keys that `sshKeys` gives or names.
    pub operator_keys: Vec<String>,
    pub catalogue: Catalogue,
    /// Why the file cannot be applied, each with the dotted path of the field at fault.
    pub obstacles: Vec<(String, Diagnostic)>,
    /// What is protected from deletion in the cloud itself, or is in use by something that is not ours.
    pub undeletable: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Server {
    pub id: String,
    /// What the cloud calls it.
    pub name: String,
    /// What Kubernetes' cloud controllers call it.
    pub provider_id: String,
    pub kind: String,
    pub arch: Arch,
    /// In GB, where that limits the types which it can take.
    pub disk: Option<u32>,
    /// False only once it is off. One that is starting or stopping counts as running.
    pub running: bool,
    pub public: Option<Ipv4Addr>,
    /// Whether that address outlasts a stop.
    pub keeps_address: bool,
    /// In the cluster's network.
    pub private: Option<Ipv4Addr>,
    pub protected: bool,
    /// Those of others too.
    pub labels: Labels,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Volume {
    pub id: String,
    /// In GB.
    pub size: u32,
    /// The ID of the server that it is attached to.
    pub server: Option<String>,
    /// The ID of the one that it was made for.
    pub made_for: Option<String>,
    /// Its path on that server.
    pub device: String,
    pub protected: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Balancer {
    pub id: String,
    /// An IPv4 address, or a DNS name. None while the cloud has not given it one.
    pub address: Option<String>,
    /// For a name: the zone that an alias in Route 53 needs.
    pub alias_zone: Option<String>,
}

/// One difference from the file, for people to read. With no old value the thing is made, and with no new one it goes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Edit {
    pub what: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl Edit {
    pub fn new(what: impl Into<String>, old: Option<String>, new: Option<String>) -> Self {
        Self { what: what.into(), old, new }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Catalogue {
    pub default_type: String,
    pub default_image: String,
    /// The machine types of the cluster's place: at least those that the file, the default and the servers name.
    pub types: BTreeMap<String, Offer>,
    /// None where the cloud tells no prices.
    pub prices: Option<Prices>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Offer {
    pub arch: Arch,
    /// In GB, where a type has a disk of its own.
    pub disk: Option<u32>,
    /// False for one that is sold out or retired.
    pub available: bool,
    /// With its public address.
    pub monthly: Option<f64>,
}

/// For a month, before tax.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prices {
    pub currency: String,
    pub volume_per_gb: f64,
    /// Now, and as the file has it.
    pub balancer: (f64, f64),
}

/// One value at one name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    /// In lower case and relative to the zone, with `@` for the zone itself.
    pub name: String,
    pub value: RecordValue,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordValue {
    A(Ipv4Addr),
    /// A name with no last dot.
    Cname(String),
    /// Route 53's A record that follows a balancer: its name with no last dot, and its zone.
    Alias(String, String),
    /// The text of all its strings together, with no quotes or escapes.
    Txt(String),
    /// A type that Kubestead never writes, or a record with a routing policy. It matters since a CNAME tolerates no other.
    Other(String),
}

//! The resources of one cluster in a cloud, and the records of a DNS zone, in types that suit every provider.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use crate::lock::Arch;
use crate::{ClusterId, Diagnostic, Name};

pub type Labels = BTreeMap<String, String>;

/// Kubestead puts these labels or tags on the resources that it creates.
pub mod label {
    pub const PREFIX: &str = "kubestead.dev/";
    /// Every resource has this label, with the cluster's ID. A resource without it is never changed or deleted.
    pub const CLUSTER: &str = "kubestead.dev/cluster";
    /// Every resource has this label, so that it can be found without the secrets file.
    pub const CLUSTER_NAME: &str = "kubestead.dev/cluster-name";
    /// This label holds the node's name, on a server and on its volume.
    pub const NODE: &str = "kubestead.dev/node";
    /// This label holds a server's pool, or `cp` for the control plane.
    pub const GROUP: &str = "kubestead.dev/group";
    /// This label holds a server's image, as the cluster file or the default named it.
    pub const IMAGE: &str = "kubestead.dev/image";
    /// This label marks a server that nobody has logged in to yet, and whose host key is still the one in its user
    /// data.
    pub const UNOPENED: &str = "kubestead.dev/unopened";
    /// This label marks a server that was the user's before. Such a server is deleted only by a plan that has been
    /// shown.
    pub const CLAIMED: &str = "kubestead.dev/claimed";
    /// This label holds the ID of the server that a volume was created for.
    pub const MADE_FOR: &str = "kubestead.dev/made-for";
    /// A label with this prefix and a number holds a piece of a server's public host key, in hexadecimal.
    pub const HOST_KEY: &str = "kubestead.dev/host-key-";
}

/// Returns the two labels that every resource has.
pub fn stamp(id: ClusterId, cluster: &Name) -> Labels {
    [(label::CLUSTER.into(), id.to_string()), (label::CLUSTER_NAME.into(), cluster.to_string())].into()
}

/// Chooses among the cluster IDs on the resources that bear a cluster's name. Returns `ours` if it is among them, and
/// otherwise the lowest.
pub fn owner(found: impl IntoIterator<Item = ClusterId>, ours: Option<ClusterId>) -> Option<ClusterId> {
    let found: BTreeSet<ClusterId> = found.into_iter().collect();
    ours.filter(|ours| found.contains(ours)).or(found.first().copied())
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct CloudState {
    /// All the resources below have this cluster ID, which [`owner`] chooses.
    pub owner: Option<ClusterId>,
    /// The servers are keyed by their nodes' names.
    pub servers: BTreeMap<Name, Server>,
    /// The cluster file claims these servers, but the cluster does not own them yet. They are keyed by node name too.
    pub claimable: BTreeMap<Name, Server>,
    pub volumes: BTreeMap<Name, Volume>,
    pub network_id: Option<String>,
    /// These edits would make the network, the firewall and other shared resources match the cluster file.
    pub shared_edits: Vec<Edit>,
    pub balancer: Option<Balancer>,
    /// These edits would make the load balancer match the cluster file. They include creating and deleting it.
    pub balancer_edits: Vec<Edit>,
    /// These are the public keys that `sshKeys` gives or names.
    pub operator_keys: Vec<String>,
    pub catalogue: Catalogue,
    /// Each entry is a reason why the cluster file cannot be applied, with the dotted path of the field at fault.
    pub obstacles: Vec<(String, Diagnostic)>,
    /// These resources are protected from deletion in the cloud itself, or are in use by something outside the cluster.
    pub undeletable: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Server {
    pub id: String,
    /// This is the server's name in the cloud.
    pub name: String,
    /// Kubernetes' cloud controller managers know the server by this ID.
    pub provider_id: String,
    pub kind: String,
    pub arch: Arch,
    /// The disk's size in GB is given where it limits the machine types that the server can change to.
    pub disk: Option<u32>,
    /// This is false only once the server is off. A server that is starting or stopping counts as running.
    pub running: bool,
    pub public: Option<Ipv4Addr>,
    /// This is true if the server keeps its public address when it is stopped.
    pub keeps_address: bool,
    /// This is the server's address in the cluster's private network.
    pub private: Option<Ipv4Addr>,
    pub protected: bool,
    /// The labels include those that Kubestead did not set.
    pub labels: Labels,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Volume {
    pub id: String,
    /// The size is in GB.
    pub size: u32,
    /// The volume is attached to the server with this ID.
    pub server: Option<String>,
    /// The volume was created for the server with this ID.
    pub made_for: Option<String>,
    /// This is the path of the volume's block device on its server.
    pub device: String,
    pub protected: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Balancer {
    pub id: String,
    /// The address is an IPv4 address or a DNS name. It is None until the cloud has assigned one.
    pub address: Option<String>,
    /// Where the address is a DNS name, an alias record in Route 53 needs this zone.
    pub alias_zone: Option<String>,
}

/// An edit describes one difference from the cluster file, for people to read. With no old value the thing is created,
/// and with no new value it is deleted.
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
    /// These machine types belong to the cluster's location. They include at least those that the cluster file, the
    /// default and the servers name.
    pub types: BTreeMap<String, Offer>,
    /// The prices are None where the cloud does not report any.
    pub prices: Option<Prices>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Offer {
    pub arch: Arch,
    /// The disk's size in GB is given where the machine type has a disk of its own.
    pub disk: Option<u32>,
    /// This is false for a machine type that is sold out or retired.
    pub available: bool,
    /// The monthly price includes the machine's public address.
    pub monthly: Option<f64>,
}

/// All prices are for one month, before tax.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prices {
    pub currency: String,
    pub volume_per_gb: f64,
    /// The pair holds the load balancer's current price, and its price once it matches the cluster file.
    pub balancer: (f64, f64),
}

/// A DNS record is one value at one name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    /// The name is in lower case and relative to the zone, with `@` for the zone itself.
    pub name: String,
    pub value: RecordValue,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordValue {
    A(Ipv4Addr),
    /// A CNAME record holds a name with no trailing dot.
    Cname(String),
    /// An alias is Route 53's A record that follows a load balancer. It holds the balancer's name, with no trailing
    /// dot, and the balancer's zone.
    Alias(String, String),
    /// A TXT record holds all its strings joined together, with no quotes or escapes.
    Txt(String),
    /// The record has a type that Kubestead never writes, or has a routing policy. It matters because a CNAME cannot
    /// share its name with another record.
    Other(String),
}

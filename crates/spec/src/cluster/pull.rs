//! The provider `pull`: hosts that each have the file, and find each other.

use std::net::Ipv4Addr;

use super::validate::Faults;
use super::{Cluster, Host, Pool, Provider, is_default};
use crate::roster::Member;
use crate::{Cidr, Name};

blocks! {
    #[serde(default)]
    pub struct Pull {
        /// Whether blank control-plane hosts may found a cluster. Unless you write it, they may only with secrets that
/// are less than a week old.
        pub may_found: bool,
        /// Raising it ends every pool token that was made before.
        #[serde(skip_serializing_if = "is_default")]
        pub token_serial: u32,
        /// Nodes that have left this file, and whose hosts are gone for good.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub forget: Vec<Name>,
        /// What has left this file and may go with its data, as in `Node/web-a` or `Addon/db`.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub delete: Vec<String>,
    }
}

impl Default for Pull {
    fn default() -> Self {
        Self { may_found: true, token_serial: 0, forget: Vec::new(), delete: Vec::new() }
    }
}

/// A host's entry, with the provider `pull`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Listed<'a> {
    pub name: &'a Name,
    pub address: Ipv4Addr,
    /// None for a control-plane node.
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

    /// The control plane first. The workers are not among `nodes`, since they join by a token.
    pub fn listed(&self) -> impl Iterator<Item = Listed<'_>> {
        self.groups().filter(|_| self.is_pulled()).flat_map(|group| {
            let pool = group.pool.map(|pool| &pool.name);
            let hosts = group.hosts.unwrap_or_default().iter();
            hosts.filter_map(move |host| {
                Some(Listed { name: host.name.as_ref()?, address: host.address.parse().ok()?, pool })
            })
        })
    }

    /// The range of the pods or of the Services, if it holds this address.
    pub fn range_around(&self, address: Ipv4Addr) -> Option<Cidr> {
        [self.spec.network.pod_cidr, self.spec.network.service_cidr].into_iter().find(|range| range.contains(address))
    }

    /// Whether a token lets any machine into this pool, if only a listed one.
    pub fn takes_tokens(&self, pool: &Pool) -> bool {
        pool.allow_join || (self.is_pulled() && pool.hosts.as_ref().is_some_and(|hosts| !hosts.is_empty()))
    }

    /// Whether a member that joined by a token has lost its entry, in a pool that takes only listed hosts.
    pub fn has_dropped(&self, name: &Name, member: &Member) -> bool {
        let pool = member.pool.as_ref().and_then(|pool| self.pool(pool));
        self.is_pulled()
            && pool.is_some_and(|pool| {
                !pool.allow_join && pool.hosts.iter().flatten().all(|host| host.name.as_ref() != Some(name))
            })
    }
}

fn entry(path: &str, host: &Host, faults: &mut Faults) {
    if host.name.is_none() {
        faults.add(path, "this host has no name, and no lock could record one", "add `name:`");
    }
    let is_usable = |address: Ipv4Addr| !address.is_loopback() && !address.is_unspecified() && !address.is_multicast();
    if !host.address.parse().is_ok_and(is_usable) {
        let cause = format!("{:?} is not an IPv4 address that other hosts can reach", host.address);
        faults.add(format!("{path}.address"), cause, "write the host's own; it finds its entry by that");
    }
    let logins = [
        ("user", host.user.is_some()),
        ("port", host.port.is_some()),
        ("privateAddress", host.private_address.is_some()),
    ];
    for (field, _) in logins.into_iter().filter(|(_, given)| *given) {
        faults.add(format!("{path}.{field}"), format!("`{field}` is for the provider `ssh`"), "remove it");
    }
}

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let Some(pull) = cluster.pull() else { return };
    if cluster.spec.operator.enabled {
        faults.add(
            "spec.operator.enabled",
            "the resource and the hosts' files would undo each other",
            "remove it, or use another provider",
        );
    }
    let mut addresses = std::collections::BTreeSet::new();
    for group in cluster.groups() {
        if group.hosts.is_none() && group.size() != usize::from(group.pool.is_none()) {
            let cure = "list yours, as in `hosts: [{name: a, address: 192.0.2.7}]`; a pool with allowJoin may have `hosts: []`";
            faults.add(group.size_path(), "the provider `pull` makes no machines", cure);
        }
        for (index, host) in group.hosts.unwrap_or_default().iter().enumerate() {
            let path = format!("{}.hosts.{index}", group.path);
            entry(&path, host, faults);
            if let Some(range) = host.address.parse().ok().and_then(|address| cluster.range_around(address)) {
                faults.add(
                    format!("{path}.address"),
                    format!("{} is inside {range}, which is for pods or Services", host.address),
                    "choose other ranges in `network`",
                );
            }
            if !addresses.insert(&host.address) {
                faults.add(
                    format!("{path}.address"),
                    format!("{} is listed twice", host.address),
                    "a host can be one node only",
                );
            }
        }
    }
    // An entry that stayed would agree beforehand to the next mistake.
    let nodes = cluster.listed().map(|host| format!("Node/{}", host.name));
    let addons = cluster.spec.addons.iter().filter_map(|addon| Some(format!("Addon/{}", addon.name()?)));
    for title in nodes.chain(addons).filter(|title| pull.delete.iter().any(|given| given.eq_ignore_ascii_case(title))) {
        faults.add(
            "spec.provider.pull.delete",
            format!("{title} is still in the file"),
            "take it out of one of the two",
        );
    }
    if let Some(host) = cluster.listed().find(|host| pull.forget.contains(host.name)) {
        let cure = "take its entry out too; or, if a new host has taken its place, do not forget it";
        faults.add("spec.provider.pull.forget", format!("{} is still listed", host.name), cure);
    }
}

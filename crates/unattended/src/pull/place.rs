//! Finding this host among the hosts that the cluster file lists.

use std::net::Ipv4Addr;

use anyhow::{Result, bail};
use kubestead_node::pull::own_address;
use kubestead_spec::cluster::{Cluster, Listed};
use kubestead_spec::{Diagnostic, Endpoint};

/// Returns the source address that this host would use to reach `to`. No packet is sent.
pub(super) fn address_towards(to: Ipv4Addr) -> Option<Ipv4Addr> {
    own_address(&[Endpoint { host: to.to_string(), port: None }]).ok()
}

/// Returns whether an address is this host's own. It checks the route, since some hosts can bind to any address.
pub(super) fn is_own(address: Ipv4Addr) -> bool {
    address_towards(address) == Some(address)
}

pub(super) fn entry(cluster: &Cluster) -> Result<Option<Listed<'_>>> {
    match cluster.listed().filter(|host| is_own(host.address)).collect::<Vec<_>>()[..] {
        [one, other, ..] => {
            bail!(Diagnostic::new(
                format!("this host has the addresses of both {} and {}", one.name, other.name),
                "list it once"
            ))
        }
        [one] => Ok(Some(one)),
        [] => Ok(None),
    }
}

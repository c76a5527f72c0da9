//! Checks that the nodes are described in the way that the provider needs, and the logins of `ssh`.

use std::collections::BTreeSet;

use super::faults::Faults;
use crate::cluster::{Cluster, Provider, Ssh};

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let provider = &cluster.spec.provider;
    for group in cluster.groups() {
        let path = group.size_path();
        match (provider, group.hosts) {
            (Provider::Ssh(_), Some(_)) | (Provider::Pull(_), _) => {}
            (Provider::Ssh(_), None) => {
                let cure = if group.pool.is_some_and(|pool| pool.allow_join) {
                    "list yours, or write `hosts: []` for a pool that machines only join"
                } else {
                    "list yours, as in `hosts: [{address: 192.0.2.7}]`"
                };
                faults.add(path, "the provider `ssh` makes no machines", cure);
            }
            (_, Some(_)) => faults.add(path, "`hosts` is for the provider `ssh`", "use that provider, or `count`"),
            (Provider::Host(_), None) if group.size() != usize::from(group.pool.is_none()) => {
                faults.add(
                    path,
                    "the provider `host` has this one machine only",
                    "for more nodes, use the provider `ssh`",
                );
            }
            _ => {}
        }
    }
    if let Provider::Ssh(ssh) = provider {
        login("spec.provider.ssh", ssh.user.as_deref(), ssh.port, faults);
        hosts(cluster, ssh, faults);
    }
    if cluster.spec.network.node_cidr.is_some() && matches!(provider, Provider::Local(_)) {
        faults.add("spec.network.nodeCIDR", "this provider gives each machine one address", "remove it");
    }
}

/// Returns whether a word is safe to give to ssh. OpenSSH hands host names and users to a shell in `ProxyCommand`, so
/// it refuses those that a shell would expand.
fn is_plain(word: &str) -> bool {
    !word.is_empty() && !word.starts_with('-') && word.chars().all(|c| c.is_alphanumeric() || "._-:%@+=/".contains(c))
}

fn login(path: &str, user: Option<&str>, port: Option<u16>, faults: &mut Faults) {
    if let Some(user) = user.filter(|user| !is_plain(user)) {
        let cure = "leave it out here, and set `User` in your OpenSSH configuration";
        faults.add(format!("{path}.user"), format!("ssh does not take the user {user:?} on its command line"), cure);
    }
    if port == Some(0) {
        faults.add(format!("{path}.port"), "0 is not a port", "use 1 to 65535");
    }
}

fn hosts(cluster: &Cluster, ssh: &Ssh, faults: &mut Faults) {
    let mut logins = BTreeSet::new();
    let mut privates = BTreeSet::new();
    for group in cluster.groups() {
        for (index, host) in group.hosts.unwrap_or_default().iter().enumerate() {
            let path = format!("{}.hosts.{index}", group.path);
            let address = &host.address;
            login(&path, host.user.as_deref(), host.port, faults);
            let mut wrong = |cause: String, cure: &str| faults.add(format!("{path}.address"), cause, cure);
            if !is_plain(address) {
                wrong(format!("{address:?} is not a host that ssh takes"), "write an address, a name or an alias");
            } else if address.contains('@') || address.matches(':').count() == 1 {
                wrong(format!("{address:?} is more than a host"), "put the rest in `user:` and `port:`");
            } else if !logins.insert((address, host.port.or(ssh.port))) {
                wrong(format!("{address} is listed twice"), "a server can be one node only");
            }
            if let Some(private) = host.private_address
                && !privates.insert(private)
            {
                let cause = format!("two hosts have the private address {private}");
                faults.add(format!("{path}.privateAddress"), cause, "give each its own");
            }
        }
    }
}

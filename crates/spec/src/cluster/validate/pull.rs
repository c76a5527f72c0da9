//! Checks the hosts and the lists of the provider `pull`.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use super::faults::Faults;
use crate::cluster::{Cluster, Host};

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
    let mut addresses = BTreeSet::new();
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
    // An entry in `delete` for something that is still in the file would approve its accidental removal in advance.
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

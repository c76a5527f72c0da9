//! Checks the machines, volumes, firewall and load balancer against the provider's limits.

use std::collections::BTreeSet;

use super::faults::Faults;
use crate::cluster::cloud::anywhere;
use crate::cluster::{Aws, CloudLimits, Cluster, Hetzner, LoadBalancer, Protocol, Provider, Routing, Volume};
use crate::layout::port;
use crate::yaml;

/// One of Hetzner's networks takes at most this many servers.
const MAX_HETZNER_NODES: usize = 100;
/// One rule of a Hetzner firewall takes at most this many ranges.
const MAX_RANGES: usize = 100;

/// Checks that a name or an ID fits into a label of either cloud, and into a URL.
fn word(path: String, text: &str, faults: &mut Faults) {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    if !(text.len() <= 63
        && text.starts_with(is_end)
        && text.ends_with(is_end)
        && text.chars().all(|c| is_end(c) || "-_.".contains(c)))
    {
        faults.add(
            path,
            format!("{text:?} is no name or ID that a cloud has"),
            "use up to 63 letters, digits, dots and hyphens",
        );
    }
}

fn volume(path: &str, volume: &Volume, cloud: &CloudLimits, faults: &mut Faults) {
    if !cloud.volume_sizes.contains(&volume.size) {
        faults.add(
            format!("{path}.size"),
            format!("this cloud has no volumes of {} GB", volume.size),
            format!("use {} to {}", cloud.volume_sizes.start(), cloud.volume_sizes.end()),
        );
    }
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let parts: Vec<&str> = volume.path.split('/').collect();
    let is_safe = match parts[..] {
        ["", "var", "lib", own, ..] => {
            !["kube", "etcd", "cni", "dpkg", "systemd", "cloud"].iter().any(|used| own.starts_with(used))
        }
        ["", "opt", own, ..] => own != "cni",
        ["", "mnt" | "srv" | "data" | "media", ..] => true,
        _ => false,
    };
    if !is_safe || !parts[1..].iter().all(|part| is_plain(part)) {
        let cure = "name a plain path in /mnt, /srv, /data or /media, or a folder of its own in /opt or /var/lib";
        faults.add(format!("{path}.path"), format!("a volume at {:?} could hide what a node needs", volume.path), cure);
    }
}

fn machines(cluster: &Cluster, faults: &mut Faults) {
    let spec = &cluster.spec;
    let control_plane = &spec.control_plane;
    for group in cluster.groups() {
        let (kind, image, own) = match group.pool {
            Some(pool) => (&pool.machine_type, &pool.image, &pool.volume),
            None => (&control_plane.machine_type, &control_plane.image, &control_plane.volume),
        };
        let path = |field: &str| format!("{}.{field}", group.path);
        for (field, _) in [("machineType", kind.is_some()), ("image", image.is_some()), ("volume", own.is_some())]
            .into_iter()
            .filter(|(_, given)| *given && !spec.provider.is_cloud())
        {
            faults.add(path(field), format!("`{field}` is for the providers `hetzner` and `aws`"), "remove it");
        }
        for (field, text) in [("machineType", kind), ("image", image)] {
            if let Some(text) = text {
                word(path(field), text, faults);
            }
        }
        match (own.as_ref().zip(spec.provider.cloud()), group.pool) {
            (Some(_), None) => faults.add(
                path("volume"),
                "etcd stays on the local disk: it waits for every write, and a network volume's delays cost it elections",
                "remove it; for more room, choose a larger machineType",
            ),
            (Some(_), Some(pool)) if pool.allow_join => {
                faults.add(path("volume"), "machines that join by a token would have no volume", "let them join another pool")
            }
            (Some((own, cloud)), _) => volume(&path("volume"), own, cloud, faults),
            (None, _) => {}
        }
    }
}

fn balancer(cluster: &Cluster, balancer: &LoadBalancer, cloud: &CloudLimits, faults: &mut Faults) {
    let CloudLimits { title, balancer: limits, .. } = cloud;
    let mut refuse =
        |field: &str, cause: &str, cure: &str| faults.add(format!("spec.loadBalancer{field}"), cause, cure);
    if !balancer.api && balancer.ports.is_empty() {
        refuse("", "this balancer would serve nothing", "remove it");
    }
    if !limits.has_firewall && balancer.api && cluster.spec.firewall.limits_api() {
        refuse(
            "",
            &format!("{title}'s balancers have no firewall, so this one would open the API past firewall.api"),
            "add `api: false`, or remove firewall.api",
        );
    }
    let mut taken = BTreeSet::new();
    if balancer.api {
        taken.insert(port::API);
    }
    for (index, port) in balancer.ports.iter().enumerate() {
        let path = format!(".ports.{index}");
        if port.listen == 0 || port.destination() == 0 {
            refuse(&path, "0 is not a port", "use 1 to 65535");
        } else if !taken.insert(port.listen) {
            refuse(
                &format!("{path}.listen"),
                &format!("the balancer listens on {} already", port.listen),
                "list each port once, and leave 6443 to `api`",
            );
        } else if !limits.carries_udp && port.protocol == Protocol::Udp {
            refuse(
                &format!("{path}.protocol"),
                &format!("{title}'s balancers carry no UDP"),
                "open it in firewall.ports, and use the nodes' addresses",
            );
        }
    }
    match &balancer.kind {
        Some(kind) if limits.has_types => word("spec.loadBalancer.type".into(), kind, faults),
        Some(_) => refuse(".type", &format!("{title} has one type of network load balancer"), "remove it"),
        None => {}
    }
}

fn network(cluster: &Cluster, is_borrowed: bool, faults: &mut Faults) {
    let network = &cluster.spec.network;
    let range = cluster.node_range();
    let path = "spec.network.nodeCIDR";
    let can_be_made = range.nth(0).is_private() && (16..=24).contains(&range.length());
    if is_borrowed && network.node_cidr.is_some() {
        faults.add(path, "a network of yours has its own range", "remove it");
    } else if !is_borrowed && !can_be_made {
        faults.add(path, format!("a cloud makes no network of {range}"), "use a private range from /16 to /24");
    } else if !is_borrowed
        && network.node_cidr.is_none()
        && (range.overlaps(network.pod_cidr) || range.overlaps(network.service_cidr))
    {
        faults.add(
            "spec.network",
            format!("the pod or service range overlaps {range}, which the machines would get"),
            "set network.nodeCIDR to another",
        );
    }
    if network.routing == Routing::Direct {
        faults.add("spec.network.routing", "a cloud's network passes no packets with pods' addresses", "remove it");
    }
}

fn hetzner(cluster: &Cluster, own: &Hetzner, faults: &mut Faults) {
    word("spec.provider.hetzner.location".into(), &own.location, faults);
    network(cluster, own.network_id.is_some(), faults);
    let total: usize = cluster.groups().map(|group| group.size()).sum();
    if total > MAX_HETZNER_NODES {
        let cause = format!("a network of Hetzner's takes {MAX_HETZNER_NODES} servers, and the file has {total}");
        return faults.add("spec.pools", cause, "use fewer and larger ones");
    }
    let nodes = cluster.nodes();
    let mut servers = BTreeSet::new();
    for (node, server) in &own.claim {
        let path = format!("spec.provider.hetzner.claim.{node}");
        if nodes.iter().all(|listed| listed.name != *node) {
            let meant = yaml::nearest(node.as_str(), nodes.iter().map(|listed| listed.name.as_str()));
            faults.add(
                path,
                format!("the file has no node {node}"),
                meant.map_or("remove it".into(), |meant| format!("remove it, or did you mean {meant}?")),
            );
        } else if !servers.insert(server) {
            faults.add(path, format!("{server} is claimed twice"), "a server can be one node only");
        }
    }
}

fn aws(cluster: &Cluster, own: &Aws, faults: &mut Faults) {
    let path = |field: &str| format!("spec.provider.aws.{field}");
    word(path("region"), &own.region, faults);
    network(cluster, !own.subnet_ids.is_empty(), faults);
    if !own.zones.is_empty() && !own.subnet_ids.is_empty() {
        faults.add(path("zones"), "your subnets have their own zones", "remove it");
    }
    for (field, list, start) in [("zones", &own.zones, own.region.as_str()), ("subnetIds", &own.subnet_ids, "subnet-")]
    {
        for (index, entry) in list.iter().enumerate() {
            if !entry.starts_with(start) || list[..index].contains(entry) {
                faults.add(
                    path(&format!("{field}.{index}")),
                    format!("{entry:?} is repeated, or does not start with {start}"),
                    "correct it",
                );
            }
        }
    }
    if own.disk_size.is_some_and(|size| !(8..=2048).contains(&size)) {
        faults.add(path("diskSize"), "no machine boots from a disk of this size", "use 8 to 2048");
    }
}

/// Checks the firewall and the load balancer outside a cloud. There the nodes' own firewall enforces `firewall.api`,
/// and touches no port that is not the cluster's.
fn own_servers(cluster: &Cluster, faults: &mut Faults) {
    let spec = &cluster.spec;
    let firewall = &cluster.spec.firewall;
    let given = [
        ("loadBalancer", spec.load_balancer.is_some()),
        ("firewall.ssh", firewall.ssh != anywhere()),
        ("firewall.ports", !firewall.ports.is_empty()),
    ];
    for (field, _) in given.into_iter().filter(|(_, given)| *given) {
        faults.add(format!("spec.{field}"), format!("`{field}` is for the providers `hetzner` and `aws`"), "remove it");
    }
    if matches!(spec.provider, Provider::Local(_)) && firewall.api != anywhere() {
        faults.add("spec.firewall.api", "only this machine can reach a local cluster's API", "remove it");
    }
    if let Some(host) = cluster.listed().find(|host| !firewall.api.iter().any(|range| range.contains(host.address))) {
        let cause = format!("{} at {} could not reach the control plane to join it", host.name, host.address);
        faults.add("spec.firewall.api", cause, "in pull mode, add a range that holds every host");
    }
}

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let spec = &cluster.spec;
    machines(cluster, faults);
    match &spec.provider {
        Provider::Hetzner(own) => hetzner(cluster, own, faults),
        Provider::Aws(own) => aws(cluster, own, faults),
        Provider::Local(_) | Provider::Host(_) | Provider::Ssh(_) | Provider::Pull(_) => {
            return own_servers(cluster, faults);
        }
    }
    if let Some(load_balancer) = &spec.load_balancer
        && let Some(cloud) = spec.provider.cloud()
    {
        balancer(cluster, load_balancer, cloud, faults);
    }
    if spec.firewall.ssh.is_empty() {
        faults.add("spec.firewall.ssh", "Kubestead reaches the machines by SSH", "list the range that you run it from");
    }
    if spec.firewall.openings().iter().any(|opening| opening.from.len() > MAX_RANGES) {
        faults.add("spec.firewall", format!("a port can be opened to {MAX_RANGES} ranges"), "join some of them");
    }
}

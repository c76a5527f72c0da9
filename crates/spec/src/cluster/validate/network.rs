//! Checks the address ranges, the network plugin and the cluster's DNS.

use std::net::Ipv4Addr;

use super::faults::Faults;
use crate::cluster::layers::Layer;
use crate::cluster::{
    Cluster, Encryption, Ipv6, NODE_RANGE_LENGTH, Network, Plugin, ProxyMode, Routing, RunAs, is_default,
};
use crate::node::Component;
use crate::types::is_dns_name;
use crate::{Cidr, Cidr6};

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let network = &cluster.spec.network;
    ranges(cluster, faults);
    if let Some(ranges) = network.ipv6 {
        ipv6(network.pod_cidr, ranges, faults);
    }
    plugin(cluster, faults);
    dns(network, faults);
    let is_tuned = |layer: &Layer<'_>| {
        layer.components.iter().any(|(component, tuning)| *component == Component::CoreDns && !is_default(*tuning))
    };
    if network.dns_is_off()
        && (!network.dns.upstreams.is_empty() || !network.dns.zones.is_empty() || cluster.layers().iter().any(is_tuned))
    {
        let cure = "remove `upstreams`, `zones` and `coredns`, and set them in your own";
        faults.add("spec.network.dns.runAs", "Kubestead runs no CoreDNS here to take your settings", cure);
    }
}

fn ranges(cluster: &Cluster, faults: &mut Faults) {
    let network = &cluster.spec.network;
    let pods = network.pod_cidr;
    let services = network.service_cidr;
    if pods.overlaps(services) {
        let field = if pods == Network::default().pod_cidr { "serviceCIDR" } else { "podCIDR" };
        let cause = format!("the pod range {pods} overlaps the service range {services}");
        faults.add(format!("spec.network.{field}"), cause, "choose ranges that share no address");
    }
    for (what, range) in [("pod", pods), ("service", services)] {
        if let Some(nodes) = network.node_cidr.filter(|nodes| nodes.overlaps(range)) {
            let cause = format!("the nodes' range {nodes} overlaps the {what} range {range}");
            faults.add(
                "spec.network.nodeCIDR",
                cause,
                format!("set network.{what}CIDR to a range that your network does not use"),
            );
        }
    }
    if !(12..=28).contains(&services.length()) {
        let cause = format!("the service range {services} is too large or too small");
        faults.add("spec.network.serviceCIDR", cause, "use a range from /12 to /28");
    }
    let reserved = [([0, 0, 0, 0], 8), ([127, 0, 0, 0], 8), ([169, 254, 0, 0], 16), ([224, 0, 0, 0], 4)];
    for (field, range) in [("podCIDR", pods), ("serviceCIDR", services)] {
        let mut reserved = reserved.iter().map(|(address, length)| Cidr::around(*address, *length));
        if let Some(reserved) = reserved.find(|reserved| reserved.overlaps(range)) {
            let cause = format!("{range} overlaps {reserved}, which cannot be routed");
            faults.add(format!("spec.network.{field}"), cause, "use a private range, such as a part of 10.0.0.0/8");
        }
    }
    let dns = network.dns_address;
    if dns.is_loopback() || dns.is_multicast() || dns.is_broadcast() {
        let cure = "use 0.0.0.0 for each node's own address, or that of your own name server";
        faults.add("spec.network.dnsAddress", format!("a pod cannot reach a name server at {dns}"), cure);
    }
}

fn ipv6(ipv4: Cidr, Ipv6 { pod_cidr, service_cidr }: Ipv6, faults: &mut Faults) {
    let pods = "spec.network.ipv6.podCIDR";
    let services = "spec.network.ipv6.serviceCIDR";
    let longest = 64 - NODE_RANGE_LENGTH.saturating_sub(ipv4.length());
    if pod_cidr.length() > longest {
        let cause = format!("{pod_cidr} lacks a /64 for each node that {ipv4} holds");
        faults.add(pods, cause, format!("use a /{longest} or larger"));
    }
    if !(108..=124).contains(&service_cidr.length()) {
        faults.add(
            services,
            format!("the service range {service_cidr} is too large or too small"),
            "use a range from /108 to /124",
        );
    }
    if pod_cidr.overlaps(service_cidr) {
        let cause = format!("the pod range {pod_cidr} overlaps the service range {service_cidr}");
        faults.add(services, cause, "choose ranges that share no address");
    }
    let routable =
        [(0x2000_u16, 3), (0xfc00, 7)].map(|(start, length)| Cidr6::around(u128::from(start) << 112, length));
    for (path, range) in [(pods, pod_cidr), (services, service_cidr)] {
        if !routable.iter().any(|outer| outer.overlaps(range) && outer.length() <= range.length()) {
            faults.add(
                path,
                format!("{range} cannot be routed"),
                "use a part of fd00::/8, or a global range of your own",
            );
        }
    }
}

fn plugin(cluster: &Cluster, faults: &mut Faults) {
    let network = &cluster.spec.network;
    let off = cluster.spec.network.kube_proxy == ProxyMode::Off;
    let mut refuse = |field: &str, cause: &str, cure: &str| faults.add(format!("spec.network.{field}"), cause, cure);
    if network.plugin != Plugin::Builtin && network.isolate_namespaces {
        refuse(
            "isolateNamespaces",
            "only the built-in network isolates namespaces",
            "remove it, or use `plugin: builtin`",
        );
    }
    if network.plugin != Plugin::Builtin && network.run_as != RunAs::Host {
        refuse("runAs", "`runAs` is for the built-in network", "remove it");
    }
    if network.plugin != Plugin::Builtin && network.encryption == Encryption::Wireguard {
        refuse(
            "encryption",
            "Kubestead encrypts only the built-in network",
            "turn on your plugin's own encryption, and write `encryption: off`",
        );
    }
    if network.plugin == Plugin::None && network.routing != Routing::Vxlan {
        refuse("routing", "your own plugin chooses how it routes", "remove it");
    }
    if network.plugin.addon().is_none() && network.helm.is_some() {
        refuse("helm", "this network has no chart", "remove it, or list your plugin's chart in `addons`");
    }
    if off && network.plugin == Plugin::Flannel {
        refuse("kubeProxy", "flannel finds the API by its Service, which needs kube-proxy", "use nftables or iptables");
    }
    if off && network.plugin == Plugin::Calico && cluster.spec.api.address.is_none() {
        refuse("kubeProxy", "without kube-proxy, Calico needs another way to the API", "set api.address");
    }
}

fn dns(network: &Network, faults: &mut Faults) {
    let zones = network.dns.zones.iter().map(|(zone, servers)| (format!("zones.{zone}"), servers));
    for (field, servers) in zones.chain([("upstreams".into(), &network.dns.upstreams)]) {
        // CoreDNS forwards to at most 15 name servers.
        if servers.len() > 15 {
            faults.add(format!("spec.network.dns.{field}"), "these are too many name servers", "keep up to 15");
        }
        for (index, server) in servers.iter().enumerate() {
            let cause = match server.host.parse::<Ipv4Addr>() {
                Err(_) => "a name server cannot be found by its name",
                Ok(address) if address.is_unspecified() || address == network.dns_service() => {
                    "CoreDNS would ask itself"
                }
                Ok(address) if address.is_loopback() && network.dns_is_deployment() => {
                    "a pod cannot reach the host's loopback"
                }
                Ok(_) => continue,
            };
            faults.add(
                format!("spec.network.dns.{field}.{index}"),
                cause,
                "write its address, as 192.0.2.53 or 192.0.2.53:5353",
            );
        }
    }
    for (zone, servers) in &network.dns.zones {
        let (cause, cure) = match zone.as_str() {
            _ if !is_dns_name(zone) => {
                (format!("{zone:?} is not a domain"), "write it in lower case with no last dot, as corp.example.com")
            }
            own if [network.domain.as_str(), "in-addr.arpa", "ip6.arpa"].contains(&own) => {
                (format!("{zone} is the cluster's own"), "name another domain, or a part of this one")
            }
            _ if servers.is_empty() => (format!("{zone} has no name server"), "list their addresses"),
            _ => continue,
        };
        faults.add(format!("spec.network.dns.zones.{zone}"), cause, cure);
    }
}

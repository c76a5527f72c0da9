//! Renders CoreDNS's Corefile and unit.

use std::net::{Ipv4Addr, SocketAddrV4};

use kubestead_spec::facts::Facts;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Component, CoreDns, Flags, Leaf, NodeSpec};

use crate::probe::api_gates;
use crate::unit::Service;
use crate::{Files, Probe, config_file};

/// Where CoreDNS runs.
#[derive(Clone, Copy)]
pub enum Place {
    Node(Ipv4Addr),
    /// CoreDNS runs in a pod with a service account, and reports its readiness on the port `ready`.
    Pod {
        ready: u16,
    },
}

fn listed(servers: &[impl ToString]) -> String {
    servers.iter().map(|server| format!(" {}", server.to_string())).collect()
}

/// Returns the text of the Corefile. `resolvers` are the host's name servers, or a file that lists them.
pub fn corefile(dns: &CoreDns, place: Place, resolvers: &[String]) -> String {
    let domain = &dns.domain;
    let metrics = port::DNS_METRICS;
    let upstreams = if dns.upstreams.is_empty() { listed(resolvers) } else { listed(&dns.upstreams) };
    // With no upstream server, queries for external names fail at once instead of timing out.
    let forward = if upstreams.is_empty() {
        "template ANY ANY {\n        rcode NXDOMAIN\n    }".into()
    } else {
        format!("forward .{upstreams}")
    };
    let (common, access) = match place {
        Place::Node(address) => (
            format!("bind {address}\n    errors\n    prometheus 127.0.0.1:{metrics}\n    loadbalance"),
            format!("kubeconfig {:?} default\n        ", dns.kubeconfig),
        ),
        Place::Pod { ready } => {
            (format!("ready :{ready}\n    errors\n    prometheus :{metrics}\n    loadbalance"), String::new())
        }
    };
    // The `template` plugin answers before `kubernetes` is asked, so the two cannot share a server block.
    let reverse = if upstreams.is_empty() { "" } else { "\n        fallthrough in-addr.arpa ip6.arpa" };
    let beyond = if upstreams.is_empty() { String::new() } else { format!("\n    {forward}") };
    // The cluster's zone has no cache, because it is in memory already. A cache would only remember that a new Service
    // was absent.
    let corefile = format!(
        "\
{domain} in-addr.arpa ip6.arpa {{
    {common}
    kubernetes {domain} in-addr.arpa ip6.arpa {{
        {access}pods insecure{reverse}
    }}{beyond}
}}
. {{
    {common}
    cache 30
    {forward}
}}
"
    );
    let zone = |(zone, servers): (&String, &Vec<SocketAddrV4>)| {
        format!("{zone} {{\n    {common}\n    cache 30\n    forward .{}\n}}\n", listed(servers))
    };
    corefile + &dns.zones.iter().map(zone).collect::<String>() + &dns.server_blocks
}

pub(crate) fn service(spec: &NodeSpec, facts: &Facts, files: &mut Files) -> Option<Service> {
    let dns = spec.components.coredns.as_ref()?;
    let address = spec.address;
    let resolvers: Vec<String> =
        facts.resolvers.iter().filter(|resolver| **resolver != address).map(ToString::to_string).collect();
    let path = config_file(files, "Corefile", corefile(dns, Place::Node(address), &resolvers));
    let flags: Flags = dns.flags.clone().into_iter().chain([("conf".into(), path.into())]).collect();
    let mut service = Service::new(Component::CoreDns, &flags);
    service.settings.extend(["CapabilityBoundingSet=CAP_NET_BIND_SERVICE", "NoNewPrivileges=yes"].map(String::from));
    service.gates = api_gates(spec, Some((Leaf::CoreDns, "/api/v1/namespaces?limit=1".into())));
    let ask = |server| Probe::Dns {
        server: (server, port::DNS).into(),
        name: format!("kubernetes.default.svc.{}", dns.domain),
    };
    service.health.push(ask(address).for_("the cluster's names"));
    // Check the Service only with kube-proxy. A replacement for kube-proxy starts only after the node is healthy.
    service.health.extend(spec.components.kube_proxy.as_ref().map(|_| ask(dns.service).for_("the kube-dns Service")));
    Some(service)
}

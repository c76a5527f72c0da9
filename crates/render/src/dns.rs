//! CoreDNS.

use kubestead_spec::facts::Facts;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Component, Flags, Leaf, NodeSpec};

use crate::probe::api_gates;
use crate::unit::Service;
use crate::{Files, Probe, config_file};

pub(crate) fn service(spec: &NodeSpec, facts: &Facts, files: &mut Files) -> Option<Service> {
    let dns = spec.components.coredns.as_ref()?;
    let (address, domain, kubeconfig) = (spec.address, &dns.domain, &dns.kubeconfig);
    let upstreams = facts.resolvers.iter().filter(|resolver| **resolver != address);
    let upstreams: String = upstreams.map(|resolver| format!(" {resolver}")).collect();
    // With no upstream, outside names fail at once, and not after a timeout.
    let forward = if upstreams.is_empty() {
        "template ANY ANY {\n        rcode NXDOMAIN\n    }".into()
    } else {
        format!("forward .{upstreams}")
    };
    let common = format!("bind {address}\n    errors\n    prometheus 127.0.0.1:{}\n    loadbalance", port::DNS_METRICS);
    // `template` answers before `kubernetes` is asked, so it has no place beside it.
    let reverse = if upstreams.is_empty() { "" } else { "\n        fallthrough in-addr.arpa ip6.arpa" };
    let beyond = if upstreams.is_empty() { String::new() } else { format!("\n    {forward}") };
    // The cluster's zone is in memory already. A cache would only remember that a new Service was absent.
    let corefile = format!(
        "\
{domain} in-addr.arpa ip6.arpa {{
    {common}
    kubernetes {domain} in-addr.arpa ip6.arpa {{
        kubeconfig {kubeconfig:?} default
        pods insecure{reverse}
    }}{beyond}
}}
. {{
    {common}
    cache 30
    {forward}
}}
"
    );
    let path = config_file(files, "Corefile", corefile + &dns.server_blocks);
    let flags: Flags = dns.flags.clone().into_iter().chain([("conf".into(), path)]).collect();
    let mut service = Service::new(Component::CoreDns, &flags);
    service.settings.extend(["CapabilityBoundingSet=CAP_NET_BIND_SERVICE", "NoNewPrivileges=yes"].map(String::from));
    service.gates = api_gates(spec, Some((Leaf::CoreDns, "/api/v1/namespaces?limit=1".into())));
    let ask =
        |server| Probe::Dns { server: (server, port::DNS).into(), name: format!("kubernetes.default.svc.{domain}") };
    service.health = vec![ask(address).for_("the cluster's names"), ask(dns.service).for_("the kube-dns Service")];
    Some(service)
}

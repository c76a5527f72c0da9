//! Decides which of a node's ports the firewall closes, and which sources may still reach each of them.

use std::collections::BTreeSet;

use kubestead_spec::Cidr;
use kubestead_spec::cluster::{Cluster, NodeDecl, Plugin, Protocol, ProxyMode, RunAs, Runtime};
use kubestead_spec::layout::port;
use kubestead_spec::node::{HostFirewall, Opening, PodLinks};

/// Returns whether the nodes limit who reaches the API. In a cloud, the cloud's firewall does.
pub(crate) fn closes_api(cluster: &Cluster) -> bool {
    !cluster.spec.provider.is_cloud() && cluster.spec.firewall.limits_api()
}

/// Returns the ports that the firewall closes. Some of them are bound only to loopback, but a setting can change that.
fn closed_ports(cluster: &Cluster, node: &NodeDecl<'_>) -> BTreeSet<u16> {
    let network = &cluster.spec.network;
    let mut ports = BTreeSet::from([port::AGENT, port::AGENT_HTTP, port::METRICS, port::KUBELET_HEALTH, port::KUBELET]);
    if cluster.spec.runtime == Runtime::Containerd {
        ports.insert(port::CONTAINERD_METRICS);
    }
    if network.kube_proxy != ProxyMode::Off {
        ports.extend([port::PROXY_METRICS, port::PROXY_HEALTH]);
    }
    if network.run_as == RunAs::DaemonSet {
        ports.insert(port::NETWORK_HTTP);
    }
    if node.is_control_plane() {
        ports.extend([
            port::ETCD_CLIENT,
            port::ETCD_PEER,
            port::ETCD_METRICS,
            port::CONTROLLER_MANAGER,
            port::SCHEDULER,
        ]);
        if closes_api(cluster) {
            ports.insert(port::API);
        }
    }
    ports
}

fn openings(cluster: &Cluster, node: &NodeDecl<'_>) -> Vec<Opening> {
    let spec = &cluster.spec;
    let anywhere = vec![Cidr::around([0; 4], 0)];
    let api_clients = if closes_api(cluster) { &spec.firewall.api } else { &anywhere };
    let mut ports = Vec::new();
    if node.is_control_plane() && closes_api(cluster) {
        ports.push(port::API);
    }
    // In pull mode the agent's port takes the place of SSH.
    if node.is_control_plane() && cluster.is_pulled() {
        ports.push(port::AGENT);
    }
    // A machine that joins downloads the agent here. In pull mode, blank hosts ask here whether a cluster exists.
    if cluster.is_pulled() || (node.is_control_plane() && spec.pools.iter().any(|pool| pool.allow_join)) {
        ports.push(port::AGENT_HTTP);
    }
    let mut openings: Vec<_> = ports.into_iter().map(|port| Opening { port, from: api_clients.clone() }).collect();
    // AWS's load balancer checks the health of a UDP port's targets at the kubelet's port. The security group keeps
    // other callers out.
    let balances_udp = spec.load_balancer.iter().flat_map(|own| &own.ports).any(|port| port.protocol == Protocol::Udp);
    if spec.provider.cloud().is_some_and(|cloud| cloud.balancer.carries_udp) && balances_udp {
        openings.push(Opening { port: port::KUBELET, from: anywhere });
    }
    openings
}

pub(super) fn of(cluster: &Cluster, node: &NodeDecl<'_>) -> HostFirewall {
    let network = &cluster.spec.network;
    let (pod_links, overlay_port) = match network.plugin {
        Plugin::Builtin => (PodLinks::Builtin, Some(port::VXLAN)),
        Plugin::Flannel | Plugin::Cilium => (PodLinks::Chart, Some(port::VXLAN)),
        Plugin::Calico => (PodLinks::Chart, Some(port::CALICO_VXLAN)),
        Plugin::None => (PodLinks::Unknown, None),
    };
    let mut pods = vec![network.pod_cidr.into()];
    let mut services = vec![network.service_cidr.into()];
    if let Some(ipv6) = network.ipv6 {
        pods.push(ipv6.pod_cidr.into());
        services.push(ipv6.service_cidr.into());
    }
    let is_on = |wanted: &str| {
        cluster
            .spec
            .system
            .sysctls
            .iter()
            .any(|(key, value)| key.replace('/', ".") == wanted && value.to_string() == "1")
    };
    HostFirewall {
        pods,
        services,
        trusted: network.trusted.clone(),
        closed_ports: closed_ports(cluster, node),
        openings: openings(cluster, node),
        overlay_port,
        pod_links,
        closes_pods: network.plugin == Plugin::Builtin || network.kube_proxy != ProxyMode::Off,
        allows_metadata: network.allow_metadata,
        routes_ipv4: is_on("net.ipv4.ip_forward") || is_on("net.ipv4.conf.all.forwarding"),
        routes_ipv6: is_on("net.ipv6.conf.all.forwarding"),
    }
}

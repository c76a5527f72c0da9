//! Finds the pods and Services that have taken a port at the node's own address.
//!
//! It reads only the host, since the port that has been taken may be the API's.

use std::net::Ipv4Addr;
use std::path::Path;

use kubestead_spec::layout::CNI_RESULTS;
use kubestead_sys::{files, process};
use serde::Deserialize;

/// The owner of a published port, as `NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Publisher {
    Pod(String),
    Service(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublishedPort {
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    pub port: u16,
    pub by: Publisher,
}

/// What a runtime records when it attaches a pod to its network.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attachment {
    cni_args: Vec<(String, String)>,
    capability_args: Capabilities,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Capabilities {
    port_mappings: Vec<PortMapping>,
}

/// containerd and CRI-O spell these fields differently.
#[derive(Default, Deserialize)]
#[serde(default)]
struct PortMapping {
    #[serde(rename = "hostPort", alias = "HostPort")]
    host_port: u16,
    #[serde(alias = "Protocol")]
    protocol: String,
    #[serde(rename = "hostIP", alias = "HostIP")]
    host_ip: String,
}

fn host_ports(record: &[u8], node: Ipv4Addr) -> Vec<PublishedPort> {
    let Attachment { cni_args, capability_args } = serde_json::from_slice(record).unwrap_or_default();
    let argument = |key: &str| cni_args.iter().find(|(name, _)| name == key).map_or("", |(_, value)| value.as_str());
    let pod = format!("{}/{}", argument("K8S_POD_NAMESPACE"), argument("K8S_POD_NAME"));
    let mut ports = Vec::new();
    for PortMapping { host_port, protocol, host_ip } in capability_args.port_mappings {
        if host_ip.is_empty() || host_ip.parse().is_ok_and(|at: Ipv4Addr| at == node || at.is_unspecified()) {
            ports.push(PublishedPort {
                protocol: protocol.to_lowercase(),
                port: host_port,
                by: Publisher::Pod(pod.clone()),
            });
        }
    }
    ports
}

/// Reads kube-proxy's nftables map, whose elements are like `192.0.2.1 . tcp . 80 : goto external-HASH-NS/NAME/tcp/http`.
fn from_nftables(listing: &str, node: Ipv4Addr) -> Vec<PublishedPort> {
    let words: Vec<&str> = listing.split_whitespace().collect();
    let node = node.to_string();
    let element = |words: &[&str]| {
        let [address, ".", protocol, ".", port, ":", "goto", chain] = *words else { return None };
        let mut path = chain.splitn(3, '-').nth(2)?.split('/');
        let by = Publisher::Service(format!("{}/{}", path.next()?, path.next()?));
        (address == node).then_some(PublishedPort { protocol: protocol.into(), port: port.parse().ok()?, by })
    };
    words.windows(8).filter_map(element).collect()
}

/// Reads kube-proxy's iptables rules, whose comments are like `"NS/NAME:http external IP"`.
fn from_iptables(listing: &str, node: Ipv4Addr) -> Vec<PublishedPort> {
    let rule = |line: &str| {
        let after = |option: &str| line.split_whitespace().skip_while(|word| *word != option).nth(1);
        let service = after("--comment")?.trim_start_matches('"').split(':').next()?;
        let port = after("--dport")?.parse().ok()?;
        let published = PublishedPort { protocol: after("-p")?.into(), port, by: Publisher::Service(service.into()) };
        (after("-d")? == format!("{node}/32")).then_some(published)
    };
    listing.lines().filter_map(rule).collect()
}

/// Returns the host ports of this node's pods, and the ports of Services that have the node's address.
pub async fn at(node: Ipv4Addr) -> Vec<PublishedPort> {
    let mut ports = Vec::new();
    let folder = Path::new(CNI_RESULTS);
    for name in files::list(folder).unwrap_or_default() {
        ports.extend(host_ports(&std::fs::read(folder.join(name)).unwrap_or_default(), node));
    }
    // kube-proxy runs in one of its modes or not at all, so at least one of these commands fails.
    let map = process::run("nft", ["list", "map", "ip", "kube-proxy", "service-ips"]).await;
    ports.extend(from_nftables(&map.unwrap_or_default(), node));
    let chain = process::run("iptables", ["--wait", "-t", "nat", "-S", "KUBE-SERVICES"]).await;
    ports.extend(from_iptables(&chain.unwrap_or_default(), node));
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    fn tcp(port: u16, by: Publisher) -> [PublishedPort; 1] {
        [PublishedPort { protocol: "tcp".into(), port, by }]
    }

    #[test]
    fn a_host_port_counts_only_at_the_nodes_address() {
        let record = br#"{"cniArgs": [["K8S_POD_NAME", "web"], ["K8S_POD_NAMESPACE", "shop"]], "capabilityArgs": {
            "portMappings": [{"HostPort": 10250, "Protocol": "tcp", "HostIP": ""},
                             {"hostPort": 53, "protocol": "udp", "hostIP": "127.0.0.1"}]}}"#;
        assert_eq!(host_ports(record, NODE), tcp(10250, Publisher::Pod("shop/web".into())));
    }

    #[test]
    fn a_service_at_the_nodes_address_is_found_in_both_of_kube_proxys_modes() {
        let expected = tcp(6447, Publisher::Service("my-shop/web-2".into()));
        let map = "elements = { 10.96.0.1 . tcp . 443 : goto service-2QRHZV4L-default/kubernetes/tcp/https,
            192.0.2.1 . tcp . 6447 : goto external-ULMVA6XW-my-shop/web-2/tcp/http }";
        assert_eq!(from_nftables(map, NODE), expected);
        let chain = r#"-N KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.1/32 -p tcp -m comment --comment "default/kubernetes:https cluster IP" -m tcp --dport 443 -j A
-A KUBE-SERVICES -d 192.0.2.1/32 -p tcp -m comment --comment "my-shop/web-2:http external IP" -m tcp --dport 6447 -j B"#;
        assert_eq!(from_iptables(chain, NODE), expected);
    }
}

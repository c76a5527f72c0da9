//! The pinned charts, and the values that fit them to a cluster.

use kubestead_spec::cluster::{
    CONTROL_PLANE_LABEL, Cluster, Domain, Helm, Plugin, Preset, Provider, ProxyMode, Routing,
};
use kubestead_spec::layout::port;
use serde_json::{Map, Value, json};

type Pinned = (Helm, Map<String, Value>);

const HETZNER: &str = "https://charts.hetzner.cloud";
/// The bytes that VXLAN adds to a packet.
const OVERHEAD: u32 = 50;

fn pinned(repository: Option<&str>, chart: &str, version: &str, namespace: &str, values: Value) -> Pinned {
    let repository = repository.map(Into::into);
    let chart = Some(chart.into());
    let helm =
        Helm { repository, chart, version: version.parse().ok(), namespace: namespace.parse().ok(), ..Helm::default() };
    (helm, without_nulls(values).as_object().cloned().unwrap_or_default())
}

/// Removes the keys whose value is null, because Helm takes a null as an order to remove the chart's own default.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => map
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        other => other,
    }
}

/// Returns the chart and the values of a preset. Presets are installed in `kube-system`, whose pods reach every
/// namespace even if namespaces are isolated.
pub(super) fn of(preset: Preset, cluster: &Cluster, network: Option<&str>) -> Pinned {
    let anywhere = json!([{"key": CONTROL_PLANE_LABEL, "operator": "Exists", "effect": "NoSchedule"}]);
    let place = if let Provider::Hetzner(own) = &cluster.spec.provider { Some(own.location.as_str()) } else { None };
    match preset {
        // Kubelets have certificates from the cluster's CA, so metrics-server can verify them.
        Preset::MetricsServer => pinned(
            Some("https://kubernetes-sigs.github.io/metrics-server"),
            "metrics-server",
            "3.13.0",
            "kube-system",
            json!({"tolerations": anywhere}),
        ),
        Preset::LocalPath => {
            let chart = "oci://ghcr.io/rancher/local-path-provisioner/charts/local-path-provisioner";
            pinned(
                None,
                chart,
                "0.0.35",
                "kube-system",
                json!({"storageClass": {"name": "local-path", "defaultClass": true}}),
            )
        }
        // Only the service controller runs. Kubestead manages the Nodes, which already have their provider IDs, and the
        // pod network manages the routes.
        Preset::HetznerCcm => {
            let variables = [
                ("NETWORK", network),
                // The check that the network is attached calls the metadata service, which pods cannot reach.
                ("NETWORK_DISABLE_ATTACHED_CHECK", Some("true")),
                ("NETWORK_ROUTES_ENABLED", Some("false")),
                ("LOAD_BALANCERS_LOCATION", place),
                ("LOAD_BALANCERS_USE_PRIVATE_IP", Some("true")),
            ];
            let variables: Map<String, Value> = variables
                .into_iter()
                .filter_map(|(name, value)| Some((format!("HCLOUD_{name}"), json!({"value": value?}))))
                .collect();
            let values = json!({"args": {"controllers": "service"}, "env": variables});
            pinned(Some(HETZNER), "hcloud-cloud-controller-manager", "1.28.0", "kube-system", values)
        }
        // The driver's pod on each node asks the metadata service for the server's ID. Only the host's network can
        // reach that service.
        Preset::HetznerCsi => {
            let values = json!({"node": {"hostNetwork": true}, "controller": {"hcloudVolumeDefaultLocation": place}});
            pinned(Some(HETZNER), "hcloud-csi", "2.18.3", "kube-system", values)
        }
        Preset::Ingress => {
            let values = json!({"ingressClass": {"enabled": true, "isDefaultClass": true, "name": "traefik"}, "service": {"type": "LoadBalancer"}});
            pinned(Some("https://traefik.github.io/charts"), "traefik", "37.4.0", "kube-system", values)
        }
    }
}

/// Returns the chart and the values of the network plugin, if it has a chart. `mtu` is the smallest MTU of the nodes'
/// links.
pub(super) fn of_plugin(cluster: &Cluster, mtu: Option<u32>) -> Option<Pinned> {
    let network = &cluster.spec.network;
    let pods = network.pod_cidr;
    let pods6 = network.ipv6.map(|ipv6| ipv6.pod_cidr);
    let direct = network.routing == Routing::Direct;
    Some(match network.plugin {
        Plugin::Builtin | Plugin::None => return None,
        // flannel is given the link's MTU with no overhead subtracted, and reaches the API through the API's Service.
        Plugin::Flannel => {
            let arguments = [
                "--ip-masq".into(),
                "--kube-subnet-mgr".into(),
                format!("--iface-can-reach={}", network.node_cidr.map_or(network.api_service(), |nodes| nodes.nth(1))),
            ];
            let own = json!({"backend": "vxlan", "directRouting": direct, "mtu": mtu, "args": arguments});
            let values = json!({"podCidr": pods, "podCidrv6": pods6, "flannel": own});
            pinned(Some("https://flannel-io.github.io/flannel"), "flannel", "v0.27.4", "kube-flannel", values)
        }
        Plugin::Calico => {
            let encapsulation = if direct { "VXLANCrossSubnet" } else { "VXLAN" };
            let ranges = [json!(pods)].into_iter().chain(pods6.map(|range| json!(range)));
            let pools: Vec<Value> = ranges
                .map(|range| json!({"cidr": range, "encapsulation": encapsulation, "natOutgoing": "Enabled"}))
                .collect();
            // Some of Calico's pods are on the pod network, from which the node's API balancer cannot be reached.
            let (host, port) = match &cluster.spec.api.address {
                Some(address) if network.kube_proxy == ProxyMode::Off => {
                    (address.host.clone(), address.port.unwrap_or(port::API))
                }
                _ => (network.api_service().to_string(), 443),
            };
            let dataplane = match network.kube_proxy {
                ProxyMode::Nftables => "Nftables",
                ProxyMode::Iptables => "Iptables",
                ProxyMode::Off => "BPF",
            };
            let own = json!({
                "bgp": "Disabled",
                "linuxDataplane": dataplane,
                // Calico's tunnel for IPv6 runs over IPv6, whose header is 20 bytes longer.
                "mtu": mtu.map(|mtu| mtu.saturating_sub(OVERHEAD + if pods6.is_some() { 20 } else { 0 })),
                "ipPools": pools,
                "nodeAddressAutodetectionV4": {"kubernetes": "NodeInternalIP"},
            });
            let values = json!({"installation": {"calicoNetwork": own}, "kubernetesServiceEndpoint": {"host": host, "port": port.to_string()}});
            pinned(
                Some("https://docs.tigera.io/calico/charts"),
                "tigera-operator",
                "v3.30.4",
                "tigera-operator",
                values,
            )
        }
        Plugin::Cilium => {
            let domain = Some(&network.domain).filter(|domain| **domain != Domain::default());
            let values = json!({
                "hubble": domain.map(|domain| json!({"peerService": {"clusterDomain": domain}})),
                "ipam": {"mode": "kubernetes"},
                "ipv6": {"enabled": pods6.is_some()},
                "MTU": mtu,
                "k8sServiceHost": "127.0.0.1",
                "k8sServicePort": port::API_BALANCER,
                "kubeProxyReplacement": network.kube_proxy == ProxyMode::Off,
                "routingMode": if direct { "native" } else { "tunnel" },
                "autoDirectNodeRoutes": direct,
                "ipv4NativeRoutingCIDR": direct.then_some(pods),
                "ipv6NativeRoutingCIDR": pods6.filter(|_| direct),
                // Two replicas of Cilium's operator cannot run on the same node.
                "operator": {"replicas": cluster.nodes().len().min(2)},
            });
            pinned(Some("https://helm.cilium.io"), "cilium", "1.18.4", "kube-system", values)
        }
    })
}

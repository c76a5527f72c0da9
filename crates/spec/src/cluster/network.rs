//! The pods' network, Services and the cluster's DNS.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::validate::Faults;
use super::{Cluster, Domain, Helm, NODE_RANGE_LENGTH, is_default};
use crate::node::Component;
use crate::types::is_dns_name;
use crate::{AnyCidr, Cidr, Cidr6, Endpoint};

blocks! {
    #[serde(default)]
    pub struct Network {
        /// The pods' addresses. Each node takes a /24 of it.
        #[serde(rename = "podCIDR")]
        pub pod_cidr: Cidr,
        /// The Services' addresses: from a /12 to a /28.
        #[serde(rename = "serviceCIDR")]
        pub service_cidr: Cidr,
        /// On hosts with several addresses, the range of the one that the cluster uses.
        #[serde(rename = "nodeCIDR", skip_serializing_if = "Option::is_none")]
        pub node_cidr: Option<Cidr>,
        /// Gives pods and Services IPv6 addresses too. It cannot change once the cluster exists.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ipv6: Option<Ipv6>,
        /// The DNS domain of Services and pods. The default is cluster.local. It cannot change once the cluster exists.
        #[serde(skip_serializing_if = "is_default")]
        pub domain: Domain,
        pub plugin: Plugin,
        /// For flannel, Calico and Cilium: another chart or version, or values over ours.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub helm: Option<Helm>,
        pub run_as: RunAs,
        #[serde(skip_serializing_if = "is_default")]
        pub routing: Routing,
        #[serde(skip_serializing_if = "is_default")]
        pub encryption: Encryption,
        /// Ranges that may reach pods, Services and the cluster's own ports directly, as nodes do.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub trusted: Vec<AnyCidr>,
        /// Whether pods may reach a cloud's metadata service, and with it the machine's credentials and user data.
        #[serde(skip_serializing_if = "is_default")]
        pub allow_metadata: bool,
        /// Whether pods are kept from those of other namespaces.
        pub isolate_namespaces: bool,
        #[serde(skip_serializing_if = "is_default")]
        pub kube_proxy: ProxyMode,
        #[serde(skip_serializing_if = "is_default")]
        pub load_balancers: LoadBalancers,
        /// The ranges from which Services may take `externalIPs`. By default they may take none.
        #[serde(rename = "externalIPs", skip_serializing_if = "Vec::is_empty")]
        pub external_ips: Vec<crate::AnyCidr>,
        /// The name server that pods are given. 0.0.0.0 means each node's own address, or the `kube-dns` Service where
        /// CoreDNS is a Deployment or is off.
        pub dns_address: Ipv4Addr,
        #[serde(skip_serializing_if = "is_default")]
        pub dns: ClusterDns,
    }

    #[derive(Copy, Eq)]
    #[serde(default)]
    pub struct Ipv6 {
        /// Each node takes a /64 of it.
        #[serde(rename = "podCIDR")]
        pub pod_cidr: Cidr6,
        /// From a /108 to a /124.
        #[serde(rename = "serviceCIDR")]
        pub service_cidr: Cidr6,
    }

    /// The pod network. It cannot change once the cluster exists.
    #[derive(Default, Copy, Eq)]
    pub enum Plugin {
        /// Standard CNI plugins, with NetworkPolicy.
        #[default]
        Builtin,
        Flannel,
        Calico,
        Cilium,
        /// You install your own.
        None,
    }

    /// What keeps the built-in network's routes and policies.
    #[derive(Default, Copy, Eq)]
    pub enum RunAs {
        /// The agent on each node.
        #[default]
        Host,
        /// A pod on each node.
        #[serde(rename = "daemonset")]
        DaemonSet,
    }

    /// How pods' packets get to other nodes.
    #[derive(Default, Copy, Eq)]
    pub enum Routing {
        #[default]
        Vxlan,
        /// As they are, between nodes that share a link.
        Direct,
    }

    /// Between which nodes WireGuard encrypts the pods' traffic.
    #[derive(Default, Copy, Eq)]
    pub enum Encryption {
        /// Between any two nodes, unless both addresses are private.
        #[default]
        Auto,
        /// Between all nodes.
        Wireguard,
        Off,
    }

    /// How kube-proxy makes Services work.
    #[derive(Default, Copy, Eq)]
    pub enum ProxyMode {
        #[default]
        Nftables,
        Iptables,
        /// It does not run, since something else does that.
        Off,
    }

    /// What Services of the type LoadBalancer get.
    #[derive(Default, Copy, Eq)]
    pub enum LoadBalancers {
        /// The nodes' addresses.
        #[default]
        Nodes,
        /// Nothing from Kubestead.
        Off,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct ClusterDns {
        /// The default is `deployment` for Calico and Cilium, and else `host`. It cannot change once the cluster exists.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub run_as: Option<DnsRunAs>,
        /// Name servers for names outside the cluster, as address or address:port. The default is the host's.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub upstreams: Vec<Endpoint>,
        /// Domains that have name servers of their own.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        pub zones: BTreeMap<String, Vec<Endpoint>>,
    }

    #[derive(Copy, Eq)]
    pub enum DnsRunAs {
        /// A unit on each node.
        Host,
        /// Two pods in kube-system, labelled `k8s-app: kube-dns`.
        Deployment,
        /// You run your own, and keep the `kube-dns` Service.
        Off,
    }
}

impl Default for Network {
    fn default() -> Self {
        Self {
            pod_cidr: Cidr::around([10, 244, 0, 0], 16),
            service_cidr: Cidr::around([10, 96, 0, 0], 12),
            node_cidr: None,
            ipv6: None,
            domain: Domain::default(),
            plugin: Plugin::default(),
            helm: None,
            run_as: RunAs::default(),
            routing: Routing::default(),
            encryption: Encryption::default(),
            trusted: Vec::new(),
            allow_metadata: false,
            isolate_namespaces: false,
            kube_proxy: ProxyMode::default(),
            load_balancers: LoadBalancers::default(),
            external_ips: Vec::new(),
            dns_address: Ipv4Addr::UNSPECIFIED,
            dns: ClusterDns::default(),
        }
    }
}

impl Default for Ipv6 {
    fn default() -> Self {
        Self {
            pod_cidr: Cidr6::around([0xfd00, 0x10, 0x244, 0, 0, 0, 0, 0], 48),
            service_cidr: Cidr6::around([0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0], 112),
        }
    }
}

impl Plugin {
    /// The name of the add-on that installs it.
    pub fn addon(self) -> Option<&'static str> {
        match self {
            Self::Flannel => Some("flannel"),
            Self::Calico => Some("calico"),
            Self::Cilium => Some("cilium"),
            Self::Builtin | Self::None => None,
        }
    }
}

impl Network {
    /// The address of the `kubernetes` Service.
    pub fn api_service(&self) -> Ipv4Addr {
        self.service_cidr.nth(1)
    }

    /// The address of the `kube-dns` Service.
    pub fn dns_service(&self) -> Ipv4Addr {
        self.service_cidr.nth(10)
    }

    pub fn dns_is_deployment(&self) -> bool {
        self.dns
            .run_as
            .map_or(matches!(self.plugin, Plugin::Calico | Plugin::Cilium), |chosen| chosen == DnsRunAs::Deployment)
    }

    pub fn dns_is_off(&self) -> bool {
        self.dns.run_as == Some(DnsRunAs::Off)
    }

    /// With a comma between the families, as Kubernetes' flags take them.
    pub fn pod_ranges(&self) -> String {
        self.ipv6.map_or(self.pod_cidr.to_string(), |ipv6| format!("{},{}", self.pod_cidr, ipv6.pod_cidr))
    }

    pub fn service_ranges(&self) -> String {
        self.ipv6.map_or(self.service_cidr.to_string(), |ipv6| format!("{},{}", self.service_cidr, ipv6.service_cidr))
    }
}

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let network = &cluster.spec.network;
    ranges(cluster, faults);
    network.ipv6.into_iter().for_each(|ranges| ipv6(network.pod_cidr, ranges, faults));
    plugin(cluster, faults);
    dns(network, faults);
    let is_tuned = |layer: &super::tuning::Layer<'_>| {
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
    let (pods, services) = (network.pod_cidr, network.service_cidr);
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
    let (pods, services) = ("spec.network.ipv6.podCIDR", "spec.network.ipv6.serviceCIDR");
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
    let (network, off) = (&cluster.spec.network, cluster.spec.network.kube_proxy == ProxyMode::Off);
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
        // The most that CoreDNS takes.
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

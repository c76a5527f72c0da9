//! Machines from a cloud, and what stands around them: the firewall, volumes and the load balancer.

use std::collections::{BTreeMap, BTreeSet};

use super::validate::Faults;
use super::{CloudLimits, Cluster, NodeDecl, Provider, Routing};
use crate::layout::port;
use crate::{Cidr, Name, PortRange, SshKey};

/// As many as one of Hetzner's networks takes.
const MAX_HETZNER_NODES: usize = 100;
/// In one rule of Hetzner's firewalls.
const MAX_RANGES: usize = 100;

blocks! {
    /// The token comes from HCLOUD_TOKEN.
    #[serde(default)]
    pub struct Hetzner {
        pub location: String,
        /// A private network of yours to use, which is never changed or deleted. Without it, one is made.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub network_id: Option<u64>,
        /// The operators' keys for root: each a public key, or the name of one in the project.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub ssh_keys: Vec<SshKey>,
        /// Servers that exist and are to become nodes: by each node's name, the server's.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        pub claim: BTreeMap<Name, String>,
    }

    /// Credentials come from the AWS_* variables or the shared files.
    pub struct Aws {
        pub region: String,
        /// Those to spread over. The default is the region's first three. Not with `subnetIds`.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub zones: Vec<String>,
        /// Public subnets of one VPC of yours, which are never changed or deleted. Without them, a VPC is made.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub subnet_ids: Vec<String>,
        /// The size of a new machine's own disk, in GB. The default is 40.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub disk_size: Option<u32>,
        /// The operators' keys for root: each a public key, or the name of a key pair.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub ssh_keys: Vec<SshKey>,
    }

    /// A disk for each machine of a pool. It outlives the machine.
    pub struct Volume {
        /// In GB. It can grow, and not shrink.
        pub size: u32,
        /// For a blank volume. One that holds anything is never formatted.
        #[serde(default)]
        pub format: FileSystem,
        #[serde(default = "Volume::usual_path")]
        pub path: String,
    }

    #[derive(Default, Copy, Eq)]
    pub enum FileSystem {
        #[default]
        Ext4,
        Xfs,
    }

    /// What the world may reach on a cloud's machines. All else is closed. On your own servers, only `api` applies.
    #[serde(default)]
    pub struct Firewall {
        /// Who may use SSH. Kubestead itself does.
        pub ssh: Vec<Cidr>,
        /// Who may reach the Kubernetes API.
        pub api: Vec<Cidr>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub ports: Vec<OpenPort>,
    }

    pub struct OpenPort {
        /// One, or a range such as 30000-32767.
        pub port: PortRange,
        #[serde(default)]
        pub protocol: Protocol,
        #[serde(default = "anywhere")]
        pub from: Vec<Cidr>,
    }

    #[derive(Default, Copy, Eq, PartialOrd, Ord)]
    pub enum Protocol {
        #[default]
        Tcp,
        Udp,
    }

    /// The cloud's balancer in front of the nodes.
    #[serde(default)]
    pub struct LoadBalancer {
        /// Hetzner's type. The default is the cheapest that holds the nodes and the ports.
        #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
        pub kind: Option<String>,
        /// Whether it serves the Kubernetes API, on 6443.
        pub api: bool,
        /// The default is 80 and 443.
        pub ports: Vec<BalancedPort>,
    }

    pub struct BalancedPort {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub name: Option<String>,
        #[serde(default)]
        pub protocol: Protocol,
        pub listen: u16,
        /// The port on the nodes. The default is `listen`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub destination: Option<u16>,
    }
}

fn anywhere() -> Vec<Cidr> {
    vec![Cidr::around([0; 4], 0)]
}

impl Volume {
    pub(crate) fn usual_path() -> String {
        "/mnt/volume".into()
    }
}

impl FileSystem {
    pub fn name(self) -> &'static str {
        if self == Self::Ext4 { "ext4" } else { "xfs" }
    }
}

impl Protocol {
    pub fn name(self) -> &'static str {
        if self == Self::Tcp { "tcp" } else { "udp" }
    }
}

impl BalancedPort {
    pub fn destination(&self) -> u16 {
        self.destination.unwrap_or(self.listen)
    }
}

impl Default for Hetzner {
    fn default() -> Self {
        Self { location: "fsn1".into(), network_id: None, ssh_keys: Vec::new(), claim: BTreeMap::new() }
    }
}

impl Default for Firewall {
    fn default() -> Self {
        Self { ssh: anywhere(), api: anywhere(), ports: Vec::new() }
    }
}

impl Default for LoadBalancer {
    fn default() -> Self {
        let port = |(name, listen): (&str, u16)| BalancedPort {
            name: Some(name.into()),
            protocol: Protocol::Tcp,
            listen,
            destination: None,
        };
        Self { kind: None, api: true, ports: [("http", 80), ("https", 443)].map(port).into() }
    }
}

impl Firewall {
    pub fn limits_api(&self) -> bool {
        self.api.iter().all(|range| range.length() > 0)
    }

    /// With SSH and the API, and without those that nobody may reach.
    pub fn openings(&self) -> Vec<OpenPort> {
        let own = |(port, from): (u16, &Vec<Cidr>)| OpenPort {
            port: port.into(),
            protocol: Protocol::Tcp,
            from: from.clone(),
        };
        let all = [(22, &self.ssh), (port::API, &self.api)].map(own).into_iter().chain(self.ports.clone());
        all.filter(|opening| !opening.from.is_empty()).collect()
    }
}

impl Provider {
    pub fn ssh_keys(&self) -> &[SshKey] {
        match self {
            Self::Hetzner(Hetzner { ssh_keys, .. }) | Self::Aws(Aws { ssh_keys, .. }) => ssh_keys,
            _ => &[],
        }
    }
}

impl Cluster {
    /// The range of a private network that a cloud makes for the nodes.
    pub fn node_range(&self) -> Cidr {
        self.spec.network.node_cidr.unwrap_or(Cidr::around([10, 0, 0, 0], 16))
    }

    /// The dotted path of a field of a node's group.
    pub fn field_of(&self, node: &NodeDecl<'_>, field: &str) -> String {
        let index = node.pool.and_then(|own| self.spec.pools.iter().position(|pool| pool.name == own.name));
        index.map_or(format!("spec.controlPlane.{field}"), |index| format!("spec.pools.{index}.{field}"))
    }

    /// None where the file leaves it open. A new machine then gets the cloud's default, and an old one stays as it is.
    pub fn machine_type<'a>(&'a self, node: &NodeDecl<'a>) -> Option<&'a str> {
        node.pool.map_or(&self.spec.control_plane.machine_type, |pool| &pool.machine_type).as_deref()
    }

    /// Likewise.
    pub fn image<'a>(&'a self, node: &NodeDecl<'a>) -> Option<&'a str> {
        node.pool.map_or(&self.spec.control_plane.image, |pool| &pool.image).as_deref()
    }
}

impl<'a> NodeDecl<'a> {
    /// A machine that stands in for another has none.
    pub fn volume(&self) -> Option<&'a Volume> {
        self.pool?.volume.as_ref().filter(|_| self.name.stands_in_for().is_none())
    }
}

/// What fits into a label of either cloud, and into a URL.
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
            text.iter().for_each(|text| word(path(field), text, faults));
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
    let mut taken = BTreeSet::from_iter(balancer.api.then_some(port::API));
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
    let (network, range, path) = (&cluster.spec.network, cluster.node_range(), "spec.network.nodeCIDR");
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
    let (nodes, mut servers) = (cluster.nodes(), BTreeSet::new());
    for (node, server) in &own.claim {
        let path = format!("spec.provider.hetzner.claim.{node}");
        if nodes.iter().all(|listed| listed.name != *node) {
            let meant = crate::yaml::nearest(node.as_str(), nodes.iter().map(|listed| listed.name.as_str()));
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

/// Outside a cloud, the nodes' own firewall keeps `firewall.api`. It touches no port that is not the cluster's.
fn own_servers(cluster: &Cluster, faults: &mut Faults) {
    let (spec, firewall) = (&cluster.spec, &cluster.spec.firewall);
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
        _ => return own_servers(cluster, faults),
    }
    if let Some((own, cloud)) = spec.load_balancer.as_ref().zip(spec.provider.cloud()) {
        balancer(cluster, own, cloud, faults);
    }
    if spec.firewall.ssh.is_empty() {
        faults.add("spec.firewall.ssh", "Kubestead reaches the machines by SSH", "list the range that you run it from");
    }
    if spec.firewall.openings().iter().any(|opening| opening.from.len() > MAX_RANGES) {
        faults.add("spec.firewall", format!("a port can be opened to {MAX_RANGES} ranges"), "join some of them");
    }
}

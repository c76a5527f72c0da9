//! Machines from a cloud, and what stands around them: the firewall, volumes and the load balancer.

use std::collections::BTreeMap;

use crate::layout::port;
use crate::{Cidr, Name, PortRange, SshKey};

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

pub(super) fn anywhere() -> Vec<Cidr> {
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

    /// Returns the open ports, including SSH and the API. Ports that no range may reach are left out.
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

//! The parts of Hetzner's replies that Kubestead reads.

use std::net::Ipv4Addr;

use kubestead_spec::cloud_state::{Labels, label};
use kubestead_spec::lock::Arch;
use kubestead_spec::{Cidr, ClusterId, Name};
use serde::Deserialize;
use serde_json::Value;

macro_rules! replies {
    ($($item:item)*) => {$(#[derive(Debug, Clone, Deserialize)] $item)*};
}

replies! {
    /// The fields that all resources share. `own` holds the fields of one kind of resource.
    pub(super) struct Resource<T> {
        pub id: u64,
        pub name: String,
        #[serde(default)]
        pub labels: Labels,
        #[serde(default)]
        pub protection: Protection,
        #[serde(flatten)]
        pub own: T,
    }

    #[derive(Default)]
    pub(super) struct Protection {
        pub delete: bool,
    }

    pub(super) struct Server {
        pub status: String,
        pub location: Location,
        pub server_type: ServerType,
        pub primary_disk_size: u32,
        pub public_net: PublicNet,
        pub private_net: Vec<PrivateNet>,
    }

    pub(super) struct PublicNet {
        pub ipv4: Option<Address>,
    }

    pub(super) struct Address {
        pub ip: Option<Ipv4Addr>,
    }

    pub(super) struct PrivateNet {
        pub network: Option<u64>,
        pub ip: Option<Ipv4Addr>,
    }

    pub(super) struct Location {
        pub name: String,
        pub network_zone: String,
    }

    pub(super) struct ServerType {
        pub name: String,
        pub architecture: String,
        pub disk: f64,
        pub prices: Vec<Value>,
        pub locations: Vec<Value>,
    }

    pub(super) struct Volume {
        pub location: Location,
        pub size: f64,
        pub server: Option<u64>,
        pub linux_device: String,
    }

    pub(super) struct Network {
        pub ip_range: Cidr,
        pub subnets: Vec<Value>,
        pub servers: Vec<u64>,
        #[serde(default)]
        pub load_balancers: Vec<u64>,
    }

    pub(super) struct Firewall {
        pub rules: Vec<Value>,
        pub applied_to: Vec<Value>,
    }

    pub(super) struct Group {
        pub servers: Vec<u64>,
    }

    pub(super) struct Key {
        pub public_key: String,
    }

    pub(super) struct Balancer {
        pub load_balancer_type: BalancerType,
        pub public_net: PublicNet,
        pub private_net: Vec<PrivateNet>,
        pub services: Vec<Value>,
        pub targets: Vec<Value>,
    }

    pub(super) struct BalancerType {
        pub name: String,
        pub deprecated: Option<String>,
        pub max_targets: usize,
        pub max_services: usize,
        pub prices: Vec<Value>,
    }
}

impl<T> Resource<T> {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.label(label::CLUSTER)?.parse().ok()
    }

    pub fn node(&self) -> Option<Name> {
        self.label(label::NODE)?.parse().ok()
    }
}

impl ServerType {
    pub fn arch(&self) -> Arch {
        if self.architecture == "arm" { Arch::Arm64 } else { Arch::Amd64 }
    }
}

pub(super) fn address_in(networks: &[PrivateNet], network: Option<u64>) -> Option<Ipv4Addr> {
    networks.iter().find(|own| own.network.is_some() && own.network == network)?.ip
}

/// Returns a price before tax.
pub(super) fn amount(price: &Value) -> Option<f64> {
    price["net"].as_str()?.parse().ok()
}

pub(super) fn monthly(prices: &[Value], location: &str) -> Option<f64> {
    amount(&prices.iter().find(|price| price["location"] == location)?["price_monthly"])
}

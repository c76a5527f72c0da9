//! What each cloud can and cannot do, as far as validation and plans depend on it.

use std::ops::RangeInclusive;

use super::Provider;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CloudLimits {
    /// This is the cloud's key below `provider` in the cluster file.
    pub key: &'static str,
    /// Messages call the cloud by this name.
    pub title: &'static str,
    /// A volume can have these sizes, in GB.
    pub volume_sizes: RangeInclusive<u32>,
    /// This is true if a machine's public address is on a separate interface, which the cloud's firewall guards.
    pub has_public_link: bool,
    pub balancer: BalancerLimits,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BalancerLimits {
    /// This is true if the load balancer can be limited to some source addresses.
    pub has_firewall: bool,
    /// This is true if the cluster file can choose among several types of load balancer.
    pub has_types: bool,
    /// This is true if the load balancer forwards UDP. The health check of such a port goes to the targets' kubelets.
    pub carries_udp: bool,
}

const HETZNER: CloudLimits = CloudLimits {
    key: "hetzner",
    title: "Hetzner",
    volume_sizes: 10..=10_240,
    has_public_link: true,
    balancer: BalancerLimits { has_firewall: false, has_types: true, carries_udp: false },
};

const AWS: CloudLimits = CloudLimits {
    key: "aws",
    title: "AWS",
    volume_sizes: 1..=16_384,
    has_public_link: false,
    balancer: BalancerLimits { has_firewall: true, has_types: false, carries_udp: true },
};

impl Provider {
    /// Returns the limits of the provider's cloud, or None for a provider that is not a cloud.
    pub fn cloud(&self) -> Option<&'static CloudLimits> {
        match self {
            Self::Hetzner(_) => Some(&HETZNER),
            Self::Aws(_) => Some(&AWS),
            Self::Local(_) | Self::Ssh(_) | Self::Host(_) | Self::Pull(_) => None,
        }
    }

    pub fn is_cloud(&self) -> bool {
        self.cloud().is_some()
    }
}

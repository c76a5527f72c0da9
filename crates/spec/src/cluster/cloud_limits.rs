//! What each cloud can and cannot do, as far as validation and plans depend on it.

use std::ops::RangeInclusive;

use super::Provider;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CloudLimits {
    /// The cloud's key below `provider` in the cluster file.
    pub key: &'static str,
    /// The cloud's name in a sentence.
    pub title: &'static str,
    /// The sizes that a volume can have, in GB.
    pub volume_sizes: RangeInclusive<u32>,
    /// Whether a machine's public address is on a link of its own, which the cloud's firewall guards.
    pub has_public_link: bool,
    pub balancer: BalancerLimits,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BalancerLimits {
    /// Whether it can admit only some sources.
    pub has_firewall: bool,
    /// Whether the file can choose among several types.
    pub has_types: bool,
    /// Whether it forwards UDP. It then checks the targets of such a port at their kubelets.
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
    /// Returns None for a provider that is no cloud.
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

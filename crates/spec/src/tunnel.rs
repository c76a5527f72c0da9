//! What the roster says of WireGuard between nodes.
//!
//! Two nodes cannot switch at the same instant. So encryption comes and goes in stages, and a node at one stage
//! understands a peer at the next. A pair of nodes is at the lower of its members' stages.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::cluster::Encryption;
use crate::types::as_text;

/// A node's public key for WireGuard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TunnelKey(pub [u8; 32]);

as_text!(TunnelKey, { "type": "string" });

impl fmt::Display for TunnelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for TunnelKey {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl TunnelKey {
    /// Returns the key as a DNS name, the only form in which a machine's signed request to join can hold it.
    pub fn to_name(self) -> String {
        format!("{}.{}.wireguard", hex::encode(&self.0[..16]), hex::encode(&self.0[16..]))
    }

    pub fn from_name(name: &str) -> Option<Self> {
        name.strip_suffix(".wireguard")?.replace('.', "").parse().ok()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// There is no tunnel.
    #[default]
    Off,
    /// The tunnel is up, and pods' traffic is still sent in the clear.
    Accept,
    /// Pods' traffic is sent through the tunnel, and still accepted in the clear.
    Send,
    /// Pods' traffic is neither sent nor accepted in the clear.
    Require,
}

impl Stage {
    /// Returns the next stage on the way to a target.
    pub fn toward(self, target: Self) -> Self {
        match self {
            _ if self == target => self,
            Self::Off => Self::Accept,
            Self::Accept if target == Self::Off => Self::Off,
            Self::Accept => Self::Send,
            Self::Send if target == Self::Require => Self::Require,
            Self::Send => Self::Accept,
            Self::Require => Self::Send,
        }
    }
}

/// A member has one stage for each kind of pair, since `auto` encrypts only one kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stages {
    /// This stage applies to pairs in which at least one node has a public address.
    pub public: Stage,
    /// This stage applies to pairs in which both addresses are private.
    pub private: Stage,
}

impl Stages {
    /// Returns the stages at which a setting is in force.
    pub fn of(encryption: Encryption) -> Self {
        match encryption {
            Encryption::Auto => Self { public: Stage::Require, private: Stage::Off },
            Encryption::Wireguard => Self { public: Stage::Require, private: Stage::Require },
            Encryption::Off => Self::default(),
        }
    }

    pub fn between(self, one: Ipv4Addr, other: Ipv4Addr) -> Stage {
        if one.is_private() && other.is_private() { self.private } else { self.public }
    }
}

/// A member's end of the tunnels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tunnel {
    pub key: TunnelKey,
    pub stages: Stages,
}

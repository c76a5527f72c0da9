use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::Diagnostic;

/// An IPv4 range with no host bits set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cidr(Ipv4Net);

as_text!(Cidr, { "type": "string", "pattern": "^[0-9]+(\\.[0-9]+){3}/[0-9]+$" });

impl Cidr {
    /// Returns the range of this length around an address. Lengths above 32 count as 32.
    pub fn around(address: impl Into<Ipv4Addr>, length: u8) -> Self {
        Self(Ipv4Net::new_assert(address.into(), length.min(32)).trunc())
    }

    pub fn length(self) -> u8 {
        self.0.prefix_len()
    }

    /// Returns the address at an offset from the start of the range.
    pub fn nth(self, offset: u32) -> Ipv4Addr {
        Ipv4Addr::from(u32::from(self.0.network()).wrapping_add(offset))
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        self.0.contains(&address)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0.contains(&other.0) || other.0.contains(&self.0)
    }

    /// Returns the subnets of this length in order, or none if they would be larger than this range.
    pub fn subnets(self, length: u8) -> impl Iterator<Item = Self> {
        self.0.subnets(length).into_iter().flatten().map(Self)
    }
}

impl FromStr for Cidr {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let example = "write an IPv4 range such as 10.244.0.0/16";
        // Some programs read a leading zero as octal.
        match text.parse::<IpNet>().ok().filter(|net| matches!(net, IpNet::V6(_)) || net.to_string() == text) {
            Some(IpNet::V4(net)) if net == net.trunc() => Ok(Self(net)),
            Some(IpNet::V4(net)) => {
                Err(Diagnostic::new(format!("{text} is not the start of its range"), format!("write {}", net.trunc())))
            }
            Some(IpNet::V6(_)) => Err(Diagnostic::new(
                "this range must be IPv4",
                format!("{example}; those of pods and Services in IPv6 go in network.ipv6"),
            )),
            None if text.parse::<Ipv4Addr>().is_ok() => Err(Diagnostic::new(
                format!("{text} is an address, not a range"),
                format!("add its length, as in {text}/32 for this one address"),
            )),
            None => Err(Diagnostic::new(format!("{text:?} is not an address range"), example)),
        }
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Cidr> for IpNet {
    fn from(range: Cidr) -> Self {
        range.0.into()
    }
}

/// An IPv6 range with no host bits set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cidr6(Ipv6Net);
as_text!(Cidr6, { "type": "string", "pattern": "^[0-9a-fA-F:.]+/[0-9]+$" });

impl Cidr6 {
    /// Returns the range of this length around an address. Lengths above 128 count as 128.
    pub fn around(address: impl Into<Ipv6Addr>, length: u8) -> Self {
        Self(Ipv6Net::new_assert(address.into(), length.min(128)).trunc())
    }

    pub fn length(self) -> u8 {
        self.0.prefix_len()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0.contains(&other.0) || other.0.contains(&self.0)
    }

    /// Returns a node's /64. Its position in this range is that of the node's IPv4 range in the pod range, so it need
    /// not be recorded.
    pub fn for_node(self, pods: Cidr, node: Cidr) -> Self {
        let place = u32::from(node.nth(0)).wrapping_sub(pods.nth(0).into()) >> (32 - crate::cluster::NODE_RANGE_LENGTH);
        Self::around(u128::from(self.0.network()).wrapping_add(u128::from(place) << 64), 64)
    }
}

impl FromStr for Cidr6 {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        match text.parse::<Ipv6Net>() {
            Ok(net) if net == net.trunc() => Ok(Self(net)),
            Ok(net) => {
                Err(Diagnostic::new(format!("{text} is not the start of its range"), format!("write {}", net.trunc())))
            }
            Err(_) => {
                Err(Diagnostic::new(format!("{text:?} is not an IPv6 range"), "write one such as fd00:10:244::/48"))
            }
        }
    }
}

impl fmt::Display for Cidr6 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Cidr6> for IpNet {
    fn from(range: Cidr6) -> Self {
        range.0.into()
    }
}

/// A range of either family with no host bits set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AnyCidr(IpNet);
as_text!(AnyCidr, { "type": "string", "pattern": "^[0-9a-fA-F:.]+/[0-9]+$" });

impl AnyCidr {
    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }
}

impl FromStr for AnyCidr {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Err(Diagnostic::new(
                format!("{text} is an address, not a range"),
                format!("write {}", IpNet::from(address)),
            ));
        }
        if text.contains(':') { text.parse::<Cidr6>().map(Into::into) } else { text.parse::<Cidr>().map(Into::into) }
    }
}

impl fmt::Display for AnyCidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Cidr> for AnyCidr {
    fn from(range: Cidr) -> Self {
        Self(range.into())
    }
}

impl From<Cidr6> for AnyCidr {
    fn from(range: Cidr6) -> Self {
        Self(range.into())
    }
}

impl From<AnyCidr> for IpNet {
    fn from(range: AnyCidr) -> Self {
        range.0
    }
}

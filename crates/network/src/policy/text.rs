//! Writes nftables sets, maps and chains. Only addresses, numbers and our own words are inserted into the text.

use std::collections::HashMap;
use std::fmt::{Display, Write};
use std::net::IpAddr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Returns nft's name for the header that a rule matches on.
    pub fn header(self) -> &'static str {
        if self == Self::V4 { "ip" } else { "ip6" }
    }

    pub fn address_type(self) -> &'static str {
        if self == Self::V4 { "ipv4_addr" } else { "ipv6_addr" }
    }
}

#[derive(Default)]
pub(super) struct Text {
    pub written: String,
    /// Maps each set's definition to its name. Sets are reused because many selectors match the same pods.
    sets: HashMap<String, String>,
}

impl Text {
    fn define(
        &mut self,
        keyword: &str,
        kind: &str,
        elements: impl IntoIterator<Item = impl Display>,
    ) -> Option<String> {
        let mut body = format!("    type {kind}\n    elements = {{ ");
        let mut elements = elements.into_iter();
        let _ = write!(body, "{}", elements.next()?);
        for element in elements {
            let _ = write!(body, ", {element}");
        }
        let number = self.sets.len();
        let name = self.sets.entry(body).or_insert_with_key(|body| {
            let _ = writeln!(self.written, "  {keyword} {keyword}_{number} {{\n{body} }}\n  }}");
            format!("@{keyword}_{number}")
        });
        Some(name.clone())
    }

    /// Defines a set, and returns the name by which a rule refers to it. Returns `None` if the set would be empty.
    pub fn set(&mut self, kind: &str, elements: impl IntoIterator<Item = impl Display>) -> Option<String> {
        self.define("set", kind, elements)
    }

    /// Defines a set of those addresses that belong to `family`, as `set` does.
    pub fn addresses(&mut self, family: Family, addresses: impl Iterator<Item = IpAddr>) -> Option<String> {
        self.set(family.address_type(), addresses.filter(|address| Family::of(*address) == family))
    }

    /// Writes a chain that gives each address its verdict, and drops the packets of any other address.
    pub fn dispatch(&mut self, name: &str, end: &str, verdicts: &[(IpAddr, String)]) {
        let mut rules = Vec::new();
        for family in [Family::V4, Family::V6] {
            let own = verdicts.iter().filter(|(address, _)| Family::of(*address) == family);
            let kind = format!("{} : verdict", family.address_type());
            let map = self.define("map", &kind, own.map(|(address, verdict)| format!("{address} : {verdict}")));
            rules.extend(map.map(|map| format!("{} {end} vmap {map}", family.header())));
        }
        self.chain(name, rules.into_iter().chain(["drop".into()]));
    }

    pub fn chain(&mut self, name: &str, lines: impl IntoIterator<Item = String>) {
        let _ = writeln!(self.written, "  chain {name} {{");
        for line in lines {
            let _ = writeln!(self.written, "    {line}");
        }
        self.written += "  }\n";
    }
}

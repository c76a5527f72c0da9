//! A model of packet filters that fits iptables and nftables, and what it does with a pod's first packet.
//!
//! The model knows only the common matches. A packet counts as dropped only if that is certain, so a rule that the
//! model does not understand may let a packet through, but never drops one.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use kubestead_spec::Cidr;
use kubestead_spec::survey::Port;

/// The kernel refuses deeper jumps than this.
const MAX_DEPTH: usize = 16;
/// How the names begin of the links that lead to pods, under each network plugin.
const POD_LINKS: [&str; 9] = ["veth", "kubestead", "cni", "flannel", "cali", "vxlan", "tunl", "lxc", "cilium"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Hook {
    Input,
    Forward,
}

/// The first packet of a connection from a pod. Its addresses may be any within these ranges.
pub(super) struct Packet {
    pub hook: Hook,
    pub from: Cidr,
    pub to: Cidr,
    pub port: Port,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Program {
    Iptables,
    Nftables,
}

pub(super) struct Table {
    pub program: Program,
    pub name: String,
    pub chains: BTreeMap<String, Chain>,
}

#[derive(Default)]
pub(super) struct Chain {
    pub hook: Option<Hook>,
    /// The text of the chain's policy, if that drops.
    pub dropping_policy: Option<String>,
    pub rules: Vec<Rule>,
}

pub(super) struct Rule {
    pub text: String,
    pub conditions: Vec<Condition>,
    pub action: Action,
}

pub(super) enum Action {
    Accept,
    /// The packet is dropped or rejected.
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// The condition that a field has one of some values.
#[derive(Clone)]
pub(super) struct Condition {
    field: Field,
    values: Vec<String>,
    is_negated: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Field {
    Family,
    Source,
    Destination,
    Protocol,
    Port,
    /// The link that a packet comes in by or leaves by.
    Link,
    /// The state of a packet's connection.
    State,
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    Maybe,
    Yes,
}

impl From<bool> for Match {
    fn from(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }
}

/// The rule or policy that drops a packet.
#[derive(Clone, Copy)]
pub(super) struct Dropped<'a> {
    pub table: &'a Table,
    /// The chain at which the packet entered the table.
    pub base_chain: &'a str,
    pub chain: &'a str,
    pub rule: &'a str,
}

#[derive(Clone, Copy)]
enum Outcome<'a> {
    /// The packet is accepted, or may be.
    Passes,
    Returns,
    Dropped {
        chain: &'a str,
        rule: &'a str,
    },
}

/// Splits a rule into words. Quoted text and a set in braces are one word each, and quotes are removed.
pub(super) fn words(rule: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut is_quoted = false;
    let mut is_in_set = false;
    let mut characters = rule.chars();
    while let Some(mut character) = characters.next() {
        match character {
            '"' => {
                is_quoted = !is_quoted;
                continue;
            }
            '\\' => character = characters.next().unwrap_or(character),
            '{' | '}' if !is_quoted => is_in_set = character == '{',
            ' ' if !is_quoted && !is_in_set => {
                words.push(String::new());
                continue;
            }
            _ => {}
        }
        if let Some(word) = words.last_mut() {
            word.push(character);
        }
    }
    words
}

fn address_matches(value: &str, addresses: Cidr) -> Match {
    let single = || value.parse::<Ipv4Addr>().ok().map(|address| Cidr::around(address, 32));
    match value.parse::<Cidr>().ok().or_else(single) {
        Some(range) if !range.overlaps(addresses) => Match::No,
        Some(range) if range.length() <= addresses.length() => Match::Yes,
        _ => Match::Maybe,
    }
}

fn port_matches(value: &str, port: u16) -> Match {
    let (first, last) = value.split_once([':', '-']).unwrap_or((value, value));
    match (first.parse::<u16>(), last.parse::<u16>()) {
        (Ok(first), Ok(last)) => (first..=last).contains(&port).into(),
        _ => Match::Maybe,
    }
}

fn link_matches(value: &str) -> Match {
    let stem = value.trim_end_matches(['+', '*']);
    let may_be = |link: &&str| stem.starts_with(*link) || (stem != value && link.starts_with(stem));
    if POD_LINKS.iter().any(may_be) { Match::Maybe } else { Match::No }
}

impl Condition {
    /// `values` is one value, or a list with commas that may be in braces.
    pub fn new(field: Field, values: &str, is_negated: bool) -> Self {
        let values = values.trim_matches(['{', '}']).split(',').map(|value| value.trim().to_lowercase()).collect();
        Self { field, values, is_negated }
    }

    pub fn unknown() -> Self {
        Self::new(Field::Unknown, "", false)
    }

    fn matches(&self, packet: &Packet) -> Match {
        let (protocols, port) = match packet.port {
            Port::Tcp(port) => (["tcp", "6", "all"], port),
            Port::Udp(port) => (["udp", "17", "all"], port),
        };
        let one = |value: &str| -> Match {
            match self.field {
                // The survey does not list the elements of named sets.
                _ if value.starts_with('@') => Match::Maybe,
                Field::Family => matches!(value, "ip" | "ipv4").into(),
                Field::Source => address_matches(value, packet.from),
                Field::Destination => address_matches(value, packet.to),
                Field::Protocol => protocols.contains(&value).into(),
                Field::Port => port_matches(value, port),
                Field::Link => link_matches(value),
                // A packet to a Service has been translated.
                Field::State if value == "dnat" => Match::Maybe,
                Field::State => (value == "new").into(),
                Field::Unknown => Match::Maybe,
            }
        };
        match self.values.iter().map(|value| one(value)).max().unwrap_or(Match::Maybe) {
            Match::Maybe => Match::Maybe,
            certain => ((certain == Match::Yes) != self.is_negated).into(),
        }
    }
}

impl Table {
    fn walk<'a>(&'a self, name: &str, packet: &Packet, depth: usize) -> Outcome<'a> {
        // A target that is no chain, such as LOG, decides nothing.
        let Some((name, chain)) = self.chains.get_key_value(name) else { return Outcome::Returns };
        if depth > MAX_DEPTH {
            return Outcome::Passes;
        }
        let mut may_have_returned = false;
        for rule in &chain.rules {
            let matched = rule.conditions.iter().map(|condition| condition.matches(packet)).min().unwrap_or(Match::Yes);
            let outcome = match &rule.action {
                _ if matched == Match::No => continue,
                Action::Accept => Outcome::Passes,
                Action::Drop => Outcome::Dropped { chain: name, rule: &rule.text },
                Action::Return => Outcome::Returns,
                Action::Goto(target) => self.walk(target, packet, depth + 1),
                Action::Jump(target) => match self.walk(target, packet, depth + 1) {
                    Outcome::Returns => continue,
                    decided => decided,
                },
            };
            match (outcome, matched) {
                (Outcome::Passes, _) => return Outcome::Passes,
                (Outcome::Dropped { .. }, Match::Yes) if !may_have_returned => return outcome,
                (_, Match::Yes) => return Outcome::Returns,
                (Outcome::Returns, _) => may_have_returned = true,
                (Outcome::Dropped { .. }, _) => {}
            }
        }
        Outcome::Returns
    }

    /// Returns what drops the packet, if anything is certain to.
    pub fn drops<'a>(&'a self, packet: &Packet) -> Option<Dropped<'a>> {
        self.chains.iter().filter(|(_, chain)| chain.hook == Some(packet.hook)).find_map(|(name, base)| {
            let (chain, rule) = match self.walk(name, packet, 0) {
                Outcome::Passes => return None,
                Outcome::Returns => (name.as_str(), base.dropping_policy.as_deref()?),
                Outcome::Dropped { chain, rule } => (chain, rule),
            };
            Some(Dropped { table: self, base_chain: name, chain, rule })
        })
    }
}

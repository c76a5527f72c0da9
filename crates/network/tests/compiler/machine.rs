//! Runs packets through the text of a table. It panics on what it does not know, and on what nft would refuse.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use kubestead_sim::policy::{Connection, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Datum {
    Address(IpAddr),
    Port(u16),
}

#[derive(Clone, Copy)]
enum Field {
    Source { ipv6: bool },
    Destination { ipv6: bool },
    Port,
}

enum Match {
    Range { field: Field, range: IpNet, negated: bool },
    Member(Vec<Field>, String),
    Outside(Field, Vec<IpNet>),
    Protocol(Protocol),
    Ports(Vec<RangeInclusive<u16>>),
    Established,
}

enum Verdict {
    Accept,
    Drop,
    Jump(String),
    Goto(String),
    Map(Field, String),
}

struct Rule(Vec<Match>, Verdict);

/// A set, or a map if its elements have verdicts.
struct Set {
    types: String,
    elements: BTreeMap<Vec<Datum>, Option<Verdict>>,
}

#[derive(Default)]
pub struct Machine {
    sets: BTreeMap<String, Set>,
    chains: BTreeMap<String, Vec<Rule>>,
    /// The hook of each base chain.
    hooks: BTreeMap<String, String>,
}

/// nft's limits.
const LONGEST_NAME: usize = 255;
const LONGEST_COMMENT: usize = 128;
const DEEPEST: usize = 16;

impl Datum {
    fn parse(text: &str) -> Self {
        let datum = text.parse().map(Self::Address).or_else(|_| text.parse().map(Self::Port));
        datum.unwrap_or_else(|_| panic!("`{text}` is no address or port"))
    }

    fn type_name(self) -> &'static str {
        match self {
            Self::Address(address) => Field::Source { ipv6: address.is_ipv6() }.type_name(),
            Self::Port(_) => Field::Port.type_name(),
        }
    }
}

impl Field {
    fn parse(header: &str, name: &str) -> Self {
        match (header, name) {
            ("ip" | "ip6", "saddr") => Self::Source { ipv6: header == "ip6" },
            ("ip" | "ip6", "daddr") => Self::Destination { ipv6: header == "ip6" },
            ("th", "dport") => Self::Port,
            _ => panic!("`{header} {name}` is no field"),
        }
    }

    fn type_name(self) -> &'static str {
        match self {
            Self::Source { ipv6: false } | Self::Destination { ipv6: false } => "ipv4_addr",
            Self::Source { ipv6: true } | Self::Destination { ipv6: true } => "ipv6_addr",
            Self::Port => "inet_service",
        }
    }

    /// Nothing if the packet is of the other family.
    fn read(self, packet: Connection) -> Option<Datum> {
        let (address, ipv6) = match self {
            Self::Source { ipv6 } => (packet.source, ipv6),
            Self::Destination { ipv6 } => (packet.destination, ipv6),
            Self::Port => return Some(Datum::Port(packet.port)),
        };
        (address.is_ipv6() == ipv6).then_some(Datum::Address(address))
    }
}

impl Verdict {
    fn parse(words: &[&str]) -> Option<Self> {
        match words {
            ["accept"] => Some(Self::Accept),
            ["drop"] => Some(Self::Drop),
            ["jump", chain] => Some(Self::Jump((*chain).into())),
            ["goto", chain] => Some(Self::Goto((*chain).into())),
            [header, name, "vmap", map] => Some(Self::Map(Field::parse(header, name), map.strip_prefix('@')?.into())),
            _ => None,
        }
    }
}

fn parse_ports(words: &[&str]) -> Vec<RangeInclusive<u16>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        first.trim().parse().unwrap()..=last.trim().parse().unwrap()
    };
    let mut ranges: Vec<RangeInclusive<u16>> = words.join(" ").split(',').map(range).collect();
    ranges.sort_by_key(|range| *range.start());
    assert!(ranges.iter().all(|range| !range.is_empty()), "a range is backwards in {words:?}");
    assert!(ranges.windows(2).all(|pair| pair[0].end() < pair[1].start()), "ports overlap in {words:?}");
    ranges
}

impl Match {
    /// The first match, and the words after it.
    fn parse<'a>(words: &'a [&'a str]) -> (Self, &'a [&'a str]) {
        let range = |header, name, text: &str, negated| {
            let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            let field = Field::parse(header, name);
            let range = range.unwrap_or_else(|_| panic!("{words:?} is unknown"));
            assert_eq!(field.type_name(), Datum::Address(range.addr()).type_name(), "{words:?}");
            Self::Range { field, range, negated }
        };
        match words {
            ["ct", "state", "established,related", rest @ ..] => (Self::Established, rest),
            ["meta", "l4proto", name, rest @ ..] => {
                let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.name().to_lowercase() == *name);
                (Self::Protocol(protocol.unwrap_or_else(|| panic!("`{name}` is no protocol"))), rest)
            }
            ["th", "dport", "{", rest @ ..] => {
                let end = rest.iter().position(|word| *word == "}").expect("the ports end");
                (Self::Ports(parse_ports(&rest[..end])), &rest[end + 1..])
            }
            [header, name, ".", second_header, second_name, set, rest @ ..] if set.starts_with('@') => {
                let fields = vec![Field::parse(header, name), Field::parse(second_header, second_name)];
                (Self::Member(fields, set[1..].into()), rest)
            }
            [header, name, set, rest @ ..] if set.starts_with('@') => {
                (Self::Member(vec![Field::parse(header, name)], set[1..].into()), rest)
            }
            [header, name, "!=", "{", rest @ ..] => {
                let end = rest.iter().position(|word| *word == "}").expect("the ranges end");
                let holes: Vec<IpNet> =
                    rest[..end].iter().map(|word| word.trim_end_matches(',').parse().unwrap()).collect();
                assert!(
                    holes.iter().all(|one| holes.iter().filter(|other| one.contains(*other)).count() == 1),
                    "{holes:?} overlap"
                );
                (Self::Outside(Field::parse(header, name), holes), &rest[end + 1..])
            }
            [header, name, "!=", text, rest @ ..] => (range(header, name, text, true), rest),
            [header, name, text, rest @ ..] => (range(header, name, text, false), rest),
            _ => panic!("{words:?} is no match or verdict"),
        }
    }

    fn fields(&self) -> &[Field] {
        match self {
            Self::Range { field, .. } | Self::Outside(field, _) => std::slice::from_ref(field),
            Self::Member(fields, _) => fields,
            _ => &[],
        }
    }
}

impl Rule {
    fn parse(line: &str) -> Self {
        let words: Vec<&str> = line.split_whitespace().collect();
        let mut rest = words.as_slice();
        let mut matches = Vec::new();
        let verdict = loop {
            if let Some(verdict) = Verdict::parse(rest) {
                break verdict;
            }
            let (found, after) = Match::parse(rest);
            matches.push(found);
            rest = after;
        };
        let key = if let Verdict::Map(field, _) = &verdict { Some(field) } else { None };
        let uses = |name| matches.iter().flat_map(Match::fields).chain(key).any(|field| field.type_name() == name);
        assert!(!(uses("ipv4_addr") && uses("ipv6_addr")), "`{line}` mixes the families");
        Self(matches, verdict)
    }
}

impl Set {
    fn parse(is_map: bool, body: &[&str]) -> Self {
        let (types, elements) = match body {
            [types] => (types, None),
            [types, line] => {
                let elements = line.strip_prefix("elements = {").and_then(|rest| rest.strip_suffix('}'));
                (types, Some(elements.unwrap_or_else(|| panic!("`{line}` lists no elements"))))
            }
            _ => panic!("{body:?} is no set"),
        };
        let types = types.strip_prefix("type ").expect("a set starts with its type");
        assert_eq!(types.ends_with(" : verdict"), is_map, "{body:?}");
        let mut set = Self { types: types.into(), elements: BTreeMap::new() };
        for element in elements.into_iter().flat_map(|list| list.split(',')).map(str::trim) {
            let (key, verdict) = element.split_once(" : ").map_or((element, None), |(key, verdict)| {
                (key, Some(Verdict::parse(&verdict.split(' ').collect::<Vec<_>>()).expect("a map holds verdicts")))
            });
            let key: Vec<Datum> = key.split(" . ").map(Datum::parse).collect();
            assert_eq!(type_of(key.iter().map(|datum| datum.type_name()), verdict.is_some()), types, "{element}");
            assert!(set.elements.insert(key, verdict).is_none(), "`{element}` repeats");
        }
        set
    }
}

fn type_of(parts: impl Iterator<Item = &'static str>, is_map: bool) -> String {
    parts.collect::<Vec<_>>().join(" . ") + if is_map { " : verdict" } else { "" }
}

impl Machine {
    pub fn parse(text: &str) -> Self {
        let mut machine = Self::default();
        let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        for block in lines.split_inclusive(|line| *line == "}") {
            let [head, body @ .., "}"] = block else { panic!("{block:?} is no block") };
            let [kind, name, "{"] = head.split(' ').collect::<Vec<_>>()[..] else { panic!("`{head}` starts no block") };
            let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-./".contains(letter));
            assert!(is_plain && name.starts_with(char::is_alphabetic) && name.len() <= LONGEST_NAME, "{head}");
            let is_new = match kind {
                "set" | "map" => machine.sets.insert(name.into(), Set::parse(kind == "map", body)).is_none(),
                "chain" => machine.add_chain(name, body),
                _ => panic!("`{head}` starts no block"),
            };
            assert!(is_new, "{name} is defined twice");
        }
        // The rules of input chains are not parsed, but what they name must exist too.
        for line in lines.iter().filter(|line| !line.starts_with("comment ")) {
            let words: Vec<&str> = line.split([' ', ',']).collect();
            for pair in words.windows(2) {
                if let Some(set) = pair[1].strip_prefix('@').filter(|name| !["th", "nh", "ll", "ih"].contains(name)) {
                    assert!(machine.sets.contains_key(set), "there is no set {set}");
                } else if let ["jump" | "goto", chain] = *pair {
                    assert!(machine.chains.contains_key(chain), "there is no chain {chain}");
                    assert!(!machine.hooks.contains_key(chain), "{chain} is a base chain");
                }
            }
        }
        machine.check_types();
        machine
    }

    fn add_chain(&mut self, name: &str, mut body: &[&str]) -> bool {
        while let [line, rest @ ..] = body {
            if let Some(hook) = line.strip_prefix("type filter hook ") {
                let (hook, _) = hook.split_once(" priority ").expect("a hook has a priority");
                assert!(["forward", "input"].contains(&hook) && !line.contains("policy drop"), "`{line}` is unknown");
                self.hooks.insert(name.into(), hook.into());
                body = if hook == "input" { &[] } else { rest };
            } else if let Some(comment) = line.strip_prefix("comment \"").and_then(|rest| rest.strip_suffix('"')) {
                assert!(comment.len() <= LONGEST_COMMENT && !comment.contains('"'), "nft refuses `{line}`");
                body = rest;
            } else {
                break;
            }
        }
        self.chains.insert(name.into(), body.iter().copied().map(Rule::parse).collect()).is_none()
    }

    fn check_types(&self) {
        let check = |fields: &[Field], set: &String, is_map| {
            assert_eq!(type_of(fields.iter().map(|field| field.type_name()), is_map), self.sets[set].types, "{set}");
        };
        for Rule(matches, verdict) in self.chains.values().flatten() {
            for found in matches {
                if let Match::Member(fields, set) = found {
                    check(fields, set, false);
                }
            }
            if let Verdict::Map(field, map) = verdict {
                check(&[*field], map, true);
            }
        }
    }

    /// Whether the node forwards a packet, which is a connection's first unless `established`.
    pub fn passes(&self, packet: Connection, established: bool) -> bool {
        let mut forward = self.hooks.iter().filter(|(_, hook)| *hook == "forward");
        forward.all(|(chain, _)| self.run(chain, packet, established, 0).unwrap_or(true))
    }

    /// Nothing if the chain ends without a verdict.
    fn run(&self, chain: &str, packet: Connection, established: bool, depth: usize) -> Option<bool> {
        assert!(depth < DEEPEST, "chains loop or nest too deeply at {chain}");
        let look_up = |fields: &[Field], set: &str| {
            self.sets[set].elements.get(&fields.iter().map(|field| field.read(packet)).collect::<Option<Vec<_>>>()?)
        };
        let holds = |found: &Match| match found {
            Match::Range { field, range, negated } => {
                matches!(field.read(packet), Some(Datum::Address(address)) if range.contains(&address) != *negated)
            }
            Match::Outside(field, holes) => {
                matches!(field.read(packet), Some(Datum::Address(address)) if !holes.iter().any(|hole| hole.contains(&address)))
            }
            Match::Member(fields, set) => look_up(fields, set).is_some(),
            Match::Protocol(protocol) => *protocol == packet.protocol,
            Match::Ports(ranges) => ranges.iter().any(|range| range.contains(&packet.port)),
            Match::Established => established,
        };
        for Rule(_, verdict) in self.chains[chain].iter().filter(|Rule(matches, _)| matches.iter().all(holds)) {
            let verdict = match verdict {
                Verdict::Map(field, map) => look_up(&[*field], map).and_then(Option::as_ref),
                verdict => Some(verdict),
            };
            match verdict {
                None => {}
                Some(Verdict::Accept) => return Some(true),
                Some(Verdict::Drop) => return Some(false),
                Some(Verdict::Goto(next)) => return self.run(next, packet, established, depth + 1),
                Some(Verdict::Jump(next)) => {
                    if let Some(passes) = self.run(next, packet, established, depth + 1) {
                        return Some(passes);
                    }
                }
                Some(Verdict::Map(..)) => panic!("a map cannot hold a map"),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = r#"
        set named {
            type ipv4_addr . inet_service
            elements = { 10.0.0.1 . 53 }
        }
        map inward {
            type ipv4_addr : verdict
            elements = { 10.0.0.1 : goto guarded, 10.0.0.2 : accept }
        }
        chain policy {
            comment "red/policy"
            meta l4proto udp ip daddr . th dport @named accept
            ip saddr != 10.0.1.0/24 meta l4proto tcp th dport { 80, 100-200 } accept
        }
        chain guarded {
            jump policy
            drop
        }
        chain forward {
            type filter hook forward priority 0; policy accept;
            ct state established,related accept
            ip daddr vmap @inward
            ip daddr != 192.0.2.1 drop
        }
    "#;

    #[test]
    fn a_table_means_what_it_does_to_nft() {
        for (source, destination, protocol, port, passes) in [
            ("10.0.1.1", "10.0.0.1", Protocol::Udp, 53, true),
            ("10.0.1.1", "10.0.0.1", Protocol::Tcp, 80, false),
            ("10.0.2.1", "10.0.0.1", Protocol::Tcp, 200, true),
            ("10.0.2.1", "10.0.0.1", Protocol::Tcp, 201, false),
            ("10.0.2.1", "10.0.0.2", Protocol::Sctp, 1, true),
            ("10.0.2.1", "10.0.0.3", Protocol::Sctp, 1, false),
            ("fd00::1", "fd00::2", Protocol::Sctp, 1, true),
        ] {
            let source = source.parse().unwrap();
            let destination = destination.parse().unwrap();
            let machine = Machine::parse(TABLE);
            let packet = Connection { source, destination, protocol, port };
            assert_eq!(
                [false, true].map(|established| machine.passes(packet, established)),
                [passes, true],
                "{packet:?}"
            );
        }
    }

    #[test]
    fn a_faulty_table_is_refused() {
        for (right, wrong) in [
            ("@named", "@other"),
            ("goto guarded", "goto other"),
            ("10.0.0.2 : accept", "10.0.0.1 : accept"),
            ("10.0.0.2 : accept", "fd00::2 : accept"),
            ("80, 100", "100, 100"),
            ("ip daddr vmap", "ip6 daddr vmap"),
            ("chain forward", "chain guarded"),
            ("jump policy", "reject"),
        ] {
            assert!(std::panic::catch_unwind(|| Machine::parse(&TABLE.replace(right, wrong))).is_err(), "{wrong}");
        }
    }
}

//! Compiles one node's policy rules: egress rules for what its pods send, and ingress rules for what they receive.
//!
//! Both kinds of rule see a packet after its Service address has been translated, and before its source address is.
//! Every lookup that finds nothing ends in `drop`, so an address in this node's pod range is blocked unless a known pod
//! has it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use kubestead_spec::layout::port;

use super::directory::Directory;
use super::isolation;
use super::model::{Peer, Port, Rule, World};
use super::scope::Scope;
use super::selector::Selector;
use super::text::{Family, Text};

const REPLIES: &str = "ct state established,related accept";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    fn name(self) -> &'static str {
        if self == Self::Ingress { "ingress" } else { "egress" }
    }

    /// Returns the header fields that hold the address of the policy's pod and the address of its peer, in that order.
    fn ends(self) -> (&'static str, &'static str) {
        if self == Self::Ingress { ("daddr", "saddr") } else { ("saddr", "daddr") }
    }
}

/// Part of a rule, with its address family if it applies to only one.
type Match = (Option<Family>, String);
/// A selector of namespaces (`Ok`) or the name of one namespace (`Err`), and a selector of pods.
type Selection<'a> = (Result<&'a Selector, &'a str>, &'a Selector);

struct Compiler<'a> {
    scope: &'a Scope,
    directory: &'a Directory<'a>,
    text: Text,
    /// For each port name and protocol, the index of each pod that has such a port, with the port's number in that pod.
    ports: HashMap<(&'a str, &'a str), Vec<(usize, u16)>>,
    selections: HashMap<Selection<'a>, Vec<(Family, String)>>,
    named: HashMap<(Direction, &'a str, &'a str), Vec<Match>>,
}

/// Formats port ranges as nft requires them in a set: sorted, and with overlapping or adjacent ranges merged.
fn merged(mut ranges: Vec<(u16, u16)>) -> String {
    ranges.sort_unstable();
    ranges.dedup_by(|next, last| {
        let touches = next.0 <= last.1.saturating_add(1);
        last.1 = if touches { last.1.max(next.1) } else { last.1 };
        touches
    });
    let word = |(first, last): &(u16, u16)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    ranges.iter().map(word).collect::<Vec<_>>().join(", ")
}

impl<'a> Compiler<'a> {
    fn new(directory: &'a Directory<'a>, scope: &'a Scope) -> Self {
        let mut ports = HashMap::<_, Vec<_>>::new();
        for (place, member) in directory.members.iter().enumerate() {
            for (name, protocol, number) in &member.pod.ports {
                ports.entry((name.as_str(), *protocol)).or_default().push((place, *number));
            }
        }
        Self { scope, directory, text: Text::default(), ports, selections: HashMap::new(), named: HashMap::new() }
    }

    fn peer(&mut self, peer: &'a Peer, namespace: &'a str, direction: Direction) -> Vec<Match> {
        let Self { scope, directory, text, selections, .. } = self;
        let (_, end) = direction.ends();
        let on = |family: Family, what: &str| (Some(family), format!("{} {end} {what} ", family.header()));
        match peer {
            Peer::Pods { namespaces, pods } => {
                let sets = selections.entry((namespaces.as_ref().ok_or(namespace), pods)).or_insert_with(|| {
                    let places = namespaces.as_ref().map_or_else(
                        || directory.in_namespace(namespace, pods),
                        |namespaces| directory.in_namespaces(namespaces, pods),
                    );
                    let set =
                        |family| Some((family, text.addresses(family, directory.addresses(places.iter().copied()))?));
                    scope.families().filter_map(set).collect()
                });
                sets.iter().map(|(family, set)| on(*family, set)).collect()
            }
            Peer::Block { range, except } => {
                let family = Family::of(range.addr());
                let covers =
                    |address: &IpAddr| range.contains(address) && !except.iter().any(|hole| hole.contains(address));
                // The exceptions go in one set, because a rule can hold only a limited number of tests. They are
                // aggregated because nft refuses a set in which one range contains another.
                let holes = IpNet::aggregate(
                    &except.iter().filter(|hole| Family::of(hole.addr()) == family).copied().collect(),
                );
                let holes = holes.iter().map(IpNet::to_string).collect::<Vec<_>>().join(", ");
                let outside = if holes.is_empty() { holes } else { on(family, &format!("!= {{ {holes} }}")).1 };
                let block = (Some(family), on(family, &range.to_string()).1 + &outside);
                // A block that allows a node's address also allows that node's overlay address. This matters, for
                // example, when an API server calls a webhook.
                let tunnels = scope
                    .tunnels
                    .iter()
                    .filter(|(node, own)| direction == Direction::Ingress && covers(node) && !covers(own));
                [block]
                    .into_iter()
                    .chain(text.addresses(family, tunnels.map(|(_, own)| *own)).map(|set| on(family, &set)))
                    .collect()
            }
        }
    }

    /// Returns the matches for a named port. The name refers to a port of the destination pod, and each pod has its own
    /// number for it.
    fn named_port(&mut self, name: &'a str, protocol: &'a str, direction: Direction) -> Vec<Match> {
        let Self { scope, directory, text, ports, named, .. } = self;
        let make = || {
            let holders = ports.get(&(name, protocol)).into_iter().flatten();
            let holders =
                holders.filter(|(place, _)| direction == Direction::Egress || directory.members[*place].is_local);
            let pairs: BTreeSet<(IpAddr, u16)> = holders
                .flat_map(|(place, number)| directory.addresses([*place]).map(|address| (address, *number)))
                .collect();
            let set = |family: Family| {
                let own = pairs.iter().filter(|(address, _)| Family::of(*address) == family);
                let set = text.set(
                    &format!("{} . inet_service", family.address_type()),
                    own.map(|(address, number)| format!("{address} . {number}")),
                )?;
                Some((Some(family), format!("meta l4proto {protocol} {} daddr . th dport {set} ", family.header())))
            };
            scope.families().filter_map(set).collect()
        };
        named.entry((direction, name, protocol)).or_insert_with(make).clone()
    }

    fn ports(&mut self, ports: &'a [(&'static str, Port)], direction: Direction) -> Vec<Match> {
        let mut matches = Vec::new();
        let mut ranges = BTreeMap::<&str, Vec<(u16, u16)>>::new();
        for (protocol, port) in ports {
            match port {
                Port::Any => matches.push((None, format!("meta l4proto {protocol} "))),
                Port::Range(first, last) => ranges.entry(protocol).or_default().push((*first, *last)),
                Port::Named(name) => matches.extend(self.named_port(name, protocol, direction)),
            }
        }
        let numbered = ranges
            .into_iter()
            .map(|(protocol, ranges)| (None, format!("meta l4proto {protocol} th dport {{ {} }} ", merged(ranges))));
        numbered.chain(matches).collect()
    }

    fn rule(&mut self, rule: &'a Rule, namespace: &'a str, direction: Direction) -> Vec<String> {
        let all = || vec![(None, String::new())];
        let peers = rule
            .peers
            .as_ref()
            .map_or_else(all, |peers| peers.iter().flat_map(|peer| self.peer(peer, namespace, direction)).collect());
        let ports = rule.ports.as_ref().map_or_else(all, |ports| self.ports(ports, direction));
        let pairs = peers.iter().flat_map(|peer| ports.iter().map(move |port| (peer, port)));
        let possible = pairs.filter(|((one, _), (other, _))| one.zip(*other).is_none_or(|(one, other)| one == other));
        possible.map(|((_, peer), (_, port))| format!("{peer}{port}accept")).collect()
    }

    /// Writes the chains for one direction: one for each policy that selects a local pod, one for each combination of
    /// those policies, and one that dispatches by the pod's address.
    fn direction(&mut self, world: &'a World, direction: Direction) {
        let directory = self.directory;
        let name = direction.name();
        let mut count = 0;
        let mut selected = vec![Vec::new(); directory.members.len()];
        for ((namespace, title), policy) in &world.policies {
            let Some(rules) = (if direction == Direction::Ingress { &policy.ingress } else { &policy.egress }) else {
                continue;
            };
            let mut local = directory.in_namespace(namespace, &policy.pods);
            local.retain(|place| directory.members[*place].is_local);
            if !local.is_empty() {
                // The title is a comment for people who read the table. nft limits a comment to 128 bytes.
                let title: String = format!("{namespace}/{title}")
                    .chars()
                    .filter(|c| c.is_ascii_alphanumeric() || "./-".contains(*c))
                    .take(120)
                    .collect();
                let lines: Vec<String> = rules.iter().flat_map(|rule| self.rule(rule, namespace, direction)).collect();
                self.text.chain(
                    &format!("{name}_policy_{count}"),
                    [format!("comment \"{title}\"")].into_iter().chain(lines),
                );
                for place in local {
                    selected[place].push(count);
                }
                count += 1;
            }
        }
        let mut groups = HashMap::from([(&[][..], "accept".to_owned())]);
        let mut verdicts = Vec::from_iter(self.scope.check_pod_verdict());
        for (member, policies) in directory.members.iter().zip(&selected).filter(|(member, _)| member.is_local) {
            let number = groups.len();
            let verdict = groups.entry(policies).or_insert_with(|| {
                let jumps = policies.iter().map(|policy| format!("jump {name}_policy_{policy}"));
                self.text.chain(&format!("{name}_pods_{number}"), jumps.chain(["drop".into()]));
                format!("goto {name}_pods_{number}")
            });
            verdicts.extend(member.addresses.iter().map(|address| (*address, verdict.clone())));
        }
        self.text.dispatch(name, direction.ends().0, &verdicts);
    }

    /// Returns the rules that send the packets of this node's pods to `chain`.
    fn entries(&self, end: &str, chain: &str) -> Vec<String> {
        self.scope
            .own
            .iter()
            .map(|range| format!("{} {end} {range} goto {chain}", Family::of(range.addr()).header()))
            .collect()
    }

    /// Writes a base chain on the forward hook that leads to `chain`. Each check has its own base chain, because
    /// `accept` ends only one base chain and a packet must pass them all.
    fn hook(&mut self, place: usize, end: &str, chain: &str) {
        let local = self.directory.members.iter().filter(|member| member.is_local).flat_map(|member| &member.addresses);
        // A packet that a pod sends to its own Service may come back to the same pod.
        let to_itself = |family: Family| {
            let header = family.header();
            let kind = family.address_type();
            let own = local
                .clone()
                .filter(|address| Family::of(**address) == family)
                .map(|address| format!("{address} . {address}"));
            Some(format!("{header} saddr . {header} daddr {} accept", self.text.set(&format!("{kind} . {kind}"), own)?))
        };
        let to_itself: Vec<String> = self.scope.families().filter_map(to_itself).collect();
        let head = vec![format!("type filter hook forward priority filter - {}", 4 - place), REPLIES.into()];
        self.text.chain(&format!("forward_{chain}"), [head, to_itself, self.entries(end, chain)].concat());
    }
}

/// Returns the sets and chains to put inside an nftables table. The same inputs always give the same text.
pub fn compile(world: &World, scope: &Scope) -> String {
    let directory = Directory::new(world, scope);
    let mut compiler = Compiler::new(&directory, scope);
    for (place, direction) in [Direction::Egress, Direction::Ingress].into_iter().enumerate() {
        compiler.direction(world, direction);
        compiler.hook(place, direction.ends().0, direction.name());
    }
    if scope.isolate {
        let mut verdicts = isolation::chains(&directory, scope, &mut compiler.text);
        verdicts.extend(scope.check_pod_verdict());
        compiler.text.dispatch("isolation", "saddr", &verdicts);
        compiler.hook(2, "saddr", "isolation");
    }
    // Egress policies treat a pod's own node like any other peer, except that the node's name server is always allowed.
    let head = [
        "type filter hook input priority filter - 4".into(),
        REPLIES.into(),
        "iif lo accept".into(),
        "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept".into(),
        format!("meta l4proto {{ tcp, udp }} th dport {} accept", port::DNS),
        // Every link has link-local addresses, even if the cluster has no IPv6, and no policy covers them.
        r#"iifname "veth*" ip6 saddr fe80::/10 drop"#.into(),
    ];
    let entries = compiler.entries("saddr", Direction::Egress.name());
    compiler.text.chain("input_egress", head.into_iter().chain(entries));
    compiler.text.written
}

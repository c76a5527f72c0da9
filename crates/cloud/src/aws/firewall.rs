//! Security groups: one for the machines, and one for the balancer.

use std::collections::BTreeSet;
use std::fmt;

use kubestead_spec::PortRange;
use kubestead_spec::cloud_state::Edit;
use kubestead_spec::cluster::Protocol;

use super::Aws;
use super::inventory::{BALANCER, Inventory, NODES};
use super::query::{Query, ec2};
use super::steps::Step;
use super::xml::Element;

/// For each kind of traffic source, its path in a response and its field in a request.
const SOURCES: [(&str, &str); 4] = [
    ("ipRanges/item/cidrIp", "IpRanges.1.CidrIp"),
    ("groups/item/groupId", "Groups.1.GroupId"),
    ("ipv6Ranges/item/cidrIpv6", "Ipv6Ranges.1.CidrIpv6"),
    ("prefixListIds/item/prefixListId", "PrefixListIds.1.PrefixListId"),
];
const EVERY_PROTOCOL: &str = "-1";

/// An ingress rule with a single source.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    protocol: String,
    ports: Option<(i32, i32)>,
    field: &'static str,
    pub source: String,
}

impl Rule {
    pub fn from_range(protocol: Protocol, ports: PortRange, range: impl ToString) -> Self {
        let ports = Some((ports.first.into(), ports.last.into()));
        Self { protocol: protocol.name().into(), ports, field: SOURCES[0].1, source: range.to_string() }
    }

    pub fn from_group(protocol: Protocol, port: u16, group: &str) -> Self {
        Self { field: SOURCES[1].1, ..Self::from_range(protocol, port.into(), group) }
    }

    fn add_to(&self, query: Query, n: usize) -> Query {
        let key = |field: &str| format!("IpPermissions.{n}.{field}");
        let query = query.with(key("IpProtocol"), &self.protocol).with(key(self.field), &self.source);
        self.ports
            .iter()
            .fold(query, |query, (first, last)| query.with(key("FromPort"), first).with(key("ToPort"), last))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, source, .. } = self;
        match self.ports {
            None if protocol == EVERY_PROTOCOL => write!(f, "everything from {source}"),
            None => write!(f, "protocol {protocol} from {source}"),
            Some((first, last)) if first == last => write!(f, "{protocol} {first} from {source}"),
            Some((first, last)) => write!(f, "{protocol} {first}-{last} from {source}"),
        }
    }
}

pub fn rules(group: Option<&Element>) -> BTreeSet<Rule> {
    let mut rules = BTreeSet::new();
    for entry in group.into_iter().flat_map(|group| group.all("ipPermissions/item")) {
        let protocol = entry.get("ipProtocol");
        let ports = entry.get("fromPort").parse().ok().zip(entry.get("toPort").parse().ok());
        let ports = if protocol == EVERY_PROTOCOL { None } else { ports };
        for (path, field) in SOURCES {
            let rule = |source: &str| Rule { protocol: protocol.into(), ports, field, source: source.into() };
            rules.extend(entry.texts(path).into_iter().map(rule));
        }
    }
    rules
}

/// Returns the steps that change a security group's rules from `have` to `want`. New rules are added before old ones
/// are revoked, so that a client that should keep its access does not lose it meanwhile.
pub fn rule_steps(what: &str, group: Option<&str>, have: &BTreeSet<Rule>, want: &BTreeSet<Rule>) -> Vec<Step> {
    let step = |action, rules: BTreeSet<Rule>, edit: fn(&str, String) -> Edit| {
        let query =
            |id| (1..).zip(&rules).fold(ec2(action).with("GroupId", id), |query, (n, rule)| rule.add_to(query, n));
        let edits = rules.iter().map(|rule| edit(what, rule.to_string())).collect();
        (!rules.is_empty()).then(|| Step { edits, queries: group.map(query).into_iter().collect() })
    };
    let open = step("AuthorizeSecurityGroupIngress", want - have, |what, rule| Edit::new(what, None, Some(rule)));
    let close = step("RevokeSecurityGroupIngress", have - want, |what, rule| Edit::new(what, Some(rule), None));
    open.into_iter().chain(close).collect()
}

impl Inventory {
    /// Returns the rules of the machines' security group in two sets: those that admit the load balancer, and the rest.
    pub fn node_rules(&self) -> (BTreeSet<Rule>, BTreeSet<Rule>) {
        rules(self.group(NODES)).into_iter().partition(|rule| Some(rule.source.as_str()) == self.group_id(BALANCER))
    }
}

impl Aws {
    pub(super) fn group_step(&self, found: &Inventory, role: &str) -> Option<Step> {
        let cluster = self.cluster.name();
        let id = found.owner.map(|id| id.short()).unwrap_or_default();
        let name = format!("kubestead-{cluster}-{id}-{role}");
        let query = ec2("CreateSecurityGroup").with("GroupDescription", "Kept equal to the cluster file by Kubestead");
        let query =
            query.with("GroupName", name).tagged("security-group", &self.tags(found, format!("{cluster}-{role}")));
        let query = found.vpc().map(|vpc| query.with("VpcId", vpc));
        found.group(role).is_none().then(|| Step::make("security group", format!("for the {role}"), query))
    }

    pub(super) fn firewall_steps(&self, found: &Inventory) -> Vec<Step> {
        let group = found.group_id(NODES);
        let openings = self.cluster.spec.firewall.openings();
        let source = group.unwrap_or("the nodes").into();
        let members = Rule { protocol: EVERY_PROTOCOL.into(), ports: None, field: SOURCES[1].1, source };
        let outside = openings
            .iter()
            .flat_map(|open| open.from.iter().map(|from| Rule::from_range(open.protocol, open.port, from)));
        let rules = rule_steps("firewall", group, &found.node_rules().1, &outside.chain([members]).collect());
        self.group_step(found, NODES).into_iter().chain(rules).collect()
    }
}

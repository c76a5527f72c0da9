//! Computes the DNS records that the cluster file calls for, and the edits that bring a zone to them.
//!
//! A TXT record lists a hash of each value that is ours. The hash is listed before the value is written, and a value
//! that is not listed is never removed.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use kubestead_spec::cloud_state::{Record, RecordValue};
use kubestead_spec::cluster::{Cluster, DnsProvider, NodeDecl, ZoneId};
use kubestead_spec::{ClusterId, Digest, Name};

use crate::{Change, Observed, Refusal, Setting};

/// The most addresses for one name. More would not fit into a plain DNS answer of 512 bytes.
const MAX_ADDRESSES: usize = 20;
/// The most bytes of text in one SPF record, so that it fits into a plain DNS answer.
const MAX_SPF: usize = 400;
/// The most SPF includes that a mail receiver follows.
const MAX_INCLUDES: usize = 10;
/// The name of the TXT record that lists our values. All clusters in a zone share it, because a name of two labels
/// would stop a wildcard from matching its parent.
const LISTING: &str = "_kubestead";
/// The number of hashes that, together with the cluster's ID, fill one string of a TXT record.
const HASHES: usize = 17;

/// The edits to a zone. They must be made in the order of the fields.
#[derive(Debug, Default, PartialEq)]
pub struct Edits {
    pub announce: BTreeSet<Record>,
    pub remove: BTreeSet<Record>,
    pub add: BTreeSet<Record>,
    pub retract: BTreeSet<Record>,
}

fn hash(record: &Record) -> String {
    Digest::of(format!("{} {}", record.name, shown(&record.value)).as_bytes()).to_string()[..12].into()
}

fn shown(value: &RecordValue) -> String {
    match value {
        RecordValue::A(address) => format!("A {address}"),
        RecordValue::Cname(name) => format!("CNAME {name}"),
        RecordValue::Alias(name, _) => format!("alias {name}"),
        RecordValue::Txt(text) => format!("TXT {text}"),
        RecordValue::Other(kind) => kind.clone(),
    }
}

fn text(name: impl Into<String>, text: String) -> Record {
    Record { name: name.into(), value: RecordValue::Txt(text) }
}

/// Returns one SPF record if all the addresses fit into it, or else several and a main record that includes them.
/// Returns no record if there are no addresses.
pub fn spf(zone: &ZoneId, name: &str, addresses: &BTreeSet<Ipv4Addr>) -> Result<Vec<Record>, Refusal> {
    let mut lists = Vec::<String>::new();
    let whole = |terms: &str| format!("v=spf1 {terms}-all");
    for term in addresses.iter().map(|address| format!("ip4:{address} ")) {
        match lists.last_mut().filter(|last| whole(last).len() + term.len() <= MAX_SPF) {
            Some(last) => *last += &term,
            None => lists.push(term),
        }
    }
    if lists.len() < 2 {
        return Ok(lists.iter().map(|terms| text(name, whole(terms))).collect());
    }
    let part = |number: usize| if name == "@" { format!("_spf{number}") } else { format!("_spf{number}.{name}") };
    let includes: String =
        (1..=lists.len()).map(|number| format!("include:{} ", zone.absolute(&part(number)))).collect();
    if lists.len() > MAX_INCLUDES || whole(&includes).len() > MAX_SPF {
        let cause = format!("SPF cannot list {} addresses under this name", addresses.len());
        return Err(Refusal::new(cause, "send mail through a relay, or write a record with their range yourself")
            .at("spec.dns.spf"));
    }
    Ok((1..)
        .zip(&lists)
        .map(|(number, terms)| text(part(number), whole(terms)))
        .chain([text(name, whole(&includes))])
        .collect())
}

/// Returns the address at which the internet reaches a node, and from which the node's mail comes.
fn public_address(observed: &Observed, node: &NodeDecl<'_>) -> Option<Ipv4Addr> {
    match &observed.cloud_state {
        Some(cloud_state) => cloud_state.servers.get(&node.name)?.public,
        None => {
            let listed = node.host.and_then(|host| host.address.parse().ok());
            listed.or_else(|| observed.machines.get(&node.name)?.address.or(observed.recorded_address(&node.name)))
        }
    }
}

/// Returns whether the records depend on the nodes' addresses, and not only on the load balancer's.
pub(crate) fn follows_nodes(cluster: &Cluster) -> bool {
    let is_balanced =
        cluster.spec.load_balancer.as_ref().is_some_and(|balancer| balancer.api && !balancer.ports.is_empty());
    cluster.spec.dns.as_ref().is_some_and(|dns| dns.spf || !is_balanced)
}

/// Returns the records that the cluster's zone should have. The nodes in `going` are about to be removed, and are left
/// out.
pub fn wanted(cluster: &Cluster, observed: &Observed, going: &[Name]) -> Result<BTreeSet<Record>, Refusal> {
    let Some((dns, zone)) = cluster.spec.dns.as_ref().zip(cluster.zone()) else { return Ok(BTreeSet::new()) };
    let listed = cluster.nodes();
    let stand_ins =
        listed.iter().filter_map(|node| Some(NodeDecl { name: node.name.stand_in()?, host: None, ..node.clone() }));
    let nodes: Vec<NodeDecl<'_>> =
        listed.iter().cloned().chain(stand_ins).filter(|node| !going.contains(&node.name)).collect();
    let addresses = |counts: &dyn Fn(&NodeDecl<'_>) -> bool| -> Vec<Ipv4Addr> {
        nodes
            .iter()
            .filter(|node| counts(node) && !observed.is_revoked(&node.name))
            .filter_map(|node| public_address(observed, node))
            .collect()
    };
    let balancer = observed.cloud_state.as_ref().and_then(|cloud_state| cloud_state.balancer.as_ref());
    let front = balancer.and_then(|own| own.address.as_ref().map(|address| (address, &own.alias_zone))).map(
        |(address, alias)| match (address.parse(), alias) {
            (Ok(address), _) => RecordValue::A(address),
            (_, Some(alias)) if zone.provider == DnsProvider::Route53 => {
                RecordValue::Alias(address.to_ascii_lowercase(), alias.clone())
            }
            _ => RecordValue::Cname(address.to_ascii_lowercase()),
        },
    );
    let targets = |is_balanced: bool, nodes: Vec<Ipv4Addr>| match &front {
        Some(front) if is_balanced => vec![front.clone()],
        _ => nodes.into_iter().take(MAX_ADDRESSES).map(RecordValue::A).collect(),
    };
    let settings = cluster.spec.load_balancer.as_ref();
    let api = targets(settings.is_some_and(|own| own.api), addresses(&|node| node.is_control_plane()));
    let takes_pods = |node: &NodeDecl<'_>| !node.is_control_plane() || cluster.control_plane_runs_workloads();
    let sites = targets(settings.is_some_and(|own| !own.ports.is_empty()), addresses(&takes_pods));
    let names = cluster
        .api_record()
        .into_iter()
        .map(|name| (name, &api))
        .chain(dns.names.iter().map(|name| (name.clone(), &sites)));
    let mut records: BTreeSet<Record> = names
        .flat_map(|(name, values)| values.iter().map(move |value| Record { name: name.clone(), value: value.clone() }))
        .collect();
    if dns.spf {
        records.extend(spf(
            &zone,
            dns.spf_name.as_deref().unwrap_or("@"),
            &addresses(&|_| true).into_iter().collect(),
        )?);
    }
    Ok(records)
}

fn is_spf(value: &RecordValue) -> bool {
    matches!(value, RecordValue::Txt(text) if text.split(' ').next().is_some_and(|first| first.eq_ignore_ascii_case("v=spf1")))
}

/// Returns whether two values cannot exist under the same name.
fn clash(one: &RecordValue, other: &RecordValue) -> bool {
    use RecordValue::*;
    matches!((one, other), (Cname(_), _) | (_, Cname(_)) | (Alias(..), A(_) | Alias(..)) | (A(_), Alias(..)))
        || (is_spf(one) && is_spf(other))
}

/// Returns the TXT records that list this cluster's values, and the records that they list.
fn ours<'r>(found: &'r BTreeSet<Record>, id: Option<ClusterId>) -> [BTreeSet<&'r Record>; 2] {
    let start = id.map(|id| format!("{id} "));
    let hashes = |record: &'r Record| match &record.value {
        RecordValue::Txt(text) if record.name == LISTING => text.strip_prefix(start.as_ref()?),
        _ => None,
    };
    let listed: BTreeSet<&str> = found.iter().filter_map(hashes).flat_map(|line| line.split(' ')).collect();
    [
        found.iter().filter(|record| hashes(record).is_some()).collect(),
        found.iter().filter(|record| listed.contains(hash(record).as_str())).collect(),
    ]
}

/// Refuses a wanted record that conflicts with somebody else's record, or with another of ours.
fn fit(zone: &ZoneId, wanted: &BTreeSet<Record>, theirs: &[&Record]) -> Result<(), Refusal> {
    for record in wanted {
        let mut neighbours =
            theirs.iter().copied().chain(wanted).filter(|other| other.name == record.name && *other != record);
        if let Some(other) = neighbours.find(|other| clash(&record.value, &other.value)) {
            let cure = if is_spf(&other.value) {
                "set dns.spfName to a name such as _cluster, and include that in your own SPF record"
            } else {
                "remove that record, or choose another name"
            };
            let cause = format!(
                "{} has the record {}, which cannot stand beside ours",
                zone.absolute(&record.name),
                shown(&other.value)
            );
            return Err(Refusal::new(cause, cure).at("spec.dns"));
        }
    }
    Ok(())
}

/// Checks that the names could take our records, which works even before any address is known. Returns a warning for
/// each address record of somebody else's under those names.
pub(crate) fn check_names(
    cluster: &Cluster,
    found: &BTreeSet<Record>,
    id: Option<ClusterId>,
) -> Result<Vec<String>, Refusal> {
    let Some((dns, zone)) = cluster.spec.dns.as_ref().zip(cluster.zone()) else { return Ok(Vec::new()) };
    let names: Vec<String> = cluster.api_record().into_iter().chain(dns.names.clone()).collect();
    let any = names.iter().map(|name| Record { name: name.clone(), value: RecordValue::A(Ipv4Addr::UNSPECIFIED) });
    let mail = dns.spf.then(|| text(dns.spf_name.as_deref().unwrap_or("@"), "v=spf1 ?all ".into()));
    let [_, owned] = ours(found, id);
    let theirs: Vec<&Record> = found.iter().filter(|record| !owned.contains(record)).collect();
    fit(&zone, &any.chain(mail).collect(), &theirs)?;
    let shared =
        theirs.iter().filter(|record| names.contains(&record.name) && matches!(record.value, RecordValue::A(_)));
    Ok(shared
        .map(|record| {
            format!(
                "warning: {} also has {}, which is not ours and stays",
                zone.absolute(&record.name),
                shown(&record.value)
            )
        })
        .collect())
}

/// Returns the edits that bring a zone from `found` to `wanted`. A wanted value that somebody else has written stays
/// theirs. If `id` is `None`, no record is ours yet.
pub fn edits(
    zone: &ZoneId,
    id: Option<ClusterId>,
    found: &BTreeSet<Record>,
    wanted: &BTreeSet<Record>,
) -> Result<Edits, Refusal> {
    let [listing, owned] = ours(found, id);
    fit(zone, wanted, &found.iter().filter(|record| !owned.contains(record)).collect::<Vec<_>>())?;
    let hashes: Vec<String> =
        wanted.iter().filter(|record| owned.contains(record) || !found.contains(record)).map(hash).collect();
    let lines = id.iter().flat_map(|id| hashes.chunks(HASHES).map(move |some| format!("{id} {}", some.join(" "))));
    let list: BTreeSet<Record> = lines.map(|line| text(LISTING, line)).collect();
    Ok(Edits {
        announce: &list - found,
        remove: owned.into_iter().filter(|record| !wanted.contains(record)).cloned().collect(),
        add: wanted - found,
        retract: listing.into_iter().filter(|record| !list.contains(record)).cloned().collect(),
    })
}

impl Edits {
    pub(crate) fn changes(&self, zone: &ZoneId) -> Vec<Change> {
        let change = |(record, adds): (&Record, bool)| {
            let value = Some(shown(&record.value));
            let setting = Setting::Other(zone.absolute(&record.name));
            if adds { Change::live(setting, None, value) } else { Change::live(setting, value, None) }
        };
        self.remove
            .iter()
            .map(|record| (record, false))
            .chain(self.add.iter().map(|record| (record, true)))
            .map(change)
            .collect()
    }
}

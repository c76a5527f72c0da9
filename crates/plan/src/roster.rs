//! The roster that the file and the machines call for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use kubestead_k8s::Node;
use kubestead_protocol::Report;
use kubestead_spec::cluster::{Cluster, Host, NodeDecl, Plugin, Provider, Routing};
use kubestead_spec::roster::{Bar, InCloud, Member, Revoked, Roster, free_ranges};
use kubestead_spec::{Cidr, Digest, Name};

use crate::objects::nodes;
use crate::{MachineState, Observed, encryption, preflight};

fn with_stand_ins<'a>(cluster: &'a Cluster, observed: &Observed) -> Vec<NodeDecl<'a>> {
    let mut nodes = observed.nodes(cluster);
    let exists =
        |name: &Name| observed.machines.contains_key(name) && !observed.is_joined(name) && !observed.is_revoked(name);
    if !cluster.spec.provider.borrows() && observed.machines.keys().any(|name| name.stands_in_for().is_some()) {
        let stand_in = |node: NodeDecl<'a>| Some(NodeDecl { name: node.name.stand_in().filter(exists)?, ..node });
        nodes.extend(cluster.nodes().into_iter().filter_map(stand_in));
    }
    nodes
}

fn in_cloud(observed: &Observed, node: &NodeDecl<'_>) -> Option<InCloud> {
    let cloud_state = observed.cloud_state.as_ref()?;
    let server = cloud_state.servers.get(&node.name)?;
    let volume = cloud_state.volumes.get(&node.name);
    Some(InCloud {
        provider_id: server.provider_id.clone(),
        public: server.public,
        volume: volume.map(|volume| volume.device.clone()),
        volume_is_own: volume.is_some_and(|volume| volume.made_for.as_ref() == Some(&server.id)),
    })
}

/// Returns the addresses that a node may send from besides `address`. These include the old address of a node that
/// moves, which it uses until it has its next generation.
fn other_addresses(cluster: &Cluster, observed: &Observed, name: &Name, address: Ipv4Addr) -> BTreeSet<Ipv4Addr> {
    let survey = observed.machines.get(name).and_then(|machine| machine.survey.as_ref());
    let mut others = match (survey, &cluster.spec.provider) {
        (Some(survey), _) => preflight::sources(cluster, survey, address),
        // The recorded addresses are kept, since the operator surveys no host, and nor does a run that reaches a host
        // only through another.
        (None, Provider::Ssh(_) | Provider::Host(_)) => {
            let recorded = observed.roster.as_ref().and_then(|roster| roster.members.get(name));
            recorded.map(|member| member.other_addresses.clone()).unwrap_or_default()
        }
        (None, _) => BTreeSet::new(),
    };
    others.extend(observed.spec(name).map(|running| running.address));
    others.remove(&address);
    others
}

/// Tells whether a node holds a certain roster.
pub(crate) struct Holding {
    serial: u64,
    digest: Digest,
    /// The digest that an older agent reports. Such an agent reports no key for WireGuard, and hashes only the fields
    /// that it knows.
    digest_of_older_agents: Digest,
}

impl Holding {
    pub fn of(roster: &Roster) -> Self {
        let mut known = Roster { direct_routing: false, ..roster.clone() };
        for member in known.members.values_mut() {
            member.other_addresses.clear();
            member.tunnel = None;
        }
        for former in &mut known.revoked {
            former.bar = None;
            former.address = None;
        }
        Self { serial: roster.serial, digest: roster.digest(), digest_of_older_agents: known.digest() }
    }

    pub fn is_shown_by(&self, report: &Report) -> bool {
        let is_older = |digest| report.tunnel_key.is_none() && digest == self.digest_of_older_agents;
        report
            .roster
            .is_some_and(|(serial, digest)| serial == self.serial && (digest == self.digest || is_older(digest)))
    }
}

/// Returns whether a node routes directly, or is about to. The roster reaches all nodes before the first of them starts.
fn routes_directly(cluster: &Cluster, observed: &Observed) -> bool {
    let running = observed.specs().filter_map(|spec| spec.network).map(|network| network.routing);
    running.chain([cluster.spec.network.routing]).any(|routing| routing == Routing::Direct)
}

/// Returns the pod range of a Node that kubeadm created. That range cannot change.
pub(crate) fn kubeadms_range(cluster: &Cluster, observed: &Observed, name: &Name) -> Option<Cidr> {
    let is_theirs = |node: &&Node| cluster.spec.network.plugin == Plugin::None && !nodes::is_ours(node);
    let range = observed.node_object(name).filter(is_theirs)?.spec.pod_cidr.as_deref();
    range.map_or(Some(Member::no_range()), |range| range.parse().ok())
}

/// Returns the roster as it is once these nodes have been removed.
pub fn without(cluster: &Cluster, observed: &Observed, nodes: &[Name]) -> Option<Roster> {
    let mut roster = observed.roster.clone()?;
    // The running nodes' certificate lifetime is used, since the file may have been edited after the certificates were
    // signed.
    let lifetimes = observed.specs().filter_map(|spec| Some(spec.certificates.as_ref()?.lifetime));
    let lifetime = lifetimes.max().unwrap_or(cluster.spec.pki.leaf_lifetime);
    for name in nodes {
        roster.revoke(name, observed.at, lifetime.duration());
        let gone = observed.machines.get(name).is_none_or(|machine| matches!(machine.state, MachineState::Blank));
        if let Some(last) = roster.revoked.last_mut().filter(|last| last.name == *name) {
            last.gone = gone;
            // `gone` already implies a lifted bar, so the field is left out, since older agents do not know it.
            last.bar.take_if(|bar| gone && *bar == Bar::Lifted);
        }
    }
    roster.serial =
        observed.reports().filter_map(|(_, report)| Some(report.roster?.0)).fold(roster.serial, u64::max) + 1;
    Some(roster)
}

/// Returns whether the cluster file names a node, as one that `apply` manages or as a host that joins in pull mode.
fn is_listed(cluster: &Cluster, name: &Name) -> bool {
    cluster.nodes().iter().any(|node| node.name == *name) || cluster.listed().any(|host| host.name == name)
}

/// Returns the roster that follows `kubestead revoke`: these nodes are removed, and no machine may take their place.
pub fn barring(cluster: &Cluster, observed: &Observed, nodes: &[Name]) -> Option<Roster> {
    let mut roster = without(cluster, observed, nodes)?;
    for name in nodes {
        let address = observed.roster.as_ref()?.members.get(name).map(|member| member.address);
        if let Some(former) = roster.revoked.iter_mut().rfind(|former| former.name == *name) {
            former.bar = Some(if is_listed(cluster, name) { Bar::WhileListed } else { Bar::UntilExpiry });
            former.address = address.or(former.address);
        }
    }
    Some(roster)
}

/// Returns the next roster, which lists every node whose identity is known. A node keeps its pod range for life, and a
/// node that does not answer now keeps its entry. The serial rises only if it must.
pub fn next(cluster: &Cluster, observed: &Observed) -> Roster {
    let network = &cluster.spec.network;
    let nodes = with_stand_ins(cluster, observed);
    let old = observed.roster.as_ref();
    let recorded = |name: &Name| old.and_then(|roster| roster.members.get(name));
    let range = |name: &Name| {
        let own = recorded(name).map(|member| member.pod_range).or_else(|| Some(observed.spec(name)?.network?.range));
        own.or_else(|| kubeadms_range(cluster, observed, name))
    };
    let names = nodes.iter().map(|node| &node.name).chain(old.iter().flat_map(|roster| roster.members.keys()));
    let taken: BTreeSet<Cidr> = names
        .filter_map(range)
        .filter(|range| range.overlaps(network.pod_cidr) || *range == Member::no_range())
        .collect();
    let mut free = free_ranges(network.pod_cidr, taken.clone());

    // Only `without` takes a member out of a cluster that has served.
    let mut members = match old {
        Some(old) if observed.has_served() => old.members.clone(),
        _ => Default::default(),
    };
    for node in &nodes {
        let seen = observed
            .machines
            .get(&node.name)
            .and_then(|machine| Some((machine.address?, machine.report()?.identity.clone())));
        let Some((address, identity)) =
            seen.or_else(|| recorded(&node.name).map(|old| (old.address, old.identity.clone())))
        else {
            continue;
        };
        let Some(pod_range) = range(&node.name).filter(|range| taken.contains(range)).or_else(|| free.next()) else {
            continue;
        };
        let pool = node.pool.map(|pool| pool.name.clone());
        let joined = observed.is_joined(&node.name);
        // A host takes another role only once it has been wiped.
        if members.get(&node.name).is_none_or(|old| !old.is(&identity) || old.pool.is_none() == pool.is_none()) {
            let login = node.host.map(Host::login);
            let other_identity = match observed.report(&node.name) {
                Some(report) => report.other_identity.clone(),
                None => recorded(&node.name).and_then(|old| old.other_identity.clone()),
            };
            let cloud = in_cloud(observed, node).or_else(|| recorded(&node.name)?.cloud.clone());
            let other_addresses = other_addresses(cluster, observed, &node.name, address);
            let tunnel = recorded(&node.name).and_then(|old| old.tunnel);
            members.insert(
                node.name.clone(),
                Member {
                    pool,
                    address,
                    pod_range,
                    identity,
                    other_identity,
                    joined,
                    login,
                    cloud,
                    other_addresses,
                    tunnel,
                },
            );
        }
    }
    encryption::advance(cluster, observed, &mut members);
    let reported = observed.reports().filter_map(|(_, report)| report.roster);
    let serial = reported.map(|(serial, _)| serial).chain(old.map(|old| old.serial)).max().unwrap_or(0);
    let revoked = old.map(|old| revoked(old, &members, cluster, observed)).unwrap_or_default();
    let mut roster = Roster {
        serial,
        pod_cidr: network.pod_cidr,
        service_cidr: network.service_cidr,
        members,
        revoked,
        fixed: cluster.fixed(),
        direct_routing: routes_directly(cluster, observed),
    };
    // Two killed runs can each have left their own roster under one serial.
    let holding = Holding::of(&roster);
    let has_rival =
        |report: &Report| report.roster.is_some_and(|(other, _)| other == serial) && !holding.is_shown_by(report);
    if old != Some(&roster) || observed.reports().any(|(_, report)| has_rival(report)) {
        roster.serial += 1;
    }
    roster
}

/// Returns the revoked entries of the next roster. A machine that was wiped has a new identity, so its old one is
/// revoked: whoever has the old disk must not be able to renew certificates under the node's name.
fn revoked(old: &Roster, members: &BTreeMap<Name, Member>, cluster: &Cluster, observed: &Observed) -> Vec<Revoked> {
    let mut roster = old.clone();
    for (name, member) in &old.members {
        if observed.has_served() && members.get(name).is_some_and(|new| !member.is(&new.identity)) {
            roster.revoke(name, observed.at, cluster.spec.pki.leaf_lifetime.duration());
        }
    }
    for former in roster.revoked.iter_mut().filter(|former| former.bar() == Bar::WhileListed) {
        if members.contains_key(&former.name) || !is_listed(cluster, &former.name) {
            // An entry that an older release wrote has no bar, and may be for a host that was only wiped or forgotten.
            former.bar = Some(if former.bar.is_some() { Bar::UntilExpiry } else { Bar::Lifted });
        }
    }
    roster.revoked
}

//! Decides what a node checks on the network. This module does no I/O.

use std::net::{Ipv4Addr, SocketAddr};

use kubestead_network::check_pod;
use kubestead_protocol::CheckKind;
use kubestead_spec::Name;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Leaf, NodeSpec};
use kubestead_spec::roster::{Member, Roster};

use super::echo;

const API_SERVICE_PORT: u16 = 443;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    /// The kubelet and the agent, at the node's address.
    OwnPorts,
    Api(SocketAddr),
    /// Another node's API server. Every node checks each one, so only a connection is opened.
    PeerApi {
        node: Name,
        address: SocketAddr,
    },
    Dns {
        server: Ipv4Addr,
        name: String,
    },
    Peer {
        node: Name,
        pod: SocketAddr,
    },
}

/// Whose job it is to make a check pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Provider {
    Kubestead,
    /// Pods or the user provide it, perhaps only after `apply` has ended. The check counts once it has passed.
    Other,
}

impl Target {
    pub fn kind(&self) -> CheckKind {
        match self {
            Self::OwnPorts => CheckKind::Ports,
            Self::Api(_) | Self::PeerApi { .. } => CheckKind::Api,
            Self::Dns { .. } => CheckKind::Dns,
            Self::Peer { .. } => CheckKind::Peer,
        }
    }

    pub fn peer(&self) -> Option<Name> {
        match self {
            Self::Peer { node, .. } | Self::PeerApi { node, .. } => Some(node.clone()),
            Self::OwnPorts | Self::Api(_) | Self::Dns { .. } => None,
        }
    }
}

/// Returns the nodes whose pods this one checks: the next two in the order of names, and the one halfway round.
///
/// So each node is checked by three others at any size, one of them probably from another pool. An exchange shows both
/// directions, which covers every pair of nodes in a cluster of up to seven.
pub(super) fn peers<'a>(roster: &'a Roster, own: &Name) -> Vec<(&'a Name, &'a Member)> {
    let members: Vec<_> = roster.members.iter().collect();
    let Some(place) = members.iter().position(|(name, _)| *name == own) else { return Vec::new() };
    let mut steps = vec![1, 2, (members.len() / 2).max(2)];
    steps.dedup();
    steps.retain(|step| *step < members.len());
    steps.into_iter().map(|step| members[(place + step) % members.len()]).collect()
}

/// Returns the name servers that pods may use, and the cluster's domain.
fn name_servers(spec: &NodeSpec) -> Option<(Vec<Ipv4Addr>, &str)> {
    let kubelet = &spec.components.kubelet.as_ref()?.process;
    let setting = |flag: &str| kubelet.flags.get(flag).map(|value| value.last());
    let domain = setting("cluster-domain").or(kubelet.config["clusterDomain"].as_str())?;
    let first = setting("cluster-dns").or(kubelet.config["clusterDNS"][0].as_str())?.split(',').next()?;
    let first: Ipv4Addr = first.parse().ok()?;
    let mut servers = vec![if first.is_unspecified() { spec.address } else { first }];
    servers.extend(spec.components.coredns.as_ref().map(|dns| dns.service));
    servers.dedup();
    Some((servers, domain))
}

pub(super) fn all(spec: &NodeSpec, roster: &Roster) -> Vec<(Target, Provider)> {
    let provider = |is_ours| if is_ours { Provider::Kubestead } else { Provider::Other };
    let has_proxy = spec.components.kube_proxy.is_some();
    let mut targets = Vec::new();
    if spec.has_leaf(Leaf::KubeletServer) {
        targets.push((Target::OwnPorts, Provider::Kubestead));
    }
    targets.push((Target::Api((roster.service_cidr.nth(1), API_SERVICE_PORT).into()), provider(has_proxy)));
    // The Service picks one of several servers, and so could hide that one of them is closed to pods.
    for (node, member) in roster.control_plane() {
        let target = if *node == spec.name {
            Target::Api((spec.address, port::API).into())
        } else {
            Target::PeerApi { node: node.clone(), address: (member.address, port::API).into() }
        };
        targets.push((target, Provider::Kubestead));
    }
    if let Some((servers, domain)) = name_servers(spec) {
        for server in servers {
            let is_ours = spec
                .components
                .coredns
                .as_ref()
                .is_some_and(|dns| server == spec.address || (server == dns.service && has_proxy));
            targets.push((Target::Dns { server, name: format!("kubernetes.default.svc.{domain}") }, provider(is_ours)));
        }
    }
    // Only the built-in network has check pods.
    if spec.network.is_some() {
        for (node, member) in peers(roster, &spec.name) {
            let pod = (check_pod::address(member.pod_range), echo::PORT).into();
            targets.push((Target::Peer { node: node.clone(), pod }, Provider::Kubestead));
        }
    }
    targets
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use kubestead_spec::{Cidr, PublicKey};

    use super::*;

    fn pairs(size: usize) -> Vec<(Name, Name)> {
        let range = Cidr::around([10, 244, 0, 0], 16);
        let member = || Member::new(None, Ipv4Addr::LOCALHOST, range, PublicKey(String::new()));
        let members = (0..size).map(|number| (format!("node-{number}").parse().unwrap(), member())).collect();
        let roster = Roster::new(1, range, range, members);
        let checked_by =
            |own: &Name| Vec::from_iter(peers(&roster, own).into_iter().map(|(peer, _)| (own.clone(), peer.clone())));
        roster.members.keys().flat_map(checked_by).collect()
    }

    #[test]
    fn every_pair_of_a_small_cluster_is_checked() {
        for size in 1..=7 {
            let sorted = |(one, other): (Name, Name)| (one.clone().min(other.clone()), one.max(other));
            let covered: BTreeSet<_> = pairs(size).into_iter().map(sorted).collect();
            assert!(covered.iter().all(|(one, other)| one != other));
            assert_eq!(covered.len(), size * (size - 1) / 2, "{size} nodes");
        }
    }

    #[test]
    fn each_node_of_a_large_cluster_is_checked_by_three() {
        let pairs = pairs(101);
        assert_eq!(pairs.len(), 303);
        for (_, node) in &pairs {
            assert_eq!(pairs.iter().filter(|(_, checked)| checked == node).count(), 3);
        }
    }
}

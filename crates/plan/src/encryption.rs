//! Brings the members' tunnels to what `network.encryption` asks for. Each new roster advances them by one stage.

use std::collections::BTreeMap;

use kubestead_protocol::Report;
use kubestead_spec::Name;
use kubestead_spec::cluster::{Cluster, Encryption, Plugin};
use kubestead_spec::layout::port;
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::tunnel::{Stage, Stages, Tunnel, TunnelKey};

use crate::{Observed, Operation, Refusal, Step};

fn target(cluster: &Cluster) -> Stages {
    match cluster.spec.network.plugin {
        Plugin::Builtin => Stages::of(cluster.spec.network.encryption),
        _ => Stages::default(),
    }
}

/// Returns a member's tunnel for the roster. A member that is to encrypt nothing needs no key, and gets no tunnel.
fn tunnel(cluster: &Cluster, key: Option<TunnelKey>, stages: Stages) -> Option<Tunnel> {
    let is_unused = stages == Stages::default() && stages == target(cluster);
    if is_unused {
        return None;
    }
    key.map(|key| Tunnel { key, stages })
}

/// Returns the tunnel of a new node. It has no connection to lose, so it skips the stages and never sends in the clear.
pub(crate) fn first_tunnel(cluster: &Cluster, key: Option<TunnelKey>) -> Option<Tunnel> {
    tunnel(cluster, key, target(cluster))
}

/// Returns the members that carry pods' traffic and that answer. Any other member keeps its stages until it is back.
fn running<'a>(observed: &'a Observed, roster: &'a Roster) -> impl Iterator<Item = (&'a Name, &'a Report)> {
    observed.reports().filter(|(name, report)| {
        report.generation.is_some() && roster.members.get(*name).is_some_and(|member| member.tunnel.is_some())
    })
}

/// Returns why this node keeps the cluster from leaving the stages in `roster`, or `None` if it does not.
pub fn waits(cluster: &Cluster, observed: &Observed, roster: &Roster, node: &Name, report: &Report) -> Option<String> {
    let own = roster.members.get(node)?;
    let first_wait = report.status.waiting.first();
    let Some(network) = report.status.network.as_ref().filter(|network| network.roster >= roster.serial) else {
        return Some(match first_wait {
            _ if report.status.paused => format!("it is paused; run `kubestead resume {node}`"),
            Some(reason) => reason.clone(),
            None => "its routes do not follow the new roster yet".into(),
        });
    };
    let blocks = |name: &&Name| {
        let Some(peer) = roster.members.get(*name) else { return false };
        if observed.spec(name).is_none() {
            return false;
        }
        own.stage_with(peer) == Stage::Accept && target(cluster).between(own.address, peer.address) == Stage::Require
    };
    let peer = network.silent.iter().find(blocks)?;
    Some(first_wait.cloned().unwrap_or_else(|| {
        let port = port::WIREGUARD;
        format!(
            "WireGuard has no answer from {peer}; open {port}/udp between the nodes, or set network.encryption to off"
        )
    }))
}

/// Gives each member of the next roster its key and its stages. Members come with the tunnels of the last roster.
pub(crate) fn advance(cluster: &Cluster, observed: &Observed, members: &mut BTreeMap<Name, Member>) {
    let target = target(cluster);
    let is_acknowledged = observed.roster.as_ref().is_none_or(|roster| {
        running(observed, roster).all(|(name, report)| waits(cluster, observed, roster, name, report).is_none())
    });
    let private = members.values().filter(|member| member.address.is_private()).count();
    let has_public_pair = members.len() > private.max(1);
    let has_private_pair = private > 1;
    let next = |stage: Stage, target: Stage, has_pair: bool| match stage {
        _ if !has_pair => target,
        // Leaving `Off` or `Require` only makes a node accept more traffic, so it need not wait for any peer.
        Stage::Off | Stage::Require => stage.toward(target),
        Stage::Accept | Stage::Send if is_acknowledged => stage.toward(target),
        Stage::Accept | Stage::Send => stage,
    };
    for (name, member) in members {
        let Some(report) = observed.report(name) else { continue };
        if report.generation.is_none() {
            member.tunnel = first_tunnel(cluster, report.tunnel_key);
            continue;
        }
        let now = member.tunnel.map(|tunnel| tunnel.stages).unwrap_or_default();
        let stages = Stages {
            public: next(now.public, target.public, has_public_pair),
            private: next(now.private, target.private, has_private_pair),
        };
        member.tunnel = tunnel(cluster, report.tunnel_key, stages);
    }
}

/// Says what a member does once it has gone from one stage to the next.
pub(crate) fn describe(old: Stages, new: Stages) -> &'static str {
    let (from, to) = if old.public == new.public { (old.private, new.private) } else { (old.public, new.public) };
    match (to, from < to) {
        _ if from == to => "the roster lists its key for WireGuard",
        (Stage::Accept, true) => "it sets up its tunnels, and still sends pods' traffic in the clear",
        (Stage::Send, true) => "it encrypts pods' traffic, and still accepts it in the clear",
        (Stage::Require, _) => "it refuses pods' traffic in the clear",
        (Stage::Send, false) => "it accepts pods' traffic in the clear again",
        (Stage::Accept, false) => "it sends pods' traffic in the clear again",
        (Stage::Off, _) => "it takes its tunnels down",
    }
}

/// Returns the steps that wait for every running node to reach the stages in `roster`, so that the next round can
/// advance. There are none if the roster has the final stages.
pub(crate) fn await_stage(cluster: &Cluster, observed: &Observed, roster: &Roster) -> Vec<Step> {
    let is_under_way = |name: &Name| roster.members[name].tunnel.is_some_and(|own| own.stages != target(cluster));
    if !running(observed, roster).any(|(name, _)| is_under_way(name)) {
        return Vec::new();
    }
    let reason = "encryption changes in three stages, and every node must have one before the next is planned";
    running(observed, roster).map(|(name, _)| Step::new(Operation::AwaitTunnels(name.clone()), reason)).collect()
}

/// Refuses to let a plugin other than the built-in one carry pods' traffic over public addresses, unless the cluster
/// file accepts that with `network.encryption: off`.
pub(crate) fn check(cluster: &Cluster, observed: &Observed) -> Result<(), Refusal> {
    let network = &cluster.spec.network;
    let nodes = observed.nodes(cluster);
    if network.plugin == Plugin::Builtin || network.encryption == Encryption::Off || nodes.len() < 2 {
        return Ok(());
    }
    for node in nodes {
        let address = observed.machines.get(&node.name).and_then(|machine| machine.address);
        if let Some(address) = address.filter(|address| !address.is_private()) {
            return Err(Refusal::new(
                format!(
                    "{} has the public address {address}, and Kubestead encrypts only the built-in network",
                    node.name
                ),
                "turn on your plugin's own encryption or give the nodes private addresses; `network.encryption: off` goes on",
            ));
        }
    }
    Ok(())
}

/// Returns why a machine may not join, if its pods' traffic would be in the clear where the file wants it encrypted.
pub(crate) fn admit(cluster: &Cluster, roster: &Roster, new: &Member) -> Result<(), String> {
    let network = &cluster.spec.network;
    let wanted = |peer: &&Member| Stages::of(network.encryption).between(new.address, peer.address) != Stage::Off;
    let mut peers = roster.members.values().filter(wanted);
    match network.plugin {
        Plugin::Builtin if new.tunnel.is_none() && peers.any(|peer| peer.tunnel.is_some()) => {
            Err("its kubestead is too old to encrypt pods' traffic; give it the cluster's release".into())
        }
        plugin if plugin != Plugin::Builtin && peers.next().is_some() => Err(format!(
            "pods' traffic to {} would cross a public network in the clear; choose a private address with --address, or set network.encryption to off",
            new.address
        )),
        _ => Ok(()),
    }
}

/// Returns a warning for each member that was unreachable while the others turned encryption on.
pub(crate) fn left_behind(observed: &Observed) -> Vec<String> {
    let Some(roster) = &observed.roster else { return Vec::new() };
    // It is enough to compare each member with the most advanced private member and the most advanced public member.
    let lead = |is_private: bool| {
        let alike = roster.members.values().filter(|member| member.address.is_private() == is_private);
        alike.max_by_key(|member| member.tunnel.map(|own| (own.stages.public, own.stages.private)))
    };
    let leaders: Vec<&Member> = [true, false].into_iter().filter_map(lead).collect();
    let lags = |member: &Member, leader: &Member| {
        let required =
            leader.tunnel.is_some_and(|own| own.stages.between(leader.address, member.address) == Stage::Require);
        required && leader.stage_with(member) != Stage::Require
    };
    let behind = roster.members.iter().filter(|(_, member)| leaders.iter().any(|leader| lags(member, leader)));
    behind
        .map(|(name, _)| {
            format!(
                "the traffic of the pods on {name} is not encrypted yet; run `kubestead apply` once that node answers"
            )
        })
        .collect()
}

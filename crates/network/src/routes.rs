//! Maintains the routes to other nodes' pods. With direct routing, a route goes straight to a node on the same link.
//! All other routes go through the overlay.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use kubestead_spec::cluster::Routing;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::{RouteMessage, RouteProtocol, RouteType};

use crate::{Netlink, Topology, netlink};

/// The protocol number that tells our direct and blackhole routes from other routes on the same link. No routing daemon
/// uses this number.
const OURS: RouteProtocol = RouteProtocol::Other(107);

/// Returns the ranges that the node's own link reaches without a gateway, each with the link's index. The list is empty
/// unless routing is direct.
async fn neighbourhood(netlink: &Netlink, topology: &Topology, found: &[RouteMessage]) -> Result<Vec<(IpNet, u32)>> {
    if topology.pods.routing != Routing::Direct {
        return Ok(Vec::new());
    }
    let links = netlink.holders(topology.address.into()).await?;
    let attached = found.iter().filter(|route| netlink::gateway(route).is_none());
    let ranges = attached.filter_map(|route| netlink::destination(route).zip(netlink::link_of(route)));
    // The range must contain this node too. Both nodes must see each other as on-link, or replies would come back by
    // another path.
    Ok(ranges.filter(|(range, link)| links.contains(link) && range.contains(&IpAddr::V4(topology.address))).collect())
}

/// Reconciles the routes to other nodes' pods, and returns whether it changed any.
pub(crate) async fn keep(netlink: &Netlink, device: u32, topology: &Topology, found: &[RouteMessage]) -> Result<bool> {
    let near = neighbourhood(netlink, topology, found).await?;
    let table = netlink.0.route();
    let mut wanted = BTreeMap::new();
    for (peer, range) in &topology.peers {
        let is_clear = !topology.encrypted.contains(peer);
        let peer = IpAddr::V4(*peer);
        let ranges = topology.ranges(*range);
        let direct = near.iter().find(|(range, _)| is_clear && range.contains(&peer)).map(|(_, link)| (peer, *link));
        // Nodes know only each other's IPv4 addresses, and an IPv6 route cannot have an IPv4 gateway.
        for range in ranges {
            let next_hop = match direct {
                Some(direct) if range.addr().is_ipv4() => direct,
                _ => (range.network(), device),
            };
            wanted.insert(range, next_hop);
        }
    }
    let is_ours = |route: &&RouteMessage| {
        (route.header.protocol == OURS && route.header.kind != RouteType::BlackHole)
            || (netlink::link_of(route) == Some(device) && route.header.protocol != RouteProtocol::Kernel)
    };
    let mut missing = wanted.clone();
    let mut changed = false;
    for (range, route) in found.iter().filter(is_ours).filter_map(|route| Some((netlink::destination(route)?, route))) {
        match wanted.get(&range) {
            Some(way) if Some(*way) == netlink::gateway(route).zip(netlink::link_of(route)) => {
                missing.remove(&range);
            }
            // The route is replaced below rather than deleted here, so that every packet finds a route.
            Some(_) => {}
            None => {
                table.del(route.clone()).execute().await?;
                changed = true;
            }
        }
    }
    for (range, (gateway, link)) in &missing {
        let route = netlink::route_to(*range, *link)?.gateway(*gateway)?;
        let route = if *link == device { route.onlink() } else { route.protocol(OURS) };
        table.add(route.build()).replace().execute().await?;
    }
    Ok(keep_black_holes(netlink, topology, found).await? || changed || !missing.is_empty())
}

/// Reconciles the blackhole routes for the cluster's pod ranges. Without them, packets for an encrypted peer's pods
/// would take the default route while the overlay is gone.
async fn keep_black_holes(netlink: &Netlink, topology: &Topology, found: &[RouteMessage]) -> Result<bool> {
    let mut missing = if topology.encrypted.is_empty() { Vec::new() } else { topology.cluster() };
    let table = netlink.0.route();
    let mut changed = false;
    for route in found.iter().filter(|route| route.header.protocol == OURS && route.header.kind == RouteType::BlackHole)
    {
        let range = netlink::destination(route);
        if missing.extract_if(.., |wanted| Some(*wanted) == range).count() == 0 {
            table.del(route.clone()).execute().await?;
            changed = true;
        }
    }
    for range in &missing {
        let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(range.network(), range.prefix_len())?;
        table.add(route.kind(RouteType::BlackHole).protocol(OURS).build()).replace().execute().await?;
    }
    Ok(changed || !missing.is_empty())
}

impl Netlink {
    /// Removes the direct and blackhole routes, which do not disappear with the overlay's link.
    pub async fn remove_routes(&self) -> Result<()> {
        for route in self.routes(true).await?.into_iter().filter(|route| route.header.protocol == OURS) {
            self.0.route().del(route).execute().await.context("cannot remove a route")?;
        }
        Ok(())
    }
}

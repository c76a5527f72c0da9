//! Restores the routes to the node's own pods. The CNI plugin adds each route only once, and the recorded CNI results
//! say what the routes were.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use kubestead_sys::files;
use rtnetlink::packet_route::route::{RouteMessage, RouteScope};
use serde_json::Value;

use crate::{CNI_RESULTS, Netlink, Topology, cni, netlink};

/// Reads a recorded CNI result. Returns the name of the host's end of the pod's link, and the pod's addresses.
fn recorded(file: &str) -> Option<(String, Vec<IpAddr>)> {
    let record: Value = serde_json::from_slice(&std::fs::read(Path::new(CNI_RESULTS).join(file)).ok()?).ok()?;
    let result = &record["result"];
    let link = result["interfaces"].as_array()?.iter().find(|link| link["sandbox"].is_null())?["name"].as_str()?;
    Some((link.into(), cni::addresses(result)))
}

pub(crate) async fn keep(netlink: &Netlink, topology: &Topology, routes: &[RouteMessage]) -> Result<Vec<String>> {
    let own = topology.ranges(topology.pods.range);
    let to_pod = |route: &RouteMessage| {
        let to = netlink::destination(route).filter(|to| to.prefix_len() == to.max_prefix_len())?.addr();
        // Skip the gateway's address, which has a route of its own.
        let range = own.iter().find(|range| {
            range.contains(&to) && range.hosts().take(1 + usize::from(to.is_ipv6())).all(|first| first != to)
        })?;
        Some((netlink::link_of(route)?, range.addr().is_ipv4()))
    };
    let routed: BTreeSet<(u32, bool)> = routes.iter().filter_map(to_pod).collect();
    let lacks = |link: u32, address: &IpAddr| !routed.contains(&(link, address.is_ipv4()));
    // The host's end of each pod's link has the pods' gateway as its address.
    let mut unrouted = netlink.holders(topology.pods.range.nth(1).into()).await?;
    unrouted.retain(|link| own.iter().any(|range| lacks(*link, &range.addr())));
    if unrouted.is_empty() {
        return Ok(Vec::new());
    }
    let files = files::list(CNI_RESULTS.as_ref())?;
    let mut changes = Vec::new();
    for (link, addresses) in
        files.iter().filter(|file| file.starts_with("kubestead-")).filter_map(|file| recorded(file))
    {
        let Some(link) = netlink.link(&link).await.map(|link| link.header.index).filter(|link| unrouted.contains(link))
        else {
            continue;
        };
        for pod in addresses.into_iter().filter(|address| lacks(link, address)) {
            let route = netlink::route_to(pod.into(), link)?.scope(RouteScope::Host).build();
            // Adding the route fails for a pod that was created or deleted since the routes were listed.
            if netlink.0.route().add(route).execute().await.is_ok() {
                changes.push(format!("set the route to the pod at {pod}"));
            }
        }
    }
    Ok(changes)
}

//! The routes to the node's own pods. The CNI plugin makes each once, and its records say what they were.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use kubestead_sys::files;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::{RouteMessage, RouteScope};
use serde_json::Value;

use crate::{Netlink, Topology, netlink};

/// The runtime keeps one record for each pod, from when its network is whole until it is gone.
pub const CNI_RESULTS: &str = "/var/lib/cni/results";

/// The host's end of a pod's link, and the pod's address.
fn recorded(file: &str) -> Option<(String, Ipv4Addr)> {
    let record: Value = serde_json::from_slice(&std::fs::read(Path::new(CNI_RESULTS).join(file)).ok()?).ok()?;
    let result = &record["result"];
    let link = result["interfaces"].as_array()?.iter().find(|link| link["sandbox"].is_null())?["name"].as_str()?;
    Some((link.into(), result["ips"][0]["address"].as_str()?.split('/').next()?.parse().ok()?))
}

pub(crate) async fn keep(netlink: &Netlink, topology: &Topology, routes: &[RouteMessage]) -> Result<Vec<String>> {
    // The host's end of each pod's link has the pods' gateway as its address.
    let routed: BTreeSet<u32> = routes.iter().filter_map(netlink::link_of).collect();
    let mut unrouted = netlink.holders(topology.pods.range.nth(1)).await?;
    unrouted.retain(|index| !routed.contains(index));
    if unrouted.is_empty() {
        return Ok(Vec::new());
    }
    let (files, mut changes) = (files::list(CNI_RESULTS.as_ref())?, Vec::new());
    for (link, pod) in files.iter().filter(|file| file.starts_with("kubestead-")).filter_map(|file| recorded(file)) {
        let Some(index) =
            netlink.link(&link).await.map(|link| link.header.index).filter(|index| unrouted.contains(index))
        else {
            continue;
        };
        let route = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(pod, 32).output_interface(index);
        // It fails for a pod that has come or gone since the routes were listed.
        if netlink.0.route().add(route.scope(RouteScope::Host).build()).execute().await.is_ok() {
            changes.push(format!("set the route to the pod at {pod}"));
        }
    }
    Ok(changes)
}

//! Compiles the rules that isolate namespaces from each other.
//!
//! The sender's node decides. It knows its own new pods at once, and nobody sends to a pod before the API has that
//! pod's address, so no allowed connection has to wait for an update.

use std::collections::BTreeMap;
use std::net::IpAddr;

use kubestead_spec::layout::port;

use super::Scope;
use super::directory::{Directory, Namespace};
use super::text::{Family, Text};

/// Namespaces that have the same value for this label can reach each other.
pub const GROUP_LABEL: &str = "kubestead.dev/network-group";
/// A namespace that has this label set to `true` can reach all others, and all others can reach it.
pub const GLOBAL_LABEL: &str = "kubestead.dev/network-global";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Tenant<'a> {
    Global,
    Group(&'a str),
    Alone(&'a str),
}

fn tenant<'a>(namespace: &Namespace<'a>) -> Tenant<'a> {
    match namespace.labels.get(GROUP_LABEL).filter(|group| !group.is_empty()) {
        _ if namespace.name == "kube-system" || namespace.labels.get(GLOBAL_LABEL) == Some("true") => Tenant::Global,
        Some(group) => Tenant::Group(group),
        None => Tenant::Alone(namespace.name),
    }
}

/// Writes a chain for each tenant that has pods here, and returns the verdict for each of their addresses.
pub(super) fn chains(directory: &Directory<'_>, scope: &Scope, text: &mut Text) -> Vec<(IpAddr, String)> {
    let mut tenants = BTreeMap::<Tenant<'_>, Vec<usize>>::new();
    for namespace in &directory.namespaces {
        tenants.entry(tenant(namespace)).or_default().extend(namespace.members.clone());
    }
    let allow = |text: &mut Text, places: &[usize]| -> Vec<String> {
        let rule = |family: Family| {
            Some(format!(
                "{} daddr {} accept",
                family.header(),
                text.addresses(family, directory.addresses(places.iter().copied()))?
            ))
        };
        scope.families().filter_map(rule).collect()
    };
    let outside =
        scope.cluster.iter().map(|pods| format!("{} daddr != {pods} accept", Family::of(pods.addr()).header()));
    // Restrict traffic to other nodes. Such a node would translate a node port or a host port to a pod's address, and
    // would then not know the sender.
    let nodes = text.addresses(Family::V4, scope.tunnels.iter().map(|(node, _)| *node));
    // The two ports for metrics ask every caller for a token, so a Prometheus need not leave isolation to scrape them.
    let ports = [port::DNS, port::API, port::METRICS, port::KUBELET].map(|port| port.to_string()).join(", ");
    let services = format!("meta l4proto {{ tcp, udp }} th dport {{ {ports} }}");
    let nodes = nodes
        .into_iter()
        .flat_map(|nodes| [format!("ip daddr {nodes} {services} accept"), format!("ip daddr {nodes} drop")]);
    let shared: Vec<String> =
        nodes.chain(outside).chain(allow(text, tenants.get(&Tenant::Global).map_or(&[], Vec::as_slice))).collect();
    let local = |places: &[usize]| -> Vec<usize> {
        places.iter().copied().filter(|place| directory.members[*place].is_local).collect()
    };
    let mut verdicts = Vec::new();
    for (number, (tenant, places)) in tenants.iter().filter(|(_, places)| !local(places).is_empty()).enumerate() {
        let mut verdict = "accept".to_owned();
        if *tenant != Tenant::Global {
            let own = allow(text, places);
            text.chain(&format!("tenant_{number}"), shared.iter().cloned().chain(own).chain(["drop".into()]));
            verdict = format!("goto tenant_{number}");
        }
        verdicts.extend(directory.addresses(local(places)).map(|address| (address, verdict.clone())));
    }
    verdicts
}

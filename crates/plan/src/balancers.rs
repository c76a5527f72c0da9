//! Serves Services of the type LoadBalancer where there is no cloud. Each Service gets the nodes' addresses, and
//! kube-proxy forwards the traffic.

use std::collections::BTreeMap;

use kubestead_spec::cluster::{Cluster, LoadBalancers, Preset, Provider};
use kubestead_spec::layout::port;
use kubestead_spec::roster::Roster;
use serde_json::{Value, json};

pub const MANAGER: &str = "kubestead-load-balancers";
/// The most addresses that a Service gets, since kube-proxy keeps a rule for each address of each port.
const MAX_ADDRESSES: usize = 100;
const CONDITION: &str = "kubestead.dev/PortsTaken";
/// The ports that a node listens on at its own address, including SSH and Calico's tunnel. A Service on such a port
/// would take the node's traffic away.
const NODES_OWN: [u16; 13] = [
    22,
    port::DNS,
    port::ETCD_CLIENT,
    port::ETCD_PEER,
    port::API,
    port::AGENT,
    port::AGENT_HTTP,
    port::NETWORK_HTTP,
    port::VXLAN,
    port::WIREGUARD,
    port::CALICO_VXLAN,
    port::KUBELET,
    port::PROXY_HEALTH,
];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn title(service: &Value) -> String {
    let [namespace, name] = ["namespace", "name"].map(|field| service["metadata"][field].as_str().unwrap_or_default());
    format!("{namespace}/{name}")
}

/// Returns whether a Service has addresses from another controller, or asks for one with `loadBalancerClass`.
fn is_anothers(service: &Value) -> bool {
    let sets_addresses = |entry: &&Value| !entry["fieldsV1"]["f:status"]["f:loadBalancer"]["f:ingress"].is_null();
    let mut setters = items(&service["metadata"]["managedFields"]).filter(sets_addresses);
    service["spec"]["loadBalancerClass"].is_string() || setters.any(|entry| entry["manager"] != MANAGER)
}

/// Returns each Service whose status must change, with the part of the status that we manage. If two Services want the
/// same port, the older one gets it.
pub fn statuses<'a>(
    cluster: &Cluster,
    roster: &Roster,
    services: impl IntoIterator<Item = &'a Value>,
) -> Vec<(&'a Value, Value)> {
    let mut members: Vec<_> = roster.members.values().collect();
    members.sort_by_key(|member| member.is_control_plane());
    let own =
        members.iter().flat_map(|member| member.cloud.iter().filter_map(|cloud| cloud.public).chain([member.address]));
    let addresses: Vec<Value> =
        own.take(MAX_ADDRESSES).map(|address| json!({"ip": address, "ipMode": "VIP"})).collect();
    let has_controller = cluster.spec.addons.iter().any(|addon| addon.preset == Some(Preset::HetznerCcm));
    let usual_login = if let Provider::Ssh(ssh) = &cluster.spec.provider { ssh.port } else { None };
    let logins = members.iter().filter_map(|member| member.login.as_ref()?.port).chain(usual_login);
    let reserved: Vec<u64> = NODES_OWN.into_iter().chain(logins).map(u64::from).collect();
    let mut services: Vec<&Value> = services.into_iter().filter(|service| !is_anothers(service)).collect();
    services.sort_by_cached_key(|service| (service["metadata"]["creationTimestamp"].to_string(), title(service)));
    let (mut holders, mut changed) = (BTreeMap::new(), Vec::new());
    for service in services {
        let ports = items(&service["spec"]["ports"])
            .filter_map(|port| Some((port["port"].as_u64()?, port["protocol"].as_str()?)));
        let clash = |port: (u64, &'a str)| match holders.get(&port) {
            Some(holder) => Some(format!("the Service {holder} has the port {}/{} on the nodes", port.0, port.1)),
            None => reserved.contains(&port.0).then(|| format!("the nodes need the port {} themselves", port.0)),
        };
        let ports: Vec<(u64, &str)> = ports.collect();
        let is_served = cluster.spec.network.load_balancers == LoadBalancers::Nodes
            && !has_controller
            && items(&service["spec"]["ipFamilies"]).any(|family| family == "IPv4");
        let status = match ports.iter().copied().find_map(clash) {
            _ if !is_served => json!({}),
            Some(reason) => {
                let since = &service["metadata"]["creationTimestamp"];
                json!({"conditions": [{"type": CONDITION, "status": "True", "reason": "PortsTaken", "message": reason, "lastTransitionTime": since}]})
            }
            None => {
                holders.extend(ports.into_iter().map(|port| (port, title(service))));
                json!({"loadBalancer": {"ingress": addresses}})
            }
        };
        let ours = |status: &Value| {
            let refusal = items(&status["conditions"])
                .find(|condition| condition["type"] == CONDITION)
                .map(|condition| condition["message"].clone());
            (items(&status["loadBalancer"]["ingress"]).map(|entry| entry["ip"].clone()).collect::<Vec<_>>(), refusal)
        };
        if ours(&status) != ours(&service["status"]) {
            changed.push((service, status));
        }
    }
    changed
}

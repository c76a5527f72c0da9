//! Serves Services of the type LoadBalancer where there is no cloud. Each Service gets the nodes' addresses, and
//! kube-proxy forwards the traffic.

use std::collections::BTreeMap;

use kubestead_k8s::{Condition, Service, ServicePort, ServiceStatus, read};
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
const NODES_OWN: [u16; 14] = [
    22,
    port::DNS,
    port::ETCD_CLIENT,
    port::ETCD_PEER,
    port::API,
    port::AGENT,
    port::AGENT_HTTP,
    port::NETWORK_HTTP,
    port::METRICS,
    port::VXLAN,
    port::WIREGUARD,
    port::CALICO_VXLAN,
    port::KUBELET,
    port::PROXY_HEALTH,
];

/// Returns whether a Service has addresses from another controller, or asks for one with `loadBalancerClass`.
fn is_anothers(service: &Service) -> bool {
    let setters = service.metadata.managers_of(&["status", "loadBalancer", "ingress"]);
    service.spec.load_balancer_class.is_some() || setters.iter().any(|manager| *manager != MANAGER)
}

/// Returns the nodes' addresses as the entries of a Service's status. Those of workers come first.
fn ingress_entries(roster: &Roster) -> Vec<Value> {
    let mut members: Vec<_> = roster.members.values().collect();
    members.sort_by_key(|member| member.is_control_plane());
    let addresses =
        members.iter().flat_map(|member| member.cloud.iter().filter_map(|cloud| cloud.public).chain([member.address]));
    addresses.take(MAX_ADDRESSES).map(|address| json!({"ip": address, "ipMode": "VIP"})).collect()
}

/// The ports on the nodes that a Service cannot have.
struct TakenPorts<'a> {
    reserved: Vec<u64>,
    /// The Service that has each port, by the port's number and protocol.
    holders: BTreeMap<(u64, &'a str), &'a Service>,
}

impl<'a> TakenPorts<'a> {
    fn new(cluster: &Cluster, roster: &Roster) -> Self {
        let usual_login = if let Provider::Ssh(ssh) = &cluster.spec.provider { ssh.port } else { None };
        let logins = roster.members.values().filter_map(|member| member.login.as_ref()?.port).chain(usual_login);
        Self { reserved: NODES_OWN.into_iter().chain(logins).map(u64::from).collect(), holders: BTreeMap::new() }
    }

    /// Gives a Service all of its ports, or else none and the reason.
    fn take(&mut self, service: &'a Service) -> Result<(), String> {
        for ServicePort { port, protocol } in &service.spec.ports {
            if let Some(holder) = self.holders.get(&(*port, protocol.as_str())) {
                let holder = holder.metadata.title();
                return Err(format!("the Service {holder} has the port {port}/{protocol} on the nodes"));
            }
            if self.reserved.contains(port) {
                return Err(format!("the nodes need the port {port} themselves"));
            }
        }
        for ServicePort { port, protocol } in &service.spec.ports {
            self.holders.insert((*port, protocol), service);
        }
        Ok(())
    }
}

/// Returns whether two statuses have the same addresses, and the same reason for having none.
fn agree(one: &ServiceStatus, other: &ServiceStatus) -> bool {
    let refusal =
        |status: &ServiceStatus| Condition::find(&status.conditions, CONDITION).map(|own| own.message.clone());
    one.load_balancer == other.load_balancer && refusal(one) == refusal(other)
}

/// Returns each Service whose status must change, with the part of the status that we manage. If two Services want the
/// same port, the older one gets it.
pub fn statuses<'a>(
    cluster: &Cluster,
    roster: &Roster,
    services: impl IntoIterator<Item = &'a Service>,
) -> Vec<(&'a Service, Value)> {
    let has_controller = cluster.spec.addons.iter().any(|addon| addon.preset == Some(Preset::HetznerCcm));
    let is_enabled = cluster.spec.network.load_balancers == LoadBalancers::Nodes && !has_controller;
    let addresses = ingress_entries(roster);
    let mut services: Vec<&Service> = services.into_iter().filter(|service| !is_anothers(service)).collect();
    services.sort_by_cached_key(|service| (service.metadata.creation_timestamp.clone(), service.metadata.title()));

    let mut ports = TakenPorts::new(cluster, roster);
    let mut changed = Vec::new();
    for service in services {
        let is_served = is_enabled && service.spec.ip_families.iter().any(|family| family == "IPv4");
        let status = if !is_served {
            json!({})
        } else if let Err(reason) = ports.take(service) {
            json!({"conditions": [{
                "type": CONDITION,
                "status": "True",
                "reason": "PortsTaken",
                "message": reason,
                "lastTransitionTime": service.metadata.creation_timestamp,
            }]})
        } else {
            json!({"loadBalancer": {"ingress": addresses}})
        };
        if !agree(&read(&status), &service.status) {
            changed.push((service, status));
        }
    }
    changed
}

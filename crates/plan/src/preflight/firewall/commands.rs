//! The commands that make firewalld and ufw let the cluster's traffic through.

use kubestead_spec::Cidr;
use kubestead_spec::layout::port;
use kubestead_spec::survey::{Firewall, Port};

use crate::preflight::Subject;
use crate::preflight::ports::{self, list};

/// Returns the nodes' range where the file names one, and else each node's address.
fn node_sources(subject: &Subject<'_>) -> Vec<Cidr> {
    let addresses = subject.observed.machines.values().filter_map(|machine| machine.address);
    match subject.desired.cluster.spec.network.node_cidr {
        Some(range) => vec![range],
        None => addresses.map(|address| Cidr::around(address, 32)).collect(),
    }
}

fn node_ports(subject: &Subject<'_>) -> Vec<Port> {
    let cluster = &subject.desired.cluster;
    let mut ports = ports::for_nodes(cluster, true, subject.node.is_control_plane());
    // VXLAN always stays, because the host's firewall sees the tunnel's packets twice: as WireGuard, and then as VXLAN.
    let mut addresses = subject.observed.machines.values().filter_map(|machine| machine.address);
    if !addresses.any(|address| ports::is_encrypted(cluster, address, address)) {
        ports.retain(|port| *port != Port::Udp(port::WIREGUARD));
    }
    ports
}

fn pod_ports(subject: &Subject<'_>) -> Vec<Port> {
    ports::for_pods(&subject.desired.cluster, subject.node.is_control_plane())
}

fn allow(firewall: Firewall, source: &str, port: Port) -> String {
    let (protocol, number) = match port {
        Port::Tcp(number) => ("tcp", number),
        Port::Udp(number) => ("udp", number),
    };
    match firewall {
        Firewall::Ufw => format!("ufw allow from {source} to any port {number} proto {protocol}"),
        Firewall::Firewalld => {
            let rule =
                format!("rule family=ipv4 source address={source} port port={number} protocol={protocol} accept");
            format!("firewall-cmd --permanent --add-rich-rule=\"{rule}\"")
        }
    }
}

/// Returns a command line that opens some ports to nodes and some to pods, and then runs `more`.
fn open(subject: &Subject<'_>, firewall: Firewall, to_nodes: &[Port], to_pods: &[Port], more: &[String]) -> String {
    let nodes: Vec<String> = node_sources(subject).iter().map(Cidr::to_string).collect();
    let for_each: String = to_nodes.iter().map(|port| allow(firewall, "$node", *port) + "; ").collect();
    let mut commands = vec![format!("for node in {}; do {for_each}done", nodes.join(" "))];
    commands.extend_from_slice(more);
    let pods = subject.desired.cluster.spec.network.pod_cidr.to_string();
    match firewall {
        Firewall::Ufw => commands.extend(to_pods.iter().map(|port| allow(firewall, &pods, *port))),
        // firewalld forwards for pods only from its trusted zone, which opens every port to them as well.
        Firewall::Firewalld => commands.push("firewall-cmd --reload".into()),
    }
    commands.join("; ")
}

/// Returns a command line that opens all that the cluster cannot work without.
pub(super) fn needed(subject: &Subject<'_>, firewall: Firewall) -> String {
    let pods = subject.desired.cluster.spec.network.pod_cidr;
    let forwarding = match firewall {
        Firewall::Ufw => vec![format!("ufw route allow from {pods}"), format!("ufw route allow to {pods}")],
        Firewall::Firewalld => vec![format!("firewall-cmd --permanent --zone=trusted --add-source={pods}")],
    };
    open(subject, firewall, &node_ports(subject), &pod_ports(subject), &forwarding)
}

pub(in crate::preflight) fn advise(subject: &mut Subject<'_>) {
    let Some(firewall) = subject.survey.firewall else { return };
    let is_control_plane = subject.node.is_control_plane();
    let name = match firewall {
        Firewall::Ufw => "ufw",
        Firewall::Firewalld => "firewalld",
    };
    let cause = format!(
        "{name} is on, and must let the other nodes reach {}, let pods reach {}, and forward the pods' traffic",
        list(node_ports(subject)),
        list(pod_ports(subject))
    );
    let clients =
        if is_control_plane { format!(", and open {}/tcp to the API's clients", port::API) } else { String::new() };
    let metrics = ports::for_monitoring(&subject.desired.cluster, is_control_plane);
    let cure = format!(
        "run `{}`{clients}; for monitoring from inside the cluster, also run `{}`",
        needed(subject, firewall),
        open(subject, firewall, &metrics, &metrics, &[])
    );
    subject.warn(cause, cure);
}

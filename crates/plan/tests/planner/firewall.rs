//! Which ports a node closes, and whom it lets in all the same.

use kubestead_plan::{node_spec, roster};
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::HostFirewall;
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::{Cidr, PublicKey};

use crate::preflight::server;
use crate::world::{World, cluster, name};

/// Returns the firewalls of the first control-plane node and of the first worker.
fn firewalls(file: &str) -> [HostFirewall; 2] {
    let mut desired = World::running("").desired;
    desired.cluster = cluster(file);
    let member = Member::new(None, [192, 0, 2, 1].into(), Cidr::around([10, 244, 0, 0], 24), PublicKey(String::new()));
    let control_plane_node = desired.cluster.nodes().remove(0);
    let worker = NodeDecl { name: name("b"), pool: desired.cluster.spec.pools.first(), host: None };
    [control_plane_node, worker]
        .map(|node| node_spec(&desired, &desired.lock.releases[0], &node, &member).unwrap().firewall.unwrap())
}

fn opened(firewall: &HostFirewall) -> Vec<String> {
    firewall.openings.iter().map(|opening| format!("{} {}", opening.port, opening.from[0])).collect()
}

fn own_servers(provider: &str, pool: &str, rest: &str) -> String {
    let hosts = |name: &str, last: u8| format!("hosts: [{{name: {name}, address: 192.0.2.{last}}}]");
    format!(
        "provider: {{{provider}: {{}}}}, controlPlane: {{{}}}, pools: [{{name: w, {}, {pool}}}], {rest}",
        hosts("a", 1),
        hosts("b", 2)
    )
}

#[test]
fn a_node_closes_only_the_ports_of_what_it_runs_whatever_the_plugin() {
    for plugin in ["builtin", "flannel", "calico", "cilium", "none"] {
        let [control_plane_node, worker] =
            firewalls(&own_servers("ssh", "", &format!("network: {{plugin: {plugin}}}")));
        assert_eq!(Vec::from_iter(worker.closed_ports.clone()), [6447, 6448, 6452, 6453, 10248, 10249, 10250, 10256]);
        assert_eq!(
            Vec::from_iter(&control_plane_node.closed_ports - &worker.closed_ports),
            [2379, 2380, 2381, 10257, 10259]
        );
        assert!(
            control_plane_node.openings.is_empty()
                && worker.openings.is_empty()
                && !control_plane_node.allows_metadata
                && !control_plane_node.routes_ipv4
        );
    }
}

#[test]
fn machines_that_join_get_in_only_where_the_apis_clients_do() {
    let narrow = "firewall: {api: [192.0.2.0/24]}";
    let [control_plane_node, worker] = firewalls(&own_servers("ssh", "allowJoin: true", narrow));
    assert!(control_plane_node.closed_ports.contains(&6443) && worker.openings.is_empty());
    assert_eq!(opened(&control_plane_node), ["6443 192.0.2.0/24", "6448 192.0.2.0/24"]);
    let [control_plane_node, worker] = firewalls(&own_servers("pull", "", ""));
    assert_eq!(
        [opened(&control_plane_node), opened(&worker)].concat(),
        ["6447 0.0.0.0/0", "6448 0.0.0.0/0", "6448 0.0.0.0/0"]
    );
}

#[test]
fn the_roster_has_the_addresses_that_a_host_sends_from_and_no_floating_one() {
    let mut world = World::running("");
    let node = name("demo-cp-1");
    let machine = world.observed.machines.get_mut(&node).unwrap();
    let own = machine.address.unwrap().to_string();
    let mut survey =
        server(&[("203.0.113.5", "eth0"), ("203.0.113.99", "eth0"), (&own, "eth1"), ("172.17.0.1", "docker0")]);
    let sources = [("203.0.113.5", "eth0"), (&own, "eth1"), ("172.17.0.1", "docker0")];
    survey.sources = sources.map(|(address, link)| (address.parse().unwrap(), link.into())).into();
    machine.survey = Some(survey.into());
    let roster = roster::next(&world.desired.cluster, &world.observed);
    assert_eq!(roster.members[&node].other_addresses, [[203, 0, 113, 5].into()].into());

    // A run that has no survey of a host keeps what is known of it.
    world.observed.machines.get_mut(&node).unwrap().survey = None;
    world.observed.roster = Some(roster.clone());
    world.desired.cluster.spec.provider = cluster(&own_servers("ssh", "", "")).spec.provider;
    assert_eq!(roster::next(&world.desired.cluster, &world.observed).members[&node], roster.members[&node]);
}

#[test]
fn an_agent_that_knows_only_part_of_the_roster_is_not_sent_it_again() {
    let mut world = World::running("network: {routing: direct}");
    let known = Roster { direct_routing: false, ..world.observed.roster.clone().unwrap() };
    world.report("demo-cp-1").roster = Some((known.serial, known.digest()));
    assert!(world.plan().unwrap().is_empty());
}

#[test]
fn each_way_to_ask_for_forwarding_makes_a_router() {
    let routes = |key: &str| {
        let [control_plane_node, _] = firewalls(&own_servers("ssh", "", &format!("system: {{sysctls: {{{key}: 1}}}}")));
        [control_plane_node.routes_ipv4, control_plane_node.routes_ipv6]
    };
    let keys = ["net/ipv4/ip_forward", "net.ipv4.conf.all.forwarding", "net.ipv6.conf.all.forwarding"];
    assert_eq!(keys.map(routes), [[true, false], [true, false], [false, true]]);
}

#[test]
fn nodes_take_direct_packets_before_the_first_sends_one_and_until_the_last_has_stopped() {
    let is_direct = |world: &World| roster::next(&world.desired.cluster, &world.observed).direct_routing;
    let mut world = World::running("pools: [{name: w}]");
    assert!(!is_direct(&world) && is_direct(world.edit("pools: [{name: w}], network: {routing: direct}")));
    world.converge();
    assert!(is_direct(world.edit("pools: [{name: w}]")));
    world.execute(&world.plan().unwrap(), usize::MAX);
    assert!(!is_direct(&world));
    world.converge();
}

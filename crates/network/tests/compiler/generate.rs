//! Small clusters whose few labels, ports and ranges collide often.

use std::fmt;

use ipnet::IpNet;
use kubestead_sim::policy::Protocol;
use proptest::collection::{btree_map, vec};
use proptest::option::{of, weighted};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

pub const NODES: usize = 3;
/// Nodes' addresses, and hosts beyond them.
pub const OUTSIDE: [&str; 4] = ["192.0.2.1", "198.51.100.7", "2001:db8::1", "2001:db8:1::7"];
/// Those that policies and containers name. Both ends of every range have a neighbour that is tried.
const PORTS: [u16; 5] = [1, 80, 81, 83, 65535];
pub const TRIED_PORTS: [u16; 9] = [1, 2, 79, 80, 81, 82, 83, 84, 65535];
const NAMESPACES: [&str; 4] = ["red", "green", "blue", "kube-system"];
const NAMES: [&str; 2] = ["http", "dns"];
const RANGES: [&str; 18] = [
    "0.0.0.0/0",
    "10.244.0.0/16",
    "10.244.0.0/23",
    "10.244.1.0/24",
    "10.244.0.4/30",
    "10.244.1.2/31",
    "10.244.0.2/32",
    "192.0.2.0/24",
    "192.0.2.1/32",
    "::/0",
    "fd00::/56",
    "fd00::/63",
    "fd00:0:0:1::/64",
    "fd00::4/126",
    "fd00:0:0:1::2/127",
    "fd00::2/128",
    "2001:db8::/32",
    "2001:db8::/64",
];

#[derive(Clone)]
pub struct Objects {
    pub pods: Vec<Value>,
    pub namespaces: Vec<Value>,
    pub policies: Vec<Value>,
    pub isolate: bool,
}

/// One object to a line, since a failure prints them.
impl fmt::Debug for Objects {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "isolate: {}", self.isolate)?;
        let mut objects = self.namespaces.iter().chain(&self.pods).chain(&self.policies);
        objects.try_for_each(|object| writeln!(formatter, "{object}"))
    }
}

pub fn node_name(node: usize) -> String {
    format!("n{node}")
}

pub fn own(node: usize) -> [IpNet; 2] {
    [format!("10.244.{node}.0/24"), format!("fd00:0:0:{node}::/64")].map(|range| range.parse().unwrap())
}

pub fn host(node: usize, number: usize) -> [String; 2] {
    [format!("10.244.{node}.{number}"), format!("fd00:0:0:{node}::{number:x}")]
}

/// The API leaves out what is not set.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => map
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        value => value,
    }
}

/// Mostly the first, so that policies meet pods.
fn namespace() -> impl Strategy<Value = &'static str> {
    prop_oneof![Just(NAMESPACES[0]), select(&NAMESPACES)]
}

fn labels(most: usize) -> impl Strategy<Value = Value> {
    btree_map(select(&["k", "l"]), select(&["x", "y", ""]), 0..=most).prop_map(|labels| json!(labels))
}

fn protocol() -> impl Strategy<Value = Option<&'static str>> {
    weighted(0.7, select(&Protocol::ALL).prop_map(Protocol::name))
}

fn selector() -> impl Strategy<Value = Value> {
    let operator = select(&["In", "NotIn", "Exists", "DoesNotExist"]);
    let expression =
        (select(&["k", "l"]), operator, vec(select(&["x", "y", ""]), 1..3)).prop_map(|(key, operator, values)| {
            let values = operator.ends_with("In").then_some(values);
            json!({"key": key, "operator": operator, "values": values})
        });
    (weighted(0.3, labels(2)), weighted(0.4, vec(expression, 0..3)))
        .prop_map(|(labels, expressions)| json!({"matchLabels": labels, "matchExpressions": expressions}))
}

fn peer() -> impl Strategy<Value = Value> {
    let named = namespace().prop_map(|name| json!({"matchLabels": {"kubernetes.io/metadata.name": name}}));
    let block = (select(&RANGES), vec(select(&RANGES), 0..8)).prop_map(|(cidr, mut except)| {
        let range = |text: &str| text.parse::<IpNet>().unwrap();
        except.retain(|inner| *inner != cidr && range(cidr).contains(&range(inner)));
        json!({"ipBlock": {"cidr": cidr, "except": (!except.is_empty()).then_some(except)}})
    });
    prop_oneof![
        selector().prop_map(|pods| json!({"podSelector": pods})),
        (prop_oneof![selector(), named], of(selector()))
            .prop_map(|(namespaces, pods)| json!({"namespaceSelector": namespaces, "podSelector": pods})),
        block,
    ]
}

fn port() -> impl Strategy<Value = Value> {
    let port = prop_oneof![
        1 => Just((Value::Null, None)),
        3 => select(&NAMES).prop_map(|name| (json!(name), None)),
        2 => select(&PORTS).prop_map(|port| (json!(port), None)),
        2 => (select(&PORTS), select(&PORTS)).prop_map(|(one, other)| (json!(one.min(other)), Some(one.max(other)))),
    ];
    (protocol(), port).prop_map(|(protocol, (port, end))| json!({"protocol": protocol, "port": port, "endPort": end}))
}

fn rules(peers: &'static str) -> impl Strategy<Value = Option<Vec<Value>>> {
    let rule = (weighted(0.8, vec(peer(), 0..4)), weighted(0.7, vec(port(), 0..4)));
    weighted(0.8, vec(rule.prop_map(move |(list, ports)| json!({peers: list, "ports": ports})), 0..3))
}

fn policy() -> impl Strategy<Value = Value> {
    let types = weighted(0.8, select(vec![vec!["Ingress"], vec!["Egress"], vec!["Ingress", "Egress"]]));
    (namespace(), selector(), types, rules("from"), rules("to")).prop_map(
        |(namespace, pods, types, ingress, egress)| {
            let spec = json!({"podSelector": pods, "policyTypes": types, "ingress": ingress, "egress": egress});
            json!({"metadata": {"namespace": namespace}, "spec": spec})
        },
    )
}

#[derive(Clone, Copy, Debug)]
enum Life {
    Running,
    Starting,
    WithoutAddress,
    OnHostNetwork,
    /// With its own address, or with one that the first pod has by now.
    Finished(&'static str, bool),
}

fn pod() -> impl Strategy<Value = (usize, Life, Value)> {
    let life = prop_oneof![
        10 => Just(Life::Running),
        3 => select(&[Life::Starting, Life::WithoutAddress, Life::OnHostNetwork]),
        2 => (select(&["Succeeded", "Failed"]), any::<bool>()).prop_map(|(phase, reused)| Life::Finished(phase, reused)),
    ];
    let ports = btree_map(select(&NAMES), (select(&PORTS), protocol(), 0..4usize), 0..=2);
    (0..NODES, life, namespace(), weighted(0.9, labels(2)), ports).prop_map(|(node, life, namespace, labels, ports)| {
        let of = |container: usize| -> Value {
            let ports = ports.iter().filter(|(_, (.., place))| *place == container);
            ports
                .map(|(name, (port, protocol, _))| json!({"name": name, "containerPort": port, "protocol": protocol}))
                .collect()
        };
        let spec = json!({
            "nodeName": node_name(node),
            "containers": [{"name": "a", "ports": of(0)}, {"name": "b", "ports": of(1)}],
            "initContainers": [{"name": "c", "restartPolicy": "Always", "ports": of(2)}, {"name": "d", "ports": of(3)}],
        });
        (node, life, json!({"metadata": {"namespace": namespace, "labels": labels}, "spec": spec}))
    })
}

fn pods() -> impl Strategy<Value = Vec<Value>> {
    vec(pod(), 1..9).prop_map(|pods| {
        let first_node = pods[0].0;
        let place = |(index, (node, life, mut pod)): (usize, (usize, Life, Value))| {
            let (phase, addresses) = match life {
                Life::Running => ("Running", Some(host(node, index + 2))),
                Life::Starting => ("Pending", Some(host(node, index + 2))),
                Life::WithoutAddress => ("Pending", None),
                Life::OnHostNetwork => {
                    pod["spec"]["hostNetwork"] = true.into();
                    ("Running", Some([OUTSIDE[0], OUTSIDE[2]].map(String::from)))
                }
                Life::Finished(phase, false) => (phase, Some(host(node, index + 2))),
                Life::Finished(phase, true) => {
                    pod["spec"]["nodeName"] = node_name(first_node).into();
                    (phase, Some(host(first_node, 2)))
                }
            };
            let list = addresses.as_ref().map(|both| both.each_ref().map(|address| json!({"ip": address})));
            pod["status"] = json!({"phase": phase, "podIP": addresses.as_ref().map(|both| &both[0]), "podIPs": list});
            pod
        };
        pods.into_iter().enumerate().map(place).collect()
    })
}

fn namespaces() -> impl Strategy<Value = Vec<Value>> {
    let one = (labels(2), weighted(0.7, select(&["one", "two", ""])), weighted(0.25, select(&["true", "false"])));
    vec(one, NAMESPACES.len()).prop_map(|all| {
        let object = |(name, (mut labels, group, global)): (&str, (Value, _, _))| {
            labels["kubernetes.io/metadata.name"] = name.into();
            labels["kubestead.dev/network-group"] = json!(group);
            labels["kubestead.dev/network-global"] = json!(global);
            without_nulls(json!({"metadata": {"name": name, "labels": labels}}))
        };
        NAMESPACES.into_iter().zip(all).map(object).collect()
    })
}

/// Names are unique in a namespace, and repeat across namespaces.
fn with_names(mut objects: Vec<Value>) -> Vec<Value> {
    for index in 0..objects.len() {
        let namespace = &objects[index]["metadata"]["namespace"];
        let before = objects[..index].iter().filter(|other| other["metadata"]["namespace"] == *namespace).count();
        objects[index]["metadata"]["name"] = format!("name-{before}").into();
    }
    objects.into_iter().map(without_nulls).collect()
}

pub fn objects() -> impl Strategy<Value = Objects> {
    (pods(), namespaces(), vec(policy(), 0..6), prop::bool::weighted(0.3)).prop_map(
        |(pods, namespaces, policies, isolate)| Objects {
            pods: with_names(pods),
            namespaces,
            policies: with_names(policies),
            isolate,
        },
    )
}

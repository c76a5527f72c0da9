//! NetworkPolicy test cases for the pods in `cast`. Each case denies some traffic, so a cluster that enforces nothing
//! passes none of them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{addresses, cast};

pub struct Case {
    pub name: &'static str,
    pub policies: Vec<Value>,
}

/// Returns every case. `pods` are the test pods as the API returns them, because some cases name their addresses.
pub fn all(pods: &[Value]) -> Vec<Case> {
    [defaults(), selectors(), blocks(pods), ports(), combinations()].into_iter().flatten().collect()
}

/// A policy's namespace and spec.
type Policy = (&'static str, Value);

fn case<const N: usize>(name: &'static str, policies: [Policy; N]) -> Case {
    let object = |(index, (namespace, spec))| {
        let metadata = json!({"namespace": namespace, "name": format!("policy-{index}")});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
    };
    Case { name, policies: policies.into_iter().enumerate().map(object).collect() }
}

fn ingress(namespace: &'static str, pods: Value, rules: Value) -> Policy {
    (namespace, json!({"podSelector": pods, "policyTypes": ["Ingress"], "ingress": rules}))
}

fn egress(namespace: &'static str, pods: Value, rules: Value) -> Policy {
    (namespace, json!({"podSelector": pods, "policyTypes": ["Egress"], "egress": rules}))
}

fn from(namespace: &'static str, peers: Value) -> Policy {
    ingress(namespace, every(), json!([{"from": peers}]))
}

fn to(namespace: &'static str, peers: Value) -> Policy {
    egress(namespace, every(), json!([{"to": peers}]))
}

fn every() -> Value {
    json!({})
}

fn none() -> Value {
    json!([])
}

fn label(key: &str, value: &str) -> Value {
    json!({"matchLabels": {key: value}})
}

fn app(name: &str) -> Value {
    label("app", name)
}

fn named(namespace: &str) -> Value {
    label("kubernetes.io/metadata.name", namespace)
}

fn expression(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
}

fn defaults() -> Vec<Case> {
    let closed = |namespace| (namespace, json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}));
    vec![
        case("default deny of ingress", [ingress("red", every(), none())]),
        case("default deny of egress", [egress("red", every(), none())]),
        case("default deny of everything everywhere", cast::NAMESPACES.map(closed)),
        case("allow all ingress", [closed("green"), ingress("green", every(), json!([{}]))]),
        case(
            "allow all egress, by empty lists",
            [closed("green"), egress("green", every(), json!([{"to": [], "ports": []}]))],
        ),
        case("omitted types without egress rules", [("blue", json!({"podSelector": app("a"), "egress": []}))]),
        case(
            "omitted types with egress rules",
            [("blue", json!({"podSelector": app("b"), "egress": [{"to": [{"podSelector": {}}]}]}))],
        ),
        case(
            "rules of a type that is not listed",
            [
                (
                    "red",
                    json!({"podSelector": app("a"), "policyTypes": ["Ingress"], "egress": [{"ports": [{"port": 80}]}]}),
                ),
                (
                    "red",
                    json!({"podSelector": app("c"), "policyTypes": ["Egress"], "ingress": [{"ports": [{"port": 80}]}]}),
                ),
            ],
        ),
    ]
}

fn selectors() -> Vec<Case> {
    // The same expression picks the policy's pods, its peers, and its peers' namespaces.
    let operator = |name, operator, tiers: &[&str], teams: &[&str]| {
        let pods = expression("tier", operator, tiers);
        let namespaces = expression("team", operator, teams);
        case(
            name,
            [
                ingress("red", pods.clone(), json!([{"from": [{"namespaceSelector": {}, "podSelector": pods}]}])),
                egress("green", pods, json!([{"to": [{"namespaceSelector": namespaces}]}])),
            ],
        )
    };
    let prod = label("env", "prod");
    let web = label("tier", "web");
    let both = json!({"matchLabels": {"tier": "web"}, "matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["b"]}]});
    vec![
        case("a pod selector stays in its namespace", [from("red", json!([{"podSelector": web}]))]),
        case("an empty pod selector is the namespace", [from("green", json!([{"podSelector": {}}]))]),
        case(
            "a namespace by two labels",
            [from("blue", json!([{"namespaceSelector": {"matchLabels": {"env": "prod", "team": "x"}}}]))],
        ),
        case("a namespace by its name", [to("blue", json!([{"namespaceSelector": named("green")}]))]),
        operator("the operator In", "In", &["web", "cache"], &["x", "y"]),
        operator("the operator NotIn", "NotIn", &["web"], &["x"]),
        operator("the operator Exists", "Exists", &[], &[]),
        operator("the operator DoesNotExist", "DoesNotExist", &[], &[]),
        case("labels and expressions together", [to("red", json!([{"namespaceSelector": {}, "podSelector": both}]))]),
        case("selectors in one peer", [from("green", json!([{"namespaceSelector": prod, "podSelector": web}]))]),
        case("selectors in two peers", [from("green", json!([{"namespaceSelector": prod}, {"podSelector": web}]))]),
        case(
            "selectors that match nothing",
            [from("blue", json!([{"podSelector": app("nobody")}])), egress("red", app("nobody"), none())],
        ),
    ]
}

fn blocks(pods: &[Value]) -> Vec<Case> {
    // This returns the CIDR around a pod's address that has `bits` host bits.
    let around = |is_family: fn(&IpAddr) -> bool, namespace, name, bits: u8| {
        let address = addresses(cast::find(pods, namespace, name)).into_iter().find(is_family);
        let host = IpNet::from(address.expect("the cluster is dual-stack"));
        IpNet::new(host.addr(), host.max_prefix_len() - bits).unwrap().trunc().to_string()
    };
    let v4 = |namespace, name, bits| around(IpAddr::is_ipv4, namespace, name, bits);
    let v6 = |namespace, name, bits| around(IpAddr::is_ipv6, namespace, name, bits);
    let block = |cidr: &str, except: &[String]| json!({"ipBlock": {"cidr": cidr, "except": except}});
    vec![
        case(
            "an IPv4 block with exceptions",
            [from("red", json!([block("0.0.0.0/0", &[v4("green", "b", 0), v4("red", "b", 0)])]))],
        ),
        case(
            "an IPv6 block with exceptions",
            [from("red", json!([block("::/0", &[v6("green", "a", 0), v6("blue", "a", 8)])]))],
        ),
        case(
            "blocks of both families in egress",
            [to(
                "green",
                json!([
                    block(&v4("red", "a", 8), &[v4("red", "a", 0)]),
                    block(&v6("blue", "a", 16), &[v6("green", "c", 0)]),
                ]),
            )],
        ),
        case(
            "an exception denies nothing that another peer allows",
            [to(
                "blue",
                json!([
                    block("0.0.0.0/0", &[v4("red", "a", 8)]),
                    block(&v4("red", "b", 0), &[]),
                    {"namespaceSelector": named("red"), "podSelector": app("a")},
                ]),
            )],
        ),
        case(
            "a named port in a block",
            [egress(
                "red",
                every(),
                json!([{
                    "to": [block("0.0.0.0/0", &[v4("green", "a", 0)]), block(&v6("blue", "c", 0), &[])], "ports": [{"port": "http"}],
                }]),
            )],
        ),
    ]
}

fn ports() -> Vec<Case> {
    let inward = |namespace, ports| ingress(namespace, every(), json!([{"ports": ports}]));
    let outward = |namespace, ports| egress(namespace, every(), json!([{"ports": ports}]));
    let names = json!([{"port": "dns", "protocol": "UDP"}, {"port": "signal", "protocol": "SCTP"}]);
    vec![
        case(
            "one port of each protocol",
            [
                inward("red", json!([{"port": 80}])),
                inward("green", json!([{"port": 81, "protocol": "UDP"}])),
                inward("blue", json!([{"port": 80, "protocol": "SCTP"}])),
            ],
        ),
        case(
            "a protocol without a port",
            [
                outward("red", json!([{"protocol": "UDP"}])),
                outward("green", json!([{"protocol": "SCTP"}])),
                outward("blue", json!([{}])),
            ],
        ),
        case(
            "ranges of ports",
            [
                inward("red", json!([{"port": 81, "endPort": 82}, {"port": 1, "endPort": 80, "protocol": "SCTP"}])),
                outward(
                    "blue",
                    json!([{"port": 79, "endPort": 81}, {"port": 80}, {"port": 81, "endPort": 65535, "protocol": "UDP"}]),
                ),
            ],
        ),
        case("a named port in ingress", cast::NAMESPACES.map(|namespace| inward(namespace, json!([{"port": "http"}])))),
        case("a named port in egress", [outward("green", json!([{"port": "http"}]))]),
        case("named ports of UDP and SCTP", [inward("red", names.clone()), outward("blue", names)]),
        case(
            "a name that no pod has",
            [inward("green", json!([{"port": "unknown"}])), outward("blue", json!([{"port": "unknown"}]))],
        ),
    ]
}

fn combinations() -> Vec<Case> {
    let [red, green, blue] = cast::NAMESPACES.map(|name| json!([{"namespaceSelector": named(name)}]));
    vec![
        case(
            "each rule keeps its peers to its ports",
            [ingress(
                "red",
                every(),
                json!([
                    {"from": green, "ports": [{"port": 80}]},
                    {"from": blue, "ports": [{"port": 81}, {"port": 80, "protocol": "UDP"}]},
                ]),
            )],
        ),
        case(
            "policies add up",
            [
                ingress("green", every(), none()),
                ingress("green", app("a"), json!([{"from": red}])),
                ingress(
                    "green",
                    expression("tier", "Exists", &[]),
                    json!([{"from": blue, "ports": [{"port": "http"}]}]),
                ),
                ingress("green", app("b"), json!([{"ports": [{"protocol": "SCTP"}]}])),
            ],
        ),
        case(
            "egress and ingress are both needed",
            [
                egress(
                    "red",
                    every(),
                    json!([{"to": blue, "ports": [{"port": 80, "endPort": 81}]}, {"to": [{"podSelector": {}}]}]),
                ),
                ingress("red", app("b"), json!([{"ports": [{"protocol": "UDP"}]}])),
                ingress("blue", every(), json!([{"from": red, "ports": [{"port": 81, "endPort": 82}]}])),
            ],
        ),
        case(
            "replies pass where nothing may start",
            [ingress("red", every(), none()), to("red", green), egress("green", every(), none()), from("green", red)],
        ),
    ]
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::policy::{Connection, Evaluator};

    #[test]
    fn every_case_has_a_matrix_of_its_own() {
        let mut pods = cast::MEMBERS.map(|member| member.pod(&["0", "1", "2"].map(String::from)));
        for (index, pod) in pods.iter_mut().enumerate() {
            let node = pod["spec"]["nodeName"].as_str().unwrap();
            let host = index + 2;
            pod["status"] = json!({"podIPs": [{"ip": format!("10.244.{node}.{host}")}, {"ip": format!("fd00:0:0:{node}::{host}")}]});
        }
        let namespaces = cast::namespaces();
        let ends = pods.iter().flat_map(addresses).collect::<Vec<_>>();
        let mut connections = Vec::new();
        for &source in &ends {
            for &destination in ends.iter().filter(|end| end.is_ipv4() == source.is_ipv4()) {
                connections.extend(cast::PORTS.map(|(protocol, port)| Connection {
                    source,
                    destination,
                    protocol,
                    port,
                }));
            }
        }
        let mut seen = BTreeMap::from([(vec![true; connections.len()], "no policy")]);
        for case in all(&pods) {
            let evaluator = Evaluator::new(&pods, &namespaces, &case.policies, false);
            let matrix = connections.iter().map(|connection| evaluator.allows(*connection)).collect();
            assert_eq!(seen.insert(matrix, case.name), None, "{}", case.name);
        }
        assert!(seen.len() > 30);
    }
}

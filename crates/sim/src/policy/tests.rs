use serde_json::{Value, json};

use super::Protocol::{Sctp, Tcp, Udp};
use super::{Connection, Evaluator, Protocol};

const DB: &str = "10.0.0.1";
const FRONTEND: &str = "10.0.0.2";
const PROJECT: &str = "10.0.1.1";
const OTHER: &str = "10.0.2.1";
const SYSTEM: &str = "10.0.3.1";
const FINISHED: &str = "10.0.0.3";
const HOST: &str = "192.0.2.1";

struct World {
    pods: Vec<Value>,
    namespaces: Vec<Value>,
    policies: Vec<Value>,
    isolate: bool,
}

impl World {
    /// Makes the test's objects, with one policy in the namespace `default`.
    fn new(spec: Value) -> Self {
        let pod = |namespace: &str, role: &str, address: &str| {
            let metadata = json!({"namespace": namespace, "labels": {"role": role}});
            json!({"metadata": metadata, "status": {"podIPs": [{"ip": address}]}})
        };
        let mut pods = vec![
            pod("default", "db", DB),
            pod("default", "frontend", FRONTEND),
            pod("project", "db", PROJECT),
            pod("other", "frontend", OTHER),
            pod("kube-system", "dns", SYSTEM),
            pod("default", "frontend", FINISHED),
            pod("default", "frontend", HOST),
        ];
        pods[0]["spec"] = json!({
            "containers": [{"ports": [{"name": "main", "containerPort": 1}]}],
            "initContainers": [{"ports": [{"name": "main", "containerPort": 2}]}],
        });
        pods[1]["spec"] =
            json!({"initContainers": [{"restartPolicy": "Always", "ports": [{"name": "main", "containerPort": 2}]}]});
        pods[2]["spec"] = json!({"containers": [{"ports": [{"name": "main", "containerPort": 1, "protocol": "UDP"}]}]});
        pods[5]["status"]["phase"] = "Succeeded".into();
        pods[6]["spec"]["hostNetwork"] = true.into();
        let namespaces = vec![
            json!({"metadata": {"name": "project", "labels": {"project": "myproject"}}}),
            json!({"metadata": {"name": "other"}}),
        ];
        Self { pods, namespaces, policies: vec![json!({"spec": spec})], isolate: false }
    }

    fn allows(&self, source: &str, destination: &str, protocol: Protocol, port: u16) -> bool {
        let source = source.parse().unwrap();
        let destination = destination.parse().unwrap();
        let evaluator = Evaluator::new(&self.pods, &self.namespaces, &self.policies, self.isolate);
        evaluator.allows(Connection { source, destination, protocol, port })
    }

    fn senders_to(&self, destination: &str) -> Vec<&'static str> {
        let all = [DB, FRONTEND, PROJECT, OTHER, SYSTEM, FINISHED, HOST].into_iter();
        all.filter(|source| *source != destination && self.allows(source, destination, Tcp, 6379)).collect()
    }
}

#[test]
fn the_example_of_the_specification() {
    let world = World::new(json!({
        "podSelector": {"matchLabels": {"role": "db"}}, "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"ports": [{"protocol": "TCP", "port": 6379}], "from": [
            {"ipBlock": {"cidr": "172.17.0.0/16", "except": ["172.17.1.0/24"]}},
            {"namespaceSelector": {"matchLabels": {"project": "myproject"}}},
            {"podSelector": {"matchLabels": {"role": "frontend"}}},
        ]}],
        "egress": [{"to": [{"ipBlock": {"cidr": "10.0.0.0/24"}}], "ports": [{"protocol": "TCP", "port": 5978}]}],
    }));
    assert_eq!(world.senders_to(DB), [FRONTEND, PROJECT]);
    let outside = ["172.17.0.255", "172.17.1.0", "172.17.2.0", "fd00::1"];
    assert_eq!(outside.map(|source| world.allows(source, DB, Tcp, 6379)), [true, false, true, false]);
    assert!(!world.allows(FRONTEND, DB, Udp, 6379) && !world.allows(FRONTEND, DB, Tcp, 6380));
    assert_eq!([FRONTEND, PROJECT].map(|target| world.allows(DB, target, Tcp, 5978)), [true, false]);
    assert!(world.allows(DB, DB, Sctp, 1) && world.allows(OTHER, PROJECT, Sctp, 1));
}

#[test]
fn omitted_types_mean_ingress_and_egress_only_with_rules() {
    let open = |spec| {
        let world = World::new(spec);
        [world.allows(OTHER, DB, Tcp, 1), world.allows(DB, OTHER, Tcp, 1)]
    };
    assert_eq!(open(json!({})), [false, true]);
    assert_eq!(open(json!({"egress": []})), [false, true]);
    assert_eq!(open(json!({"egress": [{"ports": [{"port": 2}]}]})), [false, false]);
    assert_eq!(open(json!({"policyTypes": ["Egress"]})), [true, false]);
    assert_eq!(open(json!({"ingress": [{"from": [], "ports": []}]})), [true, true]);
}

#[test]
fn selectors_are_anded_in_a_peer_and_ored_across_peers() {
    let senders = |peers| World::new(json!({"ingress": [{"from": peers}]})).senders_to(DB);
    let named = json!({"matchLabels": {"kubernetes.io/metadata.name": "other"}});
    let frontend = json!({"matchLabels": {"role": "frontend"}});
    assert_eq!(senders(json!([{"namespaceSelector": named, "podSelector": frontend}])), [OTHER]);
    assert_eq!(senders(json!([{"namespaceSelector": named}, {"podSelector": frontend}])), [FRONTEND, OTHER]);
    let not_in = json!({"matchExpressions": [{"key": "project", "operator": "NotIn", "values": ["myproject"]}]});
    assert_eq!(senders(json!([{"namespaceSelector": not_in}])), [FRONTEND, OTHER, SYSTEM]);
}

#[test]
fn names_resolve_on_the_destination_and_ranges_include_their_ends() {
    let egress = |port| World::new(json!({"policyTypes": ["Egress"], "egress": [{"ports": [port]}]}));
    let world = egress(json!({"port": "main"}));
    assert_eq!([1, 2].map(|port| world.allows(FRONTEND, DB, Tcp, port)), [true, false]);
    assert_eq!([1, 2].map(|port| world.allows(DB, FRONTEND, Tcp, port)), [false, true]);
    assert!(
        !world.allows(DB, PROJECT, Tcp, 1) && !world.allows(DB, PROJECT, Udp, 1) && !world.allows(DB, HOST, Tcp, 1)
    );
    let world = egress(json!({"protocol": "SCTP", "port": 2, "endPort": 3}));
    assert_eq!([1, 2, 3, 4].map(|port| world.allows(DB, HOST, Sctp, port)), [false, true, true, false]);
}

#[test]
fn isolation_is_anded_with_policies() {
    let mut world = World { isolate: true, ..World::new(json!({"ingress": [{}]})) };
    assert_eq!(world.senders_to(DB), [FRONTEND, SYSTEM, FINISHED, HOST]);
    for (group, joined) in [("", false), ("one", true)] {
        for namespace in &mut world.namespaces {
            namespace["metadata"]["labels"]["kubestead.dev/network-group"] = group.into();
        }
        assert_eq!(world.allows(OTHER, PROJECT, Tcp, 1), joined);
    }
    world.namespaces[1]["metadata"]["labels"]["kubestead.dev/network-global"] = "true".into();
    assert!(world.allows(OTHER, DB, Tcp, 1) && world.allows(DB, OTHER, Tcp, 1) && !world.allows(DB, PROJECT, Tcp, 1));
    world.policies = vec![json!({"spec": {}})];
    assert!(world.senders_to(DB).is_empty());
}

//! Measures how soon a NetworkPolicy takes effect, how long many take to compile, and what they cost each packet.

use std::net::Ipv4Addr;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use kubestead_network::policy::{Scope, World, compile};
use kubestead_testkit::policy::{SINK_PORT, probe_image, probe_pod};
use kubestead_testkit::{Cluster, eventually};
use serde_json::{Value, json};

use crate::Bench;

fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// Each namespace has ten apps of ten pods, and each app a policy with peers in its own namespace, in its team's five, in
/// all namespaces, and outside.
fn objects(policies: u32) -> [Vec<Value>; 3] {
    let space = |number: u32| format!("space-{}", number / 10);
    let app = |number: u32| format!("app-{}", number % 10);
    let pod = |number: u32| {
        json!({
            "metadata": {"namespace": space(number / 10), "name": format!("pod-{number}"), "labels": {"app": app(number / 10), "role": if number.is_multiple_of(100) { "monitor" } else { "work" }}},
            "spec": {"nodeName": "here", "containers": [{"ports": [{"name": "http", "containerPort": 8000 + number % 7}]}]},
            "status": {"podIPs": [{"ip": Ipv4Addr::from(0x0a00_0001 + number)}]},
        })
    };
    let namespace = |number: u32| json!({"metadata": {"name": format!("space-{number}"), "labels": {"team": (number / 5).to_string()}}});
    let own = |number: u32| {
        let of = |other: u32| json!({"matchLabels": {"app": app(other)}});
        let team = json!({"namespaceSelector": {"matchLabels": {"team": (number / 50).to_string()}}, "podSelector": of(number + 2)});
        let monitors = json!({"namespaceSelector": {}, "podSelector": {"matchExpressions": [{"key": "role", "operator": "In", "values": ["monitor"]}]}});
        let outside = json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}});
        policy(
            &space(number),
            &app(number),
            json!({
                "podSelector": of(number),
                "ingress": [{"from": [{"podSelector": of(number + 1)}, team], "ports": [{"port": "http"}]}, {"from": [monitors], "ports": [{"port": 9090}]}],
                "egress": [{"to": [{"podSelector": {}}, outside], "ports": [{"port": 443}, {"port": 8000, "endPort": 8006}]}],
            }),
        )
    };
    [
        (0..policies * 10).map(pod).collect(),
        (0..policies / 10).map(namespace).collect(),
        (0..policies).map(own).collect(),
    ]
}

/// Measures compiling in the worst case: every pod is on one node, so every policy applies there.
pub fn compiling(bench: &mut Bench) {
    let large = "Compile 1,000 policies over 10,000 pods";
    let growth = "That, in compilations of a tenth";
    let all = vec!["10.0.0.0/8".parse().unwrap()];
    let scope = Scope { node: "here".into(), own: all.clone(), cluster: all, isolate: true, tunnels: Vec::new() };
    let time = |[pods, namespaces, policies]: &[Vec<Value>; 3]| {
        let started = Instant::now();
        let text = compile(&World::from_objects(pods, namespaces, policies), &scope);
        let seconds = started.elapsed().as_secs_f64();
        assert_eq!(text.matches("chain ingress_policy_").count(), policies.len());
        seconds
    };
    let few = objects(100);
    let many = objects(1000);
    for _ in 0..bench.runs * 3 {
        let small = time(&few);
        let big = time(&many);
        bench.report.sample(large, big);
        bench.report.sample(growth, big / small);
    }
    bench.report.limit(large, "s", 1.0);
    bench.report.limit(growth, "times", 15.0);
}

/// Returns the time from the start of the kubectl that sends a change until the first connection that it affects.
fn takes_effect(cluster: &Cluster, server: &str, state: &str, port: u16) -> f64 {
    let mut watcher = cluster.start(&["kubectl", "--", "exec", "client", "--", "probe", "await", server, "80", state]);
    watcher.await_line("ready");
    let change = policy(
        "default",
        "switch",
        json!({"podSelector": {"matchLabels": {"app": "far"}}, "ingress": [{"from": [{"podSelector": {}}], "ports": [{"port": port}]}]}),
    );
    let before = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    cluster.kubectl_with(&["apply", "--server-side", "--validate=false", "-f", "-"], &change.to_string()).ok();
    watcher.await_line(".").trim().parse::<f64>().unwrap() - before
}

fn throughput(cluster: &Cluster, server: &str) -> f64 {
    cluster.kubectl(&format!("exec client -- probe pump {server} 3")).ok().parse().unwrap()
}

/// Returns the addresses of the client's neighbour, and of a pod on the other worker.
fn start_pods(cluster: &Cluster) -> [String; 2] {
    cluster.create(
        &[("client", "w-1"), ("near", "w-1"), ("far", "w-2")]
            .map(|(name, node)| probe_pod("default", name, &cluster.node(node), &[80])),
    );
    cluster.kubectl("wait --for=condition=Ready pod/client pod/near pod/far --timeout=240s").ok();
    ["near", "far"].map(|pod| cluster.kubectl(&format!("get pod {pod} -o jsonpath={{.status.podIP}}")).ok())
}

pub fn three_nodes(bench: &mut Bench) {
    let mut cluster = Cluster::new(&bench.program, json!({"pools": [{"name": "w", "count": 2}]}));
    cluster.apply();
    cluster.run(&["image", "load", "--yes", probe_image().to_str().unwrap()]).ok();
    cluster.allow_privileged_pods("default");
    let [near, far] = start_pods(&cluster);

    let effect = "A policy takes effect, with kubectl's start";
    for _ in 0..bench.runs * 2 {
        [("closed", 81), ("open", 80)]
            .into_iter()
            .for_each(|(state, port)| bench.report.sample(effect, takes_effect(&cluster, &far, state, port)));
    }
    bench.report.limit(effect, "s", 1.0);

    // A hundred policies select both ends, and only the last one lets the traffic pass.
    let rules = |peers: &str, number: u16| json!([{peers: [{"podSelector": {}}], "ports": [{"port": if number == 99 { SINK_PORT } else { 1000 + number }}]}]);
    let many: Vec<Value> = (0..100)
        .map(|number| {
            policy(
                "default",
                &format!("p{number:02}"),
                json!({"podSelector": {}, "ingress": rules("from", number), "egress": rules("to", number)}),
            )
        })
        .collect();
    let settle = |count: u64| {
        for node in ["w-1", "w-2"] {
            eventually("the policies", || {
                Some(cluster.metric(node, "network_policies")).filter(|known| *known == count).ok_or_else(String::new)
            });
        }
        std::thread::sleep(std::time::Duration::from_secs(1));
    };
    let series =
        [("Throughput under 100 policies, one node", &near), ("Throughput under 100 policies, two nodes", &far)];
    for _ in 0..bench.runs * 2 {
        cluster.kubectl("delete --raw /apis/networking.k8s.io/v1/namespaces/default/networkpolicies").ok();
        settle(0);
        let open = series.map(|(_, server)| throughput(&cluster, server));
        cluster.create(&many);
        settle(100);
        series
            .iter()
            .zip(open)
            .for_each(|((name, server), open)| bench.report.sample(name, throughput(&cluster, server) / open));
    }
    series.iter().for_each(|(name, _)| bench.report.floor(name, 0.9));
    cluster.kubectl("delete --raw /apis/networking.k8s.io/v1/namespaces/default/networkpolicies").ok();
    settle(0);
    firewall(bench, &cluster, &far);
    encryption(bench, &mut cluster);
}

/// Compares with the same nodes while they are paused and have no firewall.
fn firewall(bench: &mut Bench, cluster: &Cluster, server: &str) {
    let name = "Throughput behind the firewall, two nodes";
    for _ in 0..bench.runs * 4 {
        for node in ["w-1", "w-2"] {
            cluster.run(&["pause", "--yes", &cluster.node(node)]).ok();
            cluster.on(node, "nft delete table inet kubestead-firewall").ok();
        }
        let open = throughput(cluster, server);
        for node in ["w-1", "w-2"] {
            cluster.run(&["resume", "--yes", &cluster.node(node)]).ok();
        }
        bench.report.sample(name, throughput(cluster, server) / open);
    }
    bench.report.floor(name, 0.95);
}

/// Measures throughput with and without encryption. The pods are recreated for each setting, so that they have its MTU.
fn encryption(bench: &mut Bench, cluster: &mut Cluster) {
    for encryption in ["off", "wireguard"] {
        cluster.edit(json!({"network": {"encryption": encryption}}));
        cluster.apply();
        cluster.kubectl("delete pod client near far").ok();
        let [_, far] = start_pods(cluster);
        let name = format!("Throughput between two nodes, encryption {encryption}");
        for _ in 0..bench.runs {
            bench.report.sample(&name, throughput(cluster, &far) * 8e-9);
        }
        bench.report.figure(&name, "Gbit/s");
    }
}

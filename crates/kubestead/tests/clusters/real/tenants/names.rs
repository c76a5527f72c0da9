//! DNS, and Services that are reached from outside.

use kubestead_testkit::{Cluster, eventually, shell, workload};
use serde_json::json;

use super::NODES;

/// Two more name servers in each node's CoreDNS, which stand for those of a company and of its provider.
pub const OTHER_SERVERS: &str = "corp.test:5353 {\n bind 127.0.0.1\n hosts {\n 192.0.2.53 wiki.corp.test\n }\n}\n\
    .:5354 {\n bind 127.0.0.1\n hosts {\n 192.0.2.54 www.example.test\n }\n}\n";

#[track_caller]
fn assert_records(cluster: &Cluster, records: &[(&str, &str, &str)]) {
    // Given an address and no type, nslookup asks for its PTR record.
    let option = |kind: &str| if kind == "PTR" { String::new() } else { format!("-type={kind}") };
    let script: String = records
        .iter()
        .map(|(kind, name, _)| format!("busybox nslookup {} {name} 2>&1 || true; echo ===\n", option(kind)))
        .collect();
    eventually("the records", || {
        let answers = cluster.in_pod("web", &script).result()?;
        let wrong = answers.split("===").zip(records).find(|(answer, (.., expected))| !answer.contains(expected));
        wrong.map_or(Ok(()), |(answer, record)| Err(format!("{record:?} got {answer}")))
    });
}

pub fn the_records_are_the_specifications(cluster: &Cluster) {
    let mut web = workload::web_pod("web", Some(&cluster.node("w-1")));
    web["spec"]["hostname"] = "first".into();
    web["spec"]["subdomain"] = "headless".into();
    let service = |name: &str, spec: serde_json::Value| {
        let mut service = workload::service(name, "web", "ClusterIP");
        service["spec"]["ports"][0]["name"] = "http".into();
        kubestead_spec::cluster::merge(service["spec"].as_object_mut().unwrap(), spec.as_object().unwrap());
        service
    };
    cluster.create(&[
        web,
        service("web", json!({"ipFamilyPolicy": "RequireDualStack"})),
        service("headless", json!({"clusterIP": "None", "ipFamilyPolicy": "RequireDualStack"})),
        service("empty", json!({"clusterIP": "None", "selector": {"app": "none"}})),
        service("alias", json!({"type": "ExternalName", "externalName": "www.example.test"})),
    ]);
    cluster.kubectl("wait --for=condition=Ready pod/web --timeout=240s").ok();
    let pair = |query: &str| {
        cluster.kubectl(query).ok().split_once(' ').map(|(one, other)| (one.to_owned(), other.to_owned())).unwrap()
    };
    let (pod, pod6) = pair("get pod web -o jsonpath={.status.podIPs[*].ip}");
    let (own, own6) = pair("get service web -o jsonpath={.spec.clusterIPs[*]}");
    assert!(pod6.starts_with("fd00:10:244:") && own6.starts_with("fd00:10:96:"), "{pod6} {own6}");
    let by_address = format!("{}.default.pod.cluster.local", pod.replace('.', "-"));
    assert_records(
        cluster,
        &[
            ("A", "kubernetes.default.svc.cluster.local", "10.96.0.1\n"),
            ("A", "WEB.Default.svc.Cluster.Local", &own),
            ("AAAA", "web.default.svc.cluster.local", &own6),
            ("PTR", &own, "web.default.svc.cluster.local"),
            ("PTR", &own6, "web.default.svc.cluster.local"),
            ("SRV", "_http._tcp.web.default.svc.cluster.local", "80 web.default.svc.cluster.local"),
            ("A", "headless.default.svc.cluster.local", &pod),
            ("AAAA", "headless.default.svc.cluster.local", &pod6),
            ("A", "first.headless.default.svc.cluster.local", &pod),
            ("SRV", "_http._tcp.headless.default.svc.cluster.local", "80 first.headless.default.svc.cluster.local"),
            ("PTR", &pod, "first.headless.default.svc.cluster.local"),
            ("A", "empty.default.svc.cluster.local", "NXDOMAIN"),
            ("CNAME", "alias.default.svc.cluster.local", "www.example.test"),
            ("TXT", "dns-version.cluster.local", "\"1.1.0\""),
            ("A", &by_address, &pod),
        ],
    );
}

pub fn other_zones_go_to_their_own_servers(cluster: &Cluster) {
    assert_records(cluster, &[("A", "wiki.corp.test", "192.0.2.53"), ("A", "www.example.test", "192.0.2.54")]);
}

pub fn load_balancers_get_the_nodes_addresses(cluster: &mut Cluster) {
    let balancer = |name: &str, port: u16| {
        let mut service = workload::service(name, "web", "LoadBalancer");
        service["spec"]["ports"] = json!([{"port": port, "targetPort": 80}]);
        service
    };
    let mut classed = balancer("theirs", 8081);
    classed["spec"]["loadBalancerClass"] = "example.test/other".into();
    cluster.create(&[balancer("front", 8080), balancer("second", 8080), balancer("greedy", 6443), classed]);
    let await_status = |cluster: &Cluster, name: &str, expected: &str| {
        let query = format!(
            "get service {name} -o jsonpath={{.status.loadBalancer.ingress[*].ip}}{{.status.conditions[*].message}}"
        );
        eventually(name, || {
            Some(cluster.kubectl(&query).result()?).filter(|found| found != expected).map_or(Ok(()), Err)
        })
    };
    let [control_plane_node, first, second] = NODES.map(|node| cluster.address(node));
    let all = format!("{first} {second} {control_plane_node}");
    await_status(cluster, "front", &all);
    await_status(cluster, "second", "the Service default/front has the port 8080/TCP on the nodes");
    await_status(cluster, "greedy", "the nodes need the port 6443 themselves");
    await_status(cluster, "theirs", "");
    for node in [control_plane_node, first, second] {
        assert_eq!(
            eventually(&node, || shell(&format!("curl -sS --noproxy '*' -m 3 {node}:8080")).result()),
            "served\n"
        );
    }
    cluster.kubectl("delete service front").ok();
    await_status(cluster, "second", &all);

    cluster.edit(json!({"network": {"loadBalancers": "off"}}));
    assert_eq!(cluster.apply(), ["publish-objects cluster"]);
    await_status(cluster, "second", "");
    cluster.kubectl("delete service second greedy theirs").ok();
}

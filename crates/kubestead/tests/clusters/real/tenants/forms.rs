//! The built-in network as a DaemonSet, with direct routes, and with namespaces kept apart.

use kubestead_testkit::{Cluster, eventually, workload};
use serde_json::json;

use super::{NODES, policies};

const DAEMON_SET: &str = "-n kube-system daemonset/kubestead-network";

/// Fetches from a pod on another node ten times a second, by its Service, and prints each outcome.
fn start_client(cluster: &Cluster) {
    let script = "until busybox timeout 2 busybox wget -qO- web; do busybox usleep 100000; done
        while busybox usleep 100000; do busybox timeout 10 busybox wget -qO- $WEB_SERVICE_HOST || echo lost; done";
    cluster.create(&[workload::pod("steady", Some(&cluster.node("w-2")), script)]);
    eventually("a first page", || {
        cluster.kubectl("logs steady").result().and_then(|said| said.contains("served").then_some(()).ok_or(said))
    });
}

#[track_caller]
fn assert_no_page_was_lost(cluster: &Cluster) {
    let said = cluster.kubectl("logs steady").ok();
    assert!(!said.contains("lost") && said.matches("served").count() > 10, "{said}");
}

fn routes(cluster: &Cluster) -> String {
    cluster.on("w-1", "ip route show root 10.244.0.0/16 | grep via").ok()
}

pub fn the_network_becomes_a_daemon_set_under_traffic(cluster: &mut Cluster) {
    start_client(cluster);
    assert_eq!(routes(cluster).matches("dev kubestead0").count(), 2);
    cluster.edit(json!({"network": {"runAs": "daemonset", "routing": "direct", "isolateNamespaces": true}, "rollout": {"maxUnavailable": 2}}));
    let before = cluster.pids();
    cluster.apply();
    assert_eq!(cluster.restarted_since(&before), [""; 0]);
    cluster.kubectl(&format!("rollout status {DAEMON_SET} --timeout=240s")).ok();
    assert_no_page_was_lost(cluster);
    assert!(
        routes(cluster).contains(&format!("via {} dev eth0", cluster.address("w-2")))
            && !routes(cluster).contains("kubestead0")
    );

    for node in NODES {
        assert_eq!(cluster.metric(node, "network_active"), 0);
        let said = cluster.on(node, "for place in 6449/healthz 6449/metrics 10256/healthz 10249/metrics; do curl -fsS 127.0.0.1:$place; done").ok();
        assert!(
            ["kubestead_network_active 1", "kubestead_network_api_connected 1", "kubeproxy_sync_proxy_rules"]
                .iter()
                .all(|line| said.contains(line))
        );
    }
    let may = |what: &str| {
        cluster
            .kubectl(&format!("auth can-i {what} -A --as=system:serviceaccount:kube-system:kubestead-network"))
            .stdout
    };
    assert_eq!(
        ["watch networkpolicies", "list secrets", "patch pods", "list nodes"].map(may),
        ["yes\n", "no\n", "no\n", "no\n"]
    );
    let powers = cluster.on("w-1", "grep CapEff /proc/$(pgrep -f '^/usr/bin/kubestead network')/status").ok();
    assert!(powers.ends_with("0000000000001000"), "only CAP_NET_ADMIN: {powers}");

    // A pod that starts now is let in by the DaemonSet, and has DNS and the API although it is isolated.
    let script = "busybox nslookup kubernetes.default.svc.cluster.local && busybox nc -w 60 kubernetes.default.svc 443 </dev/null";
    let mut pod = workload::pod("newcomer", Some(&cluster.node("w-1")), script);
    pod["spec"]["restartPolicy"] = "Never".into();
    cluster.create(&[pod]);
    cluster.kubectl("wait --for=jsonpath={.status.phase}=Succeeded pod/newcomer --timeout=240s").ok();
    cluster.on("w-1", "ip route del $(ip route show root 10.244.0.0/16 | awk '/via/ {print $1; exit}'); nft delete table inet kubestead").ok();
    cluster.await_on(
        "w-1",
        "nft list chain inet kubestead isolation && [ $(ip route show root 10.244.0.0/16 | grep -c via) = 2 ]",
    );
}

pub fn namespaces_are_isolated_joined_and_global(cluster: &Cluster) {
    policies::assert_matrix(cluster, true);
    // Nor does a port on another node lead into another namespace, though that node no longer sees who has sent.
    cluster.kubectl("expose pod web --name=published --port=80 --type=NodePort").ok();
    let node = cluster.address("w-2");
    let port = cluster.kubectl("get service published -o jsonpath={.spec.ports[0].nodePort}").ok();
    cluster.await_on("cp-1", &format!("curl -fsS -m 3 {node}:{port}"));
    let api = format!("TCP/{}/6443", cluster.address("cp-1"));
    assert_eq!(
        cluster.kubectl(&format!("exec -n red c -- probe try TCP/{node}/{port} +{api}")).ok(),
        format!("answered: {api}")
    );
    cluster.kubectl("label namespace red green kubestead.dev/network-group=warm").ok();
    policies::assert_matrix(cluster, true);
    cluster.kubectl("label namespace red kubestead.dev/network-group-").ok();
    cluster.kubectl("label namespace blue kubestead.dev/network-global=true").ok();
    // A policy can close what isolation leaves open, and cannot open what that closes.
    let spec = json!({"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": {}}], "ports": [{"port": 80}]}]});
    cluster.create(&[json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "red", "name": "all"}, "spec": spec})]);
    policies::assert_matrix(cluster, true);
}

pub fn the_agents_take_the_network_back(cluster: &mut Cluster) {
    cluster.kubectl("delete pod steady").ok();
    start_client(cluster);
    cluster.edit(json!({"network": {"runAs": null, "routing": null, "isolateNamespaces": null}}));
    cluster.apply();
    assert_eq!(cluster.plan(), [""; 0]);
    cluster.kubectl(&format!("get {DAEMON_SET}")).fails(1, &["NotFound"]);
    NODES.iter().for_each(|node| {
        drop(cluster.await_on(node, "curl -fsS 127.0.0.1:6448/metrics | grep -x 'kubestead_network_active 1'"))
    });
    assert_no_page_was_lost(cluster);
    assert_eq!(routes(cluster).matches("dev kubestead0").count(), 2);
    policies::assert_matrix(cluster, false);
}

//! Policies at the moments when they could slip: a pod's start, a forged address, and an outage.

use kubestead_testkit::policy::{Protocol, Target, probe_pod};
use kubestead_testkit::{Cluster, eventually, workload};
use serde_json::{Value, json};

use super::{address, policies};

fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

pub fn a_new_pod_is_under_its_policy_from_its_first_packet(cluster: &Cluster) {
    let node = cluster.node("w-1");
    let near = address(cluster, "green", "a");
    let far = address(cluster, "green", "b");
    let own = cluster.address("w-1");
    let targets = [
        format!("+TCP/{near}/80"),
        format!("+TCP/{far}/80"),
        format!("TCP/{near}/81"),
        format!("TCP/{far}/81"),
        format!("+TCP/{own}/53"),
        format!("TCP/{own}/6448"),
    ];
    let mut objects = Vec::new();
    let names = ["first", "second", "third"];
    // Each policy is written only a moment before its pod.
    for name in names {
        let mut pod = probe_pod("default", name, &node, &[]);
        pod["spec"]["containers"][0]["command"] = json!([&["probe".to_owned(), "try".into()][..], &targets].concat());
        pod["spec"]["restartPolicy"] = "Never".into();
        let egress = json!([{"to": [{"namespaceSelector": {}}], "ports": [{"port": 80}]}]);
        objects.extend([
            policy("default", name, json!({"podSelector": {"matchLabels": {"app": name}}, "egress": egress})),
            pod,
        ]);
    }
    cluster.create(&objects);
    cluster.kubectl("wait --for=jsonpath={.status.phase}=Succeeded pod/first pod/second pod/third --timeout=240s").ok();
    let mut expected: Vec<&str> = targets.iter().filter_map(|target| target.strip_prefix('+')).collect();
    expected.sort_unstable();
    for name in names {
        let said = cluster.kubectl(&format!("logs {name}")).ok();
        let mut answered: Vec<&str> = said.split_whitespace().skip(1).collect();
        answered.sort_unstable();
        assert_eq!(answered, expected, "{name}");
    }
    cluster.kubectl("delete pod first second third").ok();
    policies::clear(cluster);
}

pub fn a_pod_cannot_pass_for_another(cluster: &Cluster) {
    let mut forger = workload::pod("forger", Some(&cluster.node("w-1")), "exec busybox sleep 1d");
    forger["spec"]["containers"][0]["securityContext"] = json!({"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}});
    cluster.create(&[forger]);
    cluster.kubectl("wait --for=condition=Ready pod/forger --timeout=240s").ok();
    let victim = address(cluster, "green", "a");
    let target = address(cluster, "default", "web");
    let echoes =
        || cluster.in_pod("web", "busybox awk '/^Icmp: [0-9]/ {print $2}' /proc/net/snmp").ok().parse::<u32>().unwrap();
    let before = echoes();
    let forge = format!(
        "busybox ip address add {victim}/32 dev eth0; busybox ping -c1 -W1 -I {victim} {target} || true; busybox ping -c1 -W60 {target}"
    );
    cluster.in_pod("forger", &forge).ok();
    assert_eq!(echoes(), before + 1, "only the honest one arrives");
    // The node's end of the pod's link has a link-local address, which answers a ping to all that are there.
    let local = "busybox ping6 -c2 -W1 -I eth0 ff02::1 | busybox grep -o 'from fe80[0-9a-f:]*' | busybox sort -u | busybox wc -l";
    assert_eq!(cluster.in_pod("forger", local).ok(), "1", "only the pod itself");
    cluster.kubectl("delete pod forger").ok();
}

pub fn rules_hold_without_the_agent_and_the_api(cluster: &Cluster) {
    // With more exceptions than one rule has room for tests.
    let except: Vec<String> = (0..200).map(|host| format!("192.0.{host}.1/32")).collect();
    let from = json!([{"ipBlock": {"cidr": "0.0.0.0/0", "except": except}}]);
    cluster.create(&[policy(
        "green",
        "only-80",
        json!({"podSelector": {}, "ingress": [{"from": from, "ports": [{"port": 80}]}]}),
    )]);
    policies::assert_matrix(cluster, false);
    let target =
        |port| Target { protocol: Protocol::Tcp, address: address(cluster, "green", "a").parse().unwrap(), port };
    let open = target(80);
    let closed = target(81);
    // From a pod on the other worker, and with no API between the test and that pod.
    let script = format!(
        "for pid in $(pgrep -f '^probe serve'); do nsenter -t $pid -n /proc/$pid/exe try +{open} {closed}; break; done"
    );
    let assert_enforced = || assert_eq!(cluster.on("w-2", &script).ok(), format!("answered: {open}"));

    cluster.run(&["pause", "--yes", &cluster.node("cp-1")]).ok();
    cluster
        .on("cp-1", "systemctl kill --signal=KILL kubestead-kube-apiserver; systemctl stop kubestead-kube-apiserver")
        .ok();
    cluster.on("w-1", "systemctl kill --signal=STOP kubestead-agent").ok();
    assert_enforced();
    cluster.on("w-1", "systemctl kill --signal=KILL kubestead-agent; systemctl restart kubestead-agent").ok();
    assert_enforced();
    cluster.on("w-1", "nft delete table inet kubestead").ok();
    cluster.await_on("w-1", "nft list table inet kubestead | grep -q green/only-80");
    assert_enforced();
    assert_eq!(cluster.metric("w-1", "network_api_connected"), 0);

    cluster.run(&["resume", "--yes", &cluster.node("cp-1")]).ok();
    cluster.await_healthy();
    eventually("the API", || cluster.kubectl("get namespace green").result());
    policies::clear(cluster);
    policies::assert_matrix(cluster, false);
}

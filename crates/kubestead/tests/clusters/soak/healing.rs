//! What takes real time: renewals, idleness, and kills without end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kubestead_pki::Certificate;
use kubestead_spec::node::Leaf;
use kubestead_testkit::{Cluster, Suite, eventually, scenario_test, scenarios, workload};
use serde_json::{Value, json};

use crate::real::five_nodes::traffic::await_served;
use crate::real::five_nodes::{CONTROL_PLANE_NODES, NODES, changes, kills};

scenario_test! { #[ignore = "long"] left_alone_and_then_with_ten_minute_certificates = suite }

fn suite() -> Suite<Cluster> {
    scenarios! { Suite::in_turn(set_up) =>
        five_idle_minutes_change_nothing,
        two_rounds_of_renewal_fail_no_request,
        twenty_rounds_of_kills_converge,
    }
}

fn set_up() -> Cluster {
    let cluster = crate::cluster(
        json!({"backup": {"schedule": "off"}, "controlPlane": {"count": 3}, "pools": [{"name": "w", "count": 2}]}),
    );
    cluster.apply();
    cluster.load_image();
    cluster.serve("w-1", "w-2");
    cluster.create(&[workload::pod("far", Some(&cluster.node("w-2")), "exec busybox sleep 1d")]);
    await_served(&cluster);
    cluster
}

fn five_idle_minutes_change_nothing(cluster: &Cluster) {
    let journals =
        || NODES.map(|node| cluster.on(node, "journalctl -q -u kubestead-agent -u kubestead-api-balancer").ok());
    let by_agents = || {
        CONTROL_PLANE_NODES
            .map(|node| cluster.on(node, "grep -c kubestead:agent: /var/log/kubernetes/audit.log || true").ok())
    };
    let before = (changes::writes(cluster), cluster.pids(), journals(), by_agents());
    sleep(Duration::from_secs(300));
    assert_eq!((changes::writes(cluster), cluster.pids(), journals(), by_agents()), before);
}

/// Adds an extension API server that shows which certificate the aggregation layer has called it with.
fn add_extension(cluster: &Cluster) {
    let pki = "/etc/kubernetes/pki";
    let server = format!(
        "openssl s_server -accept 8443 -www -cert {pki}/apiserver.crt -key {pki}/apiserver.key -CAfile {pki}/front-proxy-ca.crt -Verify 1 -verify_return_error -no_ticket -no_cache"
    );
    cluster.on("cp-1", &format!("systemd-run --quiet {server}")).ok();
    let slice = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": [{"port": 8443}],
        "metadata": {"name": "echo", "labels": {"kubernetes.io/service-name": "echo"}}, "endpoints": [{"addresses": [cluster.address("cp-1")]}]});
    let api = json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.echo.test"}, "spec": {
        "group": "echo.test", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
        "insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "echo"}}});
    cluster.create(&[json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "echo"}, "spec": {"ports": [{"port": 443}]}}), slice, api]);
}

/// Sends requests to each server in turn until `stop` is set. Returns the number of requests, the number of retries,
/// and the failures.
///
/// A failed request is retried once on the same server. An API server that notices its new certificate closes all its
/// connections to kubelets, including the one that it is opening, and the next server may be about to do the same.
fn client(cluster: &Cluster, stop: &AtomicBool) -> (usize, usize, Vec<String>) {
    let servers = CONTROL_PLANE_NODES.map(|node| format!("--server=https://{}:6443", cluster.address(node)));
    let mut made = 0;
    let mut retried = 0;
    let mut failures = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        // Between them they pass through etcd, both kubelets, DNS and a Service.
        let write = format!("annotate pod web --overwrite n={made}");
        for words in
            [&write, "logs web --tail=1", "exec far -- busybox timeout 5 busybox wget -qO- web", "get --raw /readyz"]
        {
            let attempt = || cluster.kubectl(&format!("{} --request-timeout=10s {words}", servers[made % 3])).result();
            if attempt().is_err() {
                retried += 1;
                failures.extend(attempt().err());
            }
            made += 1;
        }
        sleep(Duration::from_millis(500));
    }
    (made, retried, failures)
}

fn two_rounds_of_renewal_fail_no_request(cluster: &mut Cluster) {
    cluster.edit(json!({"pki": {"leafLifetime": "10m"}}));
    cluster.apply();
    let leaves = || -> Vec<Value> {
        cluster.status()["certificates"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["node"].is_string())
            .cloned()
            .collect()
    };
    assert!(leaves().iter().all(|leaf| leaf["secondsLeft"].as_i64() <= Some(600)));
    // So that no connection is left from the time of the long ones.
    cluster.power("stop", &NODES);
    cluster.power("start", &NODES);
    cluster.await_healthy();
    await_served(cluster);
    cluster.kubectl("wait --for=condition=Ready pod/web pod/far").ok();
    let pods = || cluster.kubectl("get pod web far -o jsonpath={..containerID}").ok();
    let containers = pods();
    let pids = cluster.pids();
    let started = Instant::now();
    let stop = AtomicBool::new(false);
    add_extension(cluster);

    let mut ends = BTreeMap::<String, BTreeSet<String>>::new();
    let (made, retried, failures) = std::thread::scope(|scope| {
        let client = scope.spawn(|| client(cluster, &stop));
        // Until each has been renewed twice, and the first two of each have ended.
        while started.elapsed() < Duration::from_secs(20 * 60) {
            for leaf in leaves() {
                ends.entry(format!("{} {}", leaf["node"], leaf["name"]))
                    .or_default()
                    .insert(leaf["notAfter"].to_string());
            }
            sleep(Duration::from_secs(15));
        }
        stop.store(true, Ordering::Relaxed);
        client.join().unwrap()
    });
    eprintln!("{made} requests, {retried} of them retried");
    assert_eq!(failures, [""; 0]);
    assert!(ends.len() == 50 && ends.values().all(|ends| ends.len() >= 3), "{ends:#?}");
    assert_eq!((pods(), cluster.restarted_since(&pids)), (containers, Vec::new()));
    for node in NODES {
        let complaints = "journalctl -q -b | grep -E 'certificate has expired|Unauthorized|repair:' || true";
        assert_eq!(cluster.on(node, complaints).ok(), "", "{node}");
    }

    // Each of these takes a client whose first certificate has long ended.
    for control_plane_node in CONTROL_PLANE_NODES {
        let server = format!("--server=https://{}:6443", cluster.address(control_plane_node));
        let page = eventually("the extension", || {
            cluster.kubectl(&format!("{server} get --raw /apis/echo.test/v1/x")).result()
        });
        assert!(Certificate::parse(&page).unwrap().not_after > Timestamp::now());
        cluster.on(control_plane_node, "systemctl restart kubestead-etcd").ok();
        eventually("a new connection to etcd", || {
            cluster.kubectl(&format!("{server} get --raw /readyz/etcd")).result()
        });
    }
    cluster.kubectl("delete apiservice v1.echo.test").ok();
    cluster.create(&[
        workload::service("late", "web", "ClusterIP"),
        workload::pod("scheduled", None, "exec busybox sleep 1d"),
    ]);
    cluster.kubectl("wait --for=condition=Ready pod/scheduled").ok();
    eventually("a new Service", || cluster.in_pod("scheduled", "busybox timeout 5 busybox wget -qO- late").result());
    let rotated = cluster.kubectl("get csr").ok().matches("Approved,Issued").count();
    assert!(rotated >= 20 && cluster.leaf("w-1", Leaf::KubeletClient).not_after > Timestamp::now(), "{rotated}");
}

fn twenty_rounds_of_kills_converge(cluster: &Cluster) {
    (0..10).for_each(|pair| kills::kill_everything(cluster, 100 + 2 * pair..102 + 2 * pair));
    assert_eq!(cluster.plan(), [""; 0]);
}

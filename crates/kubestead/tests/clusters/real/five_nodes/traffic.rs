//! Pods, names and Services.

use std::path::Path;

use kubestead_testkit::{Cluster, eventually, shell, workload};
use serde_json::json;

pub fn the_workload_is_served_across_nodes(cluster: &Cluster) {
    cluster.load_image();
    if let Ok(text) =
        std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/baseline/workload.yaml"))
    {
        let text = text.replace("SERVER_NODE", &cluster.node("cp-1")).replace("CLIENT_NODE", &cluster.node("w-2"));
        cluster.kubectl_with(&["apply", "-f", "-"], &text).ok();
        cluster.kubectl("wait --for=jsonpath={.status.phase}=Succeeded pod/client --timeout=240s").ok();
    }
    cluster.serve("w-1", "w-2");
    assert_eq!(cluster.kubectl("logs client").ok().lines().last(), Some("served"));
}

pub fn names_services_and_ports_work_across_nodes(cluster: &Cluster) {
    cluster.allow_privileged_pods("default");
    let mut published = workload::web_pod("published", Some(&cluster.node("w-1")));
    published["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 8080}]);
    let idle = |name, node: Option<&str>| workload::pod(name, node, "exec busybox sleep 1d");
    let pods = [published, idle("far", Some(&cluster.node("w-2"))), idle("scheduled", None)];
    cluster.create(&[pods.as_slice(), &[workload::service("open", "web", "NodePort")]].concat());
    cluster.kubectl("wait --for=condition=Ready pod/published pod/far pod/scheduled --timeout=240s").ok();
    assert!(
        cluster.kubectl("get pod scheduled -o jsonpath={.spec.nodeName}").ok().contains("-w-"),
        "the control plane is tainted"
    );

    let service = cluster.kubectl("get service open -o json").json();
    let cluster_ip = service["spec"]["clusterIP"].as_str().unwrap();
    let node_port = &service["spec"]["ports"][0]["nodePort"];
    let fetch = |pod: &str, target: &str| {
        let script = format!("busybox timeout 3 busybox wget -qO- http://{target}");
        assert_eq!(eventually(target, || cluster.in_pod(pod, &script).result()), "served\n");
    };
    let [control_plane_node, server, other] = ["cp-3", "w-1", "w-2"].map(|node| cluster.address(node));
    for target in [
        "web",
        "web.default",
        "web.default.svc.cluster.local",
        cluster_ip,
        &format!("{control_plane_node}:{node_port}"),
        &format!("{server}:8080"),
    ] {
        fetch("far", target);
    }
    // From the server's own node, and from the server itself.
    fetch("published", "web");
    fetch("web", "web");
    for target in
        [format!("{control_plane_node}:{node_port}"), format!("{other}:{node_port}"), format!("{server}:8080")]
    {
        assert_eq!(
            eventually(&target, || shell(&format!("curl -sS --noproxy '*' -m 3 {target}")).result()),
            "served\n"
        );
    }
    assert_eq!(cluster.on("cp-2", &format!("curl -sS -m 10 {cluster_ip}")).ok(), "served");
    assert!(
        cluster.in_pod("far", "busybox nslookup open.default.svc.cluster.local 10.96.0.10").ok().contains(cluster_ip)
    );
    assert!(
        cluster
            .in_pod("far", &format!("busybox nslookup {cluster_ip}"))
            .ok()
            .contains("open.default.svc.cluster.local")
    );

    // A wrong MTU shows only with full packets.
    assert_eq!(cluster.in_pod("far", "busybox cat /sys/class/net/eth0/mtu").ok(), "1450");
    cluster.in_pod("web", "busybox head -c 3000000 /dev/urandom >/www/large").ok();
    assert_eq!(cluster.in_pod("far", "busybox wget -qO- web/large | busybox wc -c").ok(), "3000000");
}

pub fn logs_exec_and_port_forward_work(cluster: &Cluster) {
    assert_eq!(cluster.kubectl("logs web").ok(), "listening");
    assert_eq!(cluster.kubectl_with(&["exec", "-i", "web", "--", "busybox", "cat"], "typed").ok(), "typed");
    assert_eq!(cluster.in_pod("web", "exit 7").code, Some(7));
    let mut forward = cluster.start(&["kubectl", "--", "port-forward", "--address=127.0.0.1", "pod/web", ":80"]);
    let line = forward.await_line("Forwarding from");
    assert_eq!(shell(&format!("curl -sS --noproxy '*' {}", line.split(' ').nth(2).unwrap())).ok(), "served");
}

/// Needs the pods of the scenarios above. They are on different nodes.
#[track_caller]
pub fn await_served(cluster: &Cluster) {
    let page = eventually("a page from another node", || {
        cluster.in_pod("far", "busybox timeout 3 busybox wget -qO- web").result()
    });
    assert_eq!(page, "served\n");
}

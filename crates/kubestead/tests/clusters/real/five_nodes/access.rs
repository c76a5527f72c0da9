//! Kubeconfigs, and commands on nodes.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::*;
use kubestead_pki::Certificate;
use kubestead_testkit::{Cluster, Output, run};

/// Runs plain kubectl with one of the user's kubeconfig files, and no help from Kubestead.
pub fn kubectl_with_file(cluster: &Cluster, file: &str, words: &str) -> Output {
    cluster.kubectl(&format!("--kubeconfig {file} --request-timeout=5s {words}"))
}

pub fn kubeconfigs_are_private_and_short_lived(cluster: &Cluster) {
    let mode = |name: &str| fs::metadata(cluster.path(name)).unwrap().permissions().mode() & 0o777;
    run(
        cluster.as_user("sh".as_ref()).args(["-c", r#"umask 022; "$0" kubeconfig >printed"#]).arg(&cluster.program),
        &[],
    )
    .ok();
    assert_eq!([mode("printed"), mode("age.key")], [0o600; 2]);
    assert!(!fs::read_to_string(cluster.path("printed")).unwrap().contains("exec"));
    assert!(kubectl_with_file(cluster, "printed", "auth whoami").ok().contains("kubestead:admins"));
    let config = cluster.run(&["kubeconfig", "--lifetime", "1h", "-o", "json"]).json();
    let pem = BASE64_STANDARD.decode(config["users"][0]["user"]["client-certificate-data"].as_str().unwrap()).unwrap();
    let certificate = Certificate::parse(&String::from_utf8(pem).unwrap()).unwrap();
    assert_eq!(certificate.not_after.duration_since(certificate.not_before).as_mins(), 65);

    cluster.run(&["kubeconfig", "--merge"]).ok();
    assert_eq!(mode("user-kubeconfig"), 0o600);
    assert!(!fs::read_to_string(cluster.path("user-kubeconfig")).unwrap().contains("client-key"));
    assert_eq!(kubectl_with_file(cluster, "user-kubeconfig", "auth can-i * *").ok(), "yes");
    assert_eq!(cluster.on("cp-1", "ls /etc/kubernetes/*admin* /root/.kube 2>/dev/null || true").ok(), "");
}

pub fn operators_have_commands_logs_and_tools(cluster: &Cluster) {
    let node = cluster.node("w-1");
    assert_eq!(
        cluster.run(&["exec", &node, "--", "printf", "%s|", "a b", "$HOME", "it's", "-x"]).ok(),
        "a b|$HOME|it's|-x|"
    );
    assert_eq!(cluster.on("w-1", "exit 9").code, Some(9));
    cluster.run(&["exec", "w-1", "--", "true"]).fails(2, &[&format!("did you mean {node}?")]);
    assert!(cluster.run(&["logs", &node, "agent"]).ok().contains("generation 1 is healthy"));
    assert!(!cluster.run(&["logs", &cluster.node("cp-1")]).ok().contains("PRIVATE KEY"));
    let merged = cluster.run(&["logs", &node, &cluster.node("cp-1"), "agent", "--since", "1d"]).ok();
    for name in [&node, &cluster.node("cp-1")] {
        assert!(merged.lines().any(|line| line.starts_with(name.as_str()) && line.contains("generation 1 is healthy")));
    }
    assert_eq!(cluster.run(&["logs", &node, "--since", "2200-01-01T00:00:00Z"]).ok(), "");
    let peer = cluster.address("cp-2");
    assert!(
        cluster.on("cp-1", &format!("etcdctl --endpoints=https://{peer}:2379 endpoint status")).ok().contains(&peer)
    );
    assert_eq!(
        cluster.on("cp-1", "systemctl show -P Type kubestead-etcd kubestead-kubelet kubestead-coredns | xargs").ok(),
        "notify notify exec"
    );
    cluster.run(&["image", "load", "--yes", "cluster.yaml"]).fails(1, &[&cluster.node("cp-1"), "docker save"]);
    cluster.run(&["machine", "stop", &node]).fails(2, &["--yes"]);
}

pub fn root_on_a_node_needs_no_cluster_file(cluster: &mut Cluster) {
    let whole = cluster.on("cp-2", "kubestead status --check -o json").json();
    assert_eq!(whole["nodes"].as_array().unwrap().len(), 5);
    assert!(whole["etcd"]["quorumMargin"] == 1 && whole["etcd"]["leader"].is_string(), "{whole:#}");
    assert_eq!(cluster.on("cp-2", "kubestead kubectl -- auth can-i '*' '*'").ok(), "yes");

    let worker = cluster.node("w-1");
    assert_eq!(cluster.on("w-1", "kubestead status --check -o json").json()["onlyNode"], worker);
    let own = cluster.on("w-1", &format!("kubestead kubectl -- get node {worker} -o name")).ok();
    assert_eq!(own, format!("node/{worker}"));
    cluster.on("w-1", "kubestead kubectl -- get secrets -A").fails(1, &["Forbidden"]);
}

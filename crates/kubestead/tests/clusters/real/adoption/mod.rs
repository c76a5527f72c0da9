//! `adopt`, on a cluster that real kubeadm has made.

pub mod kubeadm_hosts;

use std::fs;

use kubestead_testkit::{Suite, scenario_test, scenarios};
use serde_json::{Value, json};

use self::kubeadm_hosts::{API_NAME, ISSUER, KubeadmHosts, NEIGHBOURS};

scenario_test! { #[ignore = "needs containers"] a_kubeadm_cluster_is_adopted_under_load = suite }

fn suite() -> Suite<KubeadmHosts> {
    scenarios! { Suite::in_turn(|| KubeadmHosts::build(1, 2, "1.34.3")) =>
        a_refusal_and_a_plan_change_nothing,
        one_address_gives_the_file,
        #[needs(one_address_gives_the_file)]
        it_is_adopted_and_no_pod_restarts,
        #[needs(it_is_adopted_and_no_pod_restarts)]
        destroy_leaves_what_is_not_ours,
    }
}

fn a_refusal_and_a_plan_change_nothing(hosts: &mut KubeadmHosts) {
    let state = |hosts: &KubeadmHosts| {
        let contents = hosts.indices().map(|host| hosts.files(host) + &hosts.on(host, "ls /var/lib"));
        (contents.collect::<Vec<_>>(), fs::read(hosts.cluster.path("cluster.yaml")).unwrap())
    };
    let before = state(hosts);
    hosts.cluster.run(&["apply", "--yes"]).fails(1, &["kubestead adopt"]);
    hosts.on(0, "mv /etc/kubernetes/pki/ca.key /root");
    hosts.cluster.run(&["adopt", "--yes"]).fails(1, &["external CA", "nothing was changed"]);
    hosts.on(0, "mv /root/ca.key /etc/kubernetes/pki");

    let plan = hosts.cluster.run(&["adopt", "--plan", "-o", "json"]).json();
    let steps = hosts.cluster.describe(&plan);
    let place =
        |step: &str| steps.iter().position(|own| own == step).unwrap_or_else(|| panic!("no {step} in {steps:?}"));
    assert!(
        ["update-file cluster.yaml", "back-up host0", "adopt-node host0", "adopt-node host2"].map(place).is_sorted()
    );
    let changes = plan["steps"][place("adopt-node host0")]["changes"].as_array().unwrap();
    let new =
        |setting: &str| changes.iter().find(|change| change["setting"] == setting).map(|change| change["new"].clone());
    assert_eq!(new("apiServer.flags.profiling"), Some("false".into()));
    assert_eq!(new("apiServer.flags.event-ttl"), None);
    assert_eq!(state(hosts), before);
    assert!(!hosts.cluster.path("secrets.sops.yaml").exists() && !hosts.cluster.path("cluster.lock").exists());
}

pub fn one_address_gives_the_file(hosts: &mut KubeadmHosts) {
    let cluster = &mut hosts.cluster;
    let servers = &hosts.kubeadm.servers;
    fs::remove_file(cluster.path("cluster.yaml")).unwrap();
    let words = format!(
        "adopt --from {} --name {} --user root --key-file {} --config-file ssh_config --source packages",
        servers.address(0),
        cluster.name,
        servers.key().display()
    );
    let words: Vec<&str> = words.split(' ').collect();
    cluster.run(&words).ok();
    cluster.run(&words).fails(2, &["exists already"]);

    let spec = cluster.reread();
    let host_lists = [&spec["controlPlane"]["hosts"], &spec["pools"][0]["hosts"]].map(Value::as_array);
    let addresses: Vec<&Value> = host_lists.into_iter().flatten().flatten().map(|host| &host["address"]).collect();
    assert_eq!(json!(addresses), json!(servers.lab.addresses));
    assert_eq!([&spec["runtime"], &spec["network"]["plugin"]], ["external", "none"]);
    assert!(spec["api"]["names"].as_array().unwrap().contains(&API_NAME.into()), "{spec}");
    assert_eq!(
        spec["controlPlane"]["apiServer"]["flags"],
        json!({"event-ttl": "2h", "service-account-issuer": ISSUER})
    );
}

pub fn it_is_adopted_and_no_pod_restarts(hosts: &mut KubeadmHosts) {
    let nodes = hosts.nodes();
    hosts.cluster.run(&["adopt", "--yes"]).ok();
    hosts.assert_no_pod_has_restarted();
    assert_eq!(hosts.nodes(), nodes);
    hosts.assert_adopted();
    assert_eq!(hosts.cluster.run(&["adopt", "--yes", "-o", "json"]).json()["steps"], json!([]));

    let backups = hosts.cluster.run(&["backup", "list", "-o", "json"]).json();
    let first = backups["backups"].as_array().unwrap().iter().find(|backup| backup["reason"] == "before-adoption");
    let verified =
        hosts.cluster.run(&["backup", "verify", first.unwrap()["name"].as_str().unwrap(), "-o", "json"]).json();
    assert!(verified["secrets"].as_u64() > Some(0), "{verified}");
}

fn destroy_leaves_what_is_not_ours(hosts: &mut KubeadmHosts) {
    hosts.witness = None;
    let images = hosts.on(0, "/usr/bin/ctr -n k8s.io images list -q");
    hosts.cluster.run(&["destroy", "--yes"]).fails(0, &["/var/lib/kubestead-kubeadm"]);
    NEIGHBOURS.iter().for_each(|path| assert_eq!(hosts.on(0, &format!("cat {path}")), "theirs"));
    assert_eq!(hosts.on(0, "/usr/bin/ctr -n k8s.io images list -q"), images);
    hosts.on(
        0,
        "ls /etc/at-rest/keys.json /etc/kubernetes/admin.conf /var/lib/kubestead-kubeadm/etc/kubernetes/pki/ca.key",
    );
    hosts.on(2, "ls /etc/kubernetes/manifests/own.json");
    for host in hosts.indices() {
        hosts.on(
            host,
            "ls /etc/cni/net.d/pods.conflist /etc/containerd/config.toml /etc/systemd/system/kubelet.service",
        );
        assert_eq!(
            hosts.on(host, "ls -d /var/lib/kubestead /var/lib/etcd/member /etc/systemd/system/kubestead* || true"),
            ""
        );
    }
}

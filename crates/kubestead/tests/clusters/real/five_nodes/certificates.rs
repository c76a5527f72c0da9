//! Certificates that are due, expired or wrong.

use jiff::Timestamp;
use kubestead_pki::{Certificate, Key, Signer};
use kubestead_spec::node::Leaf;
use kubestead_testkit::{Cluster, eventually};

use super::NODES;
use super::traffic::await_served;

const KUBELETS: [Leaf; 2] = [Leaf::KubeletClient, Leaf::KubeletServer];

fn read(cluster: &Cluster, node: &str, leaf: Leaf) -> String {
    cluster.on(node, &format!("cat {}", leaf.cert_path())).ok() + "\n"
}

fn write(cluster: &Cluster, node: &str, leaf: Leaf, pem: &str) {
    cluster.feed(node, &format!("cat >{}", leaf.cert_path()), pem);
}

fn is_fresh(certificate: &Certificate) -> bool {
    certificate.not_after.duration_since(Timestamp::now()).as_hours() == 719
}

fn await_fresh(cluster: &Cluster, node: &str, leaf: Leaf) -> Certificate {
    eventually(leaf.name(), || Some(cluster.leaf(node, leaf)).filter(is_fresh).ok_or("it is the old one".into()))
}

/// The node is paused in this scenario, so that the agent takes no part in the rotation.
pub fn a_kubelet_rotates_through_the_api(cluster: &Cluster) {
    let node = cluster.node("w-1");
    cluster.run(&["pause", "--yes", &node]).ok();
    let old = KUBELETS.map(|leaf| cluster.leaf("w-1", leaf));
    KUBELETS
        .into_iter()
        .for_each(|leaf| write(cluster, "w-1", leaf, &cluster.aged(leaf, &read(cluster, "w-1", leaf), 60)));
    cluster.on("w-1", "systemctl restart kubestead-kubelet").ok();
    for (leaf, old) in KUBELETS.into_iter().zip(old) {
        let new = await_fresh(cluster, "w-1", leaf);
        assert!(new.key != old.key && new.profile == old.profile, "{new:?}");
    }
    let pids = cluster.pids();
    cluster.run(&["resume", "--yes", &node]).ok();
    cluster.await_healthy();
    assert_eq!(cluster.restarted_since(&pids), [""; 0], "the agent takes what the kubelet has got");
    let approved = format!(
        r#"get csr -o jsonpath={{.items[?(@.spec.username=="system:node:{node}")].status.conditions[0].reason}}"#
    );
    assert_eq!(cluster.kubectl(&approved).ok(), "KubesteadApproved KubesteadApproved");
    assert_eq!(cluster.on("w-1", "ls /var/lib/kubelet/pki | wc -l").ok(), "4");
    eventually("logs", || cluster.kubectl("logs web").result());
    let bindings = cluster.kubectl("get clusterrolebindings -o jsonpath={.items[*].roleRef.name}").ok();
    assert!(!bindings.contains("nodeclient"), "{bindings}");
}

pub fn a_bad_kubelet_certificate_is_not_reused(cluster: &Cluster) {
    let leaf = Leaf::KubeletClient;
    let own = read(cluster, "w-2", leaf);
    let others = read(cluster, "w-1", leaf);
    let key = Key::generate().unwrap();
    let now = Timestamp::now();
    let stranger = Signer::generate("kubernetes", now).unwrap();
    let profile = Certificate::parse(&own).unwrap().profile;
    let foreign = Signer::new(&stranger.cert, &stranger.key)
        .unwrap()
        .sign(&profile, &key.public(), now, kubestead_testkit::WAIT_TIMEOUT)
        .unwrap();
    let cases = [
        (cluster.aged(leaf, &own, -1), "it has expired"),
        (foreign + key.pem().expose(), "it is not from the current authority"),
        (others, "its names or usages are not the right ones"),
        (Certificate::parse(&own).unwrap().to_pem() + key.pem().expose(), "it does not belong to its key"),
    ];
    for (pem, why) in cases {
        let pids = cluster.pids();
        // A new agent remembers no good one to put back.
        let script = format!(
            "touch /var/lib/kubestead/paused; systemctl stop kubestead-agent; cat >{}; rm /var/lib/kubestead/paused; systemctl start kubestead-agent",
            leaf.cert_path()
        );
        cluster.feed("w-2", &script, &pem);
        cluster.await_on(
            "w-2",
            &format!("journalctl -u kubestead-agent | grep 'repair: issued the certificate kubelet-client: {why}'"),
        );
        cluster.await_healthy();
        assert_eq!(await_fresh(cluster, "w-2", leaf).profile, profile);
        assert_eq!(cluster.restarted_since(&pids), ["w-2 agent", "w-2 kubelet"]);
    }
}

pub fn a_kubelet_that_holds_an_expired_certificate_is_restarted(cluster: &Cluster) {
    let node = cluster.node("w-1");
    let leaf = Leaf::KubeletServer;
    // With no approver, it cannot help itself. The control plane is paused, or it would restore the binding.
    let on_control_plane = |command: &str| {
        for name in super::CONTROL_PLANE_NODES {
            cluster.run(&[command, "--yes", &cluster.node(name)]).ok();
        }
    };
    on_control_plane("pause");
    cluster.kubectl("delete clusterrolebinding kubestead:agents").ok();
    cluster.run(&["pause", "--yes", &node]).ok();
    let good = read(cluster, "w-1", leaf);
    write(cluster, "w-1", leaf, &cluster.aged(leaf, &good, 10));
    cluster.on("w-1", "systemctl restart kubestead-kubelet").ok();
    write(cluster, "w-1", leaf, &good);
    cluster.run(&["resume", "--yes", &node]).ok();
    cluster.await_on("w-1", "journalctl -u kubestead-agent | grep 'restarted kubelet: it held an expired certificate'");
    assert_eq!(cluster.apply(), ["publish-objects cluster"]);
    on_control_plane("resume");
    eventually("logs", || cluster.kubectl("logs web").result());
}

pub fn a_control_plane_node_renews_without_the_api(cluster: &Cluster) {
    let leaves = [Leaf::ApiServer, Leaf::EtcdPeer, Leaf::Scheduler];
    let due = leaves.map(|leaf| cluster.aged(leaf, &read(cluster, "cp-3", leaf), 355));
    let pids = cluster.pids();
    // It reaches no API server, its own included, and no other agent.
    let cut = "nft add table inet cut; nft add chain inet cut out '{ type filter hook output priority 0; }'
        nft add rule inet cut out tcp dport '{ 6443, 6447 }' reject with tcp reset";
    cluster.on("cp-3", cut).ok();
    leaves.into_iter().zip(due).for_each(|(leaf, pem)| {
        cluster.feed("cp-3", &format!("cat >/etc/new; chmod 644 /etc/new; mv /etc/new {}", leaf.cert_path()), &pem)
    });
    let fresh = leaves.map(|leaf| await_fresh(cluster, "cp-3", leaf));
    cluster.on("cp-3", "nft delete table inet cut").ok();
    let served = format!("openssl s_client -connect {}:6443 </dev/null 2>/dev/null", cluster.address("cp-3"));
    eventually("the API server to take it", || {
        let now = Certificate::parse(&kubestead_testkit::shell(&served).stdout).map_err(|error| error.to_string())?;
        if now.der == fresh[0].der { Ok(()) } else { Err("it serves the old one".into()) }
    });
    let status = cluster.await_healthy();
    // A controller that loses its API server for long gives up its leadership by exiting.
    assert!(!cluster.restarted_since(&pids).iter().any(|unit| unit.ends_with("etcd") || unit.ends_with("apiserver")));
    assert_eq!(cluster.metric("cp-3", "renewals_total"), 3);
    let end = cluster.metric("cp-3", r#"certificate_expiry_timestamp_seconds{certificate="apiserver"}"#);
    assert_eq!(end as i64, fresh[0].not_after.as_second());

    let listed = status["certificates"].as_array().unwrap();
    let text = cluster.run(&["status"]).ok();
    assert_eq!(listed.len(), 3 + 3 * 14 + 2 * 4);
    assert!(listed.iter().all(|entry| entry["secondsLeft"].as_i64() > Some(0)));
    assert!(listed.iter().any(|entry| entry["secondsLeft"].as_i64().unwrap() / 86_400 == 29));
    assert!(text.contains(&format!("Certificates: {} valid;", listed.len())) && !text.contains("HOLDER"), "{text}");
}

fn come_back_expired(cluster: &Cluster, nodes: &[&str]) {
    cluster.power("stop", nodes);
    nodes.iter().for_each(|node| cluster.expire_leaves(node));
    cluster.power("start", nodes);
    await_served(cluster);
    let status = cluster.await_healthy();
    assert!(
        status["certificates"].as_array().unwrap().iter().all(|entry| entry["secondsLeft"].as_i64() > Some(86_400))
    );
    for node in nodes {
        cluster.on(node, "journalctl -b -u kubestead-agent | grep 'kube-proxy: it has expired'").ok();
    }
}

pub fn a_worker_comes_back_with_every_leaf_expired(cluster: &Cluster) {
    come_back_expired(cluster, &["w-2"]);
}

pub fn the_cluster_comes_back_with_every_leaf_expired(cluster: &Cluster) {
    come_back_expired(cluster, &NODES);
    cluster.serve("w-1", "cp-2");
    assert_eq!(cluster.plan(), [""; 0]);
}

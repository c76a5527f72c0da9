//! The local provider: living beside other clusters, surviving a reboot, and leaving nothing behind.

use std::fs;
use std::sync::LazyLock;

use kubestead_testkit::{Background, Cluster, Suite, eventually, prefetch, scenario_test, scenarios, shell};
use serde_json::json;

use super::canaries;

/// This machine's kernel settings from before the test's first cluster.
static FIRST_KERNEL_SETTINGS: LazyLock<String> = LazyLock::new(kernel_settings);

fn kernel_settings() -> String {
    shell("cd /proc/sys; grep . vm/overcommit_memory vm/panic_on_oom kernel/panic* kernel/keys/root_max* kernel/core_pattern net/ipv4/conf/all/forwarding net/netfilter/nf_conntrack_max 2>/dev/null || true").ok()
}

scenario_test! { #[ignore = "needs containers"] one_node_from_prompt_to_destroy = suite }

fn suite() -> Suite<Cluster> {
    scenarios! { Suite::in_turn(set_up).prefetching(|| prefetch::releases(&["1.34"])) =>
        #[set_up] a_terminal_gets_a_prompt_and_live_lines,
        the_simulated_api_answers_as_the_real_one_does,
        clusters_coexist,
        #[long] apply_brings_it_back_after_a_reboot,
        a_stopped_agent_is_started_again,
        etcd_never_starts_empty,
        canaries::no_output_log_or_support_bundle_has_a_secret,
        destroy_leaves_only_the_users_files,
    }
}

fn set_up() -> Cluster {
    LazyLock::force(&FIRST_KERNEL_SETTINGS);
    crate::cluster(json!({"version": "1.34"}))
}

fn a_terminal_gets_a_prompt_and_live_lines(cluster: &Cluster) {
    let on_terminal = |answer: &str| {
        let mut script = cluster.as_user("script".as_ref());
        script
            .args(["-qec", &format!("stty cols 120 rows 40; {:?} apply", cluster.program), "/dev/null"])
            .env("TERM", "xterm");
        let mut session = Background::start(&mut script);
        session.await_line("nothing is disrupted");
        session.send(answer);
        session
    };
    assert_eq!(on_terminal("n\n").finish().0, Some(1));
    assert!(!cluster.path("secrets.sops.yaml").exists());
    let mut first = on_terminal("y\n");
    first.await_line("Back it up");
    cluster.run(&["apply", "--yes"]).fails(1, &["is being changed by `kubestead apply`"]);
    let (code, screen) = first.finish();
    assert!(code == Some(0) && screen.contains("\x1b[2K") && screen.contains("serves on 1 node"), "{screen}");
    assert!(fs::read_to_string(cluster.path("cluster.lock")).unwrap().contains("kubernetes: \"1.34."));
    cluster.load_image();
    cluster.serve("cp-1", "cp-1");
}

fn the_simulated_api_answers_as_the_real_one_does(cluster: &Cluster) {
    let address = cluster.address("cp-1").parse().unwrap();
    let node = cluster.node("cp-1");
    let secrets = cluster.secrets();
    let check = kubestead_simcluster::assert_api_is_like_the_model(&node, address, &secrets);
    tokio::runtime::Runtime::new().unwrap().block_on(check);
}

fn clusters_coexist(cluster: &Cluster) {
    let second = crate::cluster(json!({}));
    second.apply();
    let subnet = |cluster: &Cluster| cluster.address("cp-1").rsplit_once('.').unwrap().0.to_owned();
    assert_ne!(subnet(cluster), subnet(&second));
    // Offline, the gateway has no route onward, not even to the cluster next door.
    let reach = cluster.on("cp-1", &format!("curl -ksS -m 5 https://{}:6443", second.address("cp-1")));
    assert!(matches!(reach.code, Some(7 | 28)), "{reach:?}");
    second
        .run(&["destroy", "--yes", "--cluster-id", &cluster.secrets().cluster_id.to_string()])
        .fails(2, &["has the ID"]);
    let id = second.secrets().cluster_id.to_string();
    fs::rename(second.path("secrets.sops.yaml"), second.path("lost")).unwrap();
    let destroyed = second.run(&["destroy", "--yes", "--cluster-id", &id]);
    fs::rename(second.path("lost"), second.path("secrets.sops.yaml")).unwrap();
    destroyed.ok();
    assert_eq!(second.leftovers(), "");
    assert_eq!(cluster.status()["healthy"], true);
}

fn apply_brings_it_back_after_a_reboot(cluster: &mut Cluster) {
    let id = cluster.secrets().cluster_id;
    let address = cluster.address("cp-1");
    cluster.power("stop", &["cp-1"]);
    let run = format!("/run/kubestead-local/{id}");
    shell(&format!("ip link delete ks-{}; umount {run}/switch; rm -r {run}", id.short())).ok();
    // Nor does it need the cache.
    cluster.environment.insert("XDG_CACHE_HOME", cluster.path("empty-cache"));
    assert_eq!(cluster.plan(), ["prepare-provider cluster", "start-machine cp-1"]);
    assert_eq!(cluster.apply(), ["prepare-provider cluster", "start-machine cp-1"]);
    cluster.environment.remove("XDG_CACHE_HOME");
    assert_eq!(cluster.address("cp-1"), address);
    cluster.kubectl("get service web").ok();
    cluster.serve("cp-1", "cp-1");
}

fn a_stopped_agent_is_started_again(cluster: &Cluster) {
    let others = || {
        cluster
            .pids()
            .into_iter()
            .filter(|((_, component), _)| !["agent", "api-balancer"].contains(&component.as_str()))
            .collect::<Vec<_>>()
    };
    let before = others();
    // With the balancer, which would start it again.
    cluster.on("cp-1", "systemctl stop kubestead-agent kubestead-api-balancer").ok();
    assert_eq!(cluster.apply(), ["install-agent cp-1"]);
    assert_eq!(others(), before);
}

fn etcd_never_starts_empty(cluster: &Cluster) {
    cluster.on("cp-1", "mv /var/lib/etcd /var/lib/etcd.away").ok();
    cluster.power("stop", &["cp-1"]);
    cluster.power("start", &["cp-1"]);
    eventually("etcd to fail by itself", || {
        cluster.on("cp-1", "[ $(systemctl show -P NRestarts kubestead-etcd) -ge 2 ]").result()
    });
    cluster.run(&["apply", "--yes", "--timeout", "3s"]).fails(1, &["etcd has lost its data", "restore"]);
    cluster.on("cp-1", "[ ! -e /var/lib/etcd/member/wal ]; systemctl stop kubestead-etcd; rm -rf /var/lib/etcd; mv /var/lib/etcd.away /var/lib/etcd").ok();
    cluster.await_healthy();
    cluster.kubectl("get service web").ok();
}

fn destroy_leaves_only_the_users_files(cluster: &Cluster) {
    assert_ne!(cluster.leftovers(), "");
    cluster.run(&["destroy"]).fails(2, &["destroys the data on 1 machine", "--yes"]);

    // Someone has mounted their own data into the machine's disk.
    let inside = format!("/var/lib/kubestead-local/{}/machines/{}/var-lib/theirs", cluster.name, cluster.node("cp-1"));
    shell(&format!("mkdir {0:?} {inside}; echo kept >{0:?}/data; mount --bind {0:?} {inside}", cluster.path("theirs")))
        .ok();
    let refused = cluster.run(&["destroy", "--yes"]);
    shell(&format!("findmnt -rno TARGET | grep '/{}/.*/theirs$' | xargs umount", cluster.name)).ok();
    refused.fails(1, &["is a mount, so it and its data stay"]);
    assert_eq!(fs::read_to_string(cluster.path("theirs/data")).unwrap(), "kept\n");

    cluster.run(&["destroy", "--yes"]).ok();
    assert_eq!(cluster.leftovers(), "");
    assert!(["cluster.yaml", "cluster.lock", "secrets.sops.yaml"].iter().all(|file| cluster.path(file).exists()));
    assert!(cluster.plan().contains(&"found-cluster cluster".into()));
    assert_eq!(kernel_settings(), *FIRST_KERNEL_SETTINGS);
}

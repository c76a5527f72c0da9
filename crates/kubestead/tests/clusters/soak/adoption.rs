//! Adopting three control-plane nodes: then upgrading them, and through killed runs and nodes that fail.

use kubestead_testkit::{Suite, eventually, scenario_test, scenarios};
use serde_json::{Value, json};

use crate::real::adoption::kubeadm_hosts::KubeadmHosts;
use crate::real::adoption::{it_is_adopted_and_no_pod_restarts, one_address_gives_the_file};

const ADOPT: &[&str] = &["adopt", "--yes"];
const UNDER_WAY: &str = "grep -E 'leaving|trial' /var/lib/kubestead/takeover.json";

scenario_test! { #[ignore = "long"] three_nodes_are_adopted_under_load_and_upgraded = upgrade_suite }

fn upgrade_suite() -> Suite<KubeadmHosts> {
    scenarios! { Suite::in_turn(|| KubeadmHosts::build(3, 0, "1.33.4")) =>
        #[set_up] one_address_gives_the_file,
        #[set_up] it_is_adopted_and_no_pod_restarts,
        it_is_upgraded,
    }
}

fn it_is_upgraded(hosts: &mut KubeadmHosts) {
    hosts.cluster.edit(json!({"version": "1.34.3"}));
    hosts.cluster.run(&["apply", "--yes"]).fails(0, &["kube-proxy is yours"]);
    let versions = hosts.kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}").ok();
    assert_eq!(versions.matches("v1.34.3").count(), 3, "{versions}");
    assert_eq!(hosts.kubectl("get --raw /version").json()["minor"], "34");
    hosts.assert_served();
    hosts.assert_adopted();
}

scenario_test! { #[ignore = "long"] killed_runs_and_failing_nodes_do_no_harm = fault_suite }

/// Each scenario takes the adoption one stage further, so each needs all that come before it.
fn fault_suite() -> Suite<KubeadmHosts> {
    scenarios! { Suite::in_turn(|| KubeadmHosts::build(3, 1, "1.34.3")) =>
        #[set_up] runs_are_killed_before_any_node_moves,
        #[set_up] a_failing_member_goes_back_by_itself,
        #[set_up] wiping_its_agent_leaves_kubeadms_node_whole,
        #[set_up] runs_and_an_agent_are_killed_as_members_move,
        #[set_up] a_failing_worker_goes_back_and_is_named,
        a_power_cut_and_more_kills_end_in_an_adopted_cluster,
    }
}

fn await_on(hosts: &KubeadmHosts, host: usize, script: &str) {
    eventually(script, || hosts.kubeadm.servers.lab.on(host, script).result());
}

fn assert_nothing_else_runs(hosts: &KubeadmHosts) {
    hosts.cluster.run(&["apply", "--yes"]).fails(1, &["the adoption is not finished", "nothing was changed"]);
    hosts.cluster.run(&["destroy", "--yes"]).fails(1, &["still a node of kubeadm's", "nothing was deleted"]);
}

/// The last run may have got past a point before it died.
fn kill_at_each(hosts: &KubeadmHosts, points: &[&str], end: &str) {
    for point in 0..points.len() {
        let line = hosts.cluster.start(ADOPT).await_any(&[&points[point..], &[end]].concat());
        eprintln!("   killed at {line}");
    }
}

fn runs_are_killed_before_any_node_moves(hosts: &mut KubeadmHosts) {
    let points = [
        "update-file done",
        "update-secrets done",
        "lock-artifacts done",
        "pin-host-keys done",
        "install-agent ...",
        "install-agent done",
        "update-roster done",
        "stage-node done",
        "back-up ...",
        "back-up done",
    ];
    kill_at_each(hosts, &points, "publish-objects ...");
    assert!(hosts.cluster.path("cluster.yaml.orig").exists());
    assert_nothing_else_runs(hosts);
    assert!(hosts.indices().all(|host| hosts.is_kubeadms(host)));
    hosts.cluster.reread();
}

fn with_fault(node: &str, settings: Value, timeout: Value) -> Value {
    json!({"nodes": {node: settings}, "rollout": {"healthTimeout": timeout}})
}

fn a_failing_member_goes_back_by_itself(hosts: &mut KubeadmHosts) {
    let files = hosts.files(1);
    let fault = |mode: Value| json!({"apiServer": {"flags": {"authorization-mode": mode}}});
    hosts.cluster.edit(with_fault("host0", fault("Nonsense".into()), "15s".into()));
    let before = hosts.files(0);
    let run = hosts.cluster.start(ADOPT);
    await_on(hosts, 0, UNDER_WAY);
    drop(run);
    eventually("the node to go back", || Some(()).filter(|()| hosts.is_kubeadms(0)).ok_or("it is on trial".into()));
    assert_eq!([hosts.files(0), hosts.files(1)], [before, files]);
    eventually("kubeadm's API server", || hosts.kubectl("get --raw /readyz").result());
    hosts.cluster.edit(with_fault("host0", fault(Value::Null), Value::Null));
}

fn wiping_its_agent_leaves_kubeadms_node_whole(hosts: &mut KubeadmHosts) {
    let before = hosts.files(0);
    hosts.on(0, &format!("{} agent wipe --yes {}", kubestead_spec::layout::AGENT, hosts.cluster.secrets().cluster_id));
    hosts.on(0, "test ! -e /var/lib/kubestead; ls /var/lib/etcd/member/wal/*.wal");
    assert!(hosts.is_kubeadms(0));
    assert_eq!(hosts.files(0), before);
}

fn runs_and_an_agent_are_killed_as_members_move(hosts: &mut KubeadmHosts) {
    hosts.cluster.start(ADOPT).await_line("host0: adopt-node done");
    assert_nothing_else_runs(hosts);
    let run = hosts.cluster.start(ADOPT);
    await_on(hosts, 1, UNDER_WAY);
    hosts.on(1, "systemctl kill --signal=KILL kubestead-agent");
    drop(run);
    hosts.cluster.start(ADOPT).await_line("host2: adopt-node ...");
}

fn a_failing_worker_goes_back_and_is_named(hosts: &mut KubeadmHosts) {
    let before = hosts.files(3);
    let pool = |hosts: &mut KubeadmHosts, fault: Value, timeout: &str| {
        let mut pools = hosts.cluster.reread()["pools"].clone();
        pools[0]["rollout"] = json!({"healthTimeout": timeout});
        hosts.cluster.edit(json!({"pools": pools, "nodes": {"host3": {"kubelet": {"config": {"authentication": {"x509": {"clientCAFile": fault}}}}}}}));
    };
    pool(hosts, "/no/such/file".into(), "12s");
    hosts
        .cluster
        .run(ADOPT)
        .fails(1, &["host3 was not healthy in time", "gone back to kubeadm's files", "last lines from kubelet"]);
    assert!(hosts.is_kubeadms(3) && !hosts.is_kubeadms(2));
    assert_eq!(hosts.files(3), before);
    pool(hosts, Value::Null, "2m");
    hosts.assert_no_pod_has_restarted();
}

fn a_power_cut_and_more_kills_end_in_an_adopted_cluster(hosts: &mut KubeadmHosts) {
    hosts.witness = None;
    let run = hosts.cluster.start(ADOPT);
    await_on(hosts, 3, UNDER_WAY);
    hosts.kubeadm.servers.lab.cut_power(3);
    drop(run);
    hosts.kubeadm.servers.restore_power(3);
    kill_at_each(hosts, &["update-secrets done", "reconfigure-node ..."], ": ready");
    hosts.cluster.run(ADOPT).ok();
    hosts.assert_adopted();
}

//! Nodes that come, go, reboot and are replaced.

use serde_json::{Value, json};

use super::Busy;

impl Busy {
    /// Returns etcd's members as this node knows them, with a mark on each learner.
    pub fn members(&self, node: &str) -> String {
        let listed = self.cluster.on(node, "etcdctl member list | cut -d, -f3,6 | sort").ok();
        listed
            .replace(&self.cluster.node(""), "")
            .replace(", false", "")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn resize(&mut self, count: u32) {
        self.cluster.edit(json!({"controlPlane": {"count": count}}));
    }

    fn mark(&self, node: &str) {
        self.cluster.on(node, "touch /root/old").ok();
    }

    fn is_marked(&self, node: &str) -> bool {
        self.cluster.on(node, "test ! -e /root/old || echo old").ok() == "old"
    }
}

pub fn a_learner_whose_port_is_blocked_is_dropped(busy: &mut Busy) {
    let wall = "table ip wall { chain in { type filter hook input priority 0; tcp dport 2380 drop; }; }";
    let prepare = format!("[ \"$(cat /proc/sys/kernel/hostname)\" != {} ] || nft '{wall}'", busy.cluster.node("cp-4"));
    let pids = busy.cluster.pids();
    let edit = json!({"controlPlane": {"count": 5, "prepare": [prepare]}, "rollout": {"healthTimeout": "8s"}});
    busy.cluster.with_edit(edit, |cluster| cluster.run(&["apply", "--yes"]).fails(1, &["2380/tcp", "taken out again"]));
    assert_eq!((busy.members("cp-1").as_str(), busy.nodes("").as_str()), ("cp-1 cp-2 cp-3", "cp-1 cp-2 cp-3 w-1 w-2"));
    assert_eq!((busy.cluster.apply(), busy.cluster.pids()), (vec!["publish-objects cluster".into()], pids));
    busy.assert_unharmed();
}

fn wipe(busy: &Busy, node: &str) {
    busy.cluster
        .on(node, &format!("/var/lib/kubestead/bin/kubestead agent wipe --yes {}", busy.cluster.secrets().cluster_id))
        .ok();
}

pub fn a_wiped_member_joins_the_existing_cluster(busy: &mut Busy) {
    wipe(busy, "cp-2");
    busy.kill_at("cp-2", "add-learner done");
    assert!(!busy.cluster.apply().iter().any(|step| step.starts_with("found")));
    assert_eq!(busy.members("cp-2"), "cp-1 cp-2 cp-3");
    busy.assert_unharmed();
}

pub fn a_chosen_worker_leaves_and_a_new_one_takes_its_pods(busy: &mut Busy) {
    let mut pool = busy.cluster.run(&["validate", "-o", "json"]).json()["spec"]["pools"][0].clone();
    pool.as_object_mut().unwrap().remove("count");
    pool["ids"] = json!([2, 3]);
    busy.cluster.edit(json!({"pools": [pool]}));
    busy.kill_at("w-1", "delete-machine");
    busy.cluster.apply();
    assert_eq!(busy.nodes("-l kubestead.dev/pool"), "w-2 w-3");
    busy.cluster.kubectl("rollout status deployment/three --timeout=240s").ok();
    busy.cluster.on("w-3", "ctr images list | grep busybox").ok();
    busy.assert_unharmed();
}

pub fn three_members_become_one(busy: &mut Busy) {
    busy.resize(1);
    busy.kill_at("cp-3", "remove-member ...");
    busy.cluster.apply();
    assert_eq!((busy.members("cp-1"), busy.nodes("-l !kubestead.dev/pool")), ("cp-1".into(), "cp-1".into()));
    assert_eq!(busy.cluster.plan(), [""; 0]);
    busy.witness.assert_unharmed(&busy.cluster, 3);
}

pub fn one_member_becomes_three_and_five_and_one(busy: &mut Busy) {
    for (count, node, words) in
        [(3, "cp-2", "promote-member ..."), (5, "cp-5", "configure-node done"), (1, "cp-3", "remove-member done")]
    {
        busy.resize(count);
        busy.kill_at(node, words);
        busy.cluster.apply();
        let control_plane_nodes = (1..=count).map(|id| format!("cp-{id}")).collect::<Vec<_>>().join(" ");
        assert_eq!(
            (busy.members("cp-1"), busy.nodes("-l !kubestead.dev/pool")),
            (control_plane_nodes.clone(), control_plane_nodes)
        );
        busy.witness.assert_unharmed(&busy.cluster, 3);
    }
}

pub fn blue_green_keeps_the_old_machines_until_new_ones_serve(busy: &mut Busy) {
    let pool = |kubelet: Value, timeout: &str| json!({"pools": [{"name": "w", "count": 2, "kubelet": kubelet, "rollout": {"strategy": "replace", "healthTimeout": timeout}}]});
    ["w-1", "w-2"].into_iter().for_each(|node| busy.mark(node));
    busy.cluster.edit(pool(json!({"config": {"cgroupRoot": "/no/such"}}), "15s"));
    busy.cluster
        .run(&["apply", "--yes"])
        .fails(1, &["not healthy in time", "last lines from kubelet", "the old ones stay"]);
    assert!(busy.nodes("-l kubestead.dev/pool") == "w-1 w-2" && busy.is_marked("w-1") && busy.cordoned().is_empty());

    busy.cluster.edit(pool(json!({"config": {"maxPods": 120}}), "2m"));
    busy.kill_at("w-2", "drain-node");
    busy.kill_at("w-1", "create-machine done");
    busy.cluster.apply();
    assert!(busy.nodes("-l kubestead.dev/pool") == "w-1 w-2" && !busy.is_marked("w-1") && !busy.is_marked("w-2"));
    busy.assert_unharmed();
}

pub fn nodes_reboot_and_are_replaced(busy: &mut Busy) {
    let pids = busy.cluster.pids();
    let nodes = ["cp-2", "w-1"].map(|node| busy.cluster.node(node));
    busy.cluster.run(&["reboot", "--yes", &nodes[0], &nodes[1]]).ok();
    let restarted = busy.cluster.restarted_since(&pids);
    assert!(restarted.iter().all(|unit| unit.starts_with("cp-2") || unit.starts_with("w-1")), "{restarted:?}");
    assert!(
        busy.cluster
            .on("w-1", "journalctl --list-boots -u kubestead-agent; journalctl -u kubestead-agent")
            .ok()
            .contains("rebooting")
    );
    for node in ["cp-3", "w-2"] {
        busy.mark(node);
        busy.cluster.run(&["replace", "--yes", &busy.cluster.node(node)]).ok();
        assert!(!busy.is_marked(node));
    }
    assert_eq!(
        (busy.members("cp-3"), busy.cordoned(), busy.cluster.plan()),
        ("cp-1 cp-2 cp-3".into(), String::new(), Vec::new())
    );
    busy.assert_unharmed();
}

pub fn a_member_that_loses_its_data_keeps_its_machine(busy: &mut Busy) {
    busy.mark("cp-2");
    busy.cluster.on("cp-2", "rm -r /var/lib/etcd/member; systemctl kill -s KILL kubestead-etcd").ok();
    busy.cluster.apply();
    assert!(busy.members("cp-2") == "cp-1 cp-2 cp-3" && busy.is_marked("cp-2"));
    busy.assert_unharmed();
}

/// This scenario comes last, because it deletes the fetcher pod. That pod has no controller, so `replace` would refuse
/// to remove its node.
pub fn the_first_node_is_wiped_and_then_replaced_as_the_only_one(busy: &mut Busy) {
    busy.cluster.kubectl("delete pod fetcher --now").ok();
    busy.cluster.kubectl("create configmap precious").ok();
    wipe(busy, "cp-1");
    busy.cluster.apply();
    assert_eq!(busy.members("cp-1"), "cp-1 cp-2 cp-3");
    busy.resize(1);
    busy.cluster.apply();
    busy.mark("cp-1");
    busy.cluster.run(&["replace", "--yes", &busy.cluster.node("cp-1")]).ok();
    assert!(busy.members("cp-1") == "cp-1" && !busy.is_marked("cp-1"));
    busy.cluster.kubectl("get configmap precious").ok();
}

/// With no controller manager, no Service would learn that an evicted pod has ended.
pub fn a_drain_waits_for_the_controllers(busy: &mut Busy) {
    let cluster = &busy.cluster;
    let signal = |name: &str| {
        for node in cluster.nodes().iter().filter(|node| node["role"] == "control-plane") {
            let control_plane_node = node["name"].as_str().unwrap().replace(&cluster.node(""), "");
            cluster
                .on(&control_plane_node, &format!("systemctl kill --signal={name} kubestead-kube-controller-manager"))
                .ok();
        }
    };
    let node = cluster.kubectl("get pods -l app=three -o jsonpath={.items[0].spec.nodeName}").ok();
    let pods = || cluster.kubectl("get pods -l app=three -o jsonpath={..metadata.name}{..deletionTimestamp}").ok();
    let before = pods();
    signal("STOP");
    let mut run = cluster.start(&["reboot", "--yes", &node]);
    run.await_line(": drain-node");
    std::thread::sleep(std::time::Duration::from_secs(5));
    let meanwhile = pods();
    signal("CONT");
    assert_eq!(meanwhile, before);
    assert_eq!(run.finish().0, Some(0));
    busy.assert_unharmed();
}

//! Every tested minor, one after the other.

use kubestead_testkit::eventually;
use serde_json::{Value, json};

use super::Busy;
use crate::real::five_nodes::CONTROL_PLANE_NODES;

pub fn three_minors_in_one_apply(busy: &mut Busy) {
    let cluster = &mut busy.cluster;
    cluster.kubectl("get --raw /apis/flowcontrol.apiserver.k8s.io/v1beta3/flowschemas").ok();
    let pids = cluster.pids();
    let cordoned = busy.cordoned();
    busy.cluster.edit(json!({"version": "1.34.3"}));
    let removed = "flowschemas in flowcontrol.apiserver.k8s.io/v1beta3, which Kubernetes 1.32 removes";
    assert!(busy.cluster.run(&["plan"]).ok().contains(removed));

    // The first server has the next minor, and the second is on its way.
    assert!(busy.kill_at("cp-2", "kube-apiserver").contains(removed));
    let flag = json!({"controlPlane": {"apiServer": {"flags": {"cloud-provider": "external"}}}});
    busy.cluster.with_edit(flag, |cluster| {
        cluster.run(&["apply", "--yes"]).fails(2, &["kube-apiserver 1.33", "--cloud-provider"])
    });
    eventually("the killed run to count as gone", || {
        let problems = busy.cluster.status()["problems"].to_string();
        if problems.contains("is half done") { Ok(()) } else { Err(problems) }
    });
    // No kubelet follows before every API server is there.
    busy.cluster.start(&["apply", "--yes"]).await_line(": drain-node");
    assert!(busy.cluster.restarted_since(&pids).iter().filter(|unit| unit.ends_with("kubelet")).count() <= 1);
    for server in CONTROL_PLANE_NODES.map(|control_plane_node| {
        format!("--server=https://{}:6443 get --raw /version", busy.cluster.address(control_plane_node))
    }) {
        assert!(busy.cluster.kubectl(&server).ok().contains("v1.34.3"));
    }
    let steps = busy.cluster.apply();
    assert_eq!(steps.iter().filter(|step| *step == "reconfigure-node w-1").count(), 1, "{steps:?}");

    let cluster = &mut busy.cluster;
    let versions = cluster.kubectl("get nodes -o jsonpath={..kubeletVersion}").ok() + &cluster.kubectl("version").ok();
    assert_eq!(versions.matches("v1.34.3").count(), 7, "{versions}");
    let backups = cluster.run(&["backup", "list", "-o", "json"]).json();
    for (control_plane_node, hop) in CONTROL_PLANE_NODES.into_iter().flat_map(|control_plane_node| {
        ["before-1.32", "before-1.33", "before-1.34"].map(|hop| (control_plane_node, hop))
    }) {
        let is_it =
            |backup: &Value| backup["reason"] == hop && backup["places"].to_string().contains(control_plane_node);
        assert!(
            backups["backups"].as_array().unwrap().iter().any(is_it),
            "{control_plane_node} lacks {hop}: {backups}"
        );
    }
    let lock = std::fs::read_to_string(cluster.path("cluster.lock")).unwrap();
    assert!((31..=34).all(|minor| lock.contains(&format!("kubernetes: \"1.{minor}."))), "{lock}");
    assert!(cluster.restarted_since(&pids).iter().all(|unit| unit.contains(" kube")));
    cluster.with_edit(json!({"version": "1.33"}), |cluster| {
        cluster.run(&["apply", "--yes"]).fails(2, &["restore a backup"])
    });
    assert_eq!((cluster.plan(), busy.cordoned()), (Vec::new(), cordoned));
    busy.assert_unharmed();
}

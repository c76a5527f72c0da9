//! Power cuts.

use jiff::Timestamp;
use kubestead_testkit::{Cluster, eventually};
use serde_json::json;

use super::access::kubectl_with_file;
use super::{CONTROL_PLANE_NODES, NODES};

fn ready_since(cluster: &Cluster) -> String {
    let conditions = r#"{.items[*].status.conditions[?(@.type=="Ready")]['status','lastTransitionTime']}"#;
    cluster.kubectl(&format!("get nodes -l kubestead.dev/pool=w -o jsonpath={conditions}")).ok()
}

/// Waits for a node to renew its Lease. Only a kubelet that reaches a live API server can do that, and only that keeps
/// the node Ready.
fn await_heartbeat(cluster: &Cluster, node: &str, after: Timestamp) {
    eventually("a heartbeat", || {
        let renewed = cluster
            .kubectl(&format!("-n kube-node-lease get lease {} -o jsonpath={{.spec.renewTime}}", cluster.node(node)))
            .result()?;
        if renewed.parse::<Timestamp>().unwrap() > after { Ok(()) } else { Err(format!("the last was at {renewed}")) }
    });
}

pub fn any_one_control_plane_node_can_be_off(cluster: &Cluster) {
    let before = ready_since(cluster);
    assert_eq!(before.matches("True").count(), 2);
    for control_plane_node in CONTROL_PLANE_NODES {
        let address = cluster.address(control_plane_node);
        cluster.power("stop", &[control_plane_node]);
        let cut = Timestamp::now();
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("without-{control_plane_node}")}});
        eventually("a write", || cluster.kubectl_with(&["apply", "-f", "-"], &object.to_string()).result());
        assert!(!cluster.run(&["kubeconfig"]).ok().contains(&address));
        eventually("the merged kubeconfig to move on", || {
            kubectl_with_file(cluster, "user-kubeconfig", "get namespace default").result()
        });
        for worker in ["w-1", "w-2"] {
            await_heartbeat(cluster, worker, cut);
            eventually("the balancer to cut its connections", || {
                let open = cluster
                    .on(worker, &format!("ss -Htnp state established dst {address}:6443 | grep kubestead || true"))
                    .ok();
                if open.is_empty() { Ok(()) } else { Err(open) }
            });
        }
        let stopped =
            cluster.nodes().into_iter().find(|node| node["name"] == cluster.node(control_plane_node)).unwrap();
        assert_eq!(stopped["waiting"][0], "the machine is stopped");
        cluster.power("start", &[control_plane_node]);
        cluster.await_healthy();
    }
    assert_eq!(ready_since(cluster), before);
}

pub fn the_cluster_comes_back_by_itself_after_a_power_cut(cluster: &Cluster) {
    cluster.power("stop", &NODES);
    cluster.kubectl("get nodes").fails(1, &["no control-plane machine is running"]);
    cluster.power("start", &NODES);
    cluster.await_healthy();
    assert_eq!(cluster.kubectl("get configmaps -o name").ok().matches("without-").count(), 3);
    assert_eq!(cluster.kubectl("get secret canary -o jsonpath={.data.word}").ok(), "c3dvcmRmaXNo");
    super::traffic::await_served(cluster);
    cluster.serve("w-2", "cp-2");
    assert_eq!(cluster.plan(), [""; 0]);
}

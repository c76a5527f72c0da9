//! What the operator changes.

use kubestead_testkit::{Cluster, eventually};
use serde_json::{Value, json};

use super::{addons, await_status, commit};

/// Returns the disruptive stages so far, as `leader: action target`.
fn steps(cluster: &Cluster) -> Vec<String> {
    let events = cluster.kubectl("get events -o json --field-selector involvedObject.kind=Cluster,reason=Step").json();
    let mut events: Vec<&Value> = events["items"].as_array().unwrap().iter().collect();
    events.sort_by_key(|event| event["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap());
    let step = |event: &Value| {
        format!(
            "{}: {}",
            event["source"]["host"].as_str().unwrap(),
            event["message"].as_str().unwrap().split(':').next().unwrap()
        )
    };
    events.into_iter().map(|event| step(event).replace(&cluster.node(""), "")).collect()
}

pub fn add_ons_follow_with_what_apply_has_uploaded(cluster: &mut Cluster) {
    let mut listed = addons("blue");
    listed["addons"].as_array_mut().unwrap().remove(0);
    commit(cluster, listed);
    await_status(cluster, &["Converged"]);
    assert_eq!(cluster.kubectl("get configmap site -o jsonpath={.data.colour}").ok(), "dark-blue");
    cluster.kubectl("get configmap notes").fails(1, &["not found"]);
}

pub fn a_new_leader_goes_on_with_an_upgrade_and_a_flag(cluster: &mut Cluster) {
    let earlier = steps(cluster).len();
    commit(cluster, json!({"version": "1.34.3", "controlPlane": {"apiServer": {"flags": {"event-ttl": "2h"}}}}));
    // The leader leaves its own node for last.
    let has_flag = "grep -q event-ttl=2h /proc/$(systemctl show -P MainPID kubestead-kube-apiserver)/cmdline";
    await_status(cluster, &["Applying", &format!("reconfigure-node {}", cluster.node("cp-2"))]);
    cluster.run(&["apply", "--yes"]).fails(1, &["is being changed by `kubestead agent operate`", "cp-1"]);
    cluster.await_on("cp-2", has_flag);
    cluster.power("stop", &["cp-1"]);
    cluster.on("cp-3", &format!("! {has_flag}")).ok();

    // The kubelets must wait for the last API server.
    cluster.await_on("cp-3", has_flag);
    let status = await_status(cluster, &["needs every control-plane node"]);
    assert_eq!((&status["leader"], &status["version"]), (&json!(cluster.node("cp-2")), &json!("1.33.4")));
    eventually("the power", || cluster.run(&["machine", "start", "--yes", &cluster.node("cp-1")]).result());
    assert_eq!(await_status(cluster, &["Converged"])["version"], "1.34.3");

    let steps = steps(cluster).split_off(earlier);
    assert_eq!(steps[..2], ["cp-1: reconfigure-node cp-2", "cp-2: reconfigure-node cp-3"], "{steps:?}");
    let (leader, last) = steps.last().unwrap().split_once(": reconfigure-node ").unwrap();
    assert_eq!(leader, last, "{steps:?}");
    assert_eq!(cluster.kubectl("get nodes -o jsonpath={..kubeletVersion}").ok().matches("v1.34.3").count(), 4);
    cluster.on("cp-1", has_flag).ok();
    assert_eq!(cluster.plan(), ["update-resource cluster"]);
}

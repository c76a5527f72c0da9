//! `apply` and `destroy`, killed and run again.

use kubestead_testkit::{Cluster, turn};
use serde_json::json;

use super::agent::Agent;

/// The lines that `apply` prints as it reaches each step, in order.
const POINTS: [&str; 10] = [
    "generate-secrets done",
    "prepare-provider ...",
    "create-machine ...",
    "create-machine done",
    "install-agent ...",
    "update-roster ...",
    "found-cluster ...",
    "configure-node done",
    "publish-objects ...",
    "publish-objects done",
];

/// Asserts that the cluster is as an undisturbed run leaves it: founded once, with every member started and nothing
/// left to do.
pub fn assert_whole(cluster: &Cluster, control_plane_nodes: usize) {
    assert_eq!(cluster.status()["healthy"], true);
    assert_eq!(cluster.plan(), [""; 0]);
    let reports: Vec<_> =
        (1..=control_plane_nodes).map(|id| Agent::of(cluster, &format!("cp-{id}")).report()).collect();
    assert!(reports.iter().all(|report| report.founding.is_some()
        && report.founding == reports[0].founding
        && report.last_generation == 1));
    assert_eq!(cluster.on("cp-1", "etcdctl member list").ok().matches(", started,").count(), control_plane_nodes);
    cluster.load_image();
    cluster.serve("cp-1", "w-1");
}

#[test]
#[ignore = "needs containers"]
fn apply_and_destroy_can_be_killed_at_every_step() {
    let _turn = turn();
    let cluster = crate::cluster(json!({"controlPlane": {"count": 3}, "pools": [{"name": "w"}]}));
    let mut secrets = None;
    for point in 0..POINTS.len() {
        // The last run may have got past this point before it died.
        cluster.start(&["apply", "--yes"]).await_any(&[&POINTS[point..], &[": ready", " waits for "]].concat());
        assert_eq!(*secrets.get_or_insert_with(|| cluster.secrets()), cluster.secrets(), "the keys are made once");
    }
    cluster.apply();
    assert_whole(&cluster, 3);

    for point in ["delete-machine ...", "release-provider ..."] {
        cluster.start(&["destroy", "--yes"]).await_any(&[point, "release-provider", "does not exist"]);
    }
    cluster.run(&["destroy", "--yes"]).ok();
    assert_eq!(cluster.leftovers(), "");

    // As after a kill between the last step and the exit, which is too short a time to aim at.
    std::fs::write(format!("/run/kubestead-local/{}.claim", cluster.name), "a run that is gone").unwrap();
    cluster.run(&["destroy", "--yes"]).ok();
    assert_eq!(cluster.leftovers(), "");
}

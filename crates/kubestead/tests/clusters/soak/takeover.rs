//! A cluster that the last release has made, in the hands of this build.

use kubestead_testkit::{Cluster, Suite, Witness, pod_security, scenario_test, scenarios, turn};
use serde_json::json;

use crate::real::mistakes::{Scene, with_every_mistake};

/// Returns each container's ID and restart count.
fn containers(cluster: &Cluster) -> String {
    cluster.kubectl("get pods -A -o jsonpath={..containerID}{..restartCount}").ok()
}

scenario_test! { #[ignore = "long"] the_last_releases_cluster_is_taken_over_under_load_and_refuses_every_mistake = suite }

fn suite() -> Suite<Scene> {
    let takeover = scenarios! { Suite::in_turn(set_up) => #[set_up] this_build_takes_over_and_no_pod_restarts };
    scenarios! { with_every_mistake(takeover) =>
        #[needs(a_stale_folder_undoes_nothing)]
        the_clients_have_not_noticed_the_mistakes,
    }
}

fn set_up() -> Scene {
    let released = std::env::var("KUBESTEAD_LAST_RELEASE").expect("scripts/soak builds the last release");
    let mut scene = Scene::new(released, 3);
    scene.witness = Some(Witness::start(&scene.cluster, "cp-1"));
    scene
}

fn this_build_takes_over_and_no_pod_restarts(scene: &mut Scene) {
    scene.cluster.kubectl("create namespace legacy").ok();
    scene.cluster.create(&[pod_security::idle_host_deployment("legacy")]);
    let pids = scene.cluster.pids();
    let before = containers(&scene.cluster);

    scene.cluster.program = crate::program().into();
    assert!(scene.cluster.apply().contains(&"reconfigure-node cp-1".into()));
    assert_eq!(scene.cluster.plan(), [""; 0]);
    scene.cluster.await_on("w-1", "stat -c %a /etc/kubestead/kubelet.json | grep -x 600");
    pod_security::assert_only_privileged("legacy", |words| scene.cluster.kubectl(words));
    // The API servers get new flags. The controllers that lead exit by themselves when theirs is away for long.
    let mut restarted = scene.cluster.restarted_since(&pids);
    restarted
        .retain(|unit| !["agent", "balancer", "controller-manager", "scheduler"].iter().any(|end| unit.ends_with(end)));
    // containerd gets an address for its metrics.
    let runtimes: Vec<String> = restarted.extract_if(.., |unit| unit.ends_with("containerd")).collect();
    assert_eq!(runtimes, ["cp-1", "cp-2", "cp-3", "db-1", "w-1"].map(|node| format!("{node} containerd")));
    assert_eq!(restarted, ["cp-1 kube-apiserver", "cp-2 kube-apiserver", "cp-3 kube-apiserver"]);
    assert_eq!(containers(&scene.cluster), before);
    scene.witness.as_mut().unwrap().assert_unharmed(&scene.cluster, 0);
}

fn the_clients_have_not_noticed_the_mistakes(scene: &mut Scene) {
    scene.witness.as_mut().unwrap().assert_unharmed(&scene.cluster, 0);
}

#[test]
#[ignore = "long"]
fn a_lost_cluster_gives_way_to_one_with_new_keys() {
    let _turn = turn();
    let cluster = crate::cluster(json!({}));
    cluster.apply();
    let old = cluster.secrets();
    let lock = std::fs::read(cluster.path("cluster.lock")).unwrap();
    cluster.run(&["destroy", "--yes"]).ok();
    cluster.write("cluster.lock", lock);
    cluster.run(&["apply", "--yes"]).fails(1, &["--start-over"]);
    cluster.run(&["apply", "--yes", "--start-over"]).fails(0, &["secrets are now in"]);
    let new = cluster.secrets();
    assert!(new.cluster_id != old.cluster_id && new.signing_keys != old.signing_keys);
    // Repeated, as after a kill, it leaves the new cluster alone.
    assert_eq!(cluster.describe(&cluster.run(&["apply", "--yes", "--start-over", "-o", "json"]).json()), [""; 0]);
}

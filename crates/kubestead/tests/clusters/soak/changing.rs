//! The changes to a running cluster that CI has no time for.

use kubestead_testkit::{scenarios, turn};
use serde_json::json;

use crate::real::changing::{Busy, machines, settings};

#[test]
#[ignore = "long"]
fn the_control_plane_grows_and_shrinks() {
    let _turn = turn();
    machines::one_member_becomes_three_and_five_and_one(&mut Busy::new(json!({"pools": [{"name": "w", "count": 2}]})));
}

#[test]
#[ignore = "long"]
fn machines_are_rebooted_and_replaced() {
    let _turn = turn();
    let mut busy = Busy::new(json!({"controlPlane": {"count": 3}, "pools": [{"name": "w", "count": 2}]}));
    scenarios!(&mut busy =>
        settings::pods_outlast_a_new_runtime_and_a_new_cpu_policy_starts,
        machines::nodes_reboot_and_are_replaced,
        machines::a_member_that_loses_its_data_keeps_its_machine,
        machines::blue_green_keeps_the_old_machines_until_new_ones_serve,
        machines::the_first_node_is_wiped_and_then_replaced_as_the_only_one,
    );
}

#[test]
#[ignore = "long"]
fn one_node_is_upgraded_from_a_bundle_and_its_pods_run_on() {
    let _turn = turn();
    let mut cluster = crate::cluster(json!({"version": "1.32.3"}));
    cluster.apply();
    cluster.load_image();
    cluster.serve("cp-1", "cp-1");
    cluster.edit(json!({"version": "1.34.3"}));
    let packed = cluster.run(&["bundle", "--to", "site.bundle", "-o", "json"]).json();
    assert_eq!(packed["kubernetes"].as_array().unwrap().len(), 3, "{packed}");
    cluster.environment.insert("XDG_CACHE_HOME", cluster.path("cache"));
    cluster.edit(json!({"artifacts": {"source": "bundle", "path": "site.bundle"}}));
    let steps = cluster.apply();
    assert!(!steps.contains(&"drain-node cp-1".into()) && cluster.nodes()[0]["version"] == "1.34.3", "{steps:?}");
    assert_eq!(cluster.kubectl("get pod web -o jsonpath={..restartCount}").ok(), "0");
}

#[test]
#[ignore = "long"]
fn a_cluster_has_its_own_domain_and_takes_a_new_issuer() {
    let _turn = turn();
    let mut cluster = crate::cluster(json!({"controlPlane": {"count": 3}, "network": {"domain": "corp.test"}}));
    cluster.apply();
    cluster.load_image();
    scenarios!(&mut cluster =>
        settings::pods_find_the_api_below_the_clusters_domain,
        settings::tokens_outlast_a_new_issuer_and_audience,
    );
}

//! The changes to a running cluster that CI has no time for.

use kubestead_testkit::{Cluster, Suite, scenario_test, scenarios, turn};
use serde_json::json;

use crate::real::changing::{Busy, machines, settings};

scenario_test! { #[ignore = "long"] the_control_plane_grows_and_shrinks = resize_suite }

fn resize_suite() -> Suite<Busy> {
    let set_up = || Busy::new(json!({"pools": [{"name": "w", "count": 2}]}));
    scenarios! { Suite::in_turn(set_up) =>
        machines::one_member_becomes_three_and_five_and_one,
    }
}

scenario_test! { #[ignore = "long"] machines_are_rebooted_and_replaced = machine_suite }

fn machine_suite() -> Suite<Busy> {
    let set_up = || Busy::new(json!({"controlPlane": {"count": 3}, "pools": [{"name": "w", "count": 2}]}));
    scenarios! { Suite::in_turn(set_up) =>
        settings::pods_outlast_a_new_runtime_and_a_new_cpu_policy_starts,
        machines::nodes_reboot_and_are_replaced,
        machines::a_member_that_loses_its_data_keeps_its_machine,
        machines::blue_green_keeps_the_old_machines_until_new_ones_serve,
        machines::the_first_node_is_wiped_and_then_replaced_as_the_only_one,
    }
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

scenario_test! { #[ignore = "long"] a_cluster_has_its_own_domain_and_takes_a_new_issuer = domain_suite }

fn domain_suite() -> Suite<Cluster> {
    scenarios! { Suite::in_turn(cluster_with_its_own_domain) =>
        settings::pods_find_the_api_below_the_clusters_domain,
        settings::tokens_outlast_a_new_issuer_and_audience,
    }
}

fn cluster_with_its_own_domain() -> Cluster {
    let cluster = crate::cluster(json!({"controlPlane": {"count": 3}, "network": {"domain": "corp.test"}}));
    cluster.apply();
    cluster.load_image();
    cluster
}

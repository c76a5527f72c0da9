//! A cluster that is well raises no alarm.

use std::time::Duration;

use kubestead_testkit::{Suite, scenario_test, scenarios};
use serde_json::json;

use crate::real::changing::Busy;
use crate::real::five_nodes::verdicts::without_alarm;

scenario_test! { #[ignore = "long"] a_healthy_cluster_passes_every_check = suite }

fn suite() -> Suite<Busy> {
    let set_up =
        || Busy::new(json!({"version": "1.33.4", "controlPlane": {"count": 3}, "pools": [{"name": "w", "count": 2}]}));
    scenarios! { Suite::in_turn(set_up) =>
        through_a_rolling_upgrade,
        through_an_idle_hour,
    }
}

fn through_a_rolling_upgrade(busy: &mut Busy) {
    busy.cluster.edit(json!({"version": "1.34.3"}));
    let cluster = &busy.cluster;
    let steps = without_alarm(cluster, || cluster.apply());
    assert!(steps.contains(&"reconfigure-node w-2".to_owned()), "{steps:?}");
}

fn through_an_idle_hour(busy: &mut Busy) {
    without_alarm(&busy.cluster, || std::thread::sleep(Duration::from_secs(3600)));
}

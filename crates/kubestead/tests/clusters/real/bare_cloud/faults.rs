//! Nothing is made twice or left behind.

use std::time::Duration;

use kubestead_testkit::Project;
use kubestead_testkit::hetzner::Fault;
use serde_json::json;

use super::{APPLY, DESTROY, assert_whole, run};

pub fn each_run_is_killed_after_one_write(project: &Project) {
    let (end, kills) = project.kill_after_each_write(APPLY);
    assert!(kills >= 9, "{kills}: {end:?}");
    assert_whole(project, end);
}

pub fn each_destroy_is_killed_after_one_write(project: &Project) {
    let ((code, said), kills) = project.kill_after_each_write(DESTROY);
    assert!(code == 0 && kills >= 7, "{kills}: {said}");
    project.assert_at_baseline();
}

pub fn replies_are_lost_and_refused_and_pages_hold_one_item(project: &Project) {
    let cloud = &project.cloud;
    let before = project.cloud.snapshot();
    cloud.set_page_size(1);
    cloud.set_rate_refill(Duration::from_millis(2));
    cloud.set_rate_budget(0);
    project.make_unreliable();
    assert_whole(project, run(project, APPLY));
    project.cluster.run(DESTROY).ok();
    assert_eq!(cloud.snapshot(), before);
    cloud.intercept(|_| Fault::None);
    cloud.set_page_size(50);
    cloud.set_rate_budget(3600);
}

pub fn a_type_sells_out_unannounced(project: &mut Project) {
    project.cloud.sell_out("cx33", false);
    project.cluster.edit(json!({"controlPlane": {"machineType": "cx33"}}));
    project.cluster.run(APPLY).fails(1, &["create-machine", "resource_unavailable", "sold out"]);
    project.cloud.restock("cx33");
    project.cloud.fail_next_action("create_server");
    project.cluster.run(APPLY).fails(1, &["create_server has failed"]);
    assert_whole(project, run(project, APPLY));
    project.cluster.run(DESTROY).ok();
}

//! The program against the stand-in for Hetzner, with no hosts behind its servers. An `apply` gets as far as the first login.

mod faults;
mod refusals;

use std::time::Duration;

use kubestead_testkit::hetzner::Hetzner;
use kubestead_testkit::{Project, Suite, scenario_test, scenarios};
use serde_json::json;

pub const APPLY: &[&str] = &["apply", "--yes", "--timeout=1s"];
pub const DESTROY: &[&str] = &["destroy", "--yes", "--delete-volumes"];
const NO_LOGIN: &str = "there is no login after 1 s";

/// Returns a project with somebody else's resources that resemble the cluster's: by name, by the cluster's name, and by
/// another cluster's ID.
pub fn project() -> Project {
    let pool = json!({"name": "w", "count": 2, "volume": {"size": 10}});
    let mut project = Project::new(crate::program(), Hetzner::start(), json!({"pools": [pool], "loadBalancer": {}}));
    let cloud = &project.cloud;
    let name = &project.cluster.name;
    cloud.set_action_time(Duration::from_millis(10));
    let like = |node: &str| json!({"kubestead.dev/cluster-name": name, "kubestead.dev/node": format!("{name}-{node}")});
    let mut neighbours = like("w-1");
    neighbours["kubestead.dev/cluster-name"] = format!("{name}2").into();
    neighbours["kubestead.dev/cluster"] = "07".repeat(16).into();
    for (server, labels) in [("w-3", json!({})), ("w-10", like("w-2")), ("w-11", neighbours)] {
        cloud.call(
            "POST",
            "/servers",
            json!({"name": format!("{name}-{server}"), "server_type": "cx23", "image": "debian-13", "labels": labels}),
        );
    }
    cloud.call(
        "POST",
        "/volumes",
        json!({"name": format!("{name}-w-3"), "size": 10, "location": "fsn1", "labels": like("w-1")}),
    );
    cloud.call("POST", "/networks", json!({"name": name, "ip_range": "10.0.0.0/16", "labels": like("x")}));
    cloud.call("POST", "/firewalls", json!({"name": name, "labels": like("x")}));
    cloud.call("POST", "/placement_groups", json!({"name": name, "type": "spread", "labels": like("x")}));
    project.mark_baseline();
    project
}

/// Asserts that each resource exists once, and that the cloud needs no more steps.
#[track_caller]
pub fn assert_whole(project: &Project, (code, said): (i32, String)) {
    assert!(code == 1 && said.contains(NO_LOGIN), "{said}");
    let count = |collection| {
        project
            .cloud
            .all(&format!(
                "{collection}?label_selector=kubestead.dev/cluster%3D{}",
                project.cluster.secrets().cluster_id
            ))
            .len()
    };
    assert_eq!(
        ["servers", "volumes", "networks", "firewalls", "load_balancers", "ssh_keys", "placement_groups"].map(count),
        [3, 2, 1, 1, 1, 1, 2]
    );
    assert_eq!(project.cluster.plan()[0], "install-agent cp-1");
}

fn run(project: &Project, arguments: &[&str]) -> (i32, String) {
    let output = project.cluster.run(arguments);
    (output.code.unwrap(), output.stderr)
}

scenario_test! { #[ignore = "needs the artifacts"] a_cloud_fails_in_every_way = suite }

fn suite() -> Suite<Project> {
    scenarios! { Suite::new(project) =>
        refusals::what_stands_in_the_way_is_said_before_anything_is_made,
        faults::each_run_is_killed_after_one_write,
        #[needs(each_run_is_killed_after_one_write)]
        refusals::nothing_goes_without_proof_and_consent,
        #[needs(each_run_is_killed_after_one_write)]
        faults::each_destroy_is_killed_after_one_write,
        faults::replies_are_lost_and_refused_and_pages_hold_one_item,
        faults::a_type_sells_out_unannounced,
        refusals::a_borrowed_network_stays_as_it_is,
        refusals::the_balancer_takes_the_type_that_fits,
    }
}

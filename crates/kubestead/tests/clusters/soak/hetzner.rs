//! The stand-in for Hetzner: a kill after every call, and the changes that take long.

use kubestead_testkit::{Project, Suite, scenario_test, scenarios};
use serde_json::json;

use crate::real::bare_cloud::{self, APPLY, DESTROY, assert_whole};
use crate::real::hetzner::{pool, project};

/// Reads count too, and each kill meets a run that has begun from nothing or from the whole.
#[test]
#[ignore = "long"]
fn a_run_is_killed_after_each_call_in_turn() {
    let project = bare_cloud::project();
    let before = project.cloud.snapshot();
    project.cloud.set_rate_refill(std::time::Duration::from_millis(1));
    for number in 1.. {
        let kill = |command| {
            let mut calls = 0;
            project.kill_after(command, move |_| (calls += 1, calls == number).1).is_some()
        };
        let applied = kill(APPLY);
        assert_whole(&project, project.kill_after(APPLY, |_| false).unwrap());
        let destroyed = kill(DESTROY);
        project.cluster.run(DESTROY).ok();
        assert_eq!(project.cloud.snapshot(), before, "after call {number}");
        if applied && destroyed {
            return eprintln!("killed after each of {} calls", number - 1);
        }
    }
}

scenario_test! { #[ignore = "long"] machines_are_replaced_and_keys_rotated = suite }

fn suite() -> Suite<Project> {
    scenarios! { Suite::in_turn(set_up) =>
        a_type_that_sells_out_unannounced_costs_no_machine,
        a_new_image_keeps_the_cluster_and_the_volume,
        the_logins_follow_a_rotation_and_the_file,
        a_firewall_that_shuts_us_out_is_opened_in_one_run,
        a_damaged_volume_is_not_formatted,
        a_lost_server_is_made_again_and_a_stopped_one_started,
        an_emptied_project_is_cleared_only_by_the_clusters_id,
    }
}

fn set_up() -> Project {
    let mut project = project(1);
    project.cluster.edit(pool(json!({"count": 1, "volume": {"size": 10}})));
    project.cluster.apply();
    project.cluster.load_image();
    project.cluster.on("w-1", "echo precious >/mnt/volume/data").ok();
    project
}

fn a_type_that_sells_out_unannounced_costs_no_machine(project: &mut Project) {
    let id = project.server("w-1")["id"].clone();
    project.cloud.sell_out("cx43", false);
    for image in [None, Some("debian-12")] {
        let edit = pool(json!({"count": 1, "volume": {"size": 10}, "machineType": "cx43", "image": image}));
        project.cluster.with_edit(edit, |cluster| cluster.run(&["apply", "--yes"]).fails(1, &["sold out"]));
        assert_eq!((&project.server("w-1")["id"], project.server("w-1")["status"].as_str()), (&id, Some("running")));
        project.cluster.await_healthy();
    }
}

fn a_new_image_keeps_the_cluster_and_the_volume(project: &mut Project) {
    project.cluster.kubectl("create configmap kept").ok();
    project.cluster.edit(pool(json!({"count": 1, "volume": {"size": 10}, "image": "debian-12"})));
    project.cluster.edit(json!({"controlPlane": {"image": "debian-12"}}));
    project.cluster.apply();
    assert!(
        ["cp-1", "w-1"].iter().all(|node| project.server(node)["image"]["name"] == "debian-12")
            && project.names("servers").len() == 2
    );
    assert_eq!(
        project.cluster.on("w-1", "cat /mnt/volume/data; findmnt -no FSTYPE /mnt/volume").ok(),
        "precious\next4"
    );
    project.cluster.kubectl("get configmap kept").ok();
    project.cluster.serve("w-1", "w-1");
}

fn the_logins_follow_a_rotation_and_the_file(project: &mut Project) {
    let keys = |project: &Project| project.cluster.on("w-1", "grep . /root/.ssh/authorized_keys | grep kept-by").ok();
    let old = keys(project);
    project.cluster.edit(json!({"provider": {"hetzner": {"sshKeys": null}}}));
    project.cluster.run(&["apply", "--yes"]).fails(2, &["no login of your own"]);
    project.cluster.edit(json!({"provider": {"hetzner": {"sshKeys": [Project::OWN_LOGIN]}}}));
    project.cluster.apply();
    project.cluster.run(&["rotate", "all", "--now", "--yes"]).ok();
    let new = keys(project);
    assert!(old.lines().count() == 2 && new.lines().count() == 2, "{old}\n{new}");
    assert!(old.lines().all(|line| !new.contains(line)), "{old}\n{new}");
}

fn a_lost_server_is_made_again_and_a_stopped_one_started(project: &mut Project) {
    project.cloud.call("DELETE", &format!("/servers/{}", project.server("w-1")["id"]), json!(null));
    project.cluster.power("stop", &["cp-1"]);
    project.cluster.apply();
    let id = project
        .cluster
        .kubectl(&format!("get node {} -o jsonpath={{.spec.providerID}}", project.cluster.node("w-1")))
        .ok();
    assert_eq!(id, format!("hcloud://{}", project.server("w-1")["id"]));
    assert_eq!(project.cluster.on("w-1", "cat /mnt/volume/data").ok(), "precious");
}

fn a_firewall_that_shuts_us_out_is_opened_in_one_run(project: &mut Project) {
    let firewall = &project.cloud.all("firewalls")[0]["id"];
    project.cloud.call("POST", &format!("/firewalls/{firewall}/actions/set_rules"), json!({"rules": []}));
    assert_eq!(project.cluster.apply(), ["prepare-provider cluster"]);
}

fn a_damaged_volume_is_not_formatted(project: &mut Project) {
    let cluster = &project.cluster;
    let device = project.cloud.all("volumes")[0]["linux_device"].as_str().unwrap().to_owned();
    let damage = format!(
        "systemctl stop kubestead-api-balancer kubestead-agent; umount /mnt/volume; dd if={device} of=/root/head bs=4k count=1; dd if=/dev/zero of={device} bs=4k count=1 conv=fsync"
    );
    cluster.on("w-1", &format!("{damage}; systemctl start kubestead-agent")).ok();
    cluster.await_on(
        "w-1",
        "! curl -fsS 127.0.0.1:6448/healthz && curl -fsS 127.0.0.1:6448/metrics | grep -q 'passes_total [3-9]'",
    );
    assert!(cluster.run(&["status"]).stdout.contains("shows no file system, so it is left as it is"));
    cluster.on("w-1", &format!("dd if=/root/head of={device} conv=fsync")).ok();
    assert_eq!(cluster.await_on("w-1", "cat /mnt/volume/data"), "precious\n");
}

fn an_emptied_project_is_cleared_only_by_the_clusters_id(project: &Project) {
    // Somebody has emptied the project, and only the records are left.
    for kind in ["load_balancers", "servers", "volumes", "firewalls", "networks", "placement_groups", "ssh_keys"] {
        for own in project.cloud.all(&format!("{kind}?label_selector=kubestead.dev/cluster")) {
            project.cloud.call("DELETE", &format!("/{kind}/{}", own["id"]), json!(null));
        }
    }
    // That looks just like a token for another project.
    project.cloud.clear_calls();
    project.cluster.run(DESTROY).fails(1, &["at Hetzner Cloud", "--cluster-id"]);
    project.cluster.run(&["apply", "--yes"]).fails(1, &["at Hetzner Cloud", "--start-over"]);
    assert!(project.writes().is_empty());
    project.cluster.run(&[DESTROY, &["--cluster-id", &project.cluster.secrets().cluster_id.to_string()]].concat()).ok();
    project.assert_at_baseline();
}

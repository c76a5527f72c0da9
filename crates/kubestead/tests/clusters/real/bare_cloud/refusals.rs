//! What is refused, and what is left alone.

use kubestead_testkit::Project;
use serde_json::{Value, json};

use super::{APPLY, DESTROY, NO_LOGIN};

pub fn what_stands_in_the_way_is_said_before_anything_is_made(project: &mut Project) {
    project.cloud.sell_out("cx43", true);
    let own = |settings: Value| json!({"provider": {"hetzner": settings}});
    for (edit, words) in [
        (json!({"controlPlane": {"machineType": "cx43"}}), "cx43 is sold out"),
        (json!({"controlPlane": {"machineType": "cax11"}}), "artifacts.agents.arm64"),
        (json!({"controlPlane": {"image": "plan9"}}), "no image plan9"),
        (json!({"pools": [{"name": "w", "count": 3}]}), "that is not this cluster's"),
        (json!({"dns": {"zone": "other.test"}}), "no DNS zone other.test"),
        (own(json!({"location": "mars"})), "use one of"),
        (own(json!({"networkId": 999_999})), "no network 999999"),
        (own(json!({"sshKeys": ["nobody"]})), "no SSH key named nobody"),
        (
            own(json!({"claim": {project.cluster.node("w-1"): project.cluster.node("w-11")}})),
            "belongs to another cluster",
        ),
    ] {
        project.cluster.with_edit(edit, |cluster| cluster.run(APPLY).fails(2, &[words]));
    }
    let mut stranger = project.cluster.command(&["plan", "-v"]);
    let said =
        kubestead_testkit::run(stranger.env("HCLOUD_TOKEN", "canary"), &[]).fails(2, &["does not know the token"]);
    assert!(
        !said.stderr.contains("canary")
            && project.writes().is_empty()
            && !project.cluster.path("secrets.sops.yaml").exists()
    );
    let cost = &project.cluster.run(&["plan", "-o", "json"]).json()["cost"];
    assert!(cost["before"] == 0.0 && cost["after"].as_f64() > Some(10.0), "{cost}");
}

pub fn nothing_goes_without_proof_and_consent(project: &mut Project) {
    let server = project.server("w-1")["id"].clone();
    let network = project.server("w-1")["private_net"][0]["network"].clone();
    let guest = project.server("w-3")["id"].clone();
    let Project { cluster, cloud, .. } = project;
    cloud.clear_calls();
    cluster.run(&["destroy", "--yes"]).fails(1, &["--delete-volumes"]);
    cluster.with_edit(json!({"protected": true}), |cluster| cluster.run(DESTROY).fails(1, &["--unprotect"]));
    cluster.with_edit(json!({"provider": {"hetzner": {"location": "hel1"}}}), |cluster| {
        cluster.run(APPLY).fails(2, &["immutable"])
    });

    let protect = |on: bool| {
        cloud.call(
            "POST",
            &format!("/servers/{server}/actions/change_protection"),
            json!({"delete": on, "rebuild": on}),
        )
    };
    protect(true);
    cluster.run(DESTROY).fails(1, &["is protected"]);
    protect(false);
    cloud.call("POST", &format!("/servers/{guest}/actions/attach_to_network"), json!({"network": network}));
    cluster.run(DESTROY).fails(1, &["is used by something that is not this cluster's"]);
    cloud.call("POST", &format!("/servers/{guest}/actions/detach_from_network"), json!({"network": network}));

    let labels = cloud.call("GET", &format!("/servers/{server}"), Value::Null)["server"]["labels"].take();
    cloud.call("PUT", &format!("/servers/{guest}"), json!({"labels": labels}));
    cluster.run(DESTROY).fails(1, &["one is a copy"]);
    cloud.call("PUT", &format!("/servers/{guest}"), json!({"labels": {}}));

    std::fs::rename(cluster.path("secrets.sops.yaml"), cluster.path("away")).unwrap();
    [APPLY, DESTROY]
        .into_iter()
        .for_each(|command| drop(cluster.run(command).fails(1, &["but secrets.sops.yaml does not"])));
    std::fs::rename(cluster.path("away"), cluster.path("secrets.sops.yaml")).unwrap();
    assert_eq!(project.writes(), []);
}

pub fn a_borrowed_network_stays_as_it_is(project: &mut Project) {
    let subnets = json!([{"type": "cloud", "ip_range": "172.20.1.0/24", "network_zone": "eu-central"}]);
    let routes = json!([{"destination": "172.21.0.0/24", "gateway": "172.20.1.9"}]);
    let id = project.cloud.call(
        "POST",
        "/networks",
        json!({"name": "shared", "ip_range": "172.20.0.0/16", "subnets": subnets, "routes": routes}),
    )["network"]["id"]
        .take();
    let before = project.cloud.snapshot();
    project.cluster.edit(json!({"provider": {"hetzner": {"networkId": id}}}));
    project.cluster.run(APPLY).fails(1, &[NO_LOGIN]);
    let export = project.cluster.run(&["export", "inventory", "-o", "json"]).json();
    assert!(
        export["networkId"] == json!(id.to_string())
            && export["nodes"][0]["address"].as_str().unwrap().starts_with("172.20.1."),
        "{export}"
    );
    project.cluster.edit(json!({"provider": {"hetzner": {"networkId": null}}}));
    project.cluster.run(APPLY).fails(2, &["cannot move to another network"]);
    project.cluster.run(DESTROY).ok();
    assert_eq!(project.cloud.snapshot(), before);
    project.cloud.call("DELETE", &format!("/networks/{id}"), Value::Null);
}

pub fn the_balancer_takes_the_type_that_fits(project: &mut Project) {
    let mut address = None;
    for (ports, kind) in [(2, "lb11"), (5, "lb21"), (0, "lb11")] {
        let ports: Vec<Value> = (0..ports).map(|number| json!({"listen": 8000 + number})).collect();
        project.cluster.edit(json!({"pools": null, "loadBalancer": {"ports": ports}}));
        project.cluster.run(APPLY).fails(1, &[NO_LOGIN]);
        let balancer = project.cloud.all("load_balancers").remove(0);
        assert_eq!(
            (balancer["load_balancer_type"]["name"].as_str(), balancer["services"].as_array().unwrap().len()),
            (Some(kind), ports.len() + 1)
        );
        assert_eq!(*address.get_or_insert(balancer["public_net"].clone()), balancer["public_net"]);
    }
    project.cluster.with_edit(json!({"loadBalancer": {"type": "lb99"}}), |cluster| {
        cluster.run(APPLY).fails(2, &["lb11 takes 25 and 5"])
    });
    project.cluster.run(DESTROY).ok();
    project.assert_at_baseline();
}

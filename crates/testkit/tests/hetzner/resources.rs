//! Each kind of resource, from its making to its deletion.

use kubestead_testkit::hetzner::Hetzner;
use kubestead_testkit::shell;
use serde_json::{Value, json};

use crate::{Made, NONE, make, refused, server, with};

fn network<'a>(api: &'a Hetzner, name: &str, range: &str) -> Made<'a> {
    let subnets = json!([{"type": "cloud", "network_zone": "eu-central"}]);
    make(api, "networks", json!({"name": name, "ip_range": range, "subnets": subnets}))
}

fn selector(selector: &str) -> Value {
    json!({"type": "label_selector", "label_selector": {"selector": selector}})
}

fn one(server: &Made) -> Value {
    json!({"type": "server", "server": {"id": server.id}})
}

#[test]
fn the_catalog_and_its_stock() {
    let api = Hetzner::start();
    let counts = ["locations", "server_types", "images", "load_balancer_types"].map(|kind| api.all(kind).len());
    assert_eq!(counts, [4, 9, 6, 3]);
    assert_eq!(api.all("images?name=debian-13&architecture=arm").len(), 1);
    assert_eq!(api.call("GET", "/pricing", NONE)["pricing"]["currency"], "EUR");
    for wrong in [json!({"server_type": "cx22"}), json!({"location": "ash"}), json!({"image": "202"})] {
        refused(&api, "POST /servers", server("a", wrong), "invalid_input");
    }
    for announced in [false, true] {
        api.sell_out("cx23", announced);
        assert_eq!(api.all("server_types?name=cx23")[0]["locations"][0]["available"], !announced);
        refused(&api, "POST /servers", server("a", json!({})), "resource_unavailable");
    }
    api.restock("cx23");
    assert_eq!(make(&api, "servers", server("a", json!({}))).get()["status"], "running");
    assert_eq!(make(&api, "servers", server("b", json!({"server_type": "cax11"}))).get()["image"]["id"], 202);
}

#[test]
fn ssh_keys() {
    let api = Hetzner::start();
    let folder = tempfile::tempdir().unwrap();
    let script = "ssh-keygen -qt ed25519 -N '' -f key; cat key.pub; ssh-keygen -lE md5 -f key.pub";
    let printed = shell(&format!("cd {:?}; {script}", folder.path())).ok();
    let (public, summary) = printed.split_once('\n').unwrap();
    let key = make(&api, "ssh_keys", json!({"name": "a", "public_key": public}));
    assert!(summary.contains(&format!("MD5:{} ", key.get()["fingerprint"].as_str().unwrap())));
    refused(&api, "POST /ssh_keys", json!({"name": "b", "public_key": public}), "uniqueness_error");
    refused(&api, "POST /ssh_keys", json!({"name": "b", "public_key": "ssh-rsa AAAA"}), "invalid_input");
    assert_eq!(api.call("POST", "/servers", server("a", json!({"ssh_keys": ["a"]})))["root_password"], NONE);
    assert_ne!(api.call("POST", "/servers", server("b", json!({})))["root_password"], NONE);
    key.relabel_and_delete();
}

#[test]
fn servers_and_placement_groups() {
    let api = Hetzner::start();
    let group = make(&api, "placement_groups", json!({"name": "g", "type": "spread"}));
    let member = |index| server(&format!("m{index}"), json!({"placement_group": group.id, "user_data": "#!/bin/sh"}));
    let members: Vec<_> = (0..10).map(|index| make(&api, "servers", member(index))).collect();
    refused(&api, "POST /servers", member(10), "service_error");
    refused(&api, "POST /servers", server("m0", json!({})), "uniqueness_error");
    refused(&api, "POST /servers", server("a_b", json!({})), "invalid_input");
    refused(&api, "POST /servers", server("a", json!({"user_data": "x".repeat(32_769)})), "invalid_input");
    let first = &members[0];
    assert!(first.get()["public_net"]["ipv4"]["ip"].as_str().unwrap().starts_with("127."));
    assert_eq!(api.user_data("m0"), "#!/bin/sh");

    let to = |name: &str, upgrade: bool| json!({"server_type": name, "upgrade_disk": upgrade});
    first.refuses("change_type", to("cx33", false), "server_not_stopped");
    assert_eq!(first.act("poweroff", NONE)["status"], "off");
    first.refuses("change_type", to("cax11", false), "invalid_server_type");
    let changed = first.act("change_type", to("cx33", true));
    assert_eq!(json!([changed["status"], changed["primary_disk_size"]]), json!(["running", 80]));
    assert_eq!(first.act("shutdown", NONE)["status"], "off");
    first.refuses("change_type", to("cx23", false), "invalid_server_type");
    assert_eq!(first.act("remove_from_placement_group", NONE)["placement_group"], NONE);
    assert_eq!(
        first.act("add_to_placement_group", json!({"placement_group": group.id}))["placement_group"]["name"],
        "g"
    );
    assert_eq!(first.act("poweron", NONE)["status"], "running");

    first.act("change_protection", json!({"delete": true, "rebuild": true}));
    first.stays("protected");
    first.act("change_protection", json!({"delete": false, "rebuild": false}));
    group.stays("service_error");
    members.iter().chain([&group]).for_each(Made::relabel_and_delete);
}

#[test]
fn networks() {
    let api = Hetzner::start();
    for range in ["11.0.0.0/16", "10.0.0.0/25", "10.0.0.1/16"] {
        refused(&api, "POST /networks", json!({"name": "n", "ip_range": range}), "invalid_input");
    }
    let first = network(&api, "a", "10.0.0.0/16");
    let second = network(&api, "b", "10.0.0.0/8");
    let abroad = json!({"location": "ash", "server_type": "cpx21", "networks": [first.id]});
    refused(&api, "POST /servers", server("far", abroad), "no_subnet_available");
    let subnet = json!({"type": "cloud", "network_zone": "eu-central", "ip_range": "10.0.7.0/24"});
    assert_eq!(first.act("add_subnet", subnet.clone())["subnets"][1]["gateway"], "10.0.0.1");
    first.refuses("add_subnet", subnet, "invalid_input");
    let route = |to: &str| json!({"destination": to, "gateway": "10.0.7.7"});
    first.refuses("add_route", route("10.0.7.0/25"), "invalid_input");
    assert_eq!(first.act("add_route", route("10.244.0.0/24"))["routes"], json!([route("10.244.0.0/24")]));
    assert_eq!(first.act("delete_route", route("10.244.0.0/24"))["routes"], json!([]));

    let member = make(&api, "servers", server("s", json!({})));
    let at = |ip| json!({"network": first.id, "ip": ip});
    member.refuses("attach_to_network", at("10.0.0.1"), "ip_not_available");
    assert_eq!(member.act("attach_to_network", at("10.0.7.7"))["private_net"][0]["ip"], "10.0.7.7");
    member.refuses("attach_to_network", at("10.0.7.8"), "server_already_attached");
    member.refuses("attach_to_network", json!({"network": second.id}), "networks_overlap");
    first.refuses("delete_subnet", json!({"ip_range": "10.0.7.0/24"}), "service_error");
    member.act("detach_from_network", json!({"network": first.id}));
    assert_eq!(first.act("delete_subnet", json!({"ip_range": "10.0.7.0/24"}))["subnets"][1], NONE);

    member.act("attach_to_network", json!({"network": second.id}));
    assert_eq!(second.get()["servers"], json!([member.id]));
    second.relabel_and_delete();
    assert_eq!(member.get()["private_net"], json!([]));
}

#[test]
fn firewalls() {
    let api = Hetzner::start();
    let ssh =
        |from: &str| json!({"rules": [{"direction": "in", "protocol": "tcp", "port": "22", "source_ips": [from]}]});
    let wall = make(&api, "firewalls", json!({"name": "f", "apply_to": [selector("role=web")]}));
    wall.refuses("set_rules", ssh("192.0.2.1/24"), "invalid_input");
    assert_eq!(wall.act("set_rules", ssh("192.0.2.0/24"))["rules"][0]["port"], "22");
    let web = make(&api, "servers", server("web", json!({"labels": {"role": "web"}})));
    let other = make(&api, "servers", server("other", json!({"firewalls": [{"firewall": wall.id}]})));
    assert_eq!(wall.get()["applied_to"][0]["applied_to_resources"], json!([one(&web)]));
    assert_eq!(other.get()["public_net"]["firewalls"][0]["id"], wall.id);
    wall.refuses("apply_to_resources", json!({"apply_to": [one(&other)]}), "firewall_already_applied");
    wall.refuses("remove_from_resources", json!({"remove_from": [one(&web)]}), "firewall_managed_by_label_selector");

    let another = |index| json!({"name": format!("f{index}"), "apply_to": [one(&web)]});
    (2..=5).for_each(|index| drop(make(&api, "firewalls", another(index))));
    refused(&api, "POST /firewalls", another(6), "resource_limit_exceeded");

    wall.act("remove_from_resources", json!({"remove_from": [selector("role=web"), one(&other)]}));
    wall.act("apply_to_resources", json!({"apply_to": [one(&other)]}));
    wall.stays("resource_in_use");
    [other, wall].iter().for_each(Made::relabel_and_delete);
}

#[test]
fn volumes() {
    let api = Hetzner::start();
    let [near, far] = ["fsn1", "hel1"].map(|at| make(&api, "servers", server(at, json!({"location": at}))));
    refused(&api, "POST /volumes", json!({"name": "v", "size": 9, "location": "fsn1"}), "invalid_input");
    let loose = make(&api, "volumes", json!({"name": "loose", "size": 10, "location": "fsn1"}));
    let volume = make(&api, "volumes", json!({"name": "v", "size": 10, "server": near.id}));
    assert_eq!(near.get()["volumes"], json!([volume.id]));
    volume.stays("service_error");
    assert_eq!(volume.act("resize", json!({"size": 20}))["size"], 20);
    volume.refuses("resize", json!({"size": 15}), "invalid_input");
    assert_eq!(volume.act("detach", NONE)["server"], NONE);
    volume.refuses("attach", json!({"server": far.id}), "invalid_input");
    assert_eq!(volume.act("attach", json!({"server": near.id}))["server"], near.id);
    loose.act("change_protection", json!({"delete": true}));
    loose.stays("protected");
    [near, volume].iter().for_each(Made::relabel_and_delete);
}

#[test]
fn load_balancers() {
    let api = Hetzner::start();
    let network = network(&api, "n", "10.0.0.0/16");
    let inside = make(&api, "servers", server("inside", json!({"networks": [network.id], "labels": {"web": ""}})));
    let outside = make(&api, "servers", server("outside", json!({"labels": {"web": ""}})));
    let service = |port: u16| {
        let check = json!({"protocol": "tcp", "port": 80, "interval": 5, "timeout": 3, "retries": 2});
        json!({
            "protocol": "tcp", "listen_port": port, "destination_port": 80, "proxyprotocol": false,
            "health_check": check,
        })
    };
    let body = json!({
        "name": "l", "load_balancer_type": "lb11", "location": "fsn1", "services": ([1, 2, 3, 4, 5].map(service)),
    });
    let balancer = make(&api, "load_balancers", body);
    assert!(balancer.get()["public_net"]["ipv4"]["ip"].as_str().unwrap().starts_with("127."));
    balancer.refuses("add_service", service(1), "source_port_already_used");
    balancer.refuses("add_service", service(6), "resource_limit_exceeded");
    balancer.act("change_type", json!({"load_balancer_type": "lb21"}));
    balancer.act("add_service", service(6));
    balancer.refuses("change_type", json!({"load_balancer_type": "lb11"}), "invalid_load_balancer_type");
    assert_eq!(balancer.act("delete_service", json!({"listen_port": 1}))["services"][0], service(2));
    let update =
        json!({"listen_port": 2, "health_check": {"protocol": "http", "http": {"path": "/readyz", "tls": true}}});
    let check = balancer.act("update_service", update)["services"][0]["health_check"].take();
    assert_eq!(json!([check["port"], check["http"]["status_codes"]]), json!([80, ["2??", "3??"]]));
    assert_eq!(
        balancer.act("change_algorithm", json!({"type": "least_connections"}))["algorithm"]["type"],
        "least_connections"
    );

    let private = |target| with(target, json!({"use_private_ip": true}));
    balancer.refuses("add_target", private(selector("web")), "load_balancer_not_attached_to_network");
    assert_eq!(balancer.act("attach_to_network", json!({"network": network.id}))["private_net"][0]["ip"], "10.0.0.3");
    balancer.refuses("add_target", private(one(&outside)), "server_not_attached_to_network");
    let selected = balancer.act("add_target", private(selector("web")))["targets"][0]["targets"].take();
    assert_eq!(json!([selected[0]["server"]["id"], selected[1]]), json!([inside.id, null]));
    balancer.act("add_target", one(&outside));
    balancer.refuses("add_target", one(&outside), "target_already_defined");
    assert_eq!(outside.get()["load_balancers"], json!([balancer.id]));
    outside.relabel_and_delete();
    assert_eq!(balancer.act("remove_target", selector("web"))["targets"], json!([]));

    balancer.act("change_protection", json!({"delete": true}));
    balancer.stays("protected");
    balancer.act("change_protection", json!({"delete": false}));
    balancer.relabel_and_delete();
}

#[test]
fn zones_and_their_records() {
    let api = Hetzner::start();
    refused(&api, "POST /zones", json!({"name": "a.example.com", "mode": "primary"}), "invalid_input");
    let zone = make(&api, "zones", json!({"name": "example.com", "mode": "primary"}));
    assert_eq!(api.call("GET", "/zones/example.com", NONE)["zone"], zone.get());
    let records = |values: &[&str]| json!({"records": values.iter().map(|it| json!({"value": it})).collect::<Value>()});
    let named = |name: &str, kind: &str, value: &str| with(records(&[value]), json!({"name": name, "type": kind}));
    let sets = "POST /zones/example.com/rrsets";
    let long = format!("\"{}\"", "x".repeat(256));
    for wrong in [named("a.example.com", "A", "192.0.2.1"), named("a", "TXT", "bare"), named("a", "TXT", &long)] {
        refused(&api, sets, wrong, "invalid_input");
    }
    api.call("POST", &sets[5..], named("@", "TXT", r#""v=spf1 " "-all""#));
    refused(&api, sets, named("@", "TXT", r#""other""#), "uniqueness_error");
    assert_eq!(api.all("zones/example.com/rrsets").len(), 3);

    let set = |rest: &str| Made { api: &api, kind: "rrset", id: NONE, path: format!("{}/rrsets/{rest}", zone.path) };
    let (www, ttl) = (set("www/A"), |value, ttl: u32| with(records(&[value]), json!({"ttl": ttl})));
    www.refuses("set_records", records(&["192.0.2.1"]), "not_found");
    assert_eq!(www.act("add_records", ttl("192.0.2.1", 60))["id"], "www/A");
    www.refuses("add_records", ttl("192.0.2.2", 300), "invalid_input");
    www.refuses("add_records", ttl("192.0.2.1", 60), "invalid_input");
    assert_eq!(www.act("add_records", records(&["192.0.2.2"]))["records"].as_array().unwrap().len(), 2);
    assert_eq!(www.act("change_ttl", json!({"ttl": 300}))["ttl"], 300);
    assert_eq!(
        www.act("set_records", records(&["192.0.2.3"]))["records"],
        json!([{"value": "192.0.2.3", "comment": ""}])
    );
    api.call("POST", &format!("{}/actions/remove_records", www.path), records(&["192.0.2.3"]));
    www.stays("not_found");
    [&set("%40/TXT"), &zone].into_iter().for_each(Made::relabel_and_delete);
    assert_eq!(api.snapshot()["rrsets"], json!([]));
}

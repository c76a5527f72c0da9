//! What is the same for all resources: validation, pages, selectors, actions, limits and faults.

use std::sync::mpsc::channel;
use std::time::Duration;

use kubestead_testkit::eventually;
use kubestead_testkit::hetzner::{Fault, Hetzner};
use serde_json::json;

use crate::{NONE, make, outcome, raw, refused, send, server};

#[test]
#[ignore = "needs ../shared"]
fn shared_data_of_the_api_catches_requests_that_stray() {
    let api = Hetzner::start();
    let cases = [
        ("POST /servers", server("a", json!({"userdata": ""})), "body.userdata is unknown"),
        ("POST /servers", server("b", json!({"datacenter": "fsn1-dc14"})), "body.datacenter is unknown"),
        ("POST /servers", server("c", json!({"networks": ["1"]})), "body.networks[0] is \"1\", against type"),
        ("POST /servers", server("d", json!({"labels": {"a": "-"}})), "against pattern"),
        ("POST /volumes", json!({"name": "v"}), "body.size is missing"),
        ("GET /servers?selector=a", NONE, "selector is unknown"),
        ("GET /servers?status=on", NONE, "against enum"),
        ("GET /servers/a", NONE, "against type"),
        ("GET /actions", NONE, "id is missing"),
        ("PATCH /servers/1", NONE, "no such operation"),
    ];
    for (line, body, words) in cases {
        send(&api, line, body);
        let found = api.take_violations().join("\n");
        assert!(found.contains(words), "{line}: {found}");
    }
}

#[test]
#[should_panic(expected = "GET /isos: the stand-in does not have")]
fn a_violation_fails_the_test() {
    send(&Hetzner::start(), "GET /isos", NONE);
}

#[test]
fn lists_are_paged_and_selected() {
    let api = Hetzner::start();
    for (name, labels) in [("a", json!({"k": "1", "x": ""})), ("b", json!({"k": "2"})), ("c", json!({}))] {
        make(&api, "firewalls", json!({"name": name, "labels": labels}));
    }
    let names = |query: &str| -> String {
        api.all(&format!("firewalls?{query}")).iter().map(|found| found["name"].as_str().unwrap()).collect()
    };
    let selectors = ["k=1", "k==2", "k!=1", "k", "!k", "k in (1, 2),!x", "k notin (1,2)"];
    assert_eq!(selectors.map(|it| names(&format!("label_selector={it}"))), ["a", "b", "bc", "ab", "c", "b", "c"]);
    assert_eq!([names("name=b"), names("sort=name:desc")], ["b", "cba"]);
    refused(&api, "GET /firewalls?label_selector=k%20in%20(1", NONE, "invalid_input");
    refused(&api, "POST /firewalls", json!({"name": "d", "labels": {"hetzner.cloud/a": ""}}), "invalid_input");

    api.set_page_size(1);
    let page = |page| send(&api, &format!("GET /firewalls?per_page=50&page={page}"), NONE);
    assert_eq!(page(2)["firewalls"][0]["name"], "b");
    assert_eq!([2, 3].map(|number| page(number)["meta"]["pagination"]["next_page"].take()), [json!(3), NONE]);
}

#[test]
fn actions_take_time_lock_their_resource_and_can_fail() {
    let api = Hetzner::start();
    let range = |range| json!({"type": "cloud", "network_zone": "eu-central", "ip_range": range});
    let network =
        make(&api, "networks", json!({"name": "n", "ip_range": "10.0.0.0/16", "subnets": [range("10.0.0.0/24")]}));
    api.set_action_time(Duration::from_secs(3600));
    let made = ["a", "b"].map(|name| send(&api, "POST /servers", server(name, json!({"networks": [network.id]}))));
    let first = &made[0]["server"];
    let path = format!("/servers/{}", made[0]["server"]["id"]);
    assert_eq!(json!([first["status"], first["locked"], first["private_net"]]), json!(["initializing", true, []]));
    refused(&api, &format!("POST {path}/actions/poweroff"), NONE, "locked");
    send(&api, &format!("POST {}/actions/add_subnet", network.path), range("10.0.1.0/24"));
    network.refuses("add_subnet", range("10.0.2.0/24"), "conflict");

    api.set_action_time(Duration::ZERO);
    assert_eq!(made.each_ref().map(|reply| outcome(&api, &reply["next_actions"][1])), ["success", "success"]);
    let addresses: Vec<_> = api.all("servers").iter().map(|server| server["private_net"][0]["ip"].clone()).collect();
    assert_eq!(addresses, ["10.0.0.2", "10.0.0.3"]);
    assert_eq!(send(&api, &format!("GET /actions/{}", made[0]["action"]["id"]), NONE)["action"]["progress"], 100);
    assert_eq!(api.all(&format!("{path}/actions")).len(), 3);

    assert_eq!(outcome(&api, &send(&api, &format!("POST {path}/actions/shutdown"), NONE)["action"]), "success");
    eventually("it to go off", || api.all("servers?status=off").pop().ok_or("it runs".into()));

    api.fail_next_action("create_server");
    let failed = send(&api, "POST /servers", server("c", json!({})));
    assert_eq!([&failed["action"], &failed["next_actions"][0]].map(|action| outcome(&api, action)), ["error", "error"]);
    assert_eq!(api.all("servers").len(), 2);
}

#[test]
fn the_token_and_the_rate_limit_are_enforced() {
    let api = Hetzner::start();
    assert!(raw(&api, "wrong", "GET /servers", &NONE).starts_with("HTTP/1.1 401"));
    api.set_rate_refill(Duration::from_secs(3600));
    api.set_rate_budget(1);
    let last = raw(&api, &api.token(), "GET /servers", &NONE);
    assert!(last.starts_with("HTTP/1.1 200") && last.contains("RateLimit-Remaining: 0\r\n"), "{last}");
    refused(&api, "GET /servers", NONE, "rate_limit_exceeded");
    api.set_rate_refill(Duration::from_millis(1));
    eventually("the budget", || send(&api, "GET /servers", NONE).get("servers").map(drop).ok_or("it is spent".into()));
}

#[test]
fn faults_are_injected_and_calls_are_logged() {
    let api = Hetzner::start();
    let (tell, told) = channel();
    api.intercept(move |call| match (call.body["name"].as_str().unwrap(), tell.clone()) {
        ("lost", _) => Fault::LoseReply,
        ("coded", _) => Fault::Refuse(409, "conflict"),
        ("bare", _) => Fault::Refuse(502, ""),
        (_, tell) => Fault::Then(Box::new(move || tell.send(()).unwrap())),
    });
    let [lost, coded, bare, then] = ["lost", "coded", "bare", "then"]
        .map(|name| raw(&api, &api.token(), "POST /placement_groups", &json!({"name": name, "type": "spread"})));
    assert!(lost.is_empty() && then.is_empty() && told.try_recv().is_ok());
    assert!(coded.contains(r#""code":"conflict""#) && bare.ends_with("</html>"));
    assert_eq!(api.all("placement_groups").iter().map(|it| it["name"].clone()).collect::<Vec<_>>(), ["lost", "then"]);
    assert_eq!(api.calls().iter().map(|call| call.status).collect::<Vec<_>>(), [201, 409, 502, 201]);
    api.clear_calls();
    assert_eq!(api.calls(), []);
}

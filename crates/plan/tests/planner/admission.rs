//! Which requests are approved.

use std::time::Duration;

use base64::prelude::*;
use jiff::{SignedDuration, Timestamp};
use kubestead_k8s::{CertificateSigningRequest, read};
use kubestead_pki::{Key, SigningRequest};
use kubestead_plan::admission::{self, Candidate, Kind};
use kubestead_spec::roster::Roster;
use serde_json::{Value, json};

use crate::world::{World, cluster, name};

const OWN: &str = "system:node:demo-web-1";
pub const FILE: &str = "api: {names: [k8s, 192.0.2.99]}, pools: [{name: web, allowJoin: true}, {name: closed}]";

fn roster() -> Roster {
    World::running(FILE).observed.roster.unwrap()
}

pub fn request(key: &Key, (user, group): (&str, &str), serves: &str, mut spec: Value) -> CertificateSigningRequest {
    let serves: Vec<String> = serves.split_whitespace().map(Into::into).collect();
    spec["request"] = BASE64_STANDARD.encode(SigningRequest::make(key, user, group, &serves).unwrap()).into();
    read(&json!({"spec": spec}))
}

fn judge(
    roster: &Roster,
    requester: &str,
    subject: (&str, &str),
    serves: &str,
    usages: &str,
    now: Timestamp,
) -> Result<(), String> {
    let kind = if usages.starts_with("server") { Kind::KubeletServing } else { Kind::KubeletClient };
    let usages: Vec<&str> = usages.split(',').chain(["digital signature"]).collect();
    let spec = json!({"username": requester, "groups": ["system:nodes"], "usages": usages});
    admission::kubelet(&request(&Key::generate().unwrap(), subject, serves, spec), kind, roster, now)
}

#[test]
fn a_kubelet_gets_exactly_its_own() {
    let roster = roster();
    let nodes = "system:nodes";
    let own = roster.members[&name("demo-web-1")].address.to_string();
    let theirs = roster.members[&name("demo-cp-1")].address.to_string();
    let cases = [
        (OWN, (OWN, nodes), "", "client auth", ""),
        (OWN, (OWN, nodes), "", "client auth,key encipherment", ""),
        (OWN, (OWN, nodes), &format!("demo-web-1 {own}"), "server auth", ""),
        (OWN, ("system:node:demo-cp-1", nodes), "", "client auth", "may not have a certificate for"),
        ("admin", (OWN, nodes), "", "client auth", "not a node"),
        ("system:node:gone", ("system:node:gone", nodes), "", "client auth", "does not belong"),
        (OWN, (OWN, "system:masters"), "", "client auth", "only group"),
        (OWN, (OWN, nodes), "", "client auth,server auth", "usages"),
        (OWN, (OWN, nodes), &own, "server auth,cert sign", "usages"),
        (OWN, (OWN, nodes), &own, "client auth", "may not name"),
        (OWN, (OWN, nodes), &format!("{own} {theirs}"), "server auth", &theirs),
        (OWN, (OWN, nodes), "demo-web-1 localhost", "server auth", "localhost"),
        (OWN, (OWN, nodes), "", "server auth", "nothing to serve"),
    ];
    for (requester, subject, serves, usages, denial) in cases {
        let verdict = judge(&roster, requester, subject, serves, usages, Timestamp::now()).err().unwrap_or_default();
        assert!(
            verdict.contains(denial) && verdict.is_empty() == denial.is_empty(),
            "{subject:?} {serves} {usages}: {verdict}"
        );
    }
}

#[test]
fn only_undecided_requests_of_our_signers_are_judged() {
    let pending = |signer: &str, condition: &str| {
        Kind::pending(&read(&json!({"spec": {"signerName": signer}, "status": {"conditions": [{"type": condition}]}})))
    };
    assert_eq!(pending("kubernetes.io/kubelet-serving", "Noted"), Some(Kind::KubeletServing));
    assert_eq!(
        [pending("kubernetes.io/kubelet-serving", "Denied"), pending("kubernetes.io/kube-apiserver-client", "")],
        [None; 2]
    );
}

#[test]
fn a_name_that_a_revoked_node_had_renews_nothing_while_its_certificate_lasts() {
    let mut roster = roster();
    let node = name("demo-web-1");
    let now = Timestamp::now();
    let member = roster.members[&node].clone();
    roster.revoke(&node, now, Duration::from_secs(3600));
    roster.members.insert(node, member);
    let after = |minutes| {
        judge(&roster, OWN, (OWN, "system:nodes"), "", "client auth", now + SignedDuration::from_mins(minutes))
    };
    assert!(after(59).unwrap_err().contains("a revoked node may pass for"));
    assert_eq!(after(61), Ok(()));
}

pub fn candidate(key: &Key, node: &str, pool: &str, address: &str) -> Result<Candidate, String> {
    let groups = json!({"groups": ["system:bootstrappers:kubestead:web", "system:bootstrappers:kubestead:closed"]});
    admission::candidate(&request(key, (node, pool), address, groups), &cluster(FILE))
}

#[test]
fn a_machine_cannot_take_a_name_or_an_address_that_means_something() {
    let cases = [
        ("a", "other", "192.0.2.7", "not for the pool"),
        ("a", "closed", "192.0.2.7", "does not allow"),
        ("a", "web", "192.0.2.7 kubernetes", "one address"),
        ("A_b", "web", "192.0.2.7", "not a valid name"),
        ("localhost", "web", "192.0.2.7", "taken"),
        ("k8s", "web", "192.0.2.7", "taken"),
        ("demo-cp-1", "web", "192.0.2.7", "taken"),
    ];
    let addresses = ["127.0.0.1", "0.0.0.0", "10.96.0.1", "10.244.3.4", "192.0.2.99"]
        .map(|address| ("a", "web", address, "cannot have"));
    for (node, pool, address, words) in cases.into_iter().chain(addresses) {
        let reason = candidate(&Key::generate().unwrap(), node, pool, address).unwrap_err();
        assert!(reason.contains(words), "{node} {pool} {address}: {reason}");
    }
}

#[test]
fn admitting_can_be_repeated_and_displaces_only_a_joined_node() {
    let mut roster = roster();
    let [first, second] = [(); 2].map(|()| Key::generate().unwrap());
    let control_plane_node = roster.members[&name("demo-cp-1")].address.to_string();
    let mut admit =
        |key, node, address| candidate(key, node, "web", address)?.admit(&mut roster, &cluster(FILE), Timestamp::now());
    assert_eq!([admit(&first, "a", "192.0.2.7"), admit(&first, "a", "192.0.2.7")], [Ok(()), Ok(())]);
    assert!(admit(&first, "clone", "192.0.2.8").unwrap_err().contains("is the node a already"));
    assert!(admit(&second, "a", "192.0.2.8").unwrap_err().contains("another node is named a"));
    assert!(admit(&second, "b", &control_plane_node).unwrap_err().contains("demo-cp-1 has the address"));
    assert_eq!(admit(&second, "b", "192.0.2.7"), Ok(()));
    assert!(admit(&first, "c", "192.0.2.9").unwrap_err().contains("revoked"));
    assert_eq!(
        roster.joined().map(|(name, member)| format!("{name} {}", member.pod_range)).collect::<Vec<_>>(),
        ["b 10.244.3.0/24"]
    );
}

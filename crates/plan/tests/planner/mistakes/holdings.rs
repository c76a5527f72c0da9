//! What counts as a node's data, and every path by which a node goes.

use kubestead_k8s::read;
use kubestead_plan::Orders;
use serde_json::{Value, json};

use super::desk::{Command, Desk, HOLDER, deleting, local_volume};
use super::{WITH_DB, WITHOUT_DB, edited};
use crate::world::name;

const NAMED: &str = "Node/demo-db-1";

fn pod(node: &str, controller: Option<&str>) -> Value {
    let owners = Vec::from_iter(controller.map(|kind| json!({"controller": true, "kind": kind})));
    json!({
        "metadata": {"namespace": "shop", "name": "cart", "ownerReferences": owners},
        "spec": {"nodeName": node, "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]},
    })
}

#[test]
fn every_path_that_takes_a_node_needs_its_name() {
    let cloud = |pool: &str| format!("provider: {{hetzner: {{}}}}, pools: [{{name: db, {pool}}}]");
    let blue = |level: u32| cloud(&format!("rollout: {{strategy: replace}}, kubelet: {{flags: {{v: {level}}}}}"));
    let replace = Orders { replace: [name(HOLDER)].into(), ..Orders::default() };
    let forget = Orders { forget: [name(HOLDER)].into(), ..Orders::default() };
    let paths = [
        (cloud("count: 1"), cloud("count: 0"), Command::Apply, Orders::default()),
        (cloud("image: debian-13"), cloud("image: ubuntu-24.04"), Command::Apply, Orders::default()),
        (blue(1), blue(2), Command::Apply, Orders::default()),
        (WITH_DB.into(), WITH_DB.into(), Command::Replace, replace),
        (WITH_DB.into(), WITHOUT_DB.into(), Command::Apply, forget),
    ];
    for (before, after, command, orders) in paths {
        let mut desk = Desk::new(&before);
        desk.world.edit(&after);
        if !orders.forget.is_empty() {
            desk.world.drop_out(HOLDER);
        }
        let mut empty = desk.clone();
        empty.storage.volumes.clear();
        empty.run(command, orders.clone()).unwrap();
        assert!(!empty.has_canary(), "{after}");

        let refusal = desk.run(command, orders.clone()).unwrap_err();
        assert!(refusal.why.cure.ends_with(&format!("--delete {NAMED}")) && desk.done.is_empty(), "{after}: {refusal}");
        desk.run(command, Orders { delete: [NAMED.into()].into(), ..orders }).unwrap();
        assert!(!desk.has_canary(), "{after}");
    }
}

#[test]
fn data_is_a_bound_or_retained_volume_on_the_node_or_a_pod_with_no_controller() {
    let volume = |patch: Value| {
        let mut volume = local_volume(HOLDER);
        kubestead_spec::cluster::merge(volume.as_object_mut().unwrap(), patch.as_object().unwrap());
        vec![volume]
    };
    let affinity = |key: &str, value: &str| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}});
    let csi = |affinity: Value| volume(json!({"spec": {"hostPath": null, "csi": {}, "nodeAffinity": affinity}}));
    let released = |policy: &str| {
        volume(json!({"spec": {"persistentVolumeReclaimPolicy": policy}, "status": {"phase": "Released"}}))
    };
    let anywhere = volume(json!({"spec": {"nodeAffinity": null}}));
    let mut ended = pod(HOLDER, None);
    ended["status"]["phase"] = "Succeeded".into();
    let cases = [
        (released("Retain"), vec![], Some("retained from the claim shop/data")),
        (released("Delete"), vec![], None),
        (vec![local_volume("demo-web-1")], vec![], None),
        (volume(json!({"spec": {"nodeAffinity": affinity("kubestead.dev/pool", "db")}})), vec![], Some("canary")),
        (csi(affinity("topology.example.com/node", HOLDER)), vec![], Some("canary")),
        (csi(affinity("kubestead.dev/pool", "db")), vec![], None),
        (anywhere.clone(), vec![pod(HOLDER, Some("StatefulSet"))], Some("canary")),
        (anywhere.clone(), vec![pod("demo-web-1", Some("StatefulSet"))], None),
        (anywhere, vec![], Some("canary")),
        (vec![], vec![pod(HOLDER, None)], Some("the pod shop/cart")),
        (vec![], vec![pod(HOLDER, Some("ReplicaSet")), pod(HOLDER, Some("DaemonSet")), ended], None),
    ];
    let mut desk = edited(WITHOUT_DB);
    for (index, (volumes, pods, words)) in cases.into_iter().enumerate() {
        desk.storage.volumes = volumes.iter().map(read).collect();
        desk.storage.pods = pods.iter().map(read).collect();
        let said = desk.agreed_plan().err().map(|refusal| refusal.why.cause);
        assert_eq!(said.is_some(), words.is_some(), "case {index}: {said:?}");
        assert!(said.unwrap_or_default().contains(words.unwrap_or_default()), "case {index}");
    }
}

#[test]
fn a_node_whose_volumes_cannot_be_listed_holds_data() {
    let mut desk = edited(WITHOUT_DB);
    desk.storage.volumes.clear();
    desk.world.observed.api = Err("no server is ready".into());
    assert!(desk.agreed_plan().unwrap_err().why.cause.contains("cannot be listed: no server is ready"));
}

#[test]
fn a_volume_on_a_clouds_disk_outlives_the_machine() {
    let mut desk = Desk::new("provider: {hetzner: {}}, pools: [{name: db, volume: {size: 10, path: /srv}}]");
    desk.run(Command::Replace, Orders { replace: [name(HOLDER)].into(), ..Orders::default() }).unwrap();
    assert!(desk.world.cloud_state().volumes.contains_key(&name(HOLDER)));
}

#[test]
fn a_balancers_address_goes_only_by_name() {
    let mut desk = Desk::new("provider: {hetzner: {}}, loadBalancer: {}");
    desk.world.edit("provider: {hetzner: {}}");
    let said = desk.run(Command::Apply, Orders::default()).unwrap_err().to_string();
    assert!(said.contains("198.51.100.1") && said.contains("--delete LoadBalancer/demo"), "{said}");
    desk.run(Command::Apply, deleting("LoadBalancer/demo")).unwrap();
    assert!(desk.world.cloud_state().balancer.is_none());
}

#[test]
fn protection_is_read_from_the_clusters_record_and_covers_named_data() {
    let mut desk = Desk::new(&format!("{WITH_DB}, protected: true"));
    desk.world.edit(WITHOUT_DB);
    for command in [Command::Apply, Command::Restore, Command::Destroy] {
        let said = desk.run(command, deleting(NAMED)).unwrap_err().to_string();
        assert!(said.contains("is protected") && said.contains("--unprotect"), "{command:?}: {said}");
    }
    assert!(desk.world.plan().unwrap().notes.iter().any(|note| note.contains("lifts the cluster's protection")));
    let mut empty = desk.clone();
    empty.storage.volumes.clear();
    empty.run(Command::Apply, Orders::default()).unwrap();
    desk.run(Command::Apply, Orders { unprotect: true, ..deleting(NAMED) }).unwrap();
    assert!(!desk.has_canary());
}

#[test]
fn the_operator_is_told_of_its_own_way_to_name_a_node() {
    let mut desk = edited(WITHOUT_DB);
    let refusal = desk.run(Command::Apply, Orders { last: Some(name("demo-cp-1")), ..Orders::default() }).unwrap_err();
    assert!(refusal.why.cure.contains("demo kubestead.dev/delete=Node/demo-db-1"), "{refusal}");
}

#[test]
fn a_mistyped_name_is_pointed_out() {
    let refusal = edited(WITHOUT_DB).run(Command::Apply, deleting(HOLDER)).unwrap_err();
    assert!(refusal.why.cause.ends_with("demo-db-1 names none of these."), "{refusal}");
}

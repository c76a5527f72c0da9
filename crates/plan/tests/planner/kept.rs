//! Which built-in objects the agents restore between runs.

use kubestead_k8s::{ConfigMap, read};
use kubestead_pki::Adopted;
use kubestead_plan::objects::{APPLIED, Write, covers, kept};
use kubestead_plan::roster;
use kubestead_spec::Digest;
use serde_json::{Value, json};

use crate::world::{World, name};

const CLUSTER: &str = "pools: [{name: web, count: 2}]";

fn applied(world: &World) -> ConfigMap {
    read(&world.api.as_ref().unwrap().objects[APPLIED.0])
}

fn writes_from(applied: &ConfigMap, world: &World) -> Vec<Write> {
    kept::writes(applied, world.desired.secrets.as_ref().unwrap(), world.observed.roster.as_ref().unwrap())
}

fn writes(world: &World) -> Vec<Write> {
    writes_from(&applied(world), world)
}

fn has(writes: &[Write], end: &str) -> bool {
    writes.iter().any(|write| write.path.ends_with(end))
}

#[test]
fn agents_keep_what_pods_need_as_the_run_has_published_it_and_admit_nobody() {
    let world = World::running(&format!("{CLUSTER}, network: {{runAs: daemonset, dns: {{runAs: deployment}}}}"));
    let kept = writes(&world);
    for end in [
        "services/kube-dns",
        "deployments/coredns",
        "configmaps/coredns",
        "daemonsets/kubestead-network",
        "clusterroles/kubestead:dns",
        "clusterrolebindings/kubestead:agents",
        "clusterrolebindings/kubestead:proxies",
    ] {
        assert!(has(&kept, end), "{end}");
    }
    for end in ["kubestead:admins", "kubestead:pool-tokens", "pool-web", "applied", "pod-security", "roster-0"] {
        assert!(!has(&kept, end), "{end}");
    }
    assert!(kept.iter().all(|write| covers(&world.api.as_ref().unwrap().objects[&write.path], &write.body)));
    assert!(has(&writes(&World::running(CLUSTER)), "endpointslices/kube-dns-0"));
}

#[test]
fn what_a_run_has_removed_does_not_come_back() {
    let mut world = World::running(&format!("{CLUSTER}, network: {{runAs: daemonset}}"));
    // The DaemonSet goes in a second plan, once no node uses it.
    let plan = world.edit(CLUSTER).plan().unwrap();
    world.execute(&plan, usize::MAX);
    world.converge();
    assert!(!has(&writes(&world), "daemonsets/kubestead-network"));

    // `revoke` was killed after it had written the roster, so the record is as before.
    let names = |world: &World| {
        let bindings = writes(world).into_iter().filter(|write| write.body["kind"] == "ClusterRoleBinding");
        bindings.filter(|write| write.body.to_string().contains("demo-web-2")).count()
    };
    assert_eq!(names(&world), 3);
    world.observed.roster = roster::barring(&world.desired.cluster, &world.observed, &[name("demo-web-2")]);
    assert_eq!(names(&world), 0);
    assert!(has(&writes(&world), "validatingadmissionpolicies/kubestead-revoked-nodes"));
}

#[test]
fn nothing_is_restored_from_an_edited_record_after_an_older_release_or_during_an_adoption() {
    let mut world = World::running(CLUSTER);
    let mut edited = applied(&world);
    let text = edited.data["objects.json"].replace("system:kubelet-api-admin", "cluster-admin");
    edited.data.insert("objects.json".into(), text);
    assert_eq!(writes_from(&edited, &world), []);
    edited.data.retain(|key, _| !key.starts_with("objects"));
    assert_eq!(writes_from(&edited, &world), []);

    let adopted = Adopted { finished: false, etcd: "3.5.0".into(), encryption: None };
    world.desired.secrets.as_mut().unwrap().adopted = Some(adopted);
    assert_eq!(writes(&world), []);
}

#[test]
fn the_members_objects_of_a_release_that_writes_them_otherwise_are_left_alone() {
    let world = World::running(CLUSTER);
    let mut newer = applied(&world);
    let mut record: Value = serde_json::from_str(&newer.data["objects.json"]).unwrap();
    record["memberForm"] = json!(Digest::of(b"another release"));
    let seal = world.desired.secrets.as_ref().unwrap().seal_objects(&record.to_string());
    newer.data.insert("objects.json".into(), record.to_string());
    newer.data.insert("objects.json.seal".into(), seal);
    let kept = writes_from(&newer, &world);
    assert!(has(&kept, "services/kube-dns") && !has(&kept, "kube-dns-0") && !has(&kept, "kubestead:proxies"));
}

#[test]
fn coredns_may_be_scaled_but_not_to_nothing() {
    let world = World::running(&format!("{CLUSTER}, network: {{dns: {{runAs: deployment}}}}"));
    let ours = writes(&world).into_iter().find(|write| write.path.ends_with("deployments/coredns")).unwrap();
    for (now, expected) in [(5, 5), (0, 2)] {
        let mut write = ours.clone();
        kept::follow_scale(&mut write, &json!({"spec": {"replicas": now}}));
        assert_eq!(write.body["spec"]["replicas"], expected);
    }
}

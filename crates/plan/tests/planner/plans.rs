//! Plans for given situations.

use kubestead_pki::Secrets;
use kubestead_plan::checker::{self, Violation};
use kubestead_plan::{Action, MachineState};
use kubestead_spec::node::Component;

use crate::world::{FIVE, World, artifact, cluster, name, outline};

#[track_caller]
pub fn refused(world: &World, words: &str) {
    let refusal = world.plan().unwrap_err().to_string();
    assert!(refusal.contains(words), "{refusal}");
}

#[test]
fn a_new_cluster_is_founded_on_all_members_before_any_starts() {
    let expected = [
        "generate-secrets secrets.sops.yaml, lock-artifacts cluster.lock",
        "prepare-provider demo",
        "create-machine cp-1, create-machine web-1",
        "install-agent cp-1, install-agent web-1",
        "update-roster cp-1, update-roster web-1",
        "found-cluster demo",
        "configure-node cp-1, configure-node web-1",
        "publish-objects demo",
    ];
    assert_eq!(outline(&World::new("pools: [{name: web}]").plan().unwrap()), expected);
}

#[test]
fn stopped_machines_start_together_and_nothing_else_is_decided() {
    let mut world = World::running("controlPlane: {count: 3}");
    world.observed.machines.values_mut().for_each(|machine| machine.state = MachineState::Stopped);
    world.observed.roster = None;
    world.observed.api = Err("down".into());
    assert_eq!(outline(&world.plan().unwrap()), ["start-machine cp-1, start-machine cp-2, start-machine cp-3"]);
}

#[test]
fn an_unknown_machine_never_justifies_a_founding_or_a_key() {
    let mut world = World::running(FIVE);
    world.observed.machines.values_mut().for_each(|machine| machine.state = MachineState::Blank);
    world.observed.roster = None;
    world.observed.api = Err("down".into());
    assert!(world.plan().unwrap().steps().any(|step| step.action() == Action::FoundCluster));
    *world.state("demo-web-2") = MachineState::Unknown("no route".into());
    refused(&world, "demo-web-2 may hold this cluster's data");
    world.desired.secrets = None;
    world.observed.owner = None;
    refused(&world, "no key is generated");
}

#[test]
fn an_old_cluster_is_not_taken_for_a_new_one() {
    let running = World::running(FIVE);
    let mut world = running.clone();
    world.desired.secrets = None;
    refused(&world, "get the file back from git");
    world.desired.secrets = Secrets::generate(&name("demo"), jiff::Timestamp::now()).ok();
    refused(&world, "taken by another cluster");

    let mut world = running.clone();
    ["demo-cp-1", "demo-cp-2", "demo-cp-3"].iter().for_each(|control_plane_node| world.wipe(control_plane_node));
    refused(&world, "no new cluster is founded over the old one");

    let mut world = running;
    world.desired.secrets.as_mut().unwrap().encryption_keys[0].name = "other".into();
    refused(&world, "was edited by hand");
}

#[test]
fn a_wiped_worker_rejoins_with_its_old_range_and_a_lost_one_holds_up_nothing() {
    let mut world = World::running(FIVE);
    let range = |world: &World| world.observed.roster.as_ref().unwrap().members[&name("demo-web-1")].pod_range;
    let before = range(&world);
    *world.state("demo-web-1") = MachineState::Blank;
    *world.state("demo-web-2") = MachineState::Unknown("no route".into());
    let plan = world.plan().unwrap();
    assert!(
        plan.steps().all(|step| step.target().to_string() != "demo-web-2")
            && plan.notes[0].starts_with("demo-web-2 is left out")
    );
    world.converge();
    assert_eq!(range(&world), before);
    assert_eq!(world.observed.roster.unwrap().members.len(), 5);
}

#[test]
fn a_minor_stays_on_the_patch_that_runs_when_the_lock_is_lost() {
    let mut world = World::running("version: 1.34.3");
    world.desired.cluster = cluster("version: 1.34");
    world.desired.lock = Default::default();
    assert_eq!(world.plan().unwrap().stages[0][0].reason, "Kubernetes 1.34.3 is not locked yet");
}

#[test]
fn a_change_names_what_it_restarts_and_takes_one_node_at_a_time() {
    let mut world = World::running(FIVE);
    let etcd = world.desired.lock.releases[0].packages.get_mut(&name("etcd")).unwrap();
    etcd.binaries.insert(name("etcd"), artifact("patched"));
    let mut plan = world.plan().unwrap();
    assert_eq!(
        outline(&plan),
        [
            "publish-objects demo",
            "stage-node cp-1, stage-node cp-2, stage-node cp-3",
            "reconfigure-node cp-1",
            "reconfigure-node cp-2",
            "reconfigure-node cp-3"
        ]
    );
    assert_eq!(
        (plan.stages[2][0].restarts.as_slice(), plan.stages[2][0].changes[0].setting.to_string().as_str()),
        ([Component::Etcd].as_slice(), "binary etcd")
    );
    plan.stages = vec![plan.stages.concat()];
    let check = |plan: &_| checker::check(plan, &world.desired.cluster, &world.observed);
    assert!(matches!(check(&plan), Err(Violation::Quorum(_))));
    assert!(matches!(check(&World::new(FIVE).plan().unwrap()), Err(Violation::NotBlank(_))));
}

#[test]
fn five_thousand_nodes_get_distinct_ranges_and_small_objects() {
    let mut world = World::running("network: {podCIDR: 10.128.0.0/11}, pools: [{name: web}]");
    world.desired.cluster = cluster("network: {podCIDR: 10.128.0.0/11}, pools: [{name: web, count: 4999}]");
    let steps = world.plan().unwrap();
    world.execute(&steps, 2);
    let roster = kubestead_plan::roster::next(&world.desired.cluster, &world.observed);
    assert_eq!(
        roster.members.values().map(|member| member.pod_range).collect::<std::collections::BTreeSet<_>>().len(),
        5000
    );
    let writes =
        kubestead_plan::objects::writes(&world.desired, &world.observed, &roster, &Default::default()).unwrap();
    assert!(writes.iter().all(|write| write.body.to_string().len() < 100_000));
}

#[test]
fn a_first_configuration_that_never_worked_is_corrected_on_all_members_at_once() {
    let mut world = World::running("controlPlane: {count: 3, apiServer: {flags: {mistyped: 1}}}");
    ["demo-cp-1", "demo-cp-2", "demo-cp-3"]
        .iter()
        .for_each(|control_plane_node| world.report(control_plane_node).proven = false);
    world.desired.cluster = cluster("controlPlane: {count: 3}");
    world.observed.api = Err("down".into());
    assert_eq!(
        outline(&world.plan().unwrap()),
        ["configure-node cp-1, configure-node cp-2, configure-node cp-3", "publish-objects demo"]
    );
}

#[test]
fn a_plan_shows_neither_a_password_nor_a_command() {
    let mut world = World::running("");
    world.desired.cluster = cluster("prepare: [login canary], registries: {r.test: {username: u, passwordFile: p}}");
    world.desired.files.insert("p".into(), kubestead_spec::Secret::new("canary"));
    let plan = world.plan().unwrap();
    let shown = format!("{plan:?} {}", serde_json::json!(plan.stages));
    let hash = kubestead_spec::Digest::of(b"canary").short();
    assert!(shown.contains("host.prepare.1") && !shown.contains("canary") && !shown.contains(&hash), "{shown}");
    assert_eq!(plan.stages[1][0].restarts, [Component::Containerd]);
}

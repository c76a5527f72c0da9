//! Plans as the operator makes them, and what the command line does for it.

use jiff::SignedDuration;
use kubestead_k8s::read;
use kubestead_plan::objects::{APPLIED, sealed_lock};
use kubestead_plan::{Action, Change, Setting};
use kubestead_plan::{ResourceComparison, operator};
use serde_json::json;

use crate::world::{FIVE, World, name, outline};

fn led_by(node: &str, fields: &str) -> World {
    let mut world = World::running(fields);
    world.desired.orders.last = Some(name(node));
    world
}

fn changed(world: &World) -> Vec<String> {
    outline(&world.plan().unwrap())
        .iter()
        .filter_map(|stage| Some(stage.strip_prefix("reconfigure-node ")?.into()))
        .collect()
}

#[test]
fn its_own_node_comes_last_and_an_approval_holds_for_the_next_leader() {
    let mut world = led_by("demo-cp-1", &format!("{FIVE}, version: 1.33.4"));
    world.edit(&format!("{FIVE}, version: 1.34.3"));
    assert_eq!(changed(&world), ["cp-2", "cp-3", "cp-1", "cp-2", "cp-3", "web-1", "web-2", "cp-1"]);
    let approved = operator::disruptions(&world.plan().unwrap());
    for _ in 0..100 {
        let plan = world.plan().unwrap();
        assert!(
            operator::disruptions(&plan).is_subset(&approved)
                && operator::permit(&plan, false, &name("demo-cp-2")).is_ok()
        );
        world.execute(&plan, 3);
        world.desired.orders.last = Some(name("demo-cp-2"));
    }
    assert!(world.plan().unwrap().is_empty());
}

#[test]
fn a_new_leader_ends_the_hop_and_no_more() {
    let mut world = led_by("demo-cp-1", &format!("{FIVE}, version: 1.32.3"));
    world.edit(&format!("{FIVE}, version: 1.34.3"));
    world.execute(&world.plan().unwrap(), 1);
    let plan = world.plan().unwrap();
    let mut early = world.clone();
    world.execute(&plan, outline(&plan).iter().position(|stage| stage == "reconfigure-node cp-2").unwrap() + 1);
    for world in [&mut world, &mut early] {
        world.drop_out("demo-cp-1");
        world.desired.orders.last = Some(name("demo-cp-2"));
    }
    assert_eq!(changed(&world), ["cp-3"]);
    world.execute(&world.plan().unwrap(), usize::MAX);
    for world in [&world, &early] {
        assert!(world.plan().unwrap_err().to_string().contains("needs every control-plane node"));
    }
    world.come_back();
    world.converge();
}

#[test]
fn it_runs_no_step_that_is_the_command_lines() {
    let mut world = led_by("demo-cp-1", FIVE);
    let verdict = |world: &World, machines| {
        operator::permit(&world.plan().unwrap(), machines, &name("demo-cp-1")).map_err(|refusal| refusal.why.cause)
    };
    world.edit("controlPlane: {count: 3}, pools: [{name: web, count: 1}]");
    assert!(
        verdict(&world, false).unwrap_err().contains("may not make or delete machines")
            && verdict(&world, true).is_ok()
    );
    world.desired.orders.replace.insert(name("demo-cp-1"));
    assert!(verdict(&world, true).unwrap_err().contains("it runs on that machine"));
    world.desired.orders = Default::default();
    world.order_rotation(&[kubestead_pki::KeyKind::Encryption]);
    assert!(verdict(&world, true).unwrap_err().contains("update-secrets"));
}

#[test]
fn the_command_line_writes_the_resource_first_unless_that_is_newer() {
    let enabled = format!("{FIVE}, operator: {{enabled: true, versions: [1.35.0]}}");
    let mut world = World::new(&enabled);
    assert!(
        outline(&world.plan().unwrap())
            .ends_with(&["stock-node cp-1, stock-node cp-2, stock-node cp-3".into(), "update-resource demo".into()])
    );
    world.converge();
    assert_eq!(operator::stocked_releases(&world.desired).len(), 2);

    world.edit(&format!("{enabled}, kubelet: {{flags: {{v: 2}}}}"));
    let changes = vec![Change::live(Setting::other("Cluster demo"), None, None)];
    world.observed.operator = Some(ResourceComparison { changes, exists: true, newer: vec!["spec.version".into()] });
    assert!(world.plan().unwrap_err().to_string().contains("differs from it in spec.version"));
    world.desired.orders.overwrite = true;
    assert_eq!(world.plan().unwrap().stages[0][0].action(), Action::UpdateResource);
}

#[test]
fn repairs_take_the_longest_dead_within_the_cap() {
    let mut world = led_by(
        "demo-cp-1",
        "controlPlane: {count: 3}, pools: [{name: w, count: 5}], operator: {machines: true, repair: {maxAtOnce: 2}}",
    );
    let die = |world: &mut World, node: &str, minutes: i64, status: &str| {
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": world.observed.at - SignedDuration::from_mins(minutes)});
        world
            .api
            .as_mut()
            .unwrap()
            .nodes
            .get_mut(&format!("demo-{node}"))
            .unwrap()
            .edit(|json| json["status"] = json!({"conditions": [ready]}));
        world.drop_out(&format!("demo-{node}"));
    };
    let repairs = |world: &World| {
        operator::repairs(&world.desired, &world.observed)
            .iter()
            .map(|node| node.as_str()[5..].to_owned())
            .collect::<Vec<_>>()
    };
    // Only the agent of the second is silent, and its pods run.
    die(&mut world, "w-1", 9, "Unknown");
    die(&mut world, "w-2", 60, "True");
    assert_eq!(repairs(&world), [""; 0]);
    [("w-1", 11), ("w-3", 12), ("cp-3", 13)]
        .into_iter()
        .for_each(|(node, minutes)| die(&mut world, node, minutes, "Unknown"));
    assert_eq!(repairs(&world), ["cp-3", "w-3"]);
    world.report("demo-w-5").proven = false;
    assert_eq!(repairs(&world), ["cp-3"]);
    die(&mut world, "w-4", 20, "Unknown");
    assert_eq!(repairs(&world), [""; 0], "most nodes are silent");
}

#[test]
fn a_repair_cannot_be_stopped_between_the_old_machine_and_the_new() {
    for (node, begin, end) in [
        ("demo-cp-3", Action::RemoveMember, Action::PromoteMember),
        ("demo-web-1", Action::DeleteMachine, Action::ConfigureNode),
    ] {
        let mut world = led_by("demo-cp-1", FIVE);
        world.drop_out(node);
        world.desired.orders.replace.insert(name(node));
        let plan = world.plan().unwrap();
        let [begin, end] =
            [begin, end].map(|action| plan.stages.iter().position(|steps| steps[0].action() == action).unwrap());
        assert!((begin + 1..=end).all(|stage| plan.is_halfway(stage)), "{:?}", outline(&plan));
        assert!(!plan.is_halfway(0) && !plan.is_halfway(end + 1), "{:?}", outline(&plan));
    }
}

#[test]
fn a_lock_that_was_edited_in_the_cluster_is_not_taken() {
    let world = World::running(&format!("{FIVE}, operator: {{enabled: true}}"));
    let mut applied = world.api.as_ref().unwrap().objects[APPLIED.0].clone();
    let secrets = world.desired.secrets.as_ref().unwrap();
    assert_eq!(sealed_lock(&read(&applied), secrets).as_ref(), Some(&world.desired.lock));
    applied["data"]["cluster.lock"] =
        applied["data"]["cluster.lock"].as_str().unwrap().replace("size: ", "size: 1").into();
    assert_eq!(sealed_lock(&read(&applied), secrets), None);
}

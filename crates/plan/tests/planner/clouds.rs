//! A cloud's machines, volumes and balancer.

use kubestead_plan::{Action, Disruption, Machine, MachineState, Permits, permit_destroy, plan_destroy};
use kubestead_spec::lock::Arch;

use crate::world::{World, name, outline, server};

const VOLUME: &str = "volume: {size: 20}";

fn file(control_plane_nodes: &str, pool: &str, rest: &str) -> String {
    format!(
        "provider: {{hetzner: {{}}}}, controlPlane: {{{control_plane_nodes}}}, pools: [{{name: w, {pool}}}], {rest}"
    )
}

fn actions(world: &World, of: &[Action]) -> Vec<String> {
    let plan = world.plan().unwrap();
    plan.steps()
        .filter(|step| of.contains(&step.action()))
        .map(|step| format!("{} {}", step.action(), step.target().to_string().trim_start_matches("demo-")))
        .collect()
}

#[test]
fn the_balancer_and_the_volumes_are_there_before_a_node_is_configured() {
    let mut world = World::new(&file("", VOLUME, "loadBalancer: {}, dns: {zone: example.com}"));
    let plan = world.plan().unwrap();
    let steps = [
        "prepare-provider demo",
        "update-balancer demo",
        "create-machine cp-1, create-machine w-1",
        "update-volume w-1",
    ];
    assert_eq!(outline(&plan)[1..5], steps);
    assert_eq!(
        (outline(&plan).pop().unwrap().as_str(), plan.cost.map(|cost| (cost.before, cost.after))),
        ("update-dns example.com", Some((0.0, 9.0)))
    );
    world.converge();
    let names = &world.observed.spec(&name("demo-cp-1")).unwrap().certificates.as_ref().unwrap().api_names;
    assert!(names.ends_with(&["demo-api.example.com".into(), "198.51.100.1".into()]), "{names:?}");
    let id = world.cloud_state().servers[&name("demo-w-1")].provider_id.clone();
    assert_eq!(world.api.unwrap().nodes["demo-w-1"].json()["spec"]["providerID"], id);
}

#[test]
fn a_type_changes_in_place_one_node_at_a_time() {
    let mut world = World::running(&file("count: 3", "count: 2", ""));
    let plan = world.edit(&file("count: 3, machineType: large", "count: 2, machineType: large", "")).plan().unwrap();
    let each = |node| ["drain-node", "resize-machine", "uncordon-node"].map(|action| format!("{action} {node}"));
    assert_eq!(outline(&plan)[1..], ["cp-1", "cp-2", "cp-3", "w-1", "w-2"].map(each).concat());
    assert_eq!(plan.cost.map(|cost| (cost.before, cost.after)), Some((20.0, 40.0)));
    world.converge();
    // The disks have kept their size, and a file that names no type takes any.
    assert_eq!(outline(&world.edit(&file("count: 3", "count: 2", "")).plan().unwrap()), ["publish-objects demo"]);
    world.edit(&file("count: 3", "count: 2, machineType: medium", ""));
    assert_eq!(
        actions(&world, &[Action::ResizeMachine, Action::DeleteMachine]),
        ["resize-machine w-1", "resize-machine w-2"]
    );
}

#[test]
fn no_member_stops_for_a_type_while_another_is_down() {
    let mut world = World::running(&file("count: 3", "", ""));
    world.drop_out("demo-cp-3");
    assert!(
        world
            .edit(&file("count: 3, machineType: large", "", ""))
            .plan()
            .unwrap_err()
            .why
            .cause
            .contains("would lose its quorum")
    );
}

#[test]
fn an_image_or_a_smaller_disk_takes_a_new_machine_before_an_old_one_goes() {
    for pool in ["image: ubuntu-24.04", "machineType: small"] {
        let mut world = World::running(&file("", &format!("count: 2, {VOLUME}"), ""));
        let volumes = world.cloud_state().volumes.values().map(|volume| volume.id.clone()).collect::<Vec<_>>();
        world.edit(&file("", &format!("count: 2, {VOLUME}, {pool}"), ""));
        let each = |node| {
            [
                format!("create-machine {node}-next"),
                format!("delete-machine {node}"),
                format!("create-machine {node}"),
                format!("update-volume {node}"),
                format!("delete-machine {node}-next"),
            ]
        };
        assert_eq!(
            actions(&world, &[Action::CreateMachine, Action::DeleteMachine, Action::UpdateVolume]),
            ["w-1", "w-2"].map(each).concat()
        );
        let plan = world.plan().unwrap();
        let deletion = plan.steps().find(|step| step.action() == Action::DeleteMachine).unwrap();
        assert!(
            deletion.disruption == Disruption::Destroy
                && deletion.changes.iter().any(|change| change.setting.to_string() == "public address")
        );
        world.converge();
        assert!(world.cloud_state().volumes.values().map(|volume| &volume.id).eq(&volumes));
    }
}

#[test]
fn new_images_arrive_wherever_a_run_is_killed() {
    for (control_plane_nodes, stride) in [("count: 1", 1), ("count: 3", 7)] {
        let rest = "dns: {zone: example.com, names: [www], spf: true}";
        let mut start = World::running(&file(control_plane_nodes, VOLUME, rest));
        let plan = start
            .edit(&file(&format!("{control_plane_nodes}, image: other"), &format!("{VOLUME}, image: other"), rest))
            .plan()
            .unwrap();
        for stages in (0..plan.stages.len()).step_by(stride) {
            let mut world = start.clone();
            world.execute(&plan, stages);
            assert!(world.margin() >= 0);
            world.converge();
            let images: Vec<&String> = world
                .observed
                .cloud_state
                .iter()
                .flat_map(|cloud_state| cloud_state.servers.values())
                .flat_map(|server| server.labels.values())
                .collect();
            assert!(
                images.len() == world.desired.cluster.nodes().len() && images.iter().all(|image| *image == "other"),
                "after {stages}"
            );
        }
    }
}

#[test]
fn what_cannot_be_had_or_cannot_go_is_said_before_any_step() {
    let mut world = World::running(&file("", VOLUME, ""));
    world.cloud_state().catalogue.types.get_mut("large").unwrap().available = false;
    world.cloud_state().catalogue.types.get_mut("small").unwrap().arch =
        if Arch::OURS == Arch::Amd64 { Arch::Arm64 } else { Arch::Amd64 };
    for (pool, field, cause) in [
        ("machineType: large", "machineType", "sold out"),
        ("machineType: large, image: other", "machineType", "sold out"),
        ("machineType: huge", "machineType", "no machine type huge"),
        ("machineType: small", "machineType", "its architecture is"),
        ("volume: {size: 10}", "volume.size", "cannot shrink"),
    ] {
        let refusal = world.edit(&file("", pool, "")).plan().unwrap_err();
        assert!(
            refusal.field == Some(format!("spec.pools.0.{field}")) && refusal.why.cause.contains(cause),
            "{refusal:?}"
        );
    }
    world.cloud_state().servers.get_mut(&name("demo-w-1")).unwrap().protected = true;
    assert!(world.edit(&file("", "count: 0", "")).plan().unwrap_err().why.cause.contains("is protected"));
}

#[test]
fn a_volume_is_added_grows_and_goes_only_by_name() {
    let mut world = World::running(&file("", "count: 2", ""));
    let steps = outline(&world.edit(&file("", &format!("count: 2, {VOLUME}"), "")).plan().unwrap());
    assert_eq!(
        steps[..2],
        ["update-volume w-1, update-volume w-2", "update-roster cp-1, update-roster w-1, update-roster w-2"]
    );
    world.converge();
    world.edit(&file("", "volume: {size: 30}", "")).converge();
    assert_eq!(world.cloud_state().volumes.values().map(|volume| volume.size).collect::<Vec<_>>(), [30, 20]);
    assert!(world.plan().unwrap().notes.join("").contains("pass --delete Volume/demo-w-2"));
    world.desired.orders.delete = ["Volume/demo-w-1".into(), "volume/demo-w-2".into()].into();
    assert_eq!(outline(&world.plan().unwrap()), ["delete-volume Volume/demo-w-2"]);
}

#[test]
fn destroying_takes_a_consent_for_protection_and_one_for_volumes() {
    let world = World::running(&file("", VOLUME, "protected: true, dns: {zone: example.com}"));
    let verdict = |unprotect, delete_volumes| {
        permit_destroy(&world.desired.cluster, &world.observed, Permits { unprotect, delete_volumes, overwrite: false })
            .map_err(|refusal| refusal.why.cure)
    };
    assert!(
        verdict(false, true).unwrap_err().contains("--unprotect")
            && verdict(true, false).unwrap_err().contains("--delete-volumes")
    );
    assert_eq!(verdict(true, true), Ok(()));
    let steps = [
        "save-backup demo",
        "update-dns example.com",
        "delete-machine cp-1, delete-machine w-1",
        "delete-volume Volume/demo-w-1",
        "release-provider demo",
    ];
    assert_eq!(outline(&plan_destroy(&world.desired.cluster, &world.observed, &[]).unwrap()), steps);
}

#[test]
fn a_server_that_is_still_to_be_claimed_is_never_deleted() {
    let mut world = World::running(&file("", "count: 0", ""));
    let node = name("demo-w-1");
    world.edit(&file("", "", "")).cloud_state().claimable.insert(node.clone(), server("theirs", 99, "medium", "old"));
    world.observed.machines.insert(node.clone(), Machine::new(None, MachineState::Unknown("no login".into())));
    assert!(world.plan().unwrap_err().why.cause.contains("no login"));
    assert_eq!(outline(&plan_destroy(&world.desired.cluster, &world.observed, &[]).unwrap())[1], "delete-machine cp-1");
}

#[test]
fn a_claim_changes_no_type_and_outlives_its_server() {
    let claiming = |pool: &str| file("", pool, "").replace("hetzner: {}", "hetzner: {claim: {demo-w-1: theirs}}");
    let mut world = World::running(&file("", "count: 0", ""));
    let node = name("demo-w-1");
    assert!(world.edit(&claiming("")).plan().unwrap_err().why.cause.contains("no server theirs"));
    world
        .edit(&claiming("machineType: small"))
        .cloud_state()
        .claimable
        .insert(node.clone(), server("theirs", 99, "medium", "old"));
    assert!(world.plan().unwrap_err().why.cure.contains("claimed as it is"));

    let mut world = World::running(&file("", "", ""));
    world.edit(&claiming("")).cloud_state().servers.remove(&node);
    world.observed.machines.remove(&node);
    assert_eq!(actions(&world, &[Action::CreateMachine]), ["create-machine w-1"]);
}

#[test]
fn a_failed_join_takes_back_only_the_machines_that_were_made_for_it() {
    let mut world = World::running(&file("", "", ""));
    let plan = world.edit(&file("count: 3", "", "")).plan().unwrap();
    world.execute(&plan, plan.stages.iter().position(|stage| stage[0].action() == Action::PromoteMember).unwrap());
    let newcomers = ["demo-cp-2", "demo-cp-3"].map(name);
    world
        .cloud_state()
        .servers
        .get_mut(&newcomers[0])
        .unwrap()
        .labels
        .insert(kubestead_spec::cloud_state::label::CLAIMED.into(), "true".into());
    let rollback = kubestead_plan::plan_rollback(&world.desired, &world.observed, &newcomers).unwrap();
    assert_eq!(outline(&rollback), ["remove-member cp-2", "delete-machine cp-3", "remove-node cp-3"]);
    world.execute(&rollback, usize::MAX);
    world.converge();
}

#[test]
fn a_stand_in_without_the_volume_takes_no_pods_and_a_joining_machine_no_keys() {
    let mut world = World::running(&file("", VOLUME, ""));
    let plan = world.edit(&file("", &format!("{VOLUME}, image: other"), "")).plan().unwrap();
    world.execute(&plan, plan.stages.iter().position(|stage| stage[0].action() == Action::DrainNode).unwrap());
    let api = world.api.unwrap();
    assert_eq!(api.nodes["demo-w-1-next"].spec.taints[0].key, "kubestead.dev/no-volume");
    let key = &world.observed.spec(&name("demo-w-1")).unwrap().host.ssh_keys[0];
    let template = kubestead_plan::template(
        &world.desired,
        &world.desired.lock.releases[0],
        &world.desired.cluster.spec.pools[0],
        world.observed.roster.as_ref().unwrap(),
    );
    assert!(key.starts_with("ssh-ed25519 ") && template.unwrap().spec.host.ssh_keys.is_empty());
}

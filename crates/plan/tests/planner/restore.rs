//! Plans that put a backup in place.

use jiff::Timestamp;
use kubestead_plan::{Action, Operation, Plan, Restoring, checker, plan_destroy, restored};
use kubestead_protocol::{ComponentState, ComponentStatus, RestoreState};
use kubestead_spec::Name;
use kubestead_spec::node::Component;

use crate::members::give_backup;
use crate::world::{FIVE, World, name, outline};

fn restoring(world: &mut World) -> &mut World {
    world.desired.orders.restore =
        Some(Restoring { taken_at: Timestamp::UNIX_EPOCH, saves_secrets: true, saves_lock: false, is_fork: false });
    world.observed.api = Err(String::new());
    world.observed.etcd = Err(String::new());
    world
}

#[test]
fn every_old_member_stops_once_the_new_data_is_ready_and_before_any_starts() {
    let mut world = World::running(FIVE);
    let mut plan = restoring(world.edit("version: 1.33.4, pools: [{name: web, count: 2}]")).plan().unwrap();
    let expected = [
        "update-secrets secrets.sops.yaml",
        "lock-artifacts cluster.lock",
        "stage-node cp-1, stage-node web-1, stage-node web-2",
        "prepare-member cp-1",
        "save-backup demo",
        "stop-member cp-1, stop-member cp-2, stop-member cp-3",
        "configure-node cp-1, configure-node web-1, configure-node web-2",
        "start-member cp-1",
        "settle-restore demo",
        "publish-objects demo",
    ];
    assert_eq!(outline(&plan), expected);
    plan.stages[5].retain(|step| step.target().to_string() != "demo-cp-3");
    assert!(
        checker::check(&plan, &world.desired.cluster, &world.observed)
            .unwrap_err()
            .to_string()
            .contains("beside an old member")
    );
}

#[test]
fn a_member_that_does_not_answer_must_be_given_up_by_name() {
    let mut world = World::running(FIVE);
    world.drop_out("demo-cp-2");
    assert!(restoring(&mut world).plan().unwrap_err().why.cure.contains("--forget demo-cp-2"));
    world.desired.orders.replace = [name("demo-cp-2")].into();
    let plan = world.plan().unwrap();
    assert!(
        plan.has(Action::DeleteMachine)
            && plan.has(Action::CreateMachine)
            && !plan.has(Action::FoundCluster)
            && !plan.has(Action::RemoveMember)
    );
}

#[test]
fn apply_finishes_a_restore_that_has_started_and_refuses_one_that_has_not() {
    let mut world = World::running(FIVE);
    world.report("demo-cp-1").restore = Some(RestoreState::Started);
    assert_eq!(outline(&world.plan().unwrap()), ["settle-restore demo"]);
    world.report("demo-cp-2").restore = Some(RestoreState::Stopped);
    assert!(world.plan().unwrap_err().why.cause.contains("a restore has stopped demo-cp-2"));
}

#[test]
fn each_restore_has_a_higher_revision_than_any_before() {
    let at = |seconds: i64| Timestamp::from_second(1_800_000_000 + seconds).unwrap();
    let first = 500 + restored::bump(500, at(0));
    let of_a_later_backup = first + 9000 + restored::bump(first + 9000, at(60));
    let of_the_same_again = 500 + restored::bump(500, at(120));
    assert!(
        first > 1_000_000_000
            && of_a_later_backup > first + 1_000_000
            && of_the_same_again > of_a_later_backup + 1_000_000
    );
}

#[test]
fn a_forked_secrets_file_counts_only_where_a_live_control_plane_has_it() {
    let fork = |world: &mut World| restoring(world).desired.orders.restore.as_mut().unwrap().is_fork = true;
    let mut live = World::running(FIVE);
    let mut burnt = World::new(FIVE);
    burnt.desired.secrets = live.desired.secrets.clone();
    [&mut live, &mut burnt].into_iter().for_each(fork);
    assert!(live.plan().is_ok() && burnt.plan().unwrap_err().why.cause.contains("separate ways"));
}

/// Returns the healthy members, the salvageable ones and the holders that a plan saves a backup from.
fn sources(plan: &Plan) -> Option<[String; 3]> {
    let Operation::SaveBackup { sources, .. } =
        &plan.steps().find(|step| step.action() == Action::SaveBackup)?.operation
    else {
        panic!()
    };
    let names = |names: &Vec<Name>| names.iter().map(Name::as_str).collect::<Vec<_>>().join(" ").replace("demo-", "");
    Some([&sources.healthy, &sources.salvageable, &sources.holders].map(names))
}

#[test]
fn destroy_first_saves_a_backup_from_whatever_still_answers() {
    let mut world = World::running(FIVE);
    let plan = |world: &World| plan_destroy(&world.desired.cluster, &world.observed, &[]).unwrap();
    let etcd = ComponentStatus { name: Component::Etcd, state: ComponentState::Running, pid: None };
    world.report("demo-cp-2").status.components.push(etcd);
    world.report("demo-cp-3").upkeep.damage = Some("a bad page".into());
    give_backup(&mut world, "demo-web-1", 1);
    assert_eq!(outline(&plan(&world))[0], "save-backup demo");
    assert_eq!(sources(&plan(&world)).unwrap(), ["cp-2", "cp-1 cp-2", "web-1"]);

    ["demo-cp-1", "demo-cp-2"].into_iter().for_each(|node| world.drop_out(node));
    assert_eq!(sources(&plan(&world)).unwrap(), ["", "", "web-1"]);
    world.drop_out("demo-web-1");
    let plan = plan(&world);
    assert!(sources(&plan).is_none() && plan.has(Action::DeleteMachine) && plan.notes[0].contains("none is saved"));
}

#[test]
fn a_restore_that_is_run_again_saves_no_backup_of_its_own_work() {
    let mut world = World::running("");
    give_backup(&mut world, "demo-cp-1", 1);
    assert_eq!(sources(&restoring(&mut world).plan().unwrap()).unwrap(), ["", "cp-1", "cp-1"]);
    world.report("demo-cp-1").restore = Some(RestoreState::Started);
    assert_eq!(sources(&world.plan().unwrap()).unwrap(), ["", "", "cp-1"]);
}

#[test]
fn a_backup_is_restored_only_under_its_own_domain() {
    let usual = crate::world::cluster("");
    let own = crate::world::cluster("network: {domain: shop.internal}");
    assert_eq!(restored::departure(&usual, &own), Some(("network.domain", "shop.internal".into())));
    assert_eq!(restored::departure(&own, &own), None);
    let mut by_hand = usual.clone();
    by_hand.spec.control_plane.kubelet.config.insert("clusterDomain".into(), "shop.internal".into());
    assert_eq!(restored::departure(&own, &by_hand), None);
}

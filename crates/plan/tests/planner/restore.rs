//! Plans that put a backup in place.

use jiff::Timestamp;
use kubestead_plan::{Action, Restoring, checker, restored};
use kubestead_protocol::RestoreState;

use crate::world::{FIVE, World, name, outline};

fn restoring(world: &mut World) -> &mut World {
    world.desired.orders.restore =
        Some(Restoring { taken_at: Timestamp::UNIX_EPOCH, saves_secrets: true, saves_lock: false, is_fork: false });
    (world.observed.api, world.observed.etcd) = (Err(String::new()), Err(String::new()));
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
        "stop-member cp-1, stop-member cp-2, stop-member cp-3",
        "configure-node cp-1, configure-node web-1, configure-node web-2",
        "start-member cp-1",
        "settle-restore demo",
        "publish-objects demo",
    ];
    assert_eq!(outline(&plan), expected);
    plan.stages[4].retain(|step| step.target != "demo-cp-3");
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
    let (mut live, mut burnt) = (World::running(FIVE), World::new(FIVE));
    burnt.desired.secrets = live.desired.secrets.clone();
    [&mut live, &mut burnt].into_iter().for_each(fork);
    assert!(live.plan().is_ok() && burnt.plan().unwrap_err().why.cause.contains("separate ways"));
}

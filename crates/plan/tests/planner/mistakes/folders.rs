//! The ways forward from a folder that is refused.

use kubestead_plan::{Action, MachineState, Orders, Permits, plan_last_start, safeguards};
use kubestead_spec::Digest;

use super::desk::{Command, Desk, deleting};
use super::{WITH_DB, WITHOUT_DB, stale_folder, wrong_account};
use crate::world::outline;

#[test]
fn the_refusal_says_what_would_be_undone_and_overwriting_still_needs_the_nodes_name() {
    let mut desk = stale_folder();
    let said = desk.run(Command::Apply, Orders::default()).unwrap_err().to_string();
    assert!(said.contains("spec.pools.db") && said.contains("delete-machine demo-db-1"), "{said}");
    let said = desk.run(Command::Apply, Orders { overwrite: true, ..Orders::default() }).unwrap_err().to_string();
    assert!(said.contains("--delete Node/demo-db-1"), "{said}");
    desk.run(Command::Apply, Orders { overwrite: true, ..deleting("node/demo-db-1") }).unwrap();
    assert!(!desk.has_canary());
}

#[test]
fn a_revert_in_a_current_folder_needs_no_flag() {
    let mut desk = Desk::new(WITH_DB);
    for count in [3, 2] {
        desk.world.edit(&WITH_DB.replace("count: 2", &format!("count: {count}")));
        desk.run(Command::Apply, Orders::default()).unwrap();
    }
    assert_eq!(desk.world.observed.machines.len(), 6);
}

#[test]
fn a_folder_with_an_old_lock_goes_on_if_it_is_equal_or_has_the_history() {
    let mut equal = stale_folder();
    equal.world.edit(WITH_DB);
    equal.run(Command::Apply, Orders::default()).unwrap();
    assert!(equal.world.observed.recorded.as_ref().unwrap().is_known_to(&equal.world.desired.lock));

    let mut ahead = stale_folder();
    ahead.world.edit(&WITH_DB.replace("count: 2", "count: 3"));
    ahead.run(Command::Apply, Orders::default()).unwrap_err();
    ahead.world.observed.recorded.as_mut().unwrap().is_in_history = true;
    ahead.run(Command::Apply, Orders::default()).unwrap();
}

#[test]
fn a_change_to_an_add_ons_files_alone_leaves_other_folders_behind() {
    let mut desk = Desk::new(WITHOUT_DB);
    let copy = desk.world.desired.clone();
    desk.world.observed.addon_files = Some(Digest::of(b"new"));
    desk.run(Command::Apply, Orders::default()).unwrap();
    desk.world.desired = copy;
    desk.world.observed.addon_files = Some(Digest::of(b"old"));
    assert!(desk.run(Command::Apply, Orders::default()).unwrap_err().why.cause.contains("the files of the add-ons"));
}

#[test]
fn a_run_that_is_killed_between_the_lock_and_the_nodes_leaves_its_folder_current() {
    let mut desk = Desk::new(WITHOUT_DB);
    for count in [3, 4] {
        let before = desk.world.observed.recorded.clone();
        desk.world.edit(&WITHOUT_DB.replace("count: 2", &format!("count: {count}")));
        desk.agreed_plan().unwrap();
        desk.record();
        desk.world.observed.recorded = before;
    }
    desk.run(Command::Apply, Orders::default()).unwrap();
}

#[test]
fn a_lost_cluster_is_given_up_only_by_its_id_or_by_starting_over() {
    let mut desk = wrong_account();
    let desired = &mut desk.world.desired;
    let observed = &mut desk.world.observed;
    let id = desired.secrets.as_ref().unwrap().cluster_id;
    safeguards::require_destroyable(desired, observed, Some(id), Permits::default()).unwrap();
    desired.orders.start_over = true;
    assert!(safeguards::starts_over(desired, observed));
    observed.owner = Some(id);
    assert!(!safeguards::starts_over(desired, observed));
    assert!(safeguards::require_found(desired, observed).unwrap_err().why.cure.contains("`kubestead destroy`"));

    // Nor does a folder that has lost its secrets too make new ones.
    desired.secrets = None;
    observed.owner = None;
    assert!(desk.world.plan().unwrap_err().why.cure.contains("--start-over"));
    desk.world.desired.lock.founded = None;
    assert!(desk.world.plan().unwrap().has(Action::FoundCluster));
}

#[test]
fn a_stale_folder_is_still_behind_after_a_restore_onto_blank_machines() {
    let mut desk = Desk::new(WITHOUT_DB);
    let stale = desk.world.desired.clone();
    desk.world.edit(WITH_DB);
    desk.run(Command::Apply, Orders::default()).unwrap();
    let colleague = desk.world.desired.lock.clone();
    desk.world.observed.recorded = None;
    desk.run(Command::Restore, Orders::default()).unwrap();
    assert!(desk.world.observed.recorded.as_ref().unwrap().is_known_to(&colleague));
    desk.world.desired = stale;
    assert!(desk.run(Command::Apply, Orders::default()).unwrap_err().why.cause.contains("behind"));
}

#[test]
fn destroy_does_not_take_a_silent_control_plane_for_an_unprotected_one() {
    let mut desk = Desk::new("pools: [{name: db}]");
    desk.world.observed.recorded = None;
    *desk.world.state("demo-cp-1") = MachineState::Stopped;
    assert_eq!(outline(&plan_last_start(&desk.world.desired, &desk.world.observed)), ["start-machine cp-1"]);
    desk.world.drop_out("demo-cp-1");
    assert!(desk.run(Command::Destroy, Orders::default()).unwrap_err().why.cure.contains("--unprotect"));
    desk.clone().run(Command::Destroy, Orders { unprotect: true, ..Orders::default() }).unwrap();
    // A killed `destroy` may be what has silenced it.
    desk.world.desired.lock.founded.as_mut().unwrap().is_being_destroyed = true;
    desk.run(Command::Destroy, Orders::default()).unwrap();
}

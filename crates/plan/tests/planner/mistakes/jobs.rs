//! A command does its own job, and no other edit.

use kubestead_plan::{Action, Orders};
use kubestead_plan::{Job, job};
use kubestead_plan::{Recorded, record};
use kubestead_spec::applied::Applied;
use serde_json::json;

use super::desk::{Command, Desk};
use super::{WITH_DB, edited};
use crate::world::{World, name};

const JOBS: [Command; 5] =
    [Command::Replace, Command::Rotate, Command::Rebuild, Command::RevokeAdmins, Command::Restore];
/// This edit removes an empty worker, adds a pool, and changes a flag.
const EDIT: &str = "controlPlane: {count: 3}, pools: [{name: web}, {name: db}, {name: new}], kubelet: {flags: {v: 4}}";

fn has_worker(desk: &Desk) -> bool {
    desk.world.observed.report(&name("demo-web-2")).is_some()
}

#[test]
fn an_edit_that_has_not_been_applied_is_left_to_apply() {
    let start = edited(EDIT);
    for command in JOBS {
        let mut desk = start.clone();
        desk.run(command, Orders::default()).unwrap();
        let has_flag = desk.world.observed.specs().any(|spec| json!(spec).to_string().contains("\"v\":"));
        assert!(has_worker(&desk) && desk.world.observed.machines.len() == 6 && !has_flag, "{command:?}");
        desk.run(Command::Apply, Orders::default()).unwrap();
        assert!(!has_worker(&desk), "{command:?}");
    }
}

#[test]
fn an_apply_that_was_killed_is_not_finished_by_another_command() {
    let mut start = edited(EDIT);
    start.record();
    for command in JOBS {
        let mut desk = start.clone();
        match desk.run(command, Orders::default()) {
            Err(refusal) => {
                assert!(command == Command::Rotate && refusal.why.cure.contains("apply` first"), "{refusal}")
            }
            Ok(()) => assert!(has_worker(&desk), "{command:?}"),
        }
    }
}

#[test]
fn a_node_is_replaced_in_an_unfinished_upgrade_and_no_other_changes() {
    let mut desk = Desk::new(&format!("version: 1.33.4, {WITH_DB}"));
    desk.world.edit(WITH_DB);
    desk.record();
    desk.run(Command::Replace, Orders::default()).unwrap();
    assert!(desk.done.iter().all(|step| step.action() != Action::ReconfigureNode));
    assert!(desk.world.observed.versions().all(|version| version.minor == 33));
}

#[test]
fn a_restore_takes_the_files_machines_once_some_are_lost_and_removes_no_live_worker() {
    let mut desk = edited("pools: [{name: web}]");
    ["demo-cp-2", "demo-cp-3"].into_iter().for_each(|node| desk.world.drop_out(node));
    desk.world.desired.orders.job = Some(Job::Restore);
    let desired = &desk.world.desired;
    let observed = &desk.world.observed;
    assert_eq!(job::file(desired, observed, &json!(desired.cluster)), Ok(None));
    desk.world.come_back();
    assert!(
        !desk
            .world
            .plan()
            .unwrap()
            .steps()
            .any(|step| step.target().to_string().contains("-web-") || step.target().to_string().contains("-db-"))
    );
}

#[test]
fn an_edit_that_has_failed_and_been_taken_back_is_not_tried_again() {
    let mut start = edited(EDIT);
    start.record();
    start.world.edit(WITH_DB);
    for command in JOBS {
        let mut desk = start.clone();
        desk.run(command, Orders::default()).unwrap();
        assert!(
            has_worker(&desk) && desk.done.iter().all(|step| step.target().to_string() != "demo-new-1"),
            "{command:?}"
        );
    }
}

#[test]
fn a_restore_takes_the_edit_that_it_needs() {
    let cloud = |rest: &str| format!("provider: {{hetzner: {{}}}}, {rest}");
    let mut desk = Desk::new(&cloud("controlPlane: {count: 3}"));
    desk.world.desired.orders.job = Some(Job::Restore);
    let followed = |desk: &mut Desk, rest: &str| {
        let World { desired, observed, .. } = desk.world.edit(&cloud(rest));
        job::file(desired, observed, &json!(desired.cluster)).unwrap()
    };
    let file = followed(&mut desk, "firewall: {ssh: [192.0.2.9/32]}").unwrap();
    assert!(file["spec"]["firewall"]["ssh"] == json!(["192.0.2.9/32"]) && file["spec"]["controlPlane"]["count"] == 3);
    desk.world.desired.orders.overwrite = true;
    assert_eq!(followed(&mut desk, "controlPlane: {count: 1}"), None);
    desk.world.desired.orders.overwrite = false;
    desk.world.drop_out("demo-cp-2");
    assert_eq!(followed(&mut desk, "controlPlane: {count: 3, machineType: large}"), None);
}

/// The job replaces the agents, after which the published file loses its private parts.
#[test]
fn a_job_gives_the_nodes_a_record_of_a_file_that_was_only_published() {
    let mut world = World::running("prepare: [secret]");
    let file = json!(world.desired.cluster);
    world.observed.recorded =
        Some(Recorded::new(Applied { serial: 0, file: file.clone(), former: None, revision: None }));
    world.desired.orders.job = Some(Job::Keys);
    let applied = record::next(&world.desired, &world.observed, json!(null), None);
    assert_eq!((applied.serial, applied.file), (1, file));
}

//! The matrix of mistakes: each of a user's ordinary mistakes meets each command that changes something, on a cluster
//! in which one node holds a canary volume. A refusal must come before any write, and name the way forward.

use std::pin::pin;

use kubestead_engine::Orders;
use kubestead_pki::KeyKind;
use kubestead_simcluster::{Command, Folder, SimCluster, with_one_seed};

const WITHOUT_DB: &str = "controlPlane: {count: 3}, pools: [{name: web}]";
const WITH_DB: &str = "controlPlane: {count: 3}, pools: [{name: web}, {name: db}]";
/// The node that holds the canary.
const HOLDER: &str = "demo-db-1";

const BEHIND: &[&str] = &["this folder is behind the cluster", "up to date", "--overwrite"];
const HOLDS_DATA: &[&str] = &["--delete Node/demo-db-1", "canary", "shop/data"];

async fn cluster_with_canary(seed: u64) -> (SimCluster, Folder) {
    let (cluster, folder) = SimCluster::running(seed, WITH_DB).await;
    cluster.add_canary(HOLDER);
    (cluster, folder)
}

/// Returns `replace`, `rotate`, `etcd rebuild`, `kubeconfig --revoke` and `reboot`.
fn maintenance() -> Vec<Command> {
    vec![
        Command::replace("demo-web-1"),
        Command::with(Orders { rotate: [KeyKind::Encryption].into(), leave_stopped: true, ..Orders::default() }),
        Command::with(Orders { rebuild: ["demo-cp-2".parse().unwrap()].into(), ..Orders::default() }),
        Command::with(Orders { revoke_admins: true, leave_stopped: true, ..Orders::default() }),
        Command::Reboot("demo-cp-1".parse().unwrap()),
    ]
}

fn every_command(cluster: &SimCluster) -> Vec<Command> {
    let others = [Command::apply(), Command::Restore(cluster.take_backup("demo-cp-1")), Command::Destroy];
    maintenance().into_iter().chain(others).collect()
}

fn deleting_the_holder() -> Orders {
    Orders { delete: [format!("Node/{HOLDER}")].into(), ..Orders::default() }
}

async fn assert_refused(cluster: &SimCluster, folder: &Folder, command: &Command, words: &[&str]) {
    let writes = cluster.writes();
    let files = folder.files();
    let said = folder.failure_of(command).await;
    assert!(words.iter().all(|word| said.contains(word)), "{command:?}: {said}");
    assert_eq!(cluster.writes(), writes, "{command:?} has written to the cluster");
    assert_eq!(folder.files(), files, "{command:?} has written to its folder");
}

/// Checks a mistake in the cluster file. `apply` refuses it, and each other command does its own job and no edit.
async fn assert_only_apply_sees_the_edit(seed: u64, edit: &str) {
    let (cluster, folder) = cluster_with_canary(seed).await;
    let machines = cluster.machines();
    folder.edit(edit);
    assert_refused(&cluster, &folder, &Command::apply(), HOLDS_DATA).await;

    for command in maintenance() {
        assert_ne!(folder.run(&command).await.unwrap(), [], "{command:?}");
        assert!(cluster.has_canary() && cluster.machines() == machines, "{command:?}");
    }
    cluster.expect_outage();
    assert_ne!(folder.run(&Command::Restore(cluster.take_backup("demo-cp-1"))).await.unwrap(), []);
    assert!(cluster.has_canary() && cluster.machines() == machines);

    // From a folder that is current, `destroy` is no mistake, whatever else its file says.
    folder.run(&Command::Destroy).await.unwrap();
    assert!(cluster.is_empty());
}

#[test]
fn a_stale_folder_is_refused_and_overwriting_still_needs_the_nodes_name() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, WITHOUT_DB).await;
        let stale = folder.copy_for(&cluster);
        folder.edit(WITH_DB);
        folder.apply().await;
        cluster.add_canary(HOLDER);
        for command in every_command(&cluster) {
            assert_refused(&cluster, &stale, &command, BEHIND).await;
        }
        let overwrite = Command::with(Orders { overwrite: true, ..Orders::default() });
        assert_refused(&cluster, &stale, &overwrite, HOLDS_DATA).await;
        assert!(cluster.has_canary());

        stale.run(&Command::with(Orders { overwrite: true, ..deleting_the_holder() })).await.unwrap();
        assert!(!cluster.has_canary());
    });
}

#[test]
fn in_the_wrong_account_only_a_restore_makes_machines() {
    with_one_seed(async |seed| {
        let (cluster, folder) = cluster_with_canary(seed).await;
        let other_account = SimCluster::new(seed);
        let astray = folder.copy_for(&other_account);
        for command in maintenance().into_iter().chain([Command::apply()]) {
            assert_refused(&other_account, &astray, &command, &["account", "kubestead restore", "--start-over"]).await;
        }
        assert_refused(&other_account, &astray, &Command::Destroy, &["account", "--cluster-id"]).await;

        let writes = cluster.writes();
        astray.run(&Command::Restore(cluster.take_backup("demo-cp-1"))).await.unwrap();
        // A restore does not read the add-ons' files, so the first `apply` has a revision to record.
        assert_eq!(astray.apply().await, []);
        other_account.assert_converged(&astray).await;
        assert!(other_account.key_of_secret("canary").is_some());
        assert!(cluster.has_canary() && cluster.writes() == writes);
    });
}

#[test]
fn a_renamed_pool_is_refused_by_apply_and_left_alone_by_the_other_commands() {
    with_one_seed(async |seed| assert_only_apply_sees_the_edit(seed, &WITH_DB.replace("name: db", "name: data")).await);
}

#[test]
fn a_half_edited_file_is_refused_by_apply_and_left_alone_by_the_other_commands() {
    with_one_seed(async |seed| assert_only_apply_sees_the_edit(seed, "controlPlane: {count: 3}").await);
}

#[test]
fn a_run_that_may_delete_the_canary_does_not_once_a_colleague_has_put_its_pool_back() {
    with_one_seed(async |seed| {
        let (cluster, folder) = cluster_with_canary(seed).await;
        let colleague = folder.copy_for(&cluster);
        folder.edit(WITHOUT_DB);
        let removal = Command::with(deleting_the_holder());
        let mut run = pin!(folder.run(&removal));
        assert!(cluster.run_until(run.as_mut(), |moment| moment.is_after("drain-node")).await.is_none());

        folder.suspend().await;
        colleague.run(&Command::with(Orders { overwrite: true, ..Orders::default() })).await.unwrap();
        folder.wake();
        let said = format!("{:#}", run.await.unwrap_err());
        assert!(BEHIND.iter().all(|word| said.contains(word)), "{said}");
        for command in every_command(&cluster) {
            assert_refused(&cluster, &folder, &command, BEHIND).await;
        }
        assert!(cluster.has_canary());
        cluster.assert_converged(&colleague).await;
    });
}

#[test]
fn a_volume_that_arrives_during_a_run_stops_it_before_the_node_goes() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, "pools: [{name: web}, {name: db}]").await;
        folder.edit("pools: [{name: web}]");
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        assert!(cluster.run_until(run.as_mut(), |moment| moment.is_after("drain-node")).await.is_none());

        cluster.add_canary(HOLDER);
        let said = format!("{:#}", run.await.unwrap_err());
        assert!(HOLDS_DATA.iter().all(|word| said.contains(word)), "{said}");
        assert!(cluster.has_canary());
    });
}

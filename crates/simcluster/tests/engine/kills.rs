//! Runs that are killed after a step or inside one. Afterwards one more run converges, and the next has no steps. The
//! model checks the quorum, the disruption limit and the workload's budget throughout.
//!
//! With an odd seed, one run after another is killed, each at the first moment at which none has been before, so every
//! step is covered on one cluster. With an even seed, the runs are killed at random moments.

use std::collections::BTreeSet;
use std::time::Duration;

use kubestead_engine::Orders;
use kubestead_pki::KeyKind;
use kubestead_simcluster::{Command, Folder, Moment, NEW_VERSION, OLD_VERSION, SimCluster, with_one_seed};
use tokio::time::sleep;

use crate::{FIVE_NODES, with_drain};

const TWO_NODES: &str = "pools: [{name: web}]";
const MAX_KILLS: usize = 300;

/// Chooses the moments at which runs are killed.
struct Killer {
    random: fastrand::Rng,
    is_exhaustive: bool,
    /// The moments that have passed in any run so far.
    seen: BTreeSet<Moment>,
}

impl Killer {
    fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), is_exhaustive: !seed.is_multiple_of(2), seen: BTreeSet::new() }
    }

    fn kills_at(&mut self, moment: &Moment) -> bool {
        let is_new = !matches!(moment, Moment::Warning(_)) && !self.seen.contains(moment);
        is_new && (self.is_exhaustive || self.random.u8(..10) == 0)
    }

    /// Returns how long the user waits before the next run. Mostly the nodes are still busy with the killed one's work.
    fn pause(&mut self) -> Duration {
        Duration::from_millis(if self.random.u8(..4) == 0 { self.random.u64(..5000) } else { 0 })
    }
}

/// Repeats a command, and kills it each time, until a run ends by itself. That run must succeed.
async fn kill_until_done(seed: u64, cluster: &SimCluster, folder: &Folder, command: impl Fn(&[Moment]) -> Command) {
    let mut killer = Killer::new(seed);
    let start = cluster.moments().len();
    for kills in 0..MAX_KILLS {
        let so_far = cluster.moments().split_off(start);
        let command = command(&so_far);
        killer.seen.extend(so_far);
        if let Some(outcome) = cluster.run_until(folder.run(&command), |moment| killer.kills_at(moment)).await {
            outcome.unwrap();
            assert!(kills > 2 || !killer.is_exhaustive, "only {kills} runs were killed");
            return;
        }
        sleep(killer.pause()).await;
    }
    panic!("after {MAX_KILLS} kills, runs still do things that none has done before");
}

async fn kill_apply(seed: u64, cluster: &SimCluster, folder: &Folder) {
    kill_until_done(seed, cluster, folder, |_| Command::apply()).await;
    cluster.assert_converged(folder).await;
}

/// Kills `replace`. Once the node's old machine is gone, `apply` finishes the work, since another `replace` would begin
/// it again.
async fn kill_replace(seed: u64, node: &str) {
    let (cluster, folder) = SimCluster::running(seed, FIVE_NODES).await;
    let (_, before) = cluster.generation(node);
    let deletion = Moment::Write(format!("provider: delete {node}"));
    let command =
        |so_far: &[Moment]| if so_far.contains(&deletion) { Command::apply() } else { Command::replace(node) };
    kill_until_done(seed, &cluster, &folder, command).await;
    cluster.assert_converged(&folder).await;
    assert_ne!(cluster.generation(node).1.address, before.address);
    assert_eq!(cluster.machines().len(), 5);
}

#[test]
fn creating_founds_one_cluster_and_configures_each_node_once() {
    with_one_seed(async |seed| {
        let cluster = SimCluster::new(seed);
        kill_apply(seed, &cluster, &Folder::new(&cluster, FIVE_NODES)).await;
        assert_eq!(cluster.etcd_clusters(), 1);
        let generations: Vec<u64> = cluster.machines().iter().map(|node| cluster.generation(node).0).collect();
        assert_eq!(generations, [1; 5]);
    });
}

#[test]
fn a_setting_that_needs_a_drain_reaches_each_node_once_and_under_no_pod() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, FIVE_NODES).await;
        folder.edit(&with_drain(FIVE_NODES));
        kill_apply(seed, &cluster, &folder).await;
        let generations: Vec<u64> = cluster.machines().iter().map(|node| cluster.generation(node).0).collect();
        assert_eq!(generations, [2; 5]);
        assert_eq!(cluster.restarted_under_pods(), []);
    });
}

#[test]
fn scaling_up() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, TWO_NODES).await;
        folder.edit(FIVE_NODES);
        kill_apply(seed, &cluster, &folder).await;
        assert_eq!((cluster.machines().len(), cluster.etcd_clusters()), (5, 1));
    });
}

#[test]
fn scaling_down() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, FIVE_NODES).await;
        folder.edit(TWO_NODES);
        cluster.expect_removal(&["demo-cp-2", "demo-cp-3", "demo-web-2"]);
        kill_apply(seed, &cluster, &folder).await;
        assert_eq!(cluster.machines(), ["demo-cp-1", "demo-web-1"]);
    });
}

#[test]
fn replacing_a_control_plane_node() {
    with_one_seed(async |seed| kill_replace(seed, "demo-cp-1").await);
}

#[test]
fn replacing_a_worker() {
    with_one_seed(async |seed| kill_replace(seed, "demo-web-1").await);
}

#[test]
fn upgrading_by_a_minor() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, &format!("version: {OLD_VERSION}, {FIVE_NODES}")).await;
        folder.edit(FIVE_NODES);
        kill_apply(seed, &cluster, &folder).await;
        for node in cluster.machines() {
            assert_eq!(cluster.generation(&node).1.kubernetes.to_string(), NEW_VERSION);
        }
        assert_eq!(cluster.restarted_under_pods(), []);
    });
}

#[test]
fn destroying_leaves_nothing_and_the_folder_can_found_anew() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, FIVE_NODES).await;
        cluster.expect_outage();
        kill_until_done(seed, &cluster, &folder, |_| Command::Destroy).await;
        assert!(cluster.is_empty());
        assert_eq!(folder.run(&Command::Destroy).await.unwrap(), []);
        assert!(!folder.plan().await.unwrap().is_empty());
    });
}

#[test]
fn rotating_every_key_keeps_the_secrets_readable() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, "controlPlane: {count: 3}, pools: [{name: web}]").await;
        let old_key = cluster.key_of_secret("canary").unwrap();
        let orders = Orders { rotate: KeyKind::ALL.into(), retire_now: true, ..Orders::default() };
        // Once the new keys are in the secrets file, `apply` goes on with the rotation.
        let has_begun = |so_far: &[Moment]| so_far.iter().any(|moment| moment.is_after("update-secrets"));
        let command =
            |so_far: &[Moment]| if has_begun(so_far) { Command::apply() } else { Command::with(orders.clone()) };
        kill_until_done(seed, &cluster, &folder, command).await;
        cluster.assert_converged(&folder).await;
        assert_ne!(cluster.key_of_secret("canary").unwrap(), old_key);
    });
}

#[test]
fn restoring_brings_back_what_the_backup_has_and_nothing_later() {
    with_one_seed(async |seed| {
        let (cluster, folder) = SimCluster::running(seed, FIVE_NODES).await;
        let backup = cluster.take_backup("demo-cp-1");
        cluster.add_secret("later");
        cluster.expect_outage();
        kill_until_done(seed, &cluster, &folder, |_| Command::Restore(backup.clone())).await;
        cluster.assert_converged(&folder).await;
        assert!(cluster.key_of_secret("canary").is_some() && cluster.key_of_secret("later").is_none());
    });
}

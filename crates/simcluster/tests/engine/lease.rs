//! Faults around the lease. Each strikes while a run drains and changes one node after another.

use std::pin::{Pin, pin};
use std::time::Duration;

use anyhow::Result;
use kubestead_engine::Orders;
use kubestead_plan::Step;
use kubestead_protocol::LEASE_EXPIRY;
use kubestead_simcluster::{Command, Folder, Moment, SimCluster, for_each_seed, with_one_seed};
use tokio::time::sleep;

use crate::with_drain;

/// Three agents that vote, and two workers. Only the workers take pods.
const SPEC: &str = crate::FIVE_NODES;
const CONTROL_PLANE: [&str; 3] = ["demo-cp-1", "demo-cp-2", "demo-cp-3"];

/// Returns a cluster, and its folder with an edit that has not been applied.
async fn edited(seed: u64) -> (SimCluster, Folder) {
    let (cluster, folder) = SimCluster::running(seed, SPEC).await;
    folder.edit(&with_drain(SPEC));
    (cluster, folder)
}

/// Polls a run until it has finished a step whose action and target begin with these words.
async fn run_past(cluster: &SimCluster, run: Pin<&mut impl Future<Output = Result<Vec<Step>>>>, step: &str) {
    let outcome = cluster.run_until(run, |moment| moment.is_after(step)).await;
    assert!(outcome.is_none(), "the run has ended before {step}: {outcome:?}");
}

/// Polls a run until a few of its writes have been carried out. The seed says how many.
async fn run_for_some_writes(cluster: &SimCluster, run: Pin<&mut impl Future<Output = Result<Vec<Step>>>>, seed: u64) {
    let mut writes_left = fastrand::Rng::with_seed(seed).u32(4..20);
    let is_last = |moment: &Moment| {
        writes_left -= u32::from(moment.is_write());
        writes_left == 0
    };
    let outcome = cluster.run_until(run, is_last).await;
    assert!(outcome.is_none(), "the run has ended early: {outcome:?}");
}

fn has_planned_again(cluster: &SimCluster) -> bool {
    let says_so = |moment: &Moment| matches!(moment, Moment::Warning(text) if text.contains("may have lost the lease"));
    cluster.moments().iter().any(says_so)
}

fn assert_each_node_changed_once(cluster: &SimCluster) {
    let generations: Vec<u64> = cluster.machines().iter().map(|node| cluster.generation(node).0).collect();
    assert_eq!(generations, [2; 5]);
}

#[test]
fn a_rival_is_refused_and_the_first_run_goes_on() {
    with_one_seed(async |seed| {
        let (cluster, folder) = edited(seed).await;
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        run_for_some_writes(&cluster, run.as_mut(), seed).await;

        let colleague = folder.copy_for(&cluster);
        for command in [Command::apply(), Command::replace("demo-web-2"), Command::Destroy] {
            let said = colleague.failure_of(&command).await;
            assert!(said.contains("is being changed by `kubestead apply`"), "{command:?}: {said}");
        }
        run.await.unwrap();
        assert!(!has_planned_again(&cluster));
        assert_each_node_changed_once(&cluster);
    });
}

#[test]
fn of_two_runs_that_begin_together_one_does_the_work() {
    with_one_seed(async |seed| {
        let (cluster, folder) = edited(seed).await;
        let colleague = folder.copy_for(&cluster);
        let apply = Command::apply();
        let (refusal, winner) = match tokio::join!(folder.run(&apply), colleague.run(&apply)) {
            (Ok(_), Err(refusal)) => (refusal, &folder),
            (Err(refusal), Ok(_)) => (refusal, &colleague),
            outcomes => panic!("{outcomes:?}"),
        };
        assert!(refusal.to_string().contains("is being changed by"), "{refusal:#}");
        assert_each_node_changed_once(&cluster);
        cluster.assert_converged(winner).await;
    });
}

#[test]
fn one_hung_agent_of_three_does_not_cost_the_lease() {
    with_one_seed(async |seed| {
        let (cluster, folder) = edited(seed).await;
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        run_past(&cluster, run.as_mut(), "reconfigure-node demo-cp-3").await;

        // The budget holds the next drain up, so the run must renew its other two votes several times.
        cluster.hang_agent("demo-cp-1");
        cluster.set_min_available(3);
        let recover = async {
            sleep(LEASE_EXPIRY * 2).await;
            cluster.unhang_agent("demo-cp-1");
            cluster.set_min_available(2);
        };
        tokio::join!(run, recover).0.unwrap();
        assert!(!has_planned_again(&cluster));
        assert_each_node_changed_once(&cluster);
    });
}

#[test]
fn two_hung_agents_of_three_stop_the_run_until_they_are_back() {
    with_one_seed(async |seed| {
        let (cluster, folder) = edited(seed).await;
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        run_past(&cluster, run.as_mut(), "drain-node demo-web-1").await;

        for node in &CONTROL_PLANE[1..] {
            cluster.hang_agent(node);
        }
        let said = format!("{:#}", run.await.unwrap_err());
        assert!(said.contains("demo-cp-2: the agent does not answer") && has_planned_again(&cluster), "{said}");
        assert_eq!(cluster.generation("demo-web-2").0, 1);

        for node in CONTROL_PLANE {
            cluster.unhang_agent(node);
        }
        folder.apply().await;
        cluster.assert_converged(&folder).await;
    });
}

#[test]
fn agents_that_restart_give_their_votes_back_to_the_same_run() {
    with_one_seed(async |seed| {
        let (cluster, folder) = edited(seed).await;
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        run_for_some_writes(&cluster, run.as_mut(), seed).await;

        for node in CONTROL_PLANE {
            cluster.kill_agent(node);
        }
        let restart = async {
            sleep(Duration::from_secs(1)).await;
            for node in CONTROL_PLANE {
                cluster.start_agent(node);
            }
        };
        tokio::join!(run, restart).0.unwrap();
        assert!(!has_planned_again(&cluster));
        assert_each_node_changed_once(&cluster);
    });
}

#[test]
fn a_run_that_was_suspended_plans_again_and_finishes() {
    with_one_seed(async |seed| {
        let (cluster, folder) = edited(seed).await;
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        run_for_some_writes(&cluster, run.as_mut(), seed).await;

        folder.suspend().await;
        folder.wake();
        run.await.unwrap();
        assert!(has_planned_again(&cluster));
        assert_each_node_changed_once(&cluster);
        cluster.assert_converged(&folder).await;
    });
}

#[test]
fn a_run_that_wakes_after_a_colleagues_changes_nothing_more() {
    for_each_seed(2, async |seed| {
        let (cluster, folder) = edited(seed).await;
        let colleague = folder.copy_for(&cluster);
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        run_for_some_writes(&cluster, run.as_mut(), seed).await;

        folder.suspend().await;
        colleague.edit(SPEC);
        colleague.run(&Command::with(Orders { overwrite: true, ..Orders::default() })).await.unwrap();
        let writes = cluster.writes();
        folder.wake();
        let said = format!("{:#}", run.await.unwrap_err());
        assert!(said.contains("this folder is behind the cluster"), "{said}");
        assert_eq!(cluster.writes(), writes);
        cluster.assert_converged(&colleague).await;
    });
}

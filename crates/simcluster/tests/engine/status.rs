//! What `status` says from a colleague's terminal, while a run goes on and after it has been killed.

use std::pin::pin;
use std::time::Duration;

use kubestead_commands::status::Status;
use kubestead_simcluster::{Command, Folder, NEW_VERSION, OLD_VERSION, SimCluster, with_one_seed};
use tokio::time::sleep;

use crate::FIVE_NODES;

async fn about_to_upgrade(seed: u64) -> (SimCluster, Folder) {
    let (cluster, folder) = SimCluster::running(seed, &format!("version: {OLD_VERSION}, {FIVE_NODES}")).await;
    folder.edit(FIVE_NODES);
    (cluster, folder)
}

#[test]
fn an_upgrade_shows_its_steps_and_raises_no_alarm() {
    with_one_seed(async |seed| {
        let (cluster, folder) = about_to_upgrade(seed).await;
        let colleague = folder.copy_for(&cluster);
        let apply = Command::apply();
        let mut seen: Vec<Status> = Vec::new();
        let watch = async {
            loop {
                seen.push(colleague.status().await);
                sleep(Duration::from_secs(2)).await;
            }
        };
        let steps = tokio::select! {
            biased;
            steps = folder.run(&apply) => steps.unwrap(),
            _ = watch => unreachable!(),
        };
        for status in &seen {
            assert!(status.healthy && status.problems.is_empty(), "{status:#?}");
        }
        let runs: Vec<_> = seen.iter().filter_map(|status| status.run.as_ref()).collect();
        assert!(runs.iter().all(|run| run.command == "apply") && runs.is_sorted_by_key(|run| run.steps_done));
        assert!(runs.iter().all(|run| run.steps_done <= run.steps_total));
        assert!((steps.len() / 2..=steps.len()).contains(&runs.last().unwrap().steps_done), "{runs:#?}");
        assert!(runs.iter().flat_map(|run| &run.steps).any(|step| step.action == "drain-node"));

        sleep(Duration::from_secs(1)).await;
        let status = folder.status().await;
        assert!(status.healthy && status.run.is_none(), "{status:#?}");
        assert_eq!(status.etcd.map(|etcd| (etcd.healthy_members, etcd.quorum_margin)), Some((3, 1)));
    });
}

#[test]
fn an_upgrade_that_is_killed_halfway_is_a_problem_until_it_is_finished() {
    with_one_seed(async |seed| {
        let (cluster, folder) = about_to_upgrade(seed).await;
        assert_eq!(folder.status().await.problems, [], "an edit alone begins no upgrade");
        let killed = cluster.run_until(folder.run(&Command::apply()), |moment| moment.is_after("drain-node")).await;
        assert!(killed.is_none());
        sleep(Duration::from_secs(10)).await;

        let status = folder.status().await;
        assert!(!status.healthy && status.run.is_none(), "{status:#?}");
        let expected = format!("the upgrade to {NEW_VERSION} is half done");
        assert!(status.problems[0].cause.starts_with(&expected), "{status:#?}");
        assert_eq!(status.nodes[0].api_version.unwrap().to_string(), NEW_VERSION);
        assert_eq!(status.nodes[4].version.unwrap().to_string(), OLD_VERSION);
        let cordoned = status.nodes.iter().filter(|node| node.cordoned).map(|node| node.name.to_string());
        assert_eq!(cordoned.collect::<Vec<_>>(), cluster.cordoned_nodes());

        folder.apply().await;
        assert_eq!(folder.status().await.problems, []);
    });
}

#[test]
fn a_run_does_not_hide_a_node_that_it_is_not_working_on() {
    with_one_seed(async |seed| {
        let (cluster, folder) = about_to_upgrade(seed).await;
        let apply = Command::apply();
        let mut run = pin!(folder.run(&apply));
        assert!(cluster.run_until(run.as_mut(), |moment| moment.is_after("reconfigure-node")).await.is_none());
        cluster.kill_agent("demo-web-2");

        let status = folder.copy_for(&cluster).status().await;
        assert!(!status.healthy && status.run.is_some(), "{status:#?}");
        assert_eq!(status.problems[0].node, Some("demo-web-2".parse().unwrap()));
    });
}

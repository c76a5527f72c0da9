//! Creating a cluster, undisturbed.

use kubestead_simcluster::{Folder, SimCluster, with_one_seed};

use crate::FIVE_NODES;

async fn create(seed: u64, spec: &str, nodes: &[&str]) {
    let cluster = SimCluster::new(seed);
    let folder = Folder::new(&cluster, spec);
    assert!(!folder.plan().await.unwrap().is_empty());
    assert!(cluster.is_empty() && folder.files().len() == 1, "`plan` has changed something");

    folder.apply().await;
    assert_eq!(cluster.machines(), nodes);
    assert_eq!(Vec::from_iter(folder.files().keys()), ["cluster.lock", "cluster.yaml", "secrets.sops.yaml"]);
    cluster.assert_converged(&folder).await;
}

#[test]
fn one_node_comes_up_and_a_second_apply_writes_nothing() {
    with_one_seed(async |seed| create(seed, "controlPlane: {count: 1}", &["demo-cp-1"]).await);
}

#[test]
fn five_nodes_come_up_and_a_second_apply_writes_nothing() {
    let nodes = ["demo-cp-1", "demo-cp-2", "demo-cp-3", "demo-web-1", "demo-web-2"];
    with_one_seed(async |seed| create(seed, FIVE_NODES, &nodes).await);
}

//! A running cluster as tests begin with it, and as they must leave it.

use std::time::Duration;

use kubestead_spec::Locked;
use kubestead_spec::node::Component;
use tokio::time::sleep;

use crate::api::{Key, NODES, workload};
use crate::model::Model;
use crate::{Folder, SimCluster};

/// The workload has all its pods this long after they have found nodes.
const SETTLING: Duration = Duration::from_secs(4);

impl SimCluster {
    /// Creates a cluster with a workload and a Secret, and returns it with its user's folder. See [`Folder::edit`] for
    /// `spec`.
    pub async fn running(seed: u64, spec: &str) -> (Self, Folder) {
        let cluster = Self::new(seed);
        let folder = Folder::new(&cluster, spec);
        folder.apply().await;
        cluster.add_secret("canary");
        cluster.set_min_available(workload::MIN_AVAILABLE);
        sleep(SETTLING).await;
        (cluster, folder)
    }

    /// Asserts that `apply` from this folder has no steps and writes nothing, and that the cluster is whole.
    pub async fn assert_converged(&self, folder: &Folder) {
        self.model.locked().invariants.is_outage_expected = false;
        let writes = self.writes();
        let files = folder.files();
        assert_eq!(folder.apply().await, []);
        assert_eq!(self.writes(), writes, "a run with no steps has written to the cluster");
        assert_eq!(folder.files(), files, "a run with no steps has written to its folder");

        sleep(SETTLING).await;
        assert_eq!(self.cordoned_nodes(), [""; 0]);
        assert_whole(&self.model.locked());
    }
}

/// Asserts that the machines, the Nodes and etcd's members agree, and that everything works.
fn assert_whole(model: &Model) {
    assert!(model.invariants.violations.is_empty(), "{:#?}", model.invariants.violations);
    let etcd = model.live_etcd().expect("etcd has a quorum");
    let mut machines = Vec::new();
    let mut control_plane = Vec::new();
    for (name, machine) in &model.machines {
        let units = &machine.units;
        assert!(machine.has_served && units.components().into_iter().all(|unit| units.works(unit)), "{name} is down");
        machines.push(name.to_string());
        if units.works(Component::Etcd) {
            control_plane.push(name.to_string());
        }
    }
    let nodes: Vec<String> = etcd.store.list(NODES).map(|node| Key::of(NODES, node).name).collect();
    assert_eq!(nodes, machines);
    let mut members: Vec<String> = etcd.members.iter().map(|member| member.name.clone()).collect();
    members.sort();
    assert_eq!(members, control_plane);
    if workload::exists(&etcd.store) {
        assert_eq!(workload::available_pods(&etcd.store).count(), workload::REPLICAS);
    }
}

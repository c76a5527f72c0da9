//! A sample of the matrix of mistakes, on real hosts. The planner's tests run all of it on the model.

pub mod data;
pub mod folders;

use std::path::PathBuf;

use kubestead_testkit::{Cluster, Servers, Suite, Witness, prefetch, run, scenario_test, scenarios, workload};
use serde_json::{Value, json};

/// A cluster on which the scenarios make mistakes. The cluster is dropped first, while its hosts still exist.
pub struct Scene {
    /// The clients that keep the cluster under load, in a test that has started them.
    pub witness: Option<Witness>,
    pub cluster: Cluster,
    servers: Servers,
    /// The hosts are the control plane, one for the pool `w`, one for the pool `db`, and a spare one.
    control_plane_nodes: usize,
}

impl Scene {
    /// Makes a cluster whose node `db-1` holds the canary, in a volume that the add-on `shop` claims.
    pub fn new(program: impl Into<PathBuf>, control_plane_nodes: usize) -> Self {
        let servers = Servers::up(control_plane_nodes + 3, &[]);
        let mut scene = Self {
            witness: None,
            cluster: servers.cluster(program, control_plane_nodes, 0),
            servers,
            control_plane_nodes,
        };
        let size = json!({"storage": "1Mi"});
        let node = scene.cluster.node("db-1");
        let claim = json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "{{ .Release.Name }}-data"},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}},
        });
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "{{ .Release.Name }}-key"}});
        scene.cluster.write("chart/Chart.yaml", "apiVersion: v2\nname: shop\nversion: 1.0.0\n");
        scene.cluster.write("chart/templates/claim.yaml", claim.to_string());
        scene.cluster.write("chart/templates/secret.yaml", secret.to_string());
        scene.cluster.edit(scene.pools(&["w", "db"]));
        scene.cluster.edit(addon("shop"));
        scene.cluster.apply();
        scene.cluster.load_image();

        let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
        let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "canary"}, "spec": {
            "capacity": size, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/srv/canary"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        }});
        let mut pod = workload::pod("keeper", None, "echo alive >/data/file; exec busybox sleep 1d");
        pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "shop-data"}}]);
        pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
        scene.cluster.create(&[volume, pod]);
        scene.cluster.kubectl("wait --for=condition=Ready pod/keeper --timeout=240s").ok();
        scene.cluster.await_on("db-1", "test -s /srv/canary/file");
        scene
    }

    /// Returns an edit that gives the workers' hosts, in their order, to pools of these names.
    fn pools(&self, names: &[&str]) -> Value {
        let pool = |(host, name): (usize, &&str)| json!({"name": name, "hosts": self.servers.entries([host])});
        json!({"pools": (self.control_plane_nodes..).zip(names).map(pool).collect::<Vec<_>>()})
    }

    /// Copies the user's folder into one below it, and returns the copy's cluster file.
    fn copy(&self, folder: &str) -> String {
        let script = "rm -rf $0; mkdir $0; cp -r cluster.* secrets.sops.yaml ssh_config chart $0";
        run(self.cluster.as_user("sh".as_ref()).args(["-ec", script, folder]), &[]).ok();
        format!("{folder}/cluster.yaml")
    }

    /// Copies the user's folder as `copy` does, and applies `patch` to the copy alone.
    fn edited_copy(&mut self, folder: &str, patch: Value) -> String {
        let text = self.cluster.with_edit(patch, |cluster| std::fs::read(cluster.path("cluster.yaml")).unwrap());
        let file = self.copy(folder);
        self.cluster.write(&file, text);
        file
    }

    /// Runs a command with `--yes`. The words are split at spaces.
    fn yes(&self, words: &str) -> kubestead_testkit::Output {
        self.cluster.run(&words.split(' ').chain(["--yes"]).collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn assert_canary(&self) {
        assert_eq!(self.cluster.in_pod("keeper", "busybox cat /data/file").ok(), "alive");
        self.cluster.kubectl("get pvc/shop-data secret/shop-key").ok();
        let cordoned = self.cluster.kubectl("get nodes -o name --field-selector=spec.unschedulable=true").ok();
        assert_eq!((self.cluster.nodes().len(), cordoned.as_str()), (self.control_plane_nodes + 2, ""));
    }
}

fn addon(name: &str) -> Value {
    json!({"addons": [{"name": name, "helm": {"chart": "chart"}, "wait": false}]})
}

/// Appends the mistakes that leave the cluster as it was.
pub fn with_every_mistake(suite: Suite<Scene>) -> Suite<Scene> {
    scenarios! { suite =>
        data::a_node_with_data_stays_through_each_edit,
        data::a_renamed_add_on_keeps_its_data,
        data::protection_is_not_lifted_by_the_edit_that_needs_it_lifted,
        folders::a_stale_folder_undoes_nothing,
        folders::a_job_that_never_commits_the_lock_goes_by_git,
        #[needs(a_stale_folder_undoes_nothing)]
        folders::a_copied_folder_wipes_nothing,
        folders::another_provider_founds_nothing,
        folders::a_command_leaves_an_edit_to_apply,
        #[long] folders::a_suspended_run_does_nothing_more,
    }
}

scenario_test! { #[ignore = "needs containers"] ordinary_mistakes_lose_no_data = suite }

fn suite() -> Suite<Scene> {
    let suite = Suite::in_turn(|| Scene::new(crate::program(), 1)).prefetching(|| prefetch::servers(&[]));
    scenarios! { with_every_mistake(suite) =>
        data::a_node_goes_by_name,
        #[needs(a_node_goes_by_name)]
        folders::destroy_clears_the_record,
    }
}

//! A cluster file, and what the engine would do with it.

use std::error::Error;
use std::fmt::Display;
use std::sync::LazyLock;

use futures::future::try_join_all;
use kubestead_cloud::aws::Aws;
use kubestead_cloud::{Cloud, Order};
use kubestead_spec::cloud_state::{self, CloudState, Server, label};
use kubestead_spec::cluster::{self, Cluster};
use kubestead_spec::{ClusterId, Name, Secret};
use kubestead_testkit::aws::{Moto, REGION};
use kubestead_testkit::{WAIT_TIMEOUT, unique};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

pub type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

pub fn wait<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(async { tokio::time::timeout(WAIT_TIMEOUT, work).await }).unwrap()
}

#[track_caller]
pub fn assert_fails<T>(work: impl Future<Output = Result<T, impl Display>>, parts: &[&str]) -> String {
    let error = format!("{:#}", wait(work).err().expect("it succeeded"));
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    error
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

/// Returns the actions that have changed something since the log was last read.
pub fn changes(moto: &Moto) -> Vec<String> {
    moto.calls().into_iter().filter(|call| call.is_change()).map(|call| call.action).collect()
}

#[derive(Clone)]
pub struct File<'a> {
    pub moto: &'a Moto,
    pub id: ClusterId,
    pub spec: Value,
}

impl<'a> File<'a> {
    /// Makes a cluster file from `spec`. Every cluster in these tests is named `c`.
    pub fn new(moto: &'a Moto, spec: Value) -> Self {
        let base = json!({"version": "1.34.3", "provider": {"aws": {"region": REGION}}});
        Self { moto, id: ClusterId(kubestead_pki::random()), spec: base }.with(spec)
    }

    pub fn with(&self, patch: Value) -> Self {
        fn merge(target: &mut Value, patch: Value) {
            match (target, patch) {
                (Value::Object(target), Value::Object(patch)) => {
                    patch.into_iter().for_each(|(key, value)| merge(target.entry(key).or_insert(Value::Null), value));
                    target.retain(|_, value| !value.is_null());
                }
                (target, patch) => *target = patch,
            }
        }
        let mut file = self.clone();
        merge(&mut file.spec, patch);
        file
    }

    pub fn cluster(&self) -> Cluster {
        let file =
            json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": "c"}, "spec": self.spec});
        cluster::load("cluster.yaml", file.to_string().as_bytes()).unwrap().cluster
    }

    /// Returns a new AWS client, as a new run of the program would have.
    pub fn cloud(&self) -> Aws {
        Aws::new(&self.cluster(), &self.moto.environment()).unwrap()
    }

    pub fn cloud_state(&self) -> CloudState {
        wait(self.cloud().observe(Some(self.id))).unwrap()
    }

    /// Returns an order for a node's machine. No two orders are alike.
    pub fn order(&self, node: &str) -> Order {
        let key = unique("canary-host-key");
        let mut labels = cloud_state::stamp(self.id, &name("c"));
        let own = [(label::NODE, node), (label::GROUP, node.split('-').nth(1).unwrap()), (label::IMAGE, "debian-13")];
        labels.extend(
            own.into_iter().chain([(label::UNOPENED, &*unique("n"))]).map(|(key, value)| (key.into(), value.into())),
        );
        Order {
            node: name(node),
            kind: "t3.medium".into(),
            image: "debian-13".into(),
            labels,
            user_data: Secret::new(key),
        }
    }

    pub async fn apply(&self) -> Outcome {
        let cloud = self.cloud();
        let cluster = self.cluster();
        let id = self.id;
        cloud.prepare(id).await?;
        cloud.keep_balancer(id).await?;
        let nodes = cluster.nodes();
        let machines = nodes.iter().map(async |node| {
            let server = cloud.create(id, &self.order(node.name.as_str())).await?;
            if let Some(volume) = node.volume() {
                cloud.keep_volume(id, &node.name, &server, volume.size).await?;
            }
            Outcome::Ok(())
        });
        try_join_all(machines).await.map(drop)
    }

    pub async fn destroy(&self) -> Outcome {
        let cloud = self.cloud();
        let id = self.id;
        let cloud_state = Some(cloud.observe(Some(id)).await?)
            .filter(|cloud_state| cloud_state.owner == Some(id))
            .unwrap_or_default();
        try_join_all(cloud_state.servers.values().map(|server| cloud.delete(id, server))).await?;
        try_join_all(cloud_state.volumes.values().map(|volume| cloud.delete_volume(id, volume))).await?;
        Ok(cloud.release(id).await?)
    }

    #[track_caller]
    pub fn converged(&self) -> CloudState {
        let cloud_state = self.cloud_state();
        assert_eq!((&cloud_state.shared_edits, &cloud_state.balancer_edits), (&vec![], &vec![]));
        assert_eq!(
            (cloud_state.owner, &cloud_state.obstacles, &cloud_state.undeletable),
            (Some(self.id), &vec![], &vec![])
        );
        cloud_state
    }

    #[track_caller]
    pub fn assert_obstacle(&self, path: &str, cause: &str) {
        let obstacles = self.cloud_state().obstacles;
        assert!(obstacles.iter().any(|(own, invalid)| own == path && invalid.cause.contains(cause)), "{obstacles:?}");
    }
}

/// Returns the last letter of the name of a server's availability zone.
pub fn zone(server: &Server) -> char {
    server.provider_id.split('/').nth(3).unwrap().chars().last().unwrap()
}

//! EC2, network load balancers and Route 53.

mod balancer;
mod balancing;
mod catalogue;
mod client;
mod converge;
mod credentials;
mod fault;
mod firewall;
mod instances;
mod inventory;
mod network;
mod observe;
mod placement;
mod query;
mod records;
mod release;
mod route53;
mod steps;
mod token;
mod volumes;
mod wait;
mod xml;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use kubestead_spec::Locked;
use kubestead_spec::cloud_state::{Balancer, CloudState, Labels, Server, Volume};
use kubestead_spec::cluster::{self, Cluster, Provider};
use kubestead_spec::{BadInput, ClusterId, Name};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use self::client::Client;
pub(crate) use self::fault::Refusal;
use self::inventory::Inventory;
use self::network::Obstacle;
use self::query::Query;
pub use self::route53::Route53;
use self::steps::Step;
pub use self::xml::Element;
use crate::{Cloud, Environment, Order};

pub struct Aws {
    cluster: Cluster,
    spec: cluster::Aws,
    environment: Environment,
    client: Client,
    /// The inventory from the last observation, or from after the last change to the machines' shared resources.
    known: Mutex<Option<Arc<Inventory>>>,
    /// The last listing of instances, and when it began.
    listing: tokio::sync::Mutex<Option<(Instant, Arc<Vec<Element>>)>>,
    lookups: Mutex<BTreeMap<Query, Arc<OnceCell<Vec<Element>>>>>,
    /// The zones that this `Aws` has chosen for the instances that it launched.
    chosen: Mutex<BTreeMap<Name, String>>,
    elsewhere: OnceCell<Option<String>>,
}

fn refuse(obstacles: Vec<Obstacle>) -> Result<()> {
    obstacles.into_iter().next().map_or(Ok(()), |(_, invalid)| Err(BadInput(invalid).into()))
}

impl Aws {
    pub fn new(cluster: &Cluster, environment: &Environment) -> Result<Self> {
        let Provider::Aws(spec) = &cluster.spec.provider else { bail!("this cluster's provider is not aws") };
        Ok(Self {
            client: Client::new(&spec.region, environment)?,
            cluster: cluster.clone(),
            spec: spec.clone(),
            environment: environment.clone(),
            known: Mutex::default(),
            listing: Default::default(),
            lookups: Mutex::default(),
            chosen: Mutex::default(),
            elsewhere: OnceCell::new(),
        })
    }

    fn remember(&self, found: Inventory) -> Arc<Inventory> {
        self.known.locked().insert(Arc::new(found)).clone()
    }

    async fn recall(&self, id: ClusterId) -> Result<Arc<Inventory>> {
        let known = self.known.locked().clone().filter(|known| known.owner == Some(id));
        match known {
            Some(known) => Ok(known),
            None => Ok(self.remember(self.inventory(id).await?)),
        }
    }

    fn shared_steps(&self, found: &Inventory) -> Vec<Step> {
        self.network_steps(found).into_iter().chain(self.firewall_steps(found)).collect()
    }
}

#[async_trait]
impl Cloud for Aws {
    async fn observe(&self, ours: Option<ClusterId>) -> Result<CloudState> {
        self.cloud_state(ours).await
    }

    async fn servers(&self, ours: Option<ClusterId>) -> Result<(Option<ClusterId>, BTreeMap<Name, Server>)> {
        let listed = self.instances().await?;
        let own = ours.map(|id| inventory::by_node(&listed, id, "instanceId")).transpose()?;
        let (owner, found) = match own.filter(|own| !own.is_empty()) {
            Some(own) => (ours, own),
            None => self.survey(ours).await.map(|found| (found.owner, found.servers))?,
        };
        let servers = found.into_iter().map(|(node, instance)| Ok((node, instances::server(&instance)?)));
        Ok((owner, servers.collect::<Result<_>>()?))
    }

    async fn prepare(&self, id: ClusterId) -> Result<()> {
        self.converge(id, |found| refuse(self.network_obstacles(found)).map(|()| self.shared_steps(found)))
            .await
            .map(drop)
    }

    async fn keep_balancer(&self, id: ClusterId) -> Result<Option<Balancer>> {
        let plan = |found: &Inventory| refuse(self.balancer_obstacles(found)).map(|()| self.balancer_steps(found));
        Ok(self.converge(id, plan).await?.balancing.summary())
    }

    async fn create(&self, id: ClusterId, order: &Order) -> Result<Server> {
        self.create_instance(id, order).await.with_context(|| format!("cannot make a machine for {}", order.node))
    }

    async fn claim(&self, server: &Server, _: &Labels) -> Result<Server> {
        bail!("{} cannot be claimed: only Hetzner's servers can", server.name)
    }

    async fn relabel(&self, server: &Server, labels: &Labels) -> Result<Server> {
        self.retag(server, labels).await
    }

    async fn start(&self, server: &Server) -> Result<Server> {
        self.start_instance(server).await
    }

    async fn stop(&self, server: &Server, gently: bool) -> Result<()> {
        self.stop_instance(server, gently).await
    }

    async fn resize(&self, server: &Server, kind: &str) -> Result<Server> {
        self.resize_instance(server, kind).await
    }

    async fn delete(&self, id: ClusterId, server: &Server) -> Result<()> {
        self.terminate(id, server).await
    }

    async fn keep_volume(&self, id: ClusterId, node: &Name, server: &Server, size: u32) -> Result<Volume> {
        self.provide_volume(id, node, server, size).await
    }

    async fn delete_volume(&self, id: ClusterId, volume: &Volume) -> Result<()> {
        self.remove_volume(id, &volume.id).await
    }

    async fn release(&self, id: ClusterId) -> Result<()> {
        self.take_down(id).await
    }
}

//! Hetzner Cloud.

mod actions;
mod balancer;
mod catalogue;
mod client;
mod found;
mod model;
mod obstacles;
mod servers;
mod shared;
mod volumes;
mod watched;
mod zone;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use kubestead_spec::Locked;
use kubestead_spec::cloud_state::{Balancer, CloudState, Labels, Server, Volume};
use kubestead_spec::cluster::{self, Cluster};
use kubestead_spec::{BadInput, ClusterId, Name};
use tokio::sync::OnceCell;

use self::catalogue::Offers;
pub use self::client::Client;
pub(crate) use self::client::Refused;
use self::found::Found;
use self::model::{Group, Resource, monthly};
pub use self::zone::HetznerZone;
use crate::{Cloud, Order};

/// The cluster's resources as they were last listed.
#[derive(Clone, Default)]
struct Known {
    network: Option<u64>,
    firewall: Option<u64>,
    key: Option<String>,
    volumes: BTreeMap<Name, u64>,
}

pub struct Hetzner {
    client: Arc<Client>,
    cluster: Cluster,
    settings: cluster::Hetzner,
    offers: OnceCell<Offers>,
    known: Mutex<Known>,
    /// The cluster's placement groups, with a slot reserved for each server that is being created.
    groups: tokio::sync::Mutex<Vec<Resource<Group>>>,
    listing: tokio::sync::Mutex<servers::Listing>,
}

impl Hetzner {
    pub fn new(cluster: &Cluster, settings: &cluster::Hetzner, client: Arc<Client>) -> Self {
        let (offers, known, groups, listing) = Default::default();
        Self { client, cluster: cluster.clone(), settings: settings.clone(), offers, known, groups, listing }
    }

    async fn offers(&self) -> Result<&Offers> {
        self.offers.get_or_try_init(|| Offers::read(&self.client)).await
    }

    fn known(&self) -> Known {
        self.known.locked().clone()
    }

    async fn remember(&self, found: &Found) {
        *self.groups.lock().await = found.groups.clone();
        *self.known.locked() = Known {
            network: self.network_id(found),
            firewall: found.firewall.as_ref().map(|own| own.id),
            key: found.key.as_ref().map(|own| own.name.clone()),
            volumes: found.volumes.iter().map(|(node, volume)| (node.clone(), volume.id)).collect(),
        };
    }
}

#[async_trait]
impl Cloud for Hetzner {
    async fn observe(&self, ours: Option<ClusterId>) -> Result<CloudState> {
        let (found, offers) = tokio::try_join!(self.find(ours, false), self.offers())?;
        // If the cluster has no ID yet, a placeholder is enough, because the work is only shown.
        let id = found.owner.unwrap_or(ClusterId([0; 16]));
        let place = &self.settings.location;
        let balancer = self.balancer_work(&found, offers, id);
        let edits = |work: Vec<shared::Work>| work.into_iter().flat_map(|work| work.edits).collect();
        let kinds = [
            found.balancer.as_ref().map(|own| &own.own.load_balancer_type),
            self.balancer_type(&found, offers).ok().flatten(),
        ];
        let mut cloud_state = CloudState {
            owner: found.owner,
            servers: found.servers.iter().map(|(node, server)| (node.clone(), self.describe(server))).collect(),
            volumes: found.volumes.iter().map(|(node, volume)| (node.clone(), volumes::describe(volume))).collect(),
            network_id: self.network_id(&found).map(|id| id.to_string()),
            shared_edits: edits(self.shared_work(&found, offers, id)),
            balancer: balancer::summary(&found),
            catalogue: offers.at(
                place,
                kinds.map(|kind| kind.and_then(|kind| monthly(&kind.prices, place)).unwrap_or_default()).into(),
            ),
            undeletable: found.undeletable(),
            ..CloudState::default()
        };
        self.judge(&mut cloud_state, &found, offers).await?;
        match balancer {
            Ok(work) => cloud_state.balancer_edits = edits(work),
            Err(why) => cloud_state.obstacles.push(("spec.loadBalancer".into(), why)),
        }
        Ok(cloud_state)
    }

    async fn servers(&self, ours: Option<ClusterId>) -> Result<(Option<ClusterId>, BTreeMap<Name, Server>)> {
        let all = self.named("servers").await?;
        let owner = kubestead_spec::cloud_state::owner(all.iter().filter_map(Resource::cluster), ours);
        Ok((
            owner,
            found::by_node("server", found::owned(all, owner))?
                .into_iter()
                .map(|(node, server)| (node, self.describe(&server)))
                .collect(),
        ))
    }

    async fn prepare(&self, id: ClusterId) -> Result<()> {
        self.converge(id, |found, offers| Ok(self.shared_work(found, offers, id))).await.map(drop)
    }

    async fn keep_balancer(&self, id: ClusterId) -> Result<Option<Balancer>> {
        let found =
            self.converge(id, |found, offers| Ok(self.balancer_work(found, offers, id).map_err(BadInput)?)).await?;
        Ok(balancer::summary(&found))
    }

    async fn create(&self, id: ClusterId, order: &Order) -> Result<Server> {
        self.create_server(id, order).await
    }

    async fn claim(&self, server: &Server, labels: &Labels) -> Result<Server> {
        let now = self.server(&server.id).await?;
        ensure!(now.cluster().is_none(), "a cluster has claimed {} meanwhile", server.name);
        self.put_labels(&self.describe(&now), labels).await
    }

    async fn relabel(&self, server: &Server, labels: &Labels) -> Result<Server> {
        self.put_labels(server, labels).await
    }

    async fn start(&self, server: &Server) -> Result<Server> {
        self.power_on(&server.id).await
    }

    async fn stop(&self, server: &Server, gently: bool) -> Result<()> {
        self.power_off(&server.id, gently).await
    }

    async fn resize(&self, server: &Server, kind: &str) -> Result<Server> {
        self.change_type(&server.id, kind).await.with_context(|| format!("{} cannot become a {kind}", server.name))
    }

    async fn delete(&self, id: ClusterId, server: &Server) -> Result<()> {
        self.remove(id, &format!("servers/{}", server.id), "server").await
    }

    async fn keep_volume(&self, id: ClusterId, node: &Name, server: &Server, size: u32) -> Result<Volume> {
        self.attach_volume(id, node, server, size).await
    }

    async fn delete_volume(&self, id: ClusterId, volume: &Volume) -> Result<()> {
        self.remove_volume(id, volume).await
    }

    async fn release(&self, id: ClusterId) -> Result<()> {
        self.converge(id, |found, _| self.release_work(found)).await.map(drop)
    }
}

//! The providers `hetzner` and `aws`: machines that a cloud makes, reached by SSH.

mod logins;
mod trust;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::join_all;
use kubestead_cloud::{Cloud, Order};
use kubestead_protocol::Holder;
use kubestead_spec::cloud_state::{CloudState, Labels, Server, label, stamp};
use kubestead_spec::cluster::{Cluster, NodeDecl};
use kubestead_spec::layout::CONTROL_PLANE_GROUP;
use kubestead_spec::{ClusterId, Name, Secret};
use kubestead_spec::{Diagnostic, Locked};
use kubestead_sys::require;

use self::logins::Logins;
use crate::{ApiRoute, Claim, Inventory, MachineInfo, Machines, Provider, Transport, claim, clouds};

pub struct Rented {
    cluster: Cluster,
    file: PathBuf,
    /// The cloud's client. It is made when it is first needed, since some commands run without credentials.
    cloud: OnceLock<Box<dyn Cloud>>,
    /// The cloud's state as last observed, updated with the changes made since.
    cloud_state: Mutex<CloudState>,
    id: Mutex<Option<ClusterId>>,
    logins: Logins,
}

fn infos(servers: &BTreeMap<Name, Server>) -> BTreeMap<Name, MachineInfo> {
    servers.iter().map(|(node, server)| (node.clone(), MachineInfo::Rented(server.clone().into()))).collect()
}

impl Rented {
    pub fn new(cluster: &Cluster, file: &Path) -> Self {
        let (cloud, cloud_state, id, logins) = Default::default();
        Self { cluster: cluster.clone(), file: file.to_owned(), cloud, cloud_state, id, logins }
    }

    /// Makes logins use private addresses. This is for a run on one of the cluster's machines, which the firewall may
    /// block from the other machines' public addresses.
    pub fn within(mut self) -> Self {
        self.logins.within = true;
        self
    }

    fn cloud(&self) -> Result<&dyn Cloud> {
        if self.cloud.get().is_none() {
            let _ = self.cloud.set(clouds::cloud(&self.cluster)?);
        }
        Ok(self.cloud.get().context("it has just been set")?.as_ref())
    }

    /// Takes the current values from the secrets file: the cluster ID, and the private and public half of each login
    /// key.
    pub fn brief(&self, id: ClusterId, keys: Vec<(Secret, String)>) -> Result<()> {
        *self.id.locked() = Some(id);
        self.logins.use_keys(keys)
    }

    fn id(&self) -> Result<ClusterId> {
        self.id.locked().context("secrets.sops.yaml does not exist")
    }

    pub fn cloud_state(&self) -> CloudState {
        self.cloud_state.locked().clone()
    }

    pub fn server(&self, node: &Name) -> Result<Server> {
        self.cloud_state.locked().servers.get(node).cloned().with_context(|| {
            Diagnostic::new(format!("{node} has no server of this cluster's"), "run `kubestead apply`")
        })
    }

    fn note(&self, node: &Name, server: Server) {
        self.cloud_state.locked().servers.insert(node.clone(), server);
    }

    fn declared(&self, node: &Name) -> Result<NodeDecl<'_>> {
        let nodes = self.cluster.nodes();
        let original = node.stands_in_for();
        let like = nodes
            .iter()
            .find(|own| own.name == *node)
            .or(nodes.iter().find(|own| Some(&own.name) == original.as_ref()));
        Ok(NodeDecl { name: node.clone(), ..like.with_context(|| format!("{node} is not in the file"))?.clone() })
    }

    fn labels(&self, node: &NodeDecl<'_>) -> Result<Labels> {
        let image = self
            .cluster
            .image(node)
            .map_or_else(|| self.cloud_state.locked().catalogue.default_image.clone(), Into::into);
        let own = [
            (label::NODE, node.name.to_string()),
            (label::GROUP, node.pool.map_or(CONTROL_PLANE_GROUP.into(), |pool| pool.name.to_string())),
            (label::IMAGE, image),
        ];
        Ok(stamp(self.id()?, self.cluster.name())
            .into_iter()
            .chain(own.map(|(key, value)| (key.into(), value)))
            .collect())
    }

    async fn refresh(&self) -> Result<CloudState> {
        let ours = *self.id.locked();
        let cloud_state = self.cloud()?.observe(ours).await?;
        self.cloud_state.locked().clone_from(&cloud_state);
        Ok(cloud_state)
    }

    /// Lists only the servers. This is for commands that run often, since the cloud limits the rate of requests.
    pub async fn glance(&self) -> Result<Inventory> {
        let ours = *self.id.locked();
        let (owner, servers) = self.cloud()?.servers(ours).await?;
        let machines = infos(&servers);
        self.cloud_state.locked().servers = servers;
        Ok(Inventory { owner, work: None, machines })
    }

    /// Claims one of the user's servers for the cluster. The labels are set last, and after a killed run they tell
    /// whether the claim is complete.
    pub async fn adopt(&self, node: &Name) -> Result<()> {
        let server =
            self.cloud_state.locked().claimable.get(node).cloned().context("there is no such server to claim")?;
        let transport = self.logins.users_own(node, &server)?.transport().await?;
        let mut labels = self.labels(&self.declared(node)?)?;
        trust::set_host_key(&mut labels, &trust::open(&transport, &self.logins.public()).await?)?;
        labels.insert(label::CLAIMED.into(), "true".into());
        self.note(node, self.cloud()?.claim(&server, &labels).await?);
        Ok(())
    }

    /// Waits for a machine to boot, and replaces the host key from its user data with one that the machine made itself.
    pub async fn open(&self, node: &Name, wait_timeout: Duration) -> Result<()> {
        let mut server = self.server(node)?;
        if server.labels.contains_key(label::UNOPENED) {
            let transport = self.logins.await_boot(node, &server, wait_timeout).await?;
            let mut labels = server.labels.clone();
            labels.retain(|key, _| key.starts_with(label::PREFIX) && key != label::UNOPENED);
            trust::set_host_key(&mut labels, &trust::open(&transport, &self.logins.public()).await?)?;
            server = self.cloud()?.relabel(&server, &labels).await?;
            self.note(node, server.clone());
        }
        trust::retire_first_key(&self.logins.await_boot(node, &server, wait_timeout).await?).await
    }

    pub async fn await_boot(&self, node: &Name, wait_timeout: Duration) -> Result<()> {
        self.logins.await_boot(node, &self.server(node)?, wait_timeout).await.map(drop)
    }

    pub async fn keep_balancer(&self) -> Result<()> {
        let balancer = self.cloud()?.keep_balancer(self.id()?).await?;
        self.cloud_state.locked().balancer = balancer;
        Ok(())
    }

    pub async fn resize(&self, node: &Name) -> Result<()> {
        let server = self.server(node)?;
        let declared = self.declared(node)?;
        let kind = self.cluster.machine_type(&declared).context("the file names no type")?;
        self.cloud()?.stop(&server, true).await?;
        self.logins.forget(node);
        self.note(node, self.cloud()?.resize(&server, kind).await?);
        Ok(())
    }

    /// Shuts a server down cleanly if its volume is attached. Deleting a server cuts its power, and the volume would
    /// lose the data that has not been written yet.
    pub async fn spare_volume(&self, node: &Name) -> Result<()> {
        let server = self.server(node)?;
        let volume = self.cloud_state.locked().volumes.get(node).cloned();
        if volume.is_some_and(|volume| volume.server.as_ref() == Some(&server.id)) {
            self.cloud()?.stop(&server, true).await?;
        }
        Ok(())
    }

    pub async fn keep_volume(&self, node: &Name) -> Result<()> {
        let size = self.declared(node)?.volume().context("the file gives it no volume")?.size;
        let volume = self.cloud()?.keep_volume(self.id()?, node, &self.server(node)?, size).await?;
        self.cloud_state.locked().volumes.insert(node.clone(), volume);
        Ok(())
    }

    pub async fn delete_volume(&self, id: ClusterId, node: &Name) -> Result<()> {
        let volume = self.cloud_state.locked().volumes.remove(node).context("there is no such volume")?;
        self.cloud()?.delete_volume(id, &volume).await
    }
}

#[async_trait]
impl Provider for Rented {
    async fn inventory(&self) -> Result<Inventory> {
        let cloud_state = self.refresh().await?;
        let survey = async |(node, server): (&Name, &Server)| {
            let survey = async { self.logins.users_own(node, server)?.survey().await };
            (node.clone(), MachineInfo::Borrowed(survey.await.map_err(|error| format!("{error:#}"))))
        };
        let mut machines = infos(&cloud_state.servers);
        machines.extend(join_all(cloud_state.claimable.iter().map(survey).collect::<Vec<_>>()).await);
        Ok(Inventory {
            owner: cloud_state.owner,
            work: (!cloud_state.shared_edits.is_empty())
                .then(|| "what the machines share differs from the file".into()),
            machines,
        })
    }

    fn check(&self) -> Result<()> {
        ["ssh", "ssh-keygen"]
            .into_iter()
            .try_for_each(|program| require(program, "OpenSSH's client", "a cloud's machines"))?;
        self.cloud().map(drop)
    }

    /// Takes a lock that excludes other runs from the same folder. Runs from different folders are kept apart by the
    /// cloud's unique names, and then by the lease.
    fn claim(&self, holder: &Holder) -> Result<Claim> {
        claim::of_file(&self.file, holder)
    }

    fn machines(&self) -> Result<&dyn Machines> {
        Ok(self)
    }

    async fn transport(&self, node: &Name) -> Result<Transport> {
        self.logins.of(node, &self.server(node)?)?.transport().await
    }

    async fn api(&self, node: &Name) -> Result<ApiRoute> {
        self.transport(node).await.map(ApiRoute::Tunnel)
    }

    fn rented(&self) -> Option<&Rented> {
        Some(self)
    }
}

#[async_trait]
impl Machines for Rented {
    async fn prepare(&self, id: ClusterId) -> Result<()> {
        self.cloud()?.prepare(id).await?;
        // Hosts that did not answer are tried again, because the old firewall rules may have blocked the login.
        self.logins.retry_the_silent();
        self.refresh().await.map(drop)
    }

    async fn create(&self, node: &Name) -> Result<Ipv4Addr> {
        let declared = self.declared(node)?;
        let kind = self
            .cluster
            .machine_type(&declared)
            .map_or_else(|| self.cloud_state.locked().catalogue.default_type.clone(), Into::into);
        let mut labels = self.labels(&declared)?;
        let logins = [self.logins.public(), self.cloud_state.locked().operator_keys.clone()].concat();
        let user_data = trust::user_data(&mut labels, &logins).await?;
        let order = Order { node: node.clone(), kind, image: labels[label::IMAGE].clone(), labels, user_data };
        let server = self.cloud()?.create(self.id()?, &order).await?;
        self.note(node, server.clone());
        server.private.context("it has no private address")
    }

    async fn start(&self, node: &Name) -> Result<()> {
        self.logins.forget(node);
        self.note(node, self.cloud()?.start(&self.server(node)?).await?);
        Ok(())
    }

    async fn stop(&self, node: &Name) -> Result<()> {
        self.cloud()?.stop(&self.server(node)?, false).await
    }

    async fn delete(&self, id: ClusterId, node: &Name) -> Result<()> {
        self.cloud()?.delete(id, &self.server(node)?).await?;
        self.logins.forget(node);
        self.cloud_state.locked().servers.remove(node);
        Ok(())
    }

    async fn release(&self, id: ClusterId) -> Result<()> {
        self.cloud()?.release(id).await
    }
}

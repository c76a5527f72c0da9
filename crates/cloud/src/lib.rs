//! The APIs of Hetzner Cloud and AWS. Nothing here logs in to a machine, or chooses what to do.

pub mod aws;
pub mod hetzner;
mod txt;
mod url;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use async_trait::async_trait;
use kubestead_spec::cloud_state::{Balancer, CloudState, Labels, Record, Server, Volume};
use kubestead_spec::{ClusterId, Diagnostic, Name, Secret};

/// The environment variables that hold endpoints and credentials. Tests supply their own.
pub type Environment = BTreeMap<String, String>;

/// Returns the cause and the cure, if an error is a cloud's refusal that has a known cure.
pub fn diagnostic_of(error: &anyhow::Error) -> Option<Diagnostic> {
    let of_hetzner = error.downcast_ref().and_then(hetzner::Refused::diagnostic);
    of_hetzner.or_else(|| error.downcast_ref().and_then(aws::Refusal::diagnostic))
}

/// The description of a machine to create.
#[derive(Debug, Clone)]
pub struct Order {
    pub node: Name,
    pub kind: String,
    pub image: String,
    /// All of the machine's labels, including the cluster's ID and name.
    pub labels: Labels,
    /// The cloud-init user data. Two orders for the same node differ in their user data and labels, since each order
    /// has its own host key.
    pub user_data: Secret,
}

/// Manages one cluster's resources in a cloud, according to that cluster's file.
///
/// Every change can be killed at any point and repeated, by this process or another. It then leaves no duplicate, and
/// nothing that `observe` does not find. Each method returns once the cloud has finished the change. No method changes
/// or deletes a resource that lacks the cluster's ID. Changes to different machines run concurrently, and may rely on
/// what this value has last observed or done.
#[async_trait]
pub trait Cloud: Send + Sync {
    /// Reads the state of the cluster's resources. It changes nothing, and fails rather than leave something out.
    /// `ours` is the cluster ID in the secrets file.
    async fn observe(&self, ours: Option<ClusterId>) -> Result<CloudState>;

    /// Returns only the owner and the servers of the `CloudState`, in fewer requests than `observe`. The servers may
    /// lack their private addresses.
    async fn servers(&self, ours: Option<ClusterId>) -> Result<(Option<ClusterId>, BTreeMap<Name, Server>)> {
        self.observe(ours).await.map(|cloud_state| (cloud_state.owner, cloud_state.servers))
    }

    /// Carries out the `shared_edits` of the `CloudState`.
    async fn prepare(&self, id: ClusterId) -> Result<()>;

    /// Carries out the `balancer_edits` of the `CloudState`. From then on, the load balancer also routes to machines
    /// that are created later.
    async fn keep_balancer(&self, id: ClusterId) -> Result<Option<Balancer>>;

    /// Creates a server, and returns once it has both its addresses and is starting. If the node already has a server,
    /// that one is returned with its existing labels.
    async fn create(&self, id: ClusterId, order: &Order) -> Result<Server>;

    /// Gives a claimable server these labels. `prepare` then puts it into the network and behind the firewall.
    async fn claim(&self, server: &Server, labels: &Labels) -> Result<Server>;

    /// Replaces the server's labels that start with `label::PREFIX`. `label::UNOPENED` is never removed before the
    /// other labels have changed.
    async fn relabel(&self, server: &Server, labels: &Labels) -> Result<Server>;

    async fn start(&self, server: &Server) -> Result<Server>;

    /// Stops a server, and returns once it is off. With `gently`, the operating system is first asked to shut down, and
    /// gets two minutes.
    async fn stop(&self, server: &Server, gently: bool) -> Result<()>;

    /// Changes the type of a stopped server, and starts it. If the type is not available, the server starts with its
    /// old type and the call fails.
    async fn resize(&self, server: &Server, kind: &str) -> Result<Server>;

    /// Deletes a server, but keeps its volume.
    async fn delete(&self, id: ClusterId, server: &Server) -> Result<()>;

    /// Creates a blank volume for the node unless it has one, grows the volume to `size`, and attaches it.
    async fn keep_volume(&self, id: ClusterId, node: &Name, server: &Server, size: u32) -> Result<Volume>;

    /// Deletes a volume, after detaching it if necessary.
    async fn delete_volume(&self, id: ClusterId, volume: &Volume) -> Result<()>;

    /// Deletes the balancer and all that `prepare` has made, once no server is left.
    async fn release(&self, id: ClusterId) -> Result<()>;
}

/// A DNS zone that exists. Kubestead never makes or deletes one.
#[async_trait]
pub trait Zone: Send + Sync {
    /// Returns all the records in the zone.
    async fn records(&self) -> Result<BTreeSet<Record>>;

    /// Removes the values in `remove` and adds those in `add`. Other values at the same names keep their exact text and
    /// their TTL, even if they were written after `records` was called. A change that is already in effect is no error.
    /// `ttl` is in seconds, and applies to new record sets.
    async fn edit(&self, remove: &BTreeSet<Record>, add: &BTreeSet<Record>, ttl: u32) -> Result<()>;
}

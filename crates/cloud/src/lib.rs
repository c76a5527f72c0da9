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

/// The variables that name endpoints and credentials. Tests give their own.
pub type Environment = BTreeMap<String, String>;

/// Returns the cause and the cure, if an error is a cloud's refusal that has a known cure.
pub fn diagnostic_of(error: &anyhow::Error) -> Option<Diagnostic> {
    let of_hetzner = error.downcast_ref().and_then(hetzner::Refused::diagnostic);
    of_hetzner.or_else(|| error.downcast_ref().and_then(aws::Refusal::diagnostic))
}

/// What a new machine is to be.
#[derive(Debug, Clone)]
pub struct Order {
    pub node: Name,
    pub kind: String,
    pub image: String,
    /// All of them, the stamp included.
    pub labels: Labels,
    /// Each order for a node has other user data and other labels, since each has a host key of its own.
    pub user_data: Secret,
}

/// One cluster's part of a cloud, made from that cluster's file.
///
/// Every change can be killed at any point and repeated, by this process or another, and then leaves nothing twice and
/// nothing that `observe` does not find. Each returns once the cloud has finished it. None changes or deletes what lacks
/// the cluster's ID. Changes to different machines run at the same time, and may rely on what this value has last
/// observed or done.
#[async_trait]
pub trait Cloud: Send + Sync {
    /// It changes nothing, and fails rather than leave something out. `ours` is the ID in the secrets file.
    async fn observe(&self, ours: Option<ClusterId>) -> Result<CloudState>;

    /// The site's owner and its servers, perhaps without their private addresses, in fewer requests.
    async fn servers(&self, ours: Option<ClusterId>) -> Result<(Option<ClusterId>, BTreeMap<Name, Server>)> {
        self.observe(ours).await.map(|cloud_state| (cloud_state.owner, cloud_state.servers))
    }

    /// Does the site's `shared_edits`.
    async fn prepare(&self, id: ClusterId) -> Result<()>;

    /// Does its `balancer_edits`. From then on the balancer leads to each machine that is made.
    async fn keep_balancer(&self, id: ClusterId) -> Result<Option<Balancer>>;

    /// The server has both its addresses, and is starting. If the node has one already, that is returned with its own labels.
    async fn create(&self, id: ClusterId, order: &Order) -> Result<Server>;

    /// Gives a claimable server these labels. `prepare` then puts it into the network and behind the firewall.
    async fn claim(&self, server: &Server, labels: &Labels) -> Result<Server>;

    /// Replaces its labels that start with `label::PREFIX`. `label::UNOPENED` goes no earlier than the others change.
    async fn relabel(&self, server: &Server, labels: &Labels) -> Result<Server>;

    async fn start(&self, server: &Server) -> Result<Server>;

    /// Returns once it is off. With `gently`, the system is asked first, and gets two minutes.
    async fn stop(&self, server: &Server, gently: bool) -> Result<()>;

    /// Gives a stopped server another type, and starts it. If the type cannot be had, it starts as it was, and this fails.
    async fn resize(&self, server: &Server, kind: &str) -> Result<Server>;

    /// Its volume stays.
    async fn delete(&self, id: ClusterId, server: &Server) -> Result<()>;

    /// Makes the node's volume, blank, unless it exists; grows it to this size; and attaches it.
    async fn keep_volume(&self, id: ClusterId, node: &Name, server: &Server, size: u32) -> Result<Volume>;

    /// Detaches it first, if need be.
    async fn delete_volume(&self, id: ClusterId, volume: &Volume) -> Result<()>;

    /// Deletes the balancer and all that `prepare` has made, once no server is left.
    async fn release(&self, id: ClusterId) -> Result<()>;
}

/// A DNS zone that exists. Kubestead never makes or deletes one.
#[async_trait]
pub trait Zone: Send + Sync {
    /// All of them.
    async fn records(&self) -> Result<BTreeSet<Record>>;

    /// Takes these values out and puts those in. Other values at the same names stay, to the letter and with their TTL, even
    /// those written since `records` was called. What is so already is no error. `ttl` is in seconds, and for new sets.
    async fn edit(&self, remove: &BTreeSet<Record>, add: &BTreeSet<Record>, ttl: u32) -> Result<()>;
}

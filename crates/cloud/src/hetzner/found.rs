//! Finds all the resources in a project that are labelled with one cluster's ID.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use kubestead_spec::cloud_state::{self, label};
use kubestead_spec::{ClusterId, Diagnostic, Name};

use super::Hetzner;
use super::model::{Balancer, Firewall, Group, Key, Network, Resource, Server, Volume};

/// The firewall's label that records the ID of the borrowed network that the machines are in.
pub(super) const BORROWED: &str = "kubestead.dev/network";

pub(super) struct Found {
    pub owner: Option<ClusterId>,
    pub servers: BTreeMap<Name, Resource<Server>>,
    pub volumes: BTreeMap<Name, Resource<Volume>>,
    pub network: Option<Resource<Network>>,
    pub firewall: Option<Resource<Firewall>>,
    pub balancer: Option<Resource<Balancer>>,
    pub key: Option<Resource<Key>>,
    pub groups: Vec<Resource<Group>>,
    /// All SSH keys in the project, whoever uploaded them.
    pub all_keys: Vec<Resource<Key>>,
}

fn only<T>(kind: &str, mut all: Vec<Resource<T>>) -> Result<Option<Resource<T>>> {
    if let [one, other, ..] = &all[..] {
        bail!(Diagnostic::new(
            format!(
                "the {kind}s {} and {} have the same labels of this cluster, so one is a copy",
                one.name, other.name
            ),
            format!("take the labels that start with {} off the copy", label::PREFIX)
        ));
    }
    Ok(all.pop())
}

pub(super) fn by_node<T>(kind: &str, all: Vec<Resource<T>>) -> Result<BTreeMap<Name, Resource<T>>> {
    let mut nodes = BTreeMap::<Name, Vec<_>>::new();
    for resource in all {
        if let Some(node) = resource.node() {
            nodes.entry(node).or_default().push(resource);
        }
    }
    nodes.into_iter().filter_map(|(node, all)| only(kind, all).map(|one| Some((node, one?))).transpose()).collect()
}

pub(super) fn owned<T>(all: Vec<Resource<T>>, owner: Option<ClusterId>) -> Vec<Resource<T>> {
    all.into_iter().filter(|one| owner.is_some() && one.cluster() == owner).collect()
}

impl Hetzner {
    /// Lists the resources of one kind that are labelled with this cluster's name, whatever their cluster ID.
    pub(super) async fn named<T: serde::de::DeserializeOwned>(&self, kind: &str) -> Result<Vec<Resource<T>>> {
        self.client
            .list(kind, Some(("label_selector", &format!("{}={}", label::CLUSTER_NAME, self.cluster.name()))))
            .await
    }

    /// Lists the cluster's resources. If none has the ID `ours` and `only_ours` is false, it returns those of another
    /// cluster with the same name.
    pub(super) async fn find(&self, ours: Option<ClusterId>, only_ours: bool) -> Result<Found> {
        let (servers, volumes, networks, firewalls, balancers, groups, all_keys) = tokio::try_join!(
            self.named("servers"),
            self.named("volumes"),
            self.named("networks"),
            self.named("firewalls"),
            self.named("load_balancers"),
            self.named("placement_groups"),
            self.client.list::<Resource<Key>>("ssh_keys", None),
        )?;
        let keys: Vec<_> = all_keys
            .iter()
            .filter(|key| key.label(label::CLUSTER_NAME) == Some(self.cluster.name().as_str()))
            .cloned()
            .collect();
        fn ids<T>(all: &[Resource<T>]) -> Vec<ClusterId> {
            all.iter().filter_map(Resource::cluster).collect()
        }
        let owner = cloud_state::owner(
            [ids(&servers), ids(&volumes), ids(&networks), ids(&firewalls), ids(&balancers), ids(&groups), ids(&keys)]
                .concat(),
            ours,
        );
        let owner = if only_ours { ours } else { owner };
        let found = Found {
            owner,
            servers: by_node("server", owned(servers, owner))?,
            volumes: by_node("volume", owned(volumes, owner))?,
            network: only("network", owned(networks, owner))?,
            firewall: only("firewall", owned(firewalls, owner))?,
            balancer: only("load balancer", owned(balancers, owner))?,
            key: only("SSH key", owned(keys, owner))?,
            groups: owned(groups, owner),
            all_keys,
        };
        self.remember(&found).await;
        Ok(found)
    }

    /// Returns the ID of the network that the machines are in, or will be created in.
    pub(super) fn network_id(&self, found: &Found) -> Option<u64> {
        let borrowed = match &found.firewall {
            Some(firewall) if !found.servers.is_empty() => firewall.label(BORROWED).and_then(|id| id.parse().ok()),
            _ => self.settings.network_id,
        };
        borrowed.or(found.network.as_ref().map(|own| own.id))
    }
}

impl Found {
    pub fn server_ids(&self) -> BTreeSet<u64> {
        self.servers.values().map(|server| server.id).collect()
    }

    /// Returns the reasons why the cluster's resources must not be deleted. The check is needed because Hetzner would
    /// delete a network that other people's servers still use.
    pub fn undeletable(&self) -> Vec<String> {
        let ours = self.server_ids();
        let mut reasons = Vec::new();
        let mut judge = |kind: &str, name: &str, protected: bool, is_used: bool| {
            if protected {
                reasons.push(format!("the {kind} {name} is protected"));
            }
            if is_used {
                reasons.push(format!("the {kind} {name} is used by something that is not this cluster's"));
            }
        };
        let is_foreign = |id: &u64| !ours.contains(id);
        if let Some(Resource { name, protection, own, .. }) = &self.network {
            let has_balancer =
                own.load_balancers.iter().any(|id| self.balancer.as_ref().is_none_or(|balancer| balancer.id != *id));
            judge("network", name, protection.delete, own.servers.iter().any(is_foreign) || has_balancer);
        }
        if let Some(Resource { name, own, .. }) = &self.firewall {
            judge(
                "firewall",
                name,
                false,
                own.applied_to.iter().any(|to| to["server"]["id"].as_u64().is_none_or(|id| is_foreign(&id))),
            );
        }
        if let Some(balancer) = &self.balancer {
            judge("load balancer", &balancer.name, balancer.protection.delete, false);
        }
        for group in &self.groups {
            judge("placement group", &group.name, false, group.own.servers.iter().any(is_foreign));
        }
        for volume in self.volumes.values() {
            judge("volume", &volume.name, false, volume.own.server.iter().any(is_foreign));
        }
        reasons
    }
}

//! Finds what prevents a cluster file from being applied to a project, before anything is created.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kubestead_spec::cloud_state::{CloudState, label};
use kubestead_spec::{Diagnostic, SshKey};
use serde_json::Value;

use super::Hetzner;
use super::catalogue::Offers;
use super::found::{BORROWED, Found};
use super::model::{Network, Resource, Server};

fn refuse(cloud_state: &mut CloudState, field: &str, cause: String, cure: &str) {
    cloud_state.obstacles.push((format!("spec.{field}"), Diagnostic::new(cause, cure)));
}

impl Hetzner {
    async fn judge_network(&self, cloud_state: &mut CloudState, found: &Found, zone: &str) -> Result<()> {
        let field = "provider.hetzner.networkId";
        let network = &self.cluster.spec.network;
        let wanted = self.settings.network_id;
        let recorded =
            found.firewall.as_ref().filter(|_| !found.servers.is_empty()).map(|firewall| firewall.label(BORROWED));
        if let Some(old) = recorded.filter(|old| *old != wanted.map(|id| id.to_string()).as_deref()) {
            let cure = old.map_or("remove it".into(), |id| format!("put {id} back"));
            refuse(cloud_state, field, "a cluster cannot move to another network".into(), &cure);
        }
        let Some(id) = wanted else {
            if let Some(range) =
                found.network.as_ref().map(|own| own.own.ip_range).filter(|range| *range != self.cluster.node_range())
            {
                refuse(
                    cloud_state,
                    "network.nodeCIDR",
                    format!("network.nodeCIDR is immutable: the cluster has {range}"),
                    "put that back",
                );
            }
            return Ok(());
        };
        let Some(Resource { name, own, .. }) =
            self.client.one::<Resource<Network>>(&format!("networks/{id}"), "network").await?
        else {
            refuse(
                cloud_state,
                field,
                format!("the project has no network {id}"),
                "`hcloud network list` shows their IDs",
            );
            return Ok(());
        };
        if !own.subnets.iter().any(|subnet| subnet["network_zone"] == zone && subnet["type"] != "vswitch") {
            refuse(
                cloud_state,
                field,
                format!("the network {name} has no subnet in {zone}"),
                "add one; Kubestead does not change a network of yours",
            );
        }
        for (what, range) in [("pod", network.pod_cidr), ("service", network.service_cidr)]
            .into_iter()
            .filter(|(_, range)| range.overlaps(own.ip_range))
        {
            let cure = format!("set network.{what}CIDR to a range outside it");
            refuse(
                cloud_state,
                field,
                format!("the {what} range {range} overlaps the network {name}, {}", own.ip_range),
                &cure,
            );
        }
        Ok(())
    }

    fn judge_keys(&self, cloud_state: &mut CloudState, found: &Found) {
        for (index, key) in self.settings.ssh_keys.iter().enumerate() {
            let uploaded =
                |name: &String| found.all_keys.iter().find(|key| key.name == *name)?.own.public_key.parse().ok();
            match if let SshKey::Named(name) = key { uploaded(name) } else { Some(key.clone()) } {
                Some(SshKey::Public(text)) => cloud_state.operator_keys.push(text),
                _ => refuse(
                    cloud_state,
                    &format!("provider.hetzner.sshKeys.{index}"),
                    format!("the project has no SSH key named {key}"),
                    "correct the name, or paste the public key",
                ),
            }
        }
    }

    async fn judge_images(&self, cloud_state: &mut CloudState, found: &Found) -> Result<()> {
        let mut needed = BTreeSet::new();
        for node in self.cluster.nodes().iter().filter(|node| !cloud_state.claimable.contains_key(&node.name)) {
            let given = self.cluster.image(node);
            let server = found.servers.get(&node.name);
            let offer = cloud_state
                .catalogue
                .types
                .get(self.cluster.machine_type(node).unwrap_or(&cloud_state.catalogue.default_type));
            if server.is_none_or(|server| given.is_some() && given != server.label(label::IMAGE)) {
                needed.extend(offer.map(|offer| {
                    (
                        given.unwrap_or(&cloud_state.catalogue.default_image).to_owned(),
                        offer.arch,
                        self.cluster.field_of(node, "image"),
                    )
                }));
            }
        }
        for (image, arch, field) in needed {
            let all: Vec<Value> = match image.parse::<u64>() {
                Ok(id) => Vec::from_iter(self.client.one(&format!("images/{id}"), "image").await?),
                Err(_) => self.client.list("images", Some(("name", &image))).await?,
            };
            let fits = |found: &Value| {
                found["status"] == "available"
                    && (found["architecture"] == "arm") == (arch == kubestead_spec::lock::Arch::Arm64)
            };
            if !all.iter().any(fits) {
                cloud_state.obstacles.push((
                    field,
                    Diagnostic::new(
                        format!("the project has no image {image} for {arch}"),
                        "`hcloud image list` shows their names and IDs",
                    ),
                ));
            }
        }
        Ok(())
    }

    /// Checks the name or the claim of each node that has no server, since server names are unique in a project. The
    /// project's other servers are listed only if there is such a node.
    async fn judge_names(&self, cloud_state: &mut CloudState, found: &Found) -> Result<()> {
        let absent: Vec<_> =
            self.cluster.nodes().into_iter().filter(|node| !found.servers.contains_key(&node.name)).collect();
        let all: Vec<Resource<Server>> =
            if absent.is_empty() { Vec::new() } else { self.client.list("servers", None).await? };
        let others: BTreeMap<&str, _> = all
            .iter()
            .filter(|server| found.owner.is_none() || server.cluster() != found.owner)
            .map(|server| (server.name.as_str(), server))
            .collect();
        for node in absent {
            let claimed = self.settings.claim.get(&node.name);
            let name = &node.name;
            let field = format!("provider.hetzner.claim.{name}");
            let claimable = claimed.and_then(|server| Some((server, others.get(server.as_str())?)));
            match claimable.map_or((None, others.get(name.as_str())), |(server, other)| (Some(server), Some(other))) {
                (_, None) => {}
                (None, Some(_)) => refuse(
                    cloud_state,
                    "provider.hetzner",
                    format!("the project has a server {name} that is not this cluster's"),
                    &format!("rename it; or, to make it this node, add `claim: {{{name}: {name}}}`"),
                ),

                (Some(server), Some(other)) if other.labels.contains_key(label::CLUSTER) => {
                    refuse(cloud_state, &field, format!("{server} belongs to another cluster"), "claim another")
                }
                (Some(server), Some(other)) if other.own.location.name != self.settings.location => refuse(
                    cloud_state,
                    &field,
                    format!("{server} is in {}", other.own.location.name),
                    "set provider.hetzner.location to that",
                ),
                (Some(_), Some(other)) => drop(cloud_state.claimable.insert(name.clone(), self.describe(other))),
            }
        }
        Ok(())
    }

    pub(super) async fn judge(&self, cloud_state: &mut CloudState, found: &Found, offers: &Offers) -> Result<()> {
        let place = &self.settings.location;
        let field = "provider.hetzner.location";
        let Some(zone) = offers.network_zone(place) else {
            let known: Vec<&str> = offers.locations.iter().map(|known| known.name.as_str()).collect();
            refuse(
                cloud_state,
                field,
                format!("Hetzner has no location {place}"),
                &format!("use one of {}", known.join(", ")),
            );
            return Ok(());
        };
        let mut places = found
            .servers
            .values()
            .map(|server| &server.own.location)
            .chain(found.volumes.values().map(|volume| &volume.own.location));
        if let Some(old) = places.find(|old| old.name != *place) {
            refuse(
                cloud_state,
                field,
                format!("the location is immutable: the cluster is in {}", old.name),
                "put that back, or make a new cluster",
            );
        }
        self.judge_keys(cloud_state, found);
        self.judge_network(cloud_state, found, zone).await?;
        self.judge_names(cloud_state, found).await?;
        self.judge_images(cloud_state, found).await
    }
}

//! Looks up what the region offers: zones, machine types, images and key pairs. Each lookup is sent once in a run.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::future::try_join;
use kubestead_spec::Locked;
use kubestead_spec::cloud_state::{Catalogue, Offer, label};
use kubestead_spec::lock::Arch;
use kubestead_spec::{Diagnostic, SshKey};

use super::Aws;
use super::inventory::Inventory;
use super::network::{Obstacle, obstacle};
use super::query::{Query, ec2};
use super::xml::Element;

const DEFAULT_TYPE: &str = "t3.medium";
const DEFAULT_IMAGE: &str = "debian-13";
const USUAL_ZONES: usize = 3;

pub struct Kind {
    pub arch: Arch,
    pub zones: BTreeSet<String>,
    has_nvme: bool,
}

/// Returns the account that publishes an image, and the pattern of its AMI names. Anyone can publish under any name, so
/// only the account identifies the publisher.
fn publisher(image: &str, arch: Arch, region: &str) -> Option<(&'static str, String)> {
    let (debian, canonical) = match region {
        _ if region.starts_with("cn-") => (None, "837727238323"),
        _ if region.starts_with("us-gov-") => (None, "513442679011"),
        _ => (Some("136693071363"), "099720109477"),
    };
    match image {
        "debian-12" | "debian-13" => Some((debian?, format!("{image}-{arch}-2*"))),
        "ubuntu-24.04" => Some((canonical, format!("ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{arch}-server-2*"))),
        _ => None,
    }
}

impl Aws {
    pub(super) async fn lookup(&self, query: Query, path: &str) -> Result<Vec<Element>> {
        let cell = self.lookups.locked().entry(query.clone()).or_default().clone();
        cell.get_or_try_init(|| self.client.list(query, path)).await.cloned()
    }

    /// Returns the region's availability zones whatever their state, so that an outage of one zone does not change
    /// which zones come first.
    async fn region_zones(&self) -> Result<BTreeSet<String>> {
        let zones = self.lookup(ec2("DescribeAvailabilityZones"), "availabilityZoneInfo/item").await?;
        let plain = zones.iter().filter(|zone| matches!(zone.get("zoneType"), "availability-zone" | ""));
        Ok(plain.map(|zone| zone.get("zoneName").into()).collect())
    }

    pub(super) async fn wanted_zones(&self) -> Result<Vec<String>> {
        if !self.spec.zones.is_empty() || !self.spec.subnet_ids.is_empty() {
            return Ok(self.spec.zones.clone());
        }
        Ok(self.region_zones().await?.into_iter().take(USUAL_ZONES).collect())
    }

    /// Describes the machine types in the cluster file, the default type and the types in `more`. A type is left out if
    /// AWS does not know it, or if Kubestead does not support its architecture.
    pub(super) async fn kinds(&self, more: &[&str]) -> Result<BTreeMap<String, Kind>> {
        let nodes = self.cluster.nodes();
        let listed = nodes.iter().filter_map(|node| self.cluster.machine_type(node));
        let names: BTreeSet<&str> = listed.chain([DEFAULT_TYPE]).chain(more.iter().copied()).collect();
        let about = |action| ec2(action).filter("instance-type", &names);
        let by_zone = about("DescribeInstanceTypeOfferings").with("LocationType", "availability-zone");
        let (types, offers) = try_join(
            self.lookup(about("DescribeInstanceTypes"), "instanceTypeSet/item"),
            self.lookup(by_zone, "instanceTypeOfferingSet/item"),
        )
        .await?;
        let kind = |entry: &Element| {
            let name = entry.get("instanceType");
            let arch =
                entry.texts("processorInfo/supportedArchitectures/item").iter().find_map(|arch| arch.parse().ok())?;
            let zones = offers.iter().filter(|offer| offer.get("instanceType") == name);
            let zones = zones.map(|offer| offer.get("location").into()).collect();
            Some((name.into(), Kind { arch, zones, has_nvme: entry.get("ebsInfo/nvmeSupport") != "unsupported" }))
        };
        Ok(types.iter().filter_map(kind).collect())
    }

    pub(super) async fn image(&self, name: &str, arch: Arch) -> Result<Result<Element, Diagnostic>> {
        let query = ec2("DescribeImages").filter("state", ["available"]);
        let region = &self.spec.region;
        let query = match publisher(name, arch, region) {
            Some((owner, pattern)) => Some(query.with("Owner.1", owner).filter("name", [pattern])),
            None => name.starts_with("ami-").then(|| query.filter("image-id", [name]).with("IncludeDeprecated", true)),
        };
        let images = if let Some(query) = query { self.lookup(query, "imagesSet/item").await? } else { Vec::new() };
        let fitting = images.into_iter().filter(|image| image.get("architecture").parse().ok() == Some(arch));
        Ok(fitting.max_by(|a, b| a.get("creationDate").cmp(b.get("creationDate"))).ok_or_else(|| {
            let cure = "use debian-13, debian-12, ubuntu-24.04, or the ID of an AMI of this region and architecture";
            Diagnostic::new(format!("{region} has no image {name} for {arch}"), cure)
        }))
    }

    pub(super) async fn catalogue(&self, found: &Inventory, obstacles: &mut Vec<Obstacle>) -> Result<Catalogue> {
        if !self.spec.zones.is_empty() {
            let known = self.region_zones().await?;
            for (index, zone) in self.spec.zones.iter().enumerate().filter(|(_, zone)| !known.contains(*zone)) {
                let cure = format!("use some of {}", Vec::from_iter(known.iter().cloned()).join(", "));
                obstacles.push(obstacle(
                    &format!("provider.aws.zones.{index}"),
                    format!("there is no zone {zone}"),
                    cure,
                ));
            }
        }
        let kinds =
            self.kinds(&Vec::from_iter(found.servers.values().map(|server| server.get("instanceType")))).await?;
        for node in self.cluster.nodes() {
            let pool =
                self.cluster.spec.pools.iter().position(|pool| Some(&pool.name) == node.pool.map(|own| &own.name));
            let path = |field| pool.map_or(format!("controlPlane.{field}"), |index| format!("pools.{index}.{field}"));
            let server = found.servers.get(&node.name);
            let old_type = server.map(|server| server.get("instanceType"));
            let name = self.cluster.machine_type(&node).or(old_type).unwrap_or(DEFAULT_TYPE);
            let Some(kind) = kinds.get(name) else { continue };
            let old_image = server.map(|server| server.tag(label::IMAGE));
            let image =
                self.cluster.image(&node).or(old_image.filter(|name| !name.is_empty())).unwrap_or(DEFAULT_IMAGE);
            let keeps_image = old_image.is_some_and(|old| self.cluster.image(&node).is_none_or(|new| new == old));
            let keeps_arch = old_type.and_then(|old| kinds.get(old)).is_none_or(|old| old.arch == kind.arch);
            let mut faults = Vec::new();
            if !(keeps_image && keeps_arch)
                && let Err(invalid) = self.image(image, kind.arch).await?
            {
                faults.push((format!("spec.{}", path("image")), invalid));
            }
            let mut refuse = |cause| faults.push(obstacle(&path("machineType"), cause, "choose another type"));
            if node.volume().is_some() && !kind.has_nvme {
                refuse(format!("{name} has no NVMe, by which a node tells its volume from other disks"));
            }
            let bound =
                found.volumes.get(&node.name).or(server.filter(|_| keeps_image && keeps_arch)).map(Element::zone);
            if let Some(zone) = bound.filter(|zone| old_type != Some(name) && !kind.zones.contains(*zone)) {
                refuse(format!("{} has to stay in {zone}, which does not offer {name}", node.name));
            }
            faults.retain(|fault| !obstacles.contains(fault));
            obstacles.extend(faults);
        }
        let zones =
            Vec::from_iter(found.zones.iter().map(String::as_str).chain(found.borrowed.iter().map(Element::zone)));
        let offer = |kind: &Kind| {
            let available = zones.iter().any(|zone| kind.zones.contains(*zone));
            Offer { arch: kind.arch, disk: None, available, monthly: None }
        };
        let types = kinds.iter().map(|(name, kind)| (name.clone(), offer(kind))).collect();
        Ok(Catalogue { default_type: DEFAULT_TYPE.into(), default_image: DEFAULT_IMAGE.into(), types, prices: None })
    }

    pub(super) async fn operator_keys(&self, obstacles: &mut Vec<Obstacle>) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        for (index, key) in self.spec.ssh_keys.iter().enumerate() {
            let SshKey::Named(name) = key else {
                keys.push(key.to_string());
                continue;
            };
            let query = ec2("DescribeKeyPairs").filter("key-name", [name]).with("IncludePublicKey", true);
            let pairs = self.lookup(query, "keySet/item").await?;
            match pairs.iter().find(|pair| pair.get("keyName") == name).map(|pair| pair.get("publicKey").parse()) {
                Some(Ok(SshKey::Public(key))) => keys.push(key),
                _ => obstacles.push(obstacle(
                    &format!("provider.aws.sshKeys.{index}"),
                    format!("{} has no key pair {name:?} with a public key", self.spec.region),
                    "correct the name, or paste the public key",
                )),
            }
        }
        Ok(keys)
    }
}

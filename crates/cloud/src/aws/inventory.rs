//! Lists the AWS resources that carry a cluster's name, and separates the cluster's own from those of others.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures::try_join;
use kubestead_spec::cloud_state::{self, Labels, label};
use kubestead_spec::{ClusterId, Diagnostic, Name};
use tokio::time::Instant;

use super::Aws;
use super::balancing::Balancing;
use super::query::{Query, ec2};
use super::xml::Element;

/// The suffix of the name of the machines' security group. `BALANCER` is that of the load balancer's group.
pub const NODES: &str = "nodes";
pub const BALANCER: &str = "balancer";

/// These methods read an EC2 resource as a `Describe` response gives it.
impl Element {
    pub(super) fn tags(&self) -> Labels {
        self.all("tagSet/item").into_iter().map(|tag| (tag.get("key").into(), tag.get("value").into())).collect()
    }

    pub(super) fn tag(&self, key: &str) -> &str {
        self.all("tagSet/item").into_iter().find(|tag| tag.get("key") == key).map_or("", |tag| tag.get("value"))
    }

    pub(super) fn owner(&self) -> Option<ClusterId> {
        self.tag(label::CLUSTER).parse().ok()
    }

    pub(super) fn node(&self) -> Option<Name> {
        self.tag(label::NODE).parse().ok()
    }

    /// Returns the state of an instance or a volume.
    pub(super) fn state(&self) -> &str {
        self.texts("instanceState/name").first().copied().unwrap_or(self.get("status"))
    }

    pub(super) fn is_alive(&self) -> bool {
        !matches!(self.state(), "shutting-down" | "terminated" | "deleting" | "deleted")
    }

    /// Returns the availability zone of an instance, a volume or a subnet.
    pub(super) fn zone(&self) -> &str {
        self.texts("placement/availabilityZone").first().copied().unwrap_or(self.get("availabilityZone"))
    }
}

/// Returns the live instances or volumes that have this cluster ID, by node name. Two for one node are an error, since
/// either may hold data.
pub fn by_node(things: &[Element], id: ClusterId, id_field: &str) -> Result<BTreeMap<Name, Element>> {
    let mut found = BTreeMap::new();
    for thing in things.iter().filter(|thing| thing.owner() == Some(id) && thing.is_alive()) {
        let Some(node) = thing.node() else { continue };
        if let Some(other) = found.insert(node.clone(), thing.clone()) {
            bail!(Diagnostic::new(
                format!(
                    "both {} and {} are tagged as {node} of this cluster",
                    other.get(id_field),
                    thing.get(id_field)
                ),
                format!("delete the wrong one, or take its {} tags off", label::PREFIX)
            ));
        }
    }
    Ok(found)
}

/// The AWS resources of one cluster. They all belong to `owner`, unless a field says otherwise.
#[derive(Default)]
pub struct Inventory {
    pub owner: Option<ClusterId>,
    pub servers: BTreeMap<Name, Element>,
    /// All of the cluster's instances, including those that are shutting down or terminated.
    pub instances: Vec<Element>,
    pub volumes: BTreeMap<Name, Element>,
    /// The cluster's VPCs, with the one in use first. A second one is left by a run that could not yet see the first.
    pub vpcs: Vec<Element>,
    pub gateways: Vec<Element>,
    pub subnets: Vec<Element>,
    pub tables: Vec<Element>,
    pub groups: Vec<Element>,
    pub balancing: Balancing,
    /// The subnets that the cluster file names, in the file's order. They do not belong to the cluster.
    pub borrowed: Vec<Element>,
    /// The availability zones in which the cluster should have a subnet of its own.
    pub zones: Vec<String>,
}

impl Aws {
    fn named(&self, action: &'static str) -> Query {
        ec2(action).filter(&format!("tag:{}", label::CLUSTER_NAME), [self.cluster.name()])
    }

    /// Returns the instances that are tagged with the cluster's name, from a listing that began after this call. All
    /// tasks that wait for instances share these listings.
    pub(super) async fn instances(&self) -> Result<Arc<Vec<Element>>> {
        let asked = Instant::now();
        let mut last = self.listing.lock().await;
        if let Some((_, instances)) = last.as_ref().filter(|(begun, _)| *begun > asked) {
            return Ok(instances.clone());
        }
        let begun = Instant::now();
        let found = self.client.list(self.named("DescribeInstances"), "reservationSet/item/instancesSet/item").await?;
        Ok(last.insert((begun, Arc::new(found))).1.clone())
    }

    /// Returns the volumes that are tagged with the cluster's name. They include the instances' own disks, which have
    /// no node tag.
    pub(super) async fn volumes(&self) -> Result<Vec<Element>> {
        self.client.list(self.named("DescribeVolumes"), "volumeSet/item").await
    }

    async fn borrowed(&self) -> Result<Vec<Element>> {
        let ids = &self.spec.subnet_ids;
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let found = self.client.list(ec2("DescribeSubnets").filter("subnet-id", ids), "subnetSet/item").await?;
        Ok(ids.iter().filter_map(|id| found.iter().find(|subnet| subnet.get("subnetId") == id).cloned()).collect())
    }

    /// Lists the resources that are tagged with the cluster's name. They may belong to another cluster of the same
    /// name, as [`cloud_state::owner`] describes.
    pub(super) async fn survey(&self, ours: Option<ClusterId>) -> Result<Inventory> {
        let list = |action, path| self.client.list(self.named(action), path);
        let (instances, volumes, vpcs, gateways, subnets, tables, groups, borrowed, zones) = try_join!(
            self.instances(),
            self.volumes(),
            list("DescribeVpcs", "vpcSet/item"),
            list("DescribeInternetGateways", "internetGatewaySet/item"),
            list("DescribeSubnets", "subnetSet/item"),
            list("DescribeRouteTables", "routeTableSet/item"),
            list("DescribeSecurityGroups", "securityGroupInfo/item"),
            self.borrowed(),
            self.wanted_zones(),
        )?;
        let machines = instances.iter().chain(&volumes).filter(|thing| thing.is_alive() && thing.node().is_some());
        let all = machines.chain([&vpcs, &gateways, &subnets, &tables, &groups].into_iter().flatten());
        let Some(id) = cloud_state::owner(all.filter_map(Element::owner), ours) else {
            return Ok(Inventory { borrowed, zones, ..Inventory::default() });
        };
        let own = |things: &[Element], id_field: &str| {
            let mut own: Vec<Element> = things.iter().filter(|thing| thing.owner() == Some(id)).cloned().collect();
            own.sort_by(|a, b| a.get(id_field).cmp(b.get(id_field)));
            own
        };
        let mut found = Inventory {
            owner: Some(id),
            servers: by_node(&instances, id, "instanceId")?,
            instances: own(&instances, "instanceId"),
            volumes: by_node(&volumes, id, "volumeId")?,
            vpcs: own(&vpcs, "vpcId"),
            gateways: own(&gateways, "internetGatewayId"),
            subnets: own(&subnets, "availabilityZone"),
            tables: own(&tables, "routeTableId"),
            groups: own(&groups, "groupId"),
            balancing: Balancing::default(),
            borrowed,
            zones,
        };
        found.vpcs.sort_by_key(|vpc| found.subnets.iter().all(|subnet| subnet.get("vpcId") != vpc.get("vpcId")));
        found.tables.sort_by_key(|table| table.all("associationSet/item").is_empty());
        // The load balancer's security group is created before it and deleted after it. So a cluster that has no such
        // group and wants no load balancer needs no permissions for Elastic Load Balancing.
        if self.cluster.spec.load_balancer.is_some() || found.group(BALANCER).is_some() {
            found.balancing = self.balancing(id).await?;
        }
        Ok(found)
    }

    /// Lists only the resources that have this cluster ID, never those of another cluster of the same name.
    pub(super) async fn inventory(&self, id: ClusterId) -> Result<Inventory> {
        let found = self.survey(Some(id)).await?;
        Ok(match found.owner {
            Some(owner) if owner == id => found,
            _ => Inventory { owner: Some(id), borrowed: found.borrowed, zones: found.zones, ..Inventory::default() },
        })
    }
}

impl Inventory {
    pub fn vpc(&self) -> Option<&str> {
        self.borrowed.first().or(self.vpcs.first()).map(|thing| thing.get("vpcId"))
    }

    /// Returns the security group whose name ends in `role`, which is [`NODES`] or [`BALANCER`].
    pub fn group(&self, role: &str) -> Option<&Element> {
        self.groups.iter().find(|group| group.get("groupName").rsplit('-').next() == Some(role))
    }

    pub fn group_id(&self, role: &str) -> Option<&str> {
        self.group(role).map(|group| group.get("groupId"))
    }

    /// Returns the subnets for new machines: one subnet ID for each zone, by the zone's name.
    pub fn places(&self) -> BTreeMap<&str, &str> {
        let own = self.subnets.iter().filter(|subnet| self.zones.iter().any(|zone| zone == subnet.zone()));
        let usable = own.chain(self.borrowed.iter().rev()).filter(|subnet| Some(subnet.get("vpcId")) == self.vpc());
        usable.map(|subnet| (subnet.zone(), subnet.get("subnetId"))).collect()
    }
}

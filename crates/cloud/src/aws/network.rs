//! Manages the cluster's VPC and its route to the internet, or checks the existing subnets that are used instead.

use std::collections::BTreeSet;

use kubestead_spec::cloud_state::{self, Labels};
use kubestead_spec::{Cidr, Diagnostic};

use super::Aws;
use super::inventory::Inventory;
use super::query::ec2;
use super::steps::Step;
use super::xml::Element;

pub const ANYWHERE: &str = "0.0.0.0/0";
/// Each subnet takes an eighth of the node range. For a /24 that gives the /27 that a load balancer needs.
const SUBNET_BITS: u8 = 3;

pub type Obstacle = (String, Diagnostic);

pub fn obstacle(field: &str, cause: String, cure: impl Into<String>) -> Obstacle {
    (format!("spec.{field}"), Diagnostic::new(cause, cure.into()))
}

fn range(thing: &Element) -> Option<Cidr> {
    thing.get("cidrBlock").parse().ok()
}

impl Aws {
    /// Returns the tags for a resource: the cluster's ID and name, and a `Name` for the AWS console.
    pub(super) fn tags(&self, found: &Inventory, name: impl ToString) -> Labels {
        let stamp = found.owner.map(|id| cloud_state::stamp(id, self.cluster.name())).unwrap_or_default();
        stamp.into_iter().chain([("Name".into(), name.to_string())]).collect()
    }

    /// Returns the zones that lack a subnet, each with the range for its new subnet, or `None` if no range is free.
    fn missing_subnets<'a>(&self, found: &'a Inventory) -> Vec<(&'a str, Option<Cidr>)> {
        let whole = self.cluster.node_range();
        let places = found.places();
        let taken: Vec<Cidr> = found.subnets.iter().filter_map(range).collect();
        let mut free = whole.subnets(whole.length() + SUBNET_BITS).filter(|part| !taken.contains(part));
        found
            .zones
            .iter()
            .filter(|zone| !places.contains_key(zone.as_str()))
            .map(|zone| (&**zone, free.next()))
            .collect()
    }

    pub(super) fn network_steps(&self, found: &Inventory) -> Vec<Step> {
        if !self.spec.subnet_ids.is_empty() {
            return Vec::new();
        }
        let name = self.cluster.name();
        let whole = self.cluster.node_range();
        let vpc = found.vpc();
        let tags = self.tags(found, name);
        let mut steps = Vec::new();
        if vpc.is_none() {
            // If the cluster has a subnet or a route table, its VPC exists and is only not listed yet.
            let is_new = found.subnets.is_empty() && found.tables.is_empty();
            let query = ec2("CreateVpc").with("CidrBlock", whole).tagged("vpc", &tags);
            steps.push(Step::make("VPC", whole, is_new.then_some(query)));
        }
        let attached = found.gateways.iter().find(|gateway| Some(gateway.get("attachmentSet/item/vpcId")) == vpc);
        let attached = attached.map(|gateway| gateway.get("internetGatewayId"));
        if attached.is_none() {
            let query = match found.gateways.iter().find(|gateway| gateway.all("attachmentSet/item").is_empty()) {
                None if vpc.is_none() && !found.gateways.is_empty() => None,
                None => Some(ec2("CreateInternetGateway").tagged("internet-gateway", &tags)),
                Some(gateway) => vpc.map(|vpc| {
                    ec2("AttachInternetGateway")
                        .with("InternetGatewayId", gateway.get("internetGatewayId"))
                        .with("VpcId", vpc)
                }),
            };
            steps.push(Step::make("internet gateway", name, query));
        }
        let table = found.tables.iter().find(|table| Some(table.get("vpcId")) == vpc);
        let on_table = |action| table.map(|table| ec2(action).with("RouteTableId", table.get("routeTableId")));
        let routes = table.map(|table| table.all("routeSet/item")).unwrap_or_default();
        let way_out = routes.into_iter().find(|route| route.get("destinationCidrBlock") == ANYWHERE);
        if way_out.is_none_or(|route| route.get("state") == "blackhole") {
            let query = match on_table(if way_out.is_some() { "ReplaceRoute" } else { "CreateRoute" }) {
                None => vpc.map(|vpc| ec2("CreateRouteTable").with("VpcId", vpc).tagged("route-table", &tags)),
                Some(query) => attached.map(|id| query.with("DestinationCidrBlock", ANYWHERE).with("GatewayId", id)),
            };
            steps.push(Step::make("route to the internet", ANYWHERE, query));
        }
        for (zone, part) in self.missing_subnets(found).into_iter().filter_map(|(zone, part)| Some((zone, part?))) {
            let query = ec2("CreateSubnet").with("AvailabilityZone", zone).with("CidrBlock", part);
            let query = query.tagged("subnet", &self.tags(found, format!("{name}-{zone}")));
            steps.push(Step::make(format!("subnet in {zone}"), part, vpc.map(|vpc| query.with("VpcId", vpc))));
        }
        let routed = table.map(|table| table.texts("associationSet/item/subnetId")).unwrap_or_default();
        for subnet in found.subnets.iter().filter(|subnet| Some(subnet.get("vpcId")) == vpc) {
            let id = subnet.get("subnetId");
            let what = format!("subnet in {}", subnet.zone());
            if !found.zones.iter().any(|zone| zone == subnet.zone()) {
                steps.push(Step::remove(what, subnet.get("cidrBlock"), [ec2("DeleteSubnet").with("SubnetId", id)]));
            } else if !routed.contains(&id) {
                let query = on_table("AssociateRouteTable").map(|query| query.with("SubnetId", id));
                steps.push(Step::make(format!("route of the {what}"), ANYWHERE, query));
            }
        }
        steps
    }

    fn borrowing_obstacles(&self, found: &Inventory) -> Vec<Obstacle> {
        let network = &self.cluster.spec.network;
        let mut obstacles = Vec::new();
        for (index, id) in self.spec.subnet_ids.iter().enumerate() {
            let mut refuse =
                |cause, cure| obstacles.push(obstacle(&format!("provider.aws.subnetIds.{index}"), cause, cure));
            let Some(subnet) = found.borrowed.iter().find(|subnet| subnet.get("subnetId") == id) else {
                refuse(format!("{} has no subnet {id}", self.spec.region), "check the ID, the region and the account");
                continue;
            };
            let Some(own) = range(subnet) else {
                refuse(format!("{id} has no IPv4 range"), "name a subnet that has one");
                continue;
            };
            if Some(subnet.get("vpcId")) != found.vpc() {
                refuse(format!("{id} is in another VPC than the first subnet"), "name subnets of one VPC");
            }
            for (field, other) in [("podCIDR", network.pod_cidr), ("serviceCIDR", network.service_cidr)] {
                if own.overlaps(other) {
                    refuse(
                        format!("{own} of {id} overlaps network.{field}, {other}"),
                        "choose another range or subnet",
                    );
                }
            }
        }
        obstacles
    }

    /// Returns the network settings in the cluster file that cannot be applied, such as changes that need a new
    /// cluster.
    pub(super) fn network_obstacles(&self, found: &Inventory) -> Vec<Obstacle> {
        let is_borrowed = !self.spec.subnet_ids.is_empty();
        let mut obstacles = self.borrowing_obstacles(found);
        let undo = "undo the change, or destroy the cluster first";
        let settled = found.vpcs.first().into_iter().chain(found.servers.values()).chain(&found.groups);
        // AWS may list the resources in a newly created VPC before it lists the VPC.
        let is_fresh = |vpc: &str| !is_borrowed && found.subnets.iter().any(|subnet| subnet.get("vpcId") == vpc);
        let mut settled = settled.map(|thing| thing.get("vpcId"));
        if !obstacles.is_empty() {
            return obstacles;
        } else if let Some(vpc) = settled.find(|vpc| Some(*vpc) != found.vpc() && !is_fresh(vpc)) {
            let cause = format!("the cluster is in {vpc}, and cannot move to another VPC");
            return vec![obstacle("provider.aws.subnetIds", cause, undo)];
        } else if is_borrowed && !found.vpcs.is_empty() {
            return vec![obstacle("provider.aws.subnetIds", "the cluster has a VPC of its own".into(), undo)];
        }
        if let Some(own) = found.vpcs.first().and_then(range).filter(|own| *own != self.cluster.node_range()) {
            obstacles.push(obstacle("network.nodeCIDR", format!("the VPC has {own}, and that cannot change"), undo));
        } else if self.missing_subnets(found).iter().any(|(_, part)| part.is_none()) {
            obstacles.push(obstacle("provider.aws.zones", "the VPC has room for 8 subnets".into(), "list fewer zones"));
        }
        let (field, key, kept): (_, _, BTreeSet<&str>) = if is_borrowed {
            ("subnetIds", "SubnetId", self.spec.subnet_ids.iter().map(String::as_str).collect())
        } else {
            ("zones", "ZoneName", found.zones.iter().map(String::as_str).collect())
        };
        let servers = found
            .servers
            .iter()
            .map(|(node, server)| (node.to_string(), if is_borrowed { server.get("subnetId") } else { server.zone() }));
        let is_served = |zone: &str| found.borrowed.iter().any(|subnet| subnet.zone() == zone);
        let volumes = found.volumes.iter().filter(|(_, volume)| !is_served(volume.zone()));
        let volumes = volumes.map(|(node, volume)| (format!("the volume of {node}"), volume.zone()));
        let legs =
            found.balancing.balancer.iter().flat_map(|own| own.texts(&format!("AvailabilityZones/member/{key}")));
        let mut left = BTreeSet::new();
        for (what, place) in servers.chain(volumes).chain(legs.map(|place| ("the load balancer".into(), place))) {
            if !kept.contains(place) && left.insert(place) {
                let cause = format!("{what} is in {place}, which the file leaves out");
                obstacles.push(obstacle(
                    &format!("provider.aws.{field}"),
                    cause,
                    format!("have `{field}` cover {place}"),
                ));
            }
        }
        obstacles
    }
}

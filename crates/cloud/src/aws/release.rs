//! Deletes the machines' shared resources, and finds what would prevent that.

use anyhow::{Result, ensure};
use futures::try_join;
use kubestead_spec::ClusterId;

use super::inventory::Inventory;
use super::network::ANYWHERE;
use super::query::ec2;
use super::steps::Step;
use super::xml::Element;
use super::{Aws, balancer};

fn steps(found: &Inventory) -> Vec<Step> {
    // The load balancer is removed first. It takes a while to release its security group, and until then it needs the
    // other resources.
    let mut steps = balancer::removal(found);
    let dying = found.instances.iter().filter(|instance| instance.state() == "shutting-down");
    steps.extend(dying.map(|instance| Step::remove(format!("end of {}", instance.get("instanceId")), "", [])));
    if !steps.is_empty() {
        return steps;
    }
    let mut remove = |what: &str, id: &str, query| steps.push(Step::remove(format!("{what} {id}"), id, [query]));
    for id in found.groups.iter().map(|group| group.get("groupId")) {
        remove("security group", id, ec2("DeleteSecurityGroup").with("GroupId", id));
    }
    // AWS refuses to delete a subnet that is in use. Subnets are deleted first, so that the route to the internet is
    // deleted only once nothing can need it.
    for id in found.subnets.iter().map(|subnet| subnet.get("subnetId")) {
        remove("subnet", id, ec2("DeleteSubnet").with("SubnetId", id));
    }
    for table in &found.tables {
        let id = table.get("routeTableId");
        for link in table.texts("associationSet/item/routeTableAssociationId") {
            remove("route table", id, ec2("DisassociateRouteTable").with("AssociationId", link));
        }
        remove("route table", id, ec2("DeleteRouteTable").with("RouteTableId", id));
    }
    for gateway in &found.gateways {
        let id = gateway.get("internetGatewayId");
        for vpc in gateway.texts("attachmentSet/item/vpcId") {
            remove(
                "internet gateway",
                id,
                ec2("DetachInternetGateway").with("InternetGatewayId", id).with("VpcId", vpc),
            );
        }
        remove("internet gateway", id, ec2("DeleteInternetGateway").with("InternetGatewayId", id));
    }
    for id in found.vpcs.iter().map(|vpc| vpc.get("vpcId")) {
        remove("VPC", id, ec2("DeleteVpc").with("VpcId", id));
    }
    steps
}

impl Aws {
    async fn within(&self, action: &'static str, path: &str, filter: &str, ids: &[&str]) -> Result<Vec<Element>> {
        if ids.is_empty() { Ok(Vec::new()) } else { self.client.list(ec2(action).filter(filter, ids), path).await }
    }

    /// Describes what others have put into the cluster's VPC or, in a borrowed VPC, into the cluster's security groups.
    pub(super) async fn strangers(&self, found: &Inventory) -> Result<Vec<String>> {
        let vpcs: Vec<&str> = found.vpcs.iter().map(|vpc| vpc.get("vpcId")).collect();
        let own_groups: Vec<&str> = found.groups.iter().map(|group| group.get("groupId")).collect();
        let (filter, ids) = if vpcs.is_empty() { ("group-id", &own_groups) } else { ("vpc-id", &vpcs) };
        let (interfaces, subnets, tables, groups) = try_join!(
            self.within("DescribeNetworkInterfaces", "networkInterfaceSet/item", filter, ids),
            self.within("DescribeSubnets", "subnetSet/item", "vpc-id", &vpcs),
            self.within("DescribeRouteTables", "routeTableSet/item", "vpc-id", &vpcs),
            self.within("DescribeSecurityGroups", "securityGroupInfo/item", "vpc-id", &vpcs),
        )?;
        let is_foreign = |thing: &&Element| thing.owner() != found.owner;
        let mut strangers = found.balancing.undeletable();
        let of_balancer = format!("ELB net/{}/", self.balancer_name(found.owner));
        for interface in interfaces.iter().filter(is_foreign) {
            let user = interface.get("attachment/instanceId");
            let description = interface.get("description");
            let is_primary = interface.get("attachment/deviceIndex") == "0";
            if !(description.starts_with(&of_balancer)
                || is_primary && found.instances.iter().any(|own| own.get("instanceId") == user))
            {
                let name = [user, description].into_iter().find(|name| !name.is_empty()).unwrap_or("nothing");
                strangers.push(format!("{} of {name} uses the cluster's network", interface.get("networkInterfaceId")));
            }
        }
        // A VPC is created with a main route table and a default security group, which are deleted with it.
        let tables = tables.iter().filter(|table| !table.texts("associationSet/item/main").contains(&"true"));
        let groups = groups.iter().filter(|group| group.get("groupName") != "default");
        let inside = subnets.iter().filter(is_foreign).map(|subnet| subnet.get("subnetId"));
        let inside = inside.chain(tables.filter(is_foreign).map(|table| table.get("routeTableId")));
        let inside = inside.chain(groups.filter(is_foreign).map(|group| group.get("groupId")));
        strangers.extend(inside.map(|id| format!("{id} is in the cluster's VPC, and is not the cluster's")));
        for route in found.tables.iter().flat_map(|table| table.all("routeSet/item")) {
            let to = ["destinationCidrBlock", "destinationPrefixListId", "destinationIpv6CidrBlock"]
                .map(|field| route.get(field))
                .concat();
            if route.get("gatewayId") != "local" && to != ANYWHERE {
                strangers.push(format!("the cluster's route table has someone else's route to {to}"));
            }
        }
        for gateway in &found.gateways {
            let others = gateway.texts("attachmentSet/item/vpcId").into_iter().filter(|vpc| !vpcs.contains(vpc));
            strangers.extend(others.map(|vpc| format!("{vpc} uses the cluster's internet gateway")));
        }
        Ok(strangers)
    }

    pub(super) async fn take_down(&self, id: ClusterId) -> Result<()> {
        let found = self.inventory(id).await?;
        let alive = found.instances.iter().filter(|instance| instance.is_alive());
        let mut obstacles: Vec<String> =
            alive.map(|instance| format!("{} is still there", instance.get("instanceId"))).collect();
        obstacles.extend(self.strangers(&found).await?);
        ensure!(obstacles.is_empty(), "the cluster's network stays, since {}", obstacles.join("; "));
        self.converge(id, |found| Ok(steps(found))).await.map(drop)
    }
}

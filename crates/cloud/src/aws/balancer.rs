//! Plans the steps for the network load balancer, which has a listener and a target group for each port.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kubestead_spec::cloud_state::{Labels, label};
use kubestead_spec::cluster::Protocol;
use kubestead_spec::layout::CONTROL_PLANE_GROUP;
use kubestead_spec::layout::port;

use super::Aws;
use super::balancing::{Balancing, TargetGroup, WHAT, group_prefix};
use super::firewall::{Rule, rule_steps, rules};
use super::inventory::{BALANCER, Inventory, NODES};
use super::network::{ANYWHERE, Obstacle, obstacle};
use super::query::{Query, elb};
use super::steps::Step;
use super::xml::Element;

const CROSS_ZONE: &str = "load_balancing.cross_zone.enabled";

/// One load balancer port that the cluster file asks for.
struct Route {
    group: String,
    protocol: Protocol,
    listen: u16,
    destination: u16,
    is_api: bool,
}

impl Route {
    /// Returns the port of the health check. AWS has no health check for UDP, so for a UDP port a node counts as
    /// healthy while its kubelet answers.
    fn checked_port(&self) -> u16 {
        if self.protocol == Protocol::Udp { port::KUBELET } else { self.destination }
    }

    fn create_group(&self, vpc: &str) -> Query {
        let query =
            elb("CreateTargetGroup").with("Name", &self.group).with("VpcId", vpc).with("TargetType", "instance");
        let query = query.with("Protocol", self.protocol.name().to_uppercase()).with("Port", self.destination);
        let query = query.with("HealthCheckPort", self.checked_port()).with("HealthCheckIntervalSeconds", 10);
        let query = query
            .with("HealthCheckTimeoutSeconds", 5)
            .with("HealthyThresholdCount", 2)
            .with("UnhealthyThresholdCount", 2);
        if self.is_api {
            query.with("HealthCheckProtocol", "HTTPS").with("HealthCheckPath", "/readyz")
        } else {
            query.with("HealthCheckProtocol", "TCP")
        }
    }

    /// Returns the requests that create this port's listener. The target group's attributes are set first, so an
    /// existing listener proves that they are set.
    fn create_listener(&self, balancer: &str, group: &str, tags: &Labels) -> Vec<Query> {
        // If the client's address were preserved, a node that the load balancer routes back to itself would drop its
        // own packets.
        let hairpin = [("preserve_client_ip.enabled".into(), "false".into())].into();
        let attributes =
            elb("ModifyTargetGroupAttributes").with("TargetGroupArn", group).pairs("Attributes.member", &hairpin);
        let listener = elb("CreateListener").with("LoadBalancerArn", balancer).pairs("Tags.member", tags);
        let listener = listener.with("Protocol", self.protocol.name().to_uppercase()).with("Port", self.listen);
        let listener = listener
            .with("DefaultActions.member.1.Type", "forward")
            .with("DefaultActions.member.1.TargetGroupArn", group);
        if self.protocol == Protocol::Tcp { vec![attributes, listener] } else { vec![listener] }
    }
}

fn targets(action: &'static str, group: &TargetGroup, server: &Element) -> Query {
    elb(action).with("TargetGroupArn", &group.arn).with("Targets.member.1.Id", server.get("instanceId"))
}

impl Balancing {
    /// Returns the steps that delete the cluster's listeners and target groups, except those of `routes`.
    fn pruning(&self, routes: &[Route]) -> Vec<Step> {
        let mut steps = Vec::new();
        for (name, group) in self.groups.iter().filter(|(name, _)| routes.iter().all(|route| route.group != **name)) {
            for listener in self.listeners.iter().filter(|listener| self.group_of(listener) == Some(name)) {
                let query = elb("DeleteListener").with("ListenerArn", listener.get("ListenerArn"));
                steps.push(Step::remove(format!("{WHAT}'s port"), listener.get("Port"), [query]));
            }
            steps.push(Step::remove(
                "target group",
                name,
                [elb("DeleteTargetGroup").with("TargetGroupArn", &group.arn)],
            ));
        }
        steps
    }
}

/// Returns the steps that delete the load balancer with its listeners, target groups, firewall rules and security
/// group.
pub fn removal(found: &Inventory) -> Vec<Step> {
    let mut steps = found.balancing.pruning(&[]);
    steps.extend(found.balancing.balancer.iter().map(|own| {
        let query = elb("DeleteLoadBalancer").with("LoadBalancerArn", own.get("LoadBalancerArn"));
        Step::remove(WHAT, own.get("DNSName"), [query])
    }));
    steps.extend(rule_steps("firewall", found.group_id(NODES), &found.node_rules().0, &BTreeSet::new()));
    steps.extend(
        found.group_id(BALANCER).map(|id| {
            Step::remove("security group", id, [super::query::ec2("DeleteSecurityGroup").with("GroupId", id)])
        }),
    );
    steps
}

impl Aws {
    fn routes(&self, found: &Inventory) -> Vec<Route> {
        let Some(spec) = &self.cluster.spec.load_balancer else { return Vec::new() };
        let prefix = group_prefix(found.owner);
        let group = format!("{prefix}api");
        let protocol = Protocol::Tcp;
        let api =
            spec.api.then_some(Route { group, protocol, listen: port::API, destination: port::API, is_api: true });
        // A target group's protocol and port cannot change, so they are part of its name.
        let others = spec.ports.iter().map(|port| {
            let protocol = port.protocol;
            let listen = port.listen;
            let destination = port.destination();
            let group = format!("{prefix}{}-{listen}-{destination}", protocol.name());
            Route { group, protocol, listen, destination, is_api: false }
        });
        api.into_iter().chain(others).collect()
    }

    fn serves(&self, route: &Route, server: &Element) -> bool {
        let is_control_plane = server.tag(label::GROUP) == CONTROL_PLANE_GROUP;
        if route.is_api { is_control_plane } else { !is_control_plane || self.cluster.control_plane_runs_workloads() }
    }

    /// Registers a running instance with each existing target group that it should serve.
    pub(super) async fn enrol(&self, found: &Inventory, server: &Element) -> Result<()> {
        for route in self.routes(found).iter().filter(|route| self.serves(route, server)) {
            if let Some(group) = found.balancing.groups.get(&route.group) {
                self.client.change(&targets("RegisterTargets", group, server)).await?;
            }
        }
        Ok(())
    }

    fn access_steps(&self, found: &Inventory, routes: &[Route]) -> Vec<Step> {
        let own = found.group_id(BALANCER);
        let mut outside = BTreeSet::new();
        let mut inside = BTreeSet::new();
        for route in routes {
            let api = self.cluster.spec.firewall.api.iter().map(ToString::to_string);
            let sources = if route.is_api { api.collect() } else { vec![ANYWHERE.to_owned()] };
            outside.extend(sources.iter().map(|from| Rule::from_range(route.protocol, route.listen.into(), from)));
            for (protocol, port) in [(route.protocol, route.destination), (Protocol::Tcp, route.checked_port())] {
                inside.insert(Rule::from_group(protocol, port, own.unwrap_or("the balancer")));
            }
        }
        let mut steps = Vec::from_iter(self.group_step(found, BALANCER));
        steps.extend(rule_steps("load balancer's firewall", own, &rules(found.group(BALANCER)), &outside));
        steps.extend(rule_steps("firewall", own.and(found.group_id(NODES)), &found.node_rules().0, &inside));
        steps
    }

    fn body_steps(&self, found: &Inventory) -> Vec<Step> {
        let places = found.places();
        let mut steps = Vec::new();
        let Some(own) = &found.balancing.balancer else {
            let query = elb("CreateLoadBalancer").with("Name", self.balancer_name(found.owner)).with("Type", "network");
            let query = query.with("Scheme", "internet-facing").list("Subnets.member.#", places.values());
            let query = query.pairs("Tags.member", &self.tags(found, self.cluster.name()));
            let query = found.group_id(BALANCER).map(|group| query.with("SecurityGroups.member.1", group));
            return vec![Step::make(WHAT, "network", query)];
        };
        let change = |action| elb(action).with("LoadBalancerArn", own.get("LoadBalancerArn"));
        if found.balancing.attributes.get(CROSS_ZONE).is_none_or(|value| value != "true") {
            let query = change("ModifyLoadBalancerAttributes")
                .pairs("Attributes.member", &[(CROSS_ZONE.into(), "true".into())].into());
            steps.push(Step::make(format!("{WHAT}'s reach"), "across zones", [query]));
        }
        let legs = own.all("AvailabilityZones/member");
        let legs: BTreeMap<&str, &str> = legs.iter().map(|leg| (leg.get("ZoneName"), leg.get("SubnetId"))).collect();
        let zones = found.zones.iter().map(String::as_str).chain(places.keys().copied());
        for zone in zones.filter(|zone| !legs.contains_key(zone)) {
            let all: BTreeMap<_, _> = places.iter().chain(&legs).collect();
            let query = places.contains_key(zone).then(|| change("SetSubnets").list("Subnets.member.#", all.values()));
            steps.push(Step::make(format!("{WHAT}'s zone"), zone, query));
        }
        if own.get("State/Code") == "provisioning" {
            steps.push(Step::make(WHAT, "network", []));
        }
        steps
    }

    fn route_steps(&self, found: &Inventory, route: &Route) -> Vec<Step> {
        let have = &found.balancing;
        let tags = self.tags(found, self.cluster.name());
        let mut steps = Vec::new();
        let group = have.groups.get(&route.group);
        let listen = route.listen;
        if have.listeners.iter().all(|listener| have.group_of(listener) != Some(&route.group)) {
            let queries = match (group, &have.balancer) {
                (None, _) => Vec::from_iter(found.vpc().map(|vpc| route.create_group(vpc).pairs("Tags.member", &tags))),
                (Some(group), Some(own)) => route.create_listener(own.get("LoadBalancerArn"), &group.arn, &tags),
                (Some(_), None) => Vec::new(),
            };
            let value = format!("{} {listen} to {}", route.protocol.name(), route.destination);
            steps.push(Step::make(format!("{WHAT}'s port"), value, queries));
        }
        for (node, server) in &found.servers {
            let what = format!("target of port {listen}");
            let is_target = group.is_some_and(|group| group.targets.iter().any(|id| id == server.get("instanceId")));
            let query = |action| group.map(|group| targets(action, group, server));
            // AWS takes only running machines as targets. A stopped one is added when it starts.
            match (self.serves(route, server), is_target, server.state()) {
                (true, false, "running") => steps.push(Step::make(what, node, query("RegisterTargets"))),
                (true, false, "pending") => steps.push(Step::make(what, node, [])),
                (false, true, _) => steps.push(Step::remove(what, node, query("DeregisterTargets"))),
                _ => {}
            }
        }
        steps
    }

    pub(super) fn balancer_steps(&self, found: &Inventory) -> Vec<Step> {
        let routes = self.routes(found);
        if routes.is_empty() {
            return removal(found);
        }
        let parts = [self.access_steps(found, &routes), self.body_steps(found), found.balancing.pruning(&routes)];
        parts.into_iter().chain(routes.iter().map(|route| self.route_steps(found, route))).flatten().collect()
    }

    pub(super) fn balancer_obstacles(&self, found: &Inventory) -> Vec<Obstacle> {
        let have = &found.balancing;
        let routes = self.routes(found);
        let causes = if routes.is_empty() {
            have.undeletable()
        } else {
            let is_needed = |name: &&String| {
                **name == self.balancer_name(found.owner) || routes.iter().any(|route| route.group == **name)
            };
            let names =
                have.taken.iter().filter(is_needed).map(|name| format!("{name} exists, and is not this cluster's"));
            let ports =
                have.foreign_ports().filter(|port| routes.iter().any(|route| route.listen.to_string() == *port));
            let failed = have.balancer.iter().filter(|own| own.get("State/Code") == "failed");
            names
                .chain(ports.map(|port| format!("someone else's listener has port {port}")))
                .chain(failed.map(|own| format!("AWS could not set up the {WHAT}: {}", own.get("State/Reason"))))
                .collect()
        };
        causes
            .into_iter()
            .map(|cause| obstacle("loadBalancer", cause, "clear that up in AWS, or undo the change"))
            .collect()
    }
}

//! Lists the cluster's load balancer with its listeners and target groups.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::future::{try_join, try_join_all};
use kubestead_spec::ClusterId;
use kubestead_spec::cloud_state::{Balancer, Labels, label};

use super::query::{Query, elb};
use super::xml::Element;
use super::{Aws, fault};

pub const WHAT: &str = "load balancer";
/// The largest number of resources that one `DescribeTags` request accepts.
const TAGS_AT_ONCE: usize = 20;

/// The cluster's resources in Elastic Load Balancing.
#[derive(Default)]
pub struct Balancing {
    pub balancer: Option<Element>,
    pub attributes: Labels,
    /// All listeners on the cluster's load balancer, including those that someone else added.
    pub listeners: Vec<Element>,
    /// The cluster's target groups, by name.
    pub groups: BTreeMap<String, TargetGroup>,
    /// The names that this cluster would use, but that belong to someone else's load balancer or target group. If asked
    /// to create a resource with one of these names, AWS would return the existing one.
    pub taken: Vec<String>,
}

pub struct TargetGroup {
    pub arn: String,
    pub targets: Vec<String>,
}

/// Returns the start of the names of a cluster's load balancer and target groups.
pub fn group_prefix(id: Option<ClusterId>) -> String {
    format!("ks-{}-", id.map(|id| id.short()).unwrap_or_default())
}

impl Balancing {
    pub fn summary(&self) -> Option<Balancer> {
        let own = self.balancer.as_ref()?;
        let given = |field| Some(own.get(field).to_owned()).filter(|text| !text.is_empty());
        let address = given("DNSName").map(|name| name.to_lowercase());
        Some(Balancer { id: own.get("LoadBalancerArn").into(), address, alias_zone: given("CanonicalHostedZoneId") })
    }

    /// Returns the name of the cluster's target group that a listener forwards to. `None` means that the listener is
    /// someone else's.
    pub fn group_of(&self, listener: &Element) -> Option<&str> {
        let arn = listener.search("TargetGroupArn")?;
        self.groups.iter().find(|(_, group)| group.arn == arn).map(|(name, _)| name.as_str())
    }

    pub fn foreign_ports(&self) -> impl Iterator<Item = &str> {
        self.listeners.iter().filter(|listener| self.group_of(listener).is_none()).map(|listener| listener.get("Port"))
    }

    pub fn undeletable(&self) -> Vec<String> {
        let is_protected = self.attributes.get("deletion_protection.enabled").is_some_and(|value| value == "true");
        let foreign = self.foreign_ports().map(|port| format!("the {WHAT} has someone else's listener on port {port}"));
        let mut reasons: Vec<String> = foreign.collect();
        if is_protected {
            reasons.push(format!("the {WHAT} is protected from deletion"));
        }
        reasons
    }
}

impl Aws {
    /// Returns the name of the cluster's load balancer, which has at most 32 characters.
    pub(super) fn balancer_name(&self, id: Option<ClusterId>) -> String {
        format!("{}{:.20}", group_prefix(id), self.cluster.name()).trim_end_matches('-').into()
    }

    pub(super) async fn balancing(&self, id: ClusterId) -> Result<Balancing> {
        let named = elb("DescribeLoadBalancers").with("Names.member.1", self.balancer_name(Some(id)));
        let (balancers, mut groups) = try_join(
            self.unless_gone(named, "LoadBalancers/member"),
            self.client.list(elb("DescribeTargetGroups"), "TargetGroups/member"),
        )
        .await?;
        groups.retain(|group| group.get("TargetGroupName").starts_with(&group_prefix(Some(id))));
        let arns = balancers.iter().map(|own| own.get("LoadBalancerArn"));
        let arns: Vec<&str> = arns.chain(groups.iter().map(|group| group.get("TargetGroupArn"))).collect();
        let mut found = Balancing::default();
        let mut ours = BTreeSet::new();
        for some in arns.chunks(TAGS_AT_ONCE) {
            // A resource that was listed a moment ago may be unknown to this request. That error says nothing about the
            // other resources, so they are then asked for one by one.
            let query = elb("DescribeTags").list("ResourceArns.member.#", some);
            let answer = match self.client.send(&query, true).await {
                Err(error) if fault::is_unknown_id(&error) => self.tags_one_by_one(some).await?,
                answer => answer?.all("TagDescriptions/member").into_iter().cloned().collect(),
            };
            for entry in answer {
                let is_stamp = |tag: &&Element| tag.get("Key") == label::CLUSTER && tag.get("Value") == id.to_string();
                ours.insert((entry.get("ResourceArn").to_owned(), entry.all("Tags/member").iter().any(is_stamp)));
            }
        }
        let mut is_ours = |thing: &Element, kind: &str| {
            let arn = thing.get(&format!("{kind}Arn")).to_owned();
            if ours.contains(&(arn.clone(), false)) {
                found.taken.push(thing.get(&format!("{kind}Name")).into());
            }
            ours.contains(&(arn, true))
        };
        groups.retain(|group| is_ours(group, "TargetGroup"));
        found.balancer = balancers.into_iter().find(|own| is_ours(own, "LoadBalancer"));
        found.groups = try_join_all(groups.iter().map(|group| self.target_group(group))).await?.into_iter().collect();
        if let Some(own) = &found.balancer {
            let about =
                |action, path| self.unless_gone(elb(action).with("LoadBalancerArn", own.get("LoadBalancerArn")), path);
            let (listeners, attributes) = try_join(
                about("DescribeListeners", "Listeners/member"),
                about("DescribeLoadBalancerAttributes", "Attributes/member"),
            )
            .await?;
            found.listeners = listeners;
            found.attributes =
                attributes.iter().map(|pair| (pair.get("Key").into(), pair.get("Value").into())).collect();
        }
        Ok(found)
    }

    async fn unless_gone(&self, query: Query, path: &str) -> Result<Vec<Element>> {
        self.client
            .list(query, path)
            .await
            .or_else(|error| if fault::is_unknown_id(&error) { Ok(Vec::new()) } else { Err(error) })
    }

    async fn tags_one_by_one(&self, arns: &[&str]) -> Result<Vec<Element>> {
        let one =
            |arn| self.unless_gone(elb("DescribeTags").with("ResourceArns.member.1", arn), "TagDescriptions/member");
        Ok(try_join_all(arns.iter().map(one).collect::<Vec<_>>()).await?.concat())
    }

    async fn target_group(&self, group: &Element) -> Result<(String, TargetGroup)> {
        let arn = group.get("TargetGroupArn").to_owned();
        let query = elb("DescribeTargetHealth").with("TargetGroupArn", &arn);
        let health = self.unless_gone(query, "TargetHealthDescriptions/member").await?;
        let kept = health.iter().filter(|target| !target.get("TargetHealth/State").ends_with("draining"));
        let targets = kept.map(|target| target.get("Target/Id").into()).collect();
        Ok((group.get("TargetGroupName").into(), TargetGroup { arn, targets }))
    }
}

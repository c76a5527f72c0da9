//! Completes the documents that steps send to nodes.
//!
//! A plan holds no secrets, and cannot know what its own steps will find out, such as the address of a new machine.
//! These functions fill that in when a step runs. They refuse if the result differs from the plan in anything else, so
//! a node gets nothing that was not shown and checked.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use kubestead_spec::cluster::Cluster;
use kubestead_spec::lock::Release;
use kubestead_spec::node::NodeSpec;
use kubestead_spec::roster::{Founding, Member, Roster};
use kubestead_spec::{Interval, Name};

use crate::nodespec::{next_spec, tokens};
use crate::{
    Binaries, Desired, Learned, Observed, Payload, PlannedRoster, PlannedSpec, Refusal, Step, changes_between, diff,
    roster,
};

const PLAN_AGAIN: &str = "it was not sent; run this again, which plans from what is there now";

/// The flags of etcd and the API server that hold the node's own address.
const ETCD_ADDRESS_FLAGS: [&str; 4] =
    ["listen-client-urls", "advertise-client-urls", "listen-peer-urls", "initial-advertise-peer-urls"];
const API_ADDRESS_FLAG: &str = "advertise-address";

/// A node's whole spec, and what else the executor needs in order to send it.
pub struct Completed<'a> {
    pub spec: NodeSpec,
    /// The release that has the spec's binaries.
    pub release: &'a Release,
    pub health_timeout: Interval,
}

/// Returns the whole spec of a node's next generation, with its secrets and its place in `roster`. `planned` is `None`
/// if the planner could not build the spec, since earlier steps generate its secrets or lock its release.
pub fn spec<'a>(
    desired: &'a Desired,
    observed: &Observed,
    roster: &Roster,
    node: &Name,
    binaries: Binaries,
    planned: Option<&PlannedSpec>,
) -> Result<Completed<'a>, Refusal> {
    let Some((declared, member)) = observed.describe(&desired.cluster, node).zip(roster.members.get(node)) else {
        return Err(Refusal::new(format!("{node} is not in the roster"), PLAN_AGAIN));
    };
    let arch = observed.arch(node);
    let Some(release) = desired.locked(binaries.release, arch) else {
        return Err(Refusal::new(format!("cluster.lock has no release for {node}"), PLAN_AGAIN));
    };
    let spec = next_spec(desired, observed, release, &declared, member, binaries.part)?;
    // A new machine may have another architecture than the one that it replaces, and so other binaries.
    if let Some(planned) = planned.filter(|planned| planned.arch == arch) {
        require_planned_spec(&spec, &desired.learned, planned)?;
    }
    Ok(Completed { spec, release, health_timeout: desired.cluster.rollout(declared.pool).health_timeout })
}

fn require_planned_spec(spec: &NodeSpec, learned: &Learned, planned: &PlannedSpec) -> Result<(), Refusal> {
    let node = &spec.name;
    let knows_address = planned.spec.name == *node && !planned.spec.address.is_unspecified();
    if knows_address && planned.spec.address != spec.address {
        let cause = format!("{node} has the address {}, and the plan has {}", spec.address, planned.spec.address);
        return Err(Refusal::new(cause, PLAN_AGAIN));
    }
    let from_cloud = [learned, &planned.learned];
    let actual = settled_part(spec.redacted(), from_cloud);
    let expected = NodeSpec { name: node.clone(), ..settled_part(NodeSpec::clone(&planned.spec), from_cloud) };
    if actual == expected {
        return Ok(());
    }
    let mut cause = format!("the configuration for {node} is no longer the one that was planned");
    let changes = changes_between(&diff::settings(&expected), &diff::settings(&actual));
    if !changes.is_empty() {
        let settings: Vec<String> = changes.iter().map(|change| change.setting.to_string()).collect();
        cause += &format!(": it differs in {}", settings.join(", "));
    }
    Err(Refusal::new(cause, PLAN_AGAIN))
}

/// Returns a spec without the values that only the run can settle.
fn settled_part(mut spec: NodeSpec, from_cloud: [&Learned; 2]) -> NodeSpec {
    // The address and the pod range come from the roster.
    let address = std::mem::replace(&mut spec.address, Ipv4Addr::UNSPECIFIED).to_string();
    if let Some(network) = &mut spec.network {
        network.range = network.cluster;
    }
    if let Some(exempt) = spec.host.proxy.as_mut().map(|proxy| &mut proxy.exempt)
        && let Some(own) = exempt.iter().position(|entry| *entry == address)
    {
        exempt.remove(own);
    }
    if let Some(etcd) = &mut spec.components.etcd {
        etcd.flags.retain(|flag, _| !ETCD_ADDRESS_FLAGS.contains(&flag.as_str()));
    }
    if let Some(api_server) = &mut spec.components.api_server {
        api_server.flags.remove(API_ADDRESS_FLAG);
        // The accepted tokens follow from what the other API servers run at this moment, including the new ones.
        api_server.flags.remove(tokens::ISSUER);
        api_server.flags.remove(tokens::AUDIENCES);
    }
    // The cloud is read again after each stage, and an earlier step may have created the balancer.
    for learned in from_cloud {
        spec.host.ssh_keys.retain(|key| !learned.operator_keys.contains(key));
        if let Some(certificates) = &mut spec.certificates {
            certificates.api_names.retain(|name| learned.balancer.as_ref() != Some(name));
        }
    }
    spec
}

/// Returns the roster for a stage, with the identities and addresses that the stages before it have found out.
pub fn roster(cluster: &Cluster, observed: &Observed, stage: &[Step]) -> Result<Roster, Refusal> {
    let roster = roster::next(cluster, observed);
    // All steps of a stage send the same roster.
    if let Some(Payload::Roster(planned)) = stage.first().and_then(|step| step.payload.as_ref()) {
        require_planned_members(&roster, planned)?;
    }
    Ok(roster)
}

/// Refuses a roster with a node that the plan does not know, or that gives a running node another place than planned.
/// Keys and stages of encryption are not compared, since nodes move through those as the plan runs.
fn require_planned_members(roster: &Roster, planned: &PlannedRoster) -> Result<(), Refusal> {
    let place = |member: &Member| (member.pool.clone(), member.address, member.pod_range);
    for (name, member) in roster.members.iter().filter(|(name, _)| !planned.unsettled.contains(*name)) {
        let cause = match planned.roster.members.get(name) {
            Some(expected) if place(expected) == place(member) => continue,
            Some(_) => format!("the roster would give {name} another pool, address or pod range than the plan has"),
            // The control plane admits these nodes by itself.
            None if member.joined => continue,
            None => format!("the roster would list {name}, which the plan does not know of"),
        };
        return Err(Refusal::new(cause, PLAN_AGAIN));
    }
    Ok(())
}

/// Returns the record that founds etcd on the planned members. It reuses the record that a killed run left for
/// the same members, and otherwise makes one with `token`.
pub fn founding(observed: &Observed, founders: &[Name], token: String) -> Result<Founding, Refusal> {
    let mut members = BTreeMap::new();
    for name in founders {
        let Some(address) = observed.machines.get(name).and_then(|machine| machine.address) else {
            return Err(Refusal::new(
                format!("{name} is to be a founding member of etcd, but has no address"),
                PLAN_AGAIN,
            ));
        };
        members.insert(name.clone(), address);
    }
    let mut records = observed.reports().filter_map(|(_, report)| report.founding.as_ref());
    Ok(records.find(|record| record.members == members).cloned().unwrap_or(Founding {
        token,
        members,
        existing: false,
    }))
}

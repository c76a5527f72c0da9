//! Planning for what only a cloud's machines have: claims, machine types, images and a load balancer.

use std::collections::BTreeMap;

use kubestead_spec::Name;
use kubestead_spec::cloud_state::{CloudState, Edit, Server, label};
use kubestead_spec::cluster::{NodeDecl, Provider};

use crate::nodespec::needs::no_agent;
use crate::planner::picture::Picture;
use crate::planner::wanted::Wanted;
use crate::{Action, Change, Class, Desired, Disruption, Observed, Operation, Refusal, Setting, Step, hosts};

pub fn changes(edits: &[Edit]) -> Vec<Change> {
    edits.iter().map(|edit| Change::live(Setting::other(&edit.what), edit.old.clone(), edit.new.clone())).collect()
}

fn change(setting: &str, old: Option<&str>, new: Option<&str>, class: Class) -> Change {
    Change { setting: Setting::other(setting), old: old.map(Into::into), new: new.map(Into::into), class }
}

fn lost_address(address: Option<impl ToString>, new: Option<&str>) -> Option<Change> {
    Some(Change {
        setting: Setting::PublicAddress,
        old: Some(address?.to_string()),
        new: new.map(Into::into),
        class: Class::Replace,
    })
}

fn check_claim(
    desired: &Desired,
    observed: &Observed,
    cloud_state: &CloudState,
    node: &NodeDecl<'_>,
) -> Result<(), Refusal> {
    let cluster = &desired.cluster;
    let name = &node.name;
    let Provider::Hetzner(settings) = &cluster.spec.provider else { return Ok(()) };
    let Some(claimed) = settings.claim.get(name) else { return Ok(()) };
    if cloud_state.servers.contains_key(name) {
        return Ok(());
    }
    // If the node is or was in the roster, the claim has been used, and its server has since been replaced or lost.
    let was_node = observed
        .roster
        .as_ref()
        .is_some_and(|roster| roster.members.contains_key(name) || roster.banned().contains(name));
    match cloud_state.claimable.get(name) {
        None if !was_node => Err(Refusal::new(
            format!("the project has no server {claimed} to claim"),
            "correct the name; or remove this entry, and a new one is made",
        )
        .at(format!("spec.provider.hetzner.claim.{name}"))),
        Some(server) if cluster.machine_type(node).is_some_and(|kind| kind != server.kind) => {
            let cure = format!(
                "a server is claimed as it is: write {}, or leave the type out, and change it afterwards",
                server.kind
            );
            Err(Refusal::new(format!("{claimed} has the type {}", server.kind), cure)
                .at(cluster.field_of(node, "machineType")))
        }
        _ => Ok(()),
    }
}

/// Refuses a file or orders that conflict with the state of the cloud.
pub fn check(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
    let Some(cloud_state) = &observed.cloud_state else { return Ok(()) };
    if let Some((field, why)) = cloud_state.obstacles.first() {
        return Err(Refusal { why: why.clone(), field: Some(field.clone()) });
    }
    if let Some(node) = desired
        .orders
        .replace
        .iter()
        .chain(&desired.orders.forget)
        .find(|node| cloud_state.claimable.contains_key(*node))
    {
        return Err(Refusal::new(
            format!("the server for {node} has not been claimed, so it is not ours to delete"),
            "run `kubestead apply` first",
        ));
    }
    for node in desired.cluster.nodes() {
        check_claim(desired, observed, cloud_state, &node)?;
        if let Some((has, wanted)) =
            cloud_state.volumes.get(&node.name).zip(node.volume()).filter(|(has, wanted)| has.size > wanted.size)
        {
            let cause =
                format!("the volume of {} has {} GB, and cannot shrink to {}", node.name, has.size, wanted.size);
            return Err(Refusal::new(cause, format!("put {} back, or move the data to a new pool", has.size))
                .at(desired.cluster.field_of(&node, "volume.size")));
        }
    }
    Ok(())
}

/// Returns the server that a node had when planning began, unless the steps so far have removed it.
pub fn server<'a>(picture: &Picture<'a>, name: &Name) -> Option<&'a Server> {
    let cloud_state = picture.observed.cloud_state.as_ref()?;
    if picture.is_retired(name) {
        return None;
    }
    cloud_state.servers.get(name).or(cloud_state.claimable.get(name))
}

/// Returns the steps that make the user's servers the cluster's.
pub fn claims(observed: &Observed) -> Vec<Step> {
    let mut steps = Vec::new();
    for (node, server) in observed.cloud_state.iter().flat_map(|cloud_state| &cloud_state.claimable) {
        let reason =
            format!("the server {} becomes this node as it is, and from then on goes when the node does", server.name);
        let address = server.public.or(server.private).map_or(server.name.clone(), |address| address.to_string());
        let host_keys = hosts::new_keys(observed, node, &address);
        steps.push(Step::new(Operation::ClaimMachine(node.clone()), reason).changing(host_keys));
    }
    steps
}

/// Returns the step that creates, changes or deletes the load balancer, if it differs from the file.
pub fn update_balancer(wanted: &Wanted<'_>, observed: &Observed) -> Option<Step> {
    let cloud_state = observed.cloud_state.as_ref().filter(|cloud_state| !cloud_state.balancer_edits.is_empty())?;
    let operation = Operation::UpdateBalancer { cluster: wanted.cluster.name().clone() };
    let mut changes = changes(&cloud_state.balancer_edits);
    let step = match &cloud_state.balancer {
        None => Step::new(operation, "it does not exist"),
        Some(_) if wanted.cluster.spec.load_balancer.is_some() => Step::new(operation, "it differs from the file"),
        Some(balancer) => {
            changes.extend(lost_address(balancer.address.as_ref(), None));
            Step::new(operation, "it has left the file, and its address is lost for good")
                .disrupting(Disruption::Delete)
        }
    };
    Some(step.changing(changes))
}

/// Returns the change of a node's machine type, if the file gives it another. The change has the class `Replace` if the
/// server cannot be resized in place.
fn type_change(wanted: &Wanted<'_>, picture: &Picture<'_>, node: &NodeDecl<'_>) -> Option<Change> {
    let server = server(picture, &node.name)?;
    let kind = wanted.cluster.machine_type(node).filter(|kind| *kind != server.kind)?;
    let fits = picture.observed.cloud_state.as_ref()?.catalogue.types.get(kind).is_none_or(|offer| {
        offer.arch == server.arch && offer.disk.zip(server.disk).is_none_or(|(offered, has)| offered >= has)
    });
    Some(change("machineType", Some(&server.kind), Some(kind), if fits { Class::Drain } else { Class::Replace }))
}

/// Returns what changes when a node's server is resized in place, or `None` if it need not or cannot be.
pub fn resizing(wanted: &Wanted<'_>, picture: &Picture<'_>, node: &NodeDecl<'_>) -> Option<Vec<Change>> {
    let server = server(picture, &node.name)?;
    let mut changes = vec![type_change(wanted, picture, node).filter(|change| change.class != Class::Replace)?];
    if !server.keeps_address {
        changes.extend(lost_address(server.public, Some("another")));
    }
    Some(changes)
}

/// Returns the changes for which a node needs a new machine, or `None` if there are none.
pub fn outdated(wanted: &Wanted<'_>, picture: &Picture<'_>, node: &NodeDecl<'_>) -> Option<Vec<Change>> {
    let server = picture.observed.cloud_state.as_ref()?.servers.get(&node.name)?;
    if picture.is_retired(&node.name) {
        return None;
    }
    let mut changes = Vec::new();
    let old_image = server.labels.get(label::IMAGE).map(String::as_str);
    let new_image = wanted.cluster.image(node);
    if new_image.is_some() && new_image != old_image {
        changes.push(change("image", old_image, new_image, Class::Replace));
    }
    changes.extend(type_change(wanted, picture, node));
    changes.iter().any(|change| change.class == Class::Replace).then_some(changes)
}

/// Returns those of the nodes that need a new machine, each with the changes that call for it.
pub fn all_outdated(
    wanted: &Wanted<'_>,
    picture: &Picture<'_>,
    nodes: &[&NodeDecl<'_>],
) -> BTreeMap<Name, Vec<Change>> {
    nodes.iter().filter_map(|node| Some((node.name.clone(), outdated(wanted, picture, node)?))).collect()
}

/// Returns a node's machine type, and refuses one that cannot be had or that there is no agent for.
fn available_type<'a>(
    wanted: &Wanted<'a>,
    cloud_state: &'a CloudState,
    node: &NodeDecl<'a>,
) -> Result<&'a str, Refusal> {
    let types = &cloud_state.catalogue.types;
    let kind = wanted.cluster.machine_type(node).unwrap_or(&cloud_state.catalogue.default_type);
    let choose_another = || {
        let available = types.iter().filter(|(_, offer)| offer.available);
        let others: Vec<&str> = available.map(|(name, _)| name.as_str()).take(30).collect();
        if others.is_empty() {
            "nothing was changed; choose another".to_owned()
        } else {
            format!("nothing was changed; there are {}", others.join(", "))
        }
    };
    let refusal = match types.get(kind) {
        None => Refusal::new(format!("the cloud has no machine type {kind} in this place"), choose_another()),
        Some(offer) if !offer.available => {
            Refusal::new(format!("the machine type {kind} is sold out or retired in this place"), choose_another())
        }
        Some(offer) if !wanted.desired.agents.contains_key(&offer.arch) => {
            let why = no_agent(offer.arch);
            Refusal::new(format!("{kind}: {}", why.cause), why.cure)
        }
        Some(_) => return Ok(kind),
    };
    Err(refusal.at(wanted.cluster.field_of(node, "machineType")))
}

/// Returns what a step changes at the cloud, beyond what it shows already.
fn changes_at_cloud(
    wanted: &Wanted<'_>,
    observed: &Observed,
    cloud_state: &CloudState,
    step: &Step,
) -> Result<Vec<Change>, Refusal> {
    let mut changes = Vec::new();
    match &step.operation {
        Operation::DeleteMachine { node, .. } => {
            let Some(server) = cloud_state.servers.get(node) else { return Ok(changes) };
            if server.protected {
                return Err(Refusal::new(
                    format!("{node} would be deleted, and its server is protected"),
                    "nothing was changed; lift that in the cloud's console if you mean it",
                ));
            }
            changes.extend(lost_address(server.public, None));
        }
        Operation::CreateMachine(name) | Operation::ResizeMachine(name) => {
            let Some(node) = observed.describe(wanted.cluster, name) else { return Ok(changes) };
            let kind = available_type(wanted, cloud_state, &node)?;
            if step.action() == Action::CreateMachine {
                let image = wanted.cluster.image(&node).unwrap_or(&cloud_state.catalogue.default_image);
                changes.push(change("machineType", None, Some(kind), Class::Live));
                changes.push(change("image", None, Some(image), Class::Live));
            }
        }
        _ => {}
    }
    Ok(changes)
}

/// Returns the stages with each new machine's type and image, and each address that is lost. Refuses them, before any
/// step runs, if they need an unavailable machine type or delete a protected server.
pub fn describe_machines(
    wanted: &Wanted<'_>,
    observed: &Observed,
    mut stages: Vec<Vec<Step>>,
) -> Result<Vec<Vec<Step>>, Refusal> {
    let Some(cloud_state) = &observed.cloud_state else { return Ok(stages) };
    for step in stages.iter_mut().flatten() {
        let changes = changes_at_cloud(wanted, observed, cloud_state, step)?;
        step.changes.extend(changes);
    }
    Ok(stages)
}

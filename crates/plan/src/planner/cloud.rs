//! Planning for what only a cloud's machines have: claims, machine types, images, volumes and a load balancer.

use std::collections::BTreeSet;

use kubestead_spec::Name;
use kubestead_spec::cloud_state::{CloudState, Edit, Server, label};
use kubestead_spec::cluster::{NodeDecl, Provider};

use super::draft::Draft;
use super::reboot;
use crate::preflight::no_agent;
use crate::{Action, Change, Class, Desired, Disruption, Observed, Operation, Refusal, Setting, Step, Target};

pub(super) fn changes(edits: &[Edit]) -> Vec<Change> {
    edits.iter().map(|edit| Change::live(Setting::other(&edit.what), edit.old.clone(), edit.new.clone())).collect()
}

fn change(setting: &str, old: Option<&str>, new: Option<&str>, class: Class) -> Change {
    Change { setting: Setting::other(setting), old: old.map(Into::into), new: new.map(Into::into), class }
}

pub(super) fn lost_address(address: Option<impl ToString>, new: Option<&str>) -> Option<Change> {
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
    let (cluster, name) = (&desired.cluster, &node.name);
    let Provider::Hetzner(settings) = &cluster.spec.provider else { return Ok(()) };
    let Some(claimed) = settings.claim.get(name).filter(|_| !cloud_state.servers.contains_key(name)) else {
        return Ok(());
    };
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
pub(super) fn check(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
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

impl<'a> Draft<'a> {
    fn cloud_state(&self) -> Option<&'a CloudState> {
        self.observed.cloud_state.as_ref()
    }

    /// Returns the server that a node had when planning began, unless the steps so far have removed it.
    fn server(&self, name: &Name) -> Option<&'a Server> {
        self.cloud_state()?
            .servers
            .get(name)
            .or(self.cloud_state()?.claimable.get(name))
            .filter(|_| !self.retired.contains(name))
    }

    pub fn claims(&self) -> Vec<Step> {
        let step = |(node, server): (&Name, &Server)| {
            let reason = format!(
                "the server {} becomes this node as it is, and from then on goes when the node does",
                server.name
            );
            let address = server.public.or(server.private).map_or(server.name.clone(), |address| address.to_string());
            Step::new(Operation::ClaimMachine(node.clone()), reason).changing(crate::hosts::new_keys(
                self.observed,
                node,
                &address,
            ))
        };
        self.cloud_state().iter().flat_map(|cloud_state| &cloud_state.claimable).map(step).collect()
    }

    pub fn update_balancer(&self) -> Option<Step> {
        let cloud_state = self.cloud_state().filter(|cloud_state| !cloud_state.balancer_edits.is_empty())?;
        let goes = cloud_state.balancer.as_ref().filter(|_| self.desired.cluster.spec.load_balancer.is_none());
        let reason = match (&cloud_state.balancer, goes) {
            (None, _) => "it does not exist",
            (_, Some(_)) => "it has left the file, and its address is lost for good",
            _ => "it differs from the file",
        };
        let all = changes(&cloud_state.balancer_edits)
            .into_iter()
            .chain(goes.and_then(|own| lost_address(own.address.as_ref(), None)));
        let step = Step::new(Operation::UpdateBalancer { cluster: self.desired.cluster.name().clone() }, reason)
            .changing(all.collect());
        Some(step.disrupting(if goes.is_some() { Disruption::Delete } else { Disruption::None }))
    }

    /// If the file gives a node another machine type than its server has, returns that change and whether the server
    /// can be resized in place.
    fn new_type(&self, node: &NodeDecl<'a>) -> Option<(Change, bool)> {
        let (server, wanted) = (self.server(&node.name)?, self.desired.cluster.machine_type(node)?);
        let fits = self.cloud_state()?.catalogue.types.get(wanted).is_none_or(|offer| {
            offer.arch == server.arch && offer.disk.zip(server.disk).is_none_or(|(offered, has)| offered >= has)
        });
        (wanted != server.kind).then(|| {
            (
                change(
                    "machineType",
                    Some(&server.kind),
                    Some(wanted),
                    if fits { Class::Drain } else { Class::Replace },
                ),
                fits,
            )
        })
    }

    /// Returns the changes for which a node needs a new machine, or `None` if there are none.
    pub fn outdated(&self, node: &NodeDecl<'a>) -> Option<Vec<Change>> {
        let server = self.cloud_state()?.servers.get(&node.name).filter(|_| !self.retired.contains(&node.name))?;
        let (has, wanted) = (server.labels.get(label::IMAGE).map(String::as_str), self.desired.cluster.image(node));
        let image = wanted.filter(|_| has != wanted).map(|_| change("image", has, wanted, Class::Replace));
        let kind = self.new_type(node).filter(|(_, fits)| !fits || image.is_some()).map(|(change, _)| change);
        Some(image.into_iter().chain(kind).collect::<Vec<_>>()).filter(|changes| !changes.is_empty())
    }

    /// Plans changes of machine type in place, so each machine keeps its disk. The nodes must all be of one pool, or
    /// all of the control plane.
    pub fn resize(&mut self, nodes: &[&NodeDecl<'a>]) -> Result<(), Refusal> {
        let step = |node: &&NodeDecl<'a>| {
            let (server, (change, _)) = self.server(&node.name).zip(self.new_type(node).filter(|(_, fits)| *fits))?;
            let address = lost_address(server.public.filter(|_| !server.keeps_address), Some("another"));
            let step =
                reboot::step(Operation::ResizeMachine, node, "it stops, and starts with the same disk as another type");
            Some((step.changing([change].into_iter().chain(address).collect()), Some("its machine stops".into())))
        };
        let steps: Vec<_> = self
            .in_turn(nodes)
            .iter()
            .filter(|node| self.observed.spec(&node.name).is_some())
            .filter_map(step)
            .collect();
        steps
            .chunks(self.batch(nodes.first().and_then(|node| node.pool)))
            .try_for_each(|batch| self.put_batch(batch.into()))
    }

    /// Returns the step that creates, attaches or grows a node's volume, if one is needed. The node's machine must
    /// exist, or have just been planned.
    pub fn keep_volume(&self, node: &NodeDecl<'_>) -> Option<Step> {
        let (wanted, found) = (node.volume()?, self.cloud_state()?.volumes.get(&node.name));
        let is_attached = found
            .zip(self.server(&node.name))
            .is_some_and(|(volume, server)| volume.server.as_ref() == Some(&server.id));
        let size = Change::live(
            Setting::other("size"),
            found.map(|volume| format!("{} GB", volume.size)),
            Some(format!("{} GB", wanted.size)),
        );
        let reason = match found {
            None => "it has no volume",
            Some(_) if !is_attached => "its volume is attached, with the data on it",
            Some(_) if size.old != size.new => "its volume grows",
            Some(_) => return None,
        };
        Some(
            Step::new(Operation::UpdateVolume(node.name.clone()), reason)
                .changing(Vec::from_iter((size.old != size.new).then_some(size))),
        )
    }

    /// Plans the deletion of volumes that have left the file. A volume is deleted only if the user names it with
    /// `--delete`, and only after its node has stopped using it.
    pub fn drop_volumes(&mut self) -> Result<(), Refusal> {
        let wanted: BTreeSet<Name> = self
            .desired
            .cluster
            .nodes()
            .into_iter()
            .filter(|node| node.volume().is_some())
            .map(|node| node.name)
            .collect();
        let mut steps = Vec::new();
        for (node, volume) in self
            .cloud_state()
            .iter()
            .flat_map(|cloud_state| &cloud_state.volumes)
            .filter(|(node, _)| !wanted.contains(*node))
        {
            let (title, why_unreachable) =
                (Target::Volume(node).to_string(), self.why_unreachable(node).filter(|_| !self.retired.contains(node)));
            match why_unreachable {
                _ if !self.desired.orders.may_delete(&title) => {
                    self.plan.notes.push(format!("{title} has left the file, and stays with its data, and is paid for. To delete it, pass --delete {title}."))
                }
                Some(why_unreachable) => self.plan.notes.push(format!("{title} stays, since {node} may still use it: {why_unreachable}")),
                None if volume.protected => return Err(Refusal::new(format!("{title} is protected"), "lift that in the cloud's console if you mean it")),
                None => steps.push(super::destroy::delete_volume(node, volume)),
            }
        }
        self.plan.stage(steps);
        Ok(())
    }

    /// Refuses the plan, before any step runs, if it needs an unavailable machine type or deletes a protected server.
    /// Also adds each new machine's type and image to its step.
    pub fn settle_machines(&mut self) -> Result<(), Refusal> {
        let (Some(cloud_state), cluster) = (self.cloud_state(), &self.desired.cluster) else { return Ok(()) };
        for step in self.plan.stages.iter_mut().flatten() {
            let Some(name) = step.node().cloned() else { continue };
            if let Some(server) = cloud_state.servers.get(&name).filter(|_| step.action() == Action::DeleteMachine) {
                if server.protected {
                    return Err(Refusal::new(
                        format!("{name} would be deleted, and its server is protected"),
                        "nothing was changed; lift that in the cloud's console if you mean it",
                    ));
                }
                step.changes.extend(lost_address(server.public, None));
            }
            let made = matches!(step.action(), Action::CreateMachine | Action::ResizeMachine);
            let Some(node) = made.then(|| self.observed.describe(cluster, &name)).flatten() else { continue };
            let (kind, types) = (
                cluster.machine_type(&node).unwrap_or(&cloud_state.catalogue.default_type),
                &cloud_state.catalogue.types,
            );
            let refuse =
                |cause: String, cure: String| Err(Refusal::new(cause, cure).at(cluster.field_of(&node, "machineType")));
            let others: Vec<&str> =
                types.iter().filter(|(_, offer)| offer.available).map(|(name, _)| name.as_str()).take(30).collect();
            let cure = if others.is_empty() {
                "nothing was changed; choose another".into()
            } else {
                format!("nothing was changed; there are {}", others.join(", "))
            };
            match types.get(kind) {
                None => return refuse(format!("the cloud has no machine type {kind} in this place"), cure),
                Some(offer) if !offer.available => {
                    return refuse(format!("the machine type {kind} is sold out or retired in this place"), cure);
                }
                Some(offer) if !self.desired.agents.contains_key(&offer.arch) => {
                    return refuse(format!("{kind}: {}", no_agent(offer.arch).cause), no_agent(offer.arch).cure);
                }
                Some(_) if step.action() == Action::CreateMachine => {
                    let image = cluster.image(&node).unwrap_or(&cloud_state.catalogue.default_image);
                    step.changes.extend(
                        [("machineType", kind), ("image", image)]
                            .map(|(setting, value)| change(setting, None, Some(value), Class::Live)),
                    );
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}

//! Creates, tags, starts, stops and terminates EC2 instances.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use kubestead_spec::Locked;
use kubestead_spec::cloud_state::{self, Labels, Server, label};
use kubestead_spec::layout::CONTROL_PLANE_GROUP;
use kubestead_spec::{BadInput, ClusterId, Name};

use super::inventory::{Inventory, NODES, by_node};
use super::query::{Query, ec2};
use super::wait::{TO_FINISH, TO_SHOW, Wait};
use super::xml::Element;
use super::{Aws, placement};
use crate::Order;

const DEFAULT_DISK: u32 = 40;
const MOST_USER_DATA: usize = 16 * 1024;
const TO_SHUT_DOWN: Duration = Duration::from_secs(120);

pub fn server(instance: &Element) -> Result<Server> {
    let id = instance.get("instanceId");
    Ok(Server {
        id: id.into(),
        name: [instance.tag("Name"), id].into_iter().find(|name| !name.is_empty()).unwrap_or_default().into(),
        provider_id: format!("aws:///{}/{id}", instance.zone()),
        kind: instance.get("instanceType").into(),
        arch: instance.get("architecture").parse().map_err(BadInput)?,
        disk: None,
        running: instance.state() != "stopped",
        public: instance.get("ipAddress").parse().ok(),
        keeps_address: false,
        private: instance.get("privateIpAddress").parse().ok(),
        protected: false,
        labels: instance.tags(),
    })
}

fn on(action: &'static str, id: &str) -> Query {
    ec2(action).with("InstanceId.1", id)
}

fn modify(id: &str) -> Query {
    ec2("ModifyInstanceAttribute").with("InstanceId", id)
}

fn is_up(instance: &Element) -> bool {
    instance.state() == "running" && !instance.get("ipAddress").is_empty()
}

fn is_settled(instance: &Element) -> bool {
    matches!(instance.state(), "running" | "stopped")
}

impl Aws {
    pub(super) async fn instance(&self, id: &str) -> Result<Option<Element>> {
        Ok(self.instances().await?.iter().find(|instance| instance.get("instanceId") == id).cloned())
    }

    /// Waits until the instance satisfies `is_there`, and returns it. Fails if the instance is terminated meanwhile.
    async fn until(&self, id: &str, goal: &str, is_there: impl Fn(&Element) -> bool) -> Result<Element> {
        let wait = Wait::start();
        loop {
            match self.instance(id).await? {
                Some(found) if is_there(&found) => return Ok(found),
                Some(found) if !found.is_alive() => bail!("{id} was terminated: {}", found.get("stateReason/message")),
                Some(found) => wait.pause(TO_FINISH, format!("{id} to {goal}; it is {}", found.state())).await?,
                None => wait.pause(TO_SHOW * 3, format!("{id} to be listed with this cluster's tags")).await?,
            }
        }
    }

    /// Waits until a server's instance is running or stopped, and returns its cluster ID and the instance. Fails unless
    /// the instance belongs to this cluster.
    pub(super) async fn own(&self, server: &Server) -> Result<(ClusterId, Element)> {
        let owner = self.known.locked().as_ref().and_then(|known| known.owner);
        let stamped = server.labels.get(label::CLUSTER).and_then(|id| id.parse().ok());
        let not_ours = || format!("{} is not this cluster's, so it is left alone", server.id);
        let id = stamped.filter(|id| owner.is_none_or(|owner| owner == *id)).with_context(not_ours)?;
        let instance = self.until(&server.id, "finish starting or stopping", is_settled).await?;
        ensure!(instance.owner() == Some(id), not_ours());
        Ok((id, instance))
    }

    async fn place<'a>(
        &self,
        id: ClusterId,
        order: &Order,
        found: &'a Inventory,
        offered: &[&'a str],
    ) -> Result<&'a str> {
        let node = &order.node;
        let kind = &order.kind;
        let group = order.labels.get(label::GROUP).map(String::as_str);
        let members = self.cluster.nodes().into_iter();
        let members =
            members.filter(|member| Some(member.pool.map_or(CONTROL_PLANE_GROUP, |pool| pool.name.as_str())) == group);
        let members: Vec<Name> = members.map(|member| member.name).collect();
        let has_volumes = self.cluster.spec.pools.iter().any(|pool| pool.volume.is_some()) || !found.volumes.is_empty();
        let volumes = if has_volumes { by_node(&self.volumes().await?, id, "volumeId")? } else { BTreeMap::new() };
        // Instances that are being created concurrently are not listed yet, so their zones are kept in `chosen`.
        let mut chosen = self.chosen.locked();
        let zone = match volumes.get(node).map(Element::zone) {
            Some(zone) => offered.iter().copied().find(|own| *own == zone).with_context(|| {
                format!("the volume of {node} is in {zone}, where the cluster has no subnet or {kind} is not offered")
            })?,
            None => {
                let listed = found.servers.iter().map(|(node, server)| (node.clone(), server.zone().to_owned()));
                let bound = volumes.iter().map(|(node, volume)| (node.clone(), volume.zone().to_owned()));
                placement::choose(node, &members, &listed.chain(chosen.clone()).chain(bound).collect(), offered)
                    .with_context(|| format!("none of the cluster's zones offers {kind}"))?
            }
        };
        chosen.insert(node.clone(), zone.into());
        Ok(zone)
    }

    async fn launch(&self, id: ClusterId, order: &Order, found: &Inventory, listed: &[Element]) -> Result<String> {
        let node = &order.node;
        let user_data = order.user_data.expose();
        ensure!(user_data.len() <= MOST_USER_DATA, "the user data of {node} is over the 16 KB that AWS takes");
        let group = found.group_id(NODES).context("the cluster has no security group yet")?;
        let kinds = self.kinds(&[&order.kind]).await?;
        let kind =
            kinds.get(&order.kind).with_context(|| format!("{} has no type {}", self.spec.region, order.kind))?;
        let image = self.image(&order.image, kind.arch).await?.map_err(BadInput)?;
        let places = found.places();
        let offered: Vec<&str> = places.keys().copied().filter(|zone| kind.zones.contains(*zone)).collect();
        let subnet = places[self.place(id, order, found, &offered).await?];

        let root = image.get("rootDeviceName");
        let disks = image.all("blockDeviceMapping/item");
        let least = disks
            .iter()
            .find(|disk| disk.get("deviceName") == root)
            .and_then(|disk| disk.get("ebs/volumeSize").parse().ok());
        let stamp = self.tags(found, node);
        let mut tags = order.labels.clone();
        tags.extend(stamp.clone().into_iter().chain([(label::NODE.into(), node.to_string())]));
        let query = ec2("RunInstances")
            .with("MinCount", 1)
            .with("MaxCount", 1)
            .with("ImageId", image.get("imageId"))
            .with("InstanceType", &order.kind)
            .with("UserData", BASE64_STANDARD.encode(user_data))
            // The user data holds a host key. A hop limit of one keeps pods from reading it.
            .with("MetadataOptions.HttpTokens", "required")
            .with("MetadataOptions.HttpPutResponseHopLimit", 1)
            .with("MetadataOptions.HttpEndpoint", "enabled")
            .with("BlockDeviceMapping.1.DeviceName", root)
            .with("BlockDeviceMapping.1.Ebs.VolumeType", "gp3")
            .with(
                "BlockDeviceMapping.1.Ebs.VolumeSize",
                self.spec.disk_size.unwrap_or(DEFAULT_DISK).max(least.unwrap_or(0)),
            )
            .with("BlockDeviceMapping.1.Ebs.Encrypted", true)
            .with("BlockDeviceMapping.1.Ebs.DeleteOnTermination", true)
            .with("NetworkInterface.1.DeviceIndex", 0)
            .with("NetworkInterface.1.SubnetId", subnet)
            .with("NetworkInterface.1.SecurityGroupId.1", group)
            .with("NetworkInterface.1.AssociatePublicIpAddress", true)
            .with("NetworkInterface.1.DeleteOnTermination", true)
            .tagged("instance", &tags)
            .tagged("volume", &stamp)
            .tagged("network-interface", &stamp);
        let spent: Vec<&str> = listed.iter().filter(|old| !old.is_alive()).map(|old| old.get("clientToken")).collect();
        let made = |answer: &Element| {
            answer.all("instancesSet/item").first().filter(|new| new.is_alive()).map(|new| new.get("instanceId").into())
        };
        let find = || async {
            Ok(by_node(&self.instances().await?, id, "instanceId")?.get(node).map(|old| old.get("instanceId").into()))
        };
        // The seed includes the security group's ID, so a cluster that is destroyed and created again gets new tokens.
        self.make_once(query, &format!("{id} {group} {node}"), &spent, made, find).await
    }

    pub(super) async fn create_instance(&self, id: ClusterId, order: &Order) -> Result<Server> {
        let found = self.recall(id).await?;
        let listed = self.instances().await?;
        let made = match by_node(&listed, id, "instanceId")?.get(&order.node) {
            Some(old) if matches!(old.state(), "stopped" | "stopping") => {
                return self.start_instance(&server(old)?).await;
            }
            Some(old) => old.get("instanceId").to_owned(),
            None => self.launch(id, order, &found, &listed).await?,
        };
        let instance = self.until(&made, "run and have a public address", is_up).await?;
        self.enrol(&found, &instance).await?;
        server(&instance)
    }

    pub(super) async fn retag(&self, old: &Server, labels: &Labels) -> Result<Server> {
        let (id, instance) = self.own(old).await?;
        let ours = |tags: Labels| Labels::from_iter(tags.into_iter().filter(|(key, _)| key.starts_with(label::PREFIX)));
        let have = ours(instance.tags());
        let mut want = ours(labels.clone());
        // The cluster and node tags are always kept, because without them the instance would never be found again.
        want.extend(cloud_state::stamp(id, self.cluster.name()));
        want.entry(label::NODE.into()).or_insert(instance.tag(label::NODE).into());
        if want.iter().any(|(key, value)| have.get(key) != Some(value)) {
            self.client.change(&ec2("CreateTags").with("ResourceId.1", &old.id).pairs("Tag", &want)).await?;
        }
        let gone: Vec<&String> = have.keys().filter(|key| !want.contains_key(*key)).collect();
        if !gone.is_empty() {
            self.client.change(&ec2("DeleteTags").with("ResourceId.1", &old.id).list("Tag.#.Key", gone)).await?;
        }
        server(&self.until(&old.id, "show its new tags", |instance| ours(instance.tags()) == want).await?)
    }

    pub(super) async fn start_instance(&self, old: &Server) -> Result<Server> {
        let (id, instance) = self.own(old).await?;
        if instance.state() == "stopped" {
            self.client.change(&on("StartInstances", &old.id)).await?;
            self.until(&old.id, "start", |instance| instance.state() != "stopped").await?;
        }
        let instance =
            self.until(&old.id, "run and have a public address", |now| is_up(now) || now.state() == "stopped").await?;
        ensure!(is_up(&instance), "{} stopped again: {}", old.id, instance.get("stateReason/message"));
        self.enrol(&*self.recall(id).await?, &instance).await?;
        server(&instance)
    }

    pub(super) async fn stop_instance(&self, old: &Server, gently: bool) -> Result<()> {
        // An instance that hangs in `stopping` would never pass the wait in `own`, and is the one that needs a forced
        // stop.
        let is_stopping = |now: &Element| {
            now.state() == "stopping" && now.tags().get(label::CLUSTER) == old.labels.get(label::CLUSTER)
        };
        if !self.instance(&old.id).await?.is_some_and(|now| is_stopping(&now))
            && self.own(old).await?.1.state() == "stopped"
        {
            return Ok(());
        }
        if gently {
            self.client.change(&on("StopInstances", &old.id)).await?;
            let wait = Wait::start();
            if self.until(&old.id, "stop", |now| now.state() == "stopped" || wait.is_past(TO_SHUT_DOWN)).await?.state()
                == "stopped"
            {
                return Ok(());
            }
        }
        self.client.change(&on("StopInstances", &old.id).with("Force", true).with("SkipOsShutdown", true)).await?;
        self.until(&old.id, "stop", |now| now.state() == "stopped").await.map(drop)
    }

    async fn start_as(&self, old: &Server, kind: &str) -> Result<Server> {
        self.client.change(&modify(&old.id).with("InstanceType.Value", kind)).await?;
        self.until(&old.id, "show its new type", |now| now.get("instanceType") == kind).await?;
        self.start_instance(old).await
    }

    pub(super) async fn resize_instance(&self, old: &Server, kind: &str) -> Result<Server> {
        let (_, instance) = self.own(old).await?;
        let was = instance.get("instanceType");
        if was == kind {
            return self.start_instance(old).await;
        }
        ensure!(instance.state() == "stopped", "{} has to be stopped before its type changes", old.name);
        let Err(error) = self.start_as(old, kind).await else { return server(&self.own(old).await?.1) };
        let outcome = match self.start_as(old, was).await {
            Ok(_) => format!("it runs as {was} again"),
            Err(second) => format!("it did not start as {was} either ({second:#})"),
        };
        Err(error.context(format!("{} cannot become {kind}, and {outcome}", old.name)))
    }

    /// Keeps attached volumes from being deleted with the instance. Whoever attaches a volume can mark it for deletion
    /// on termination, but only the volumes that were created with the instance may keep that mark.
    async fn spare_disks(&self, id: ClusterId, instance: &Element) -> Result<()> {
        for disk in instance.all("blockDeviceMapping/item") {
            let device = disk.get("deviceName");
            let volume = disk.get("ebs/volumeId");
            if device == instance.get("rootDeviceName") || disk.get("ebs/deleteOnTermination") != "true" {
                continue;
            }
            let is_inborn =
                |own: &Element| own.get("volumeId") == volume && own.owner() == Some(id) && own.node().is_none();
            if !self.volumes().await?.iter().any(is_inborn) {
                let query = modify(instance.get("instanceId")).with("BlockDeviceMapping.1.DeviceName", device);
                self.client.change(&query.with("BlockDeviceMapping.1.Ebs.DeleteOnTermination", false)).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn terminate(&self, id: ClusterId, old: &Server) -> Result<()> {
        let Some(instance) = self.instance(&old.id).await? else { return Ok(()) };
        ensure!(instance.owner() == Some(id), "{} is not this cluster's, so it is left alone", old.id);
        if instance.is_alive() {
            self.spare_disks(id, &instance).await?;
            self.client.change(&on("TerminateInstances", &old.id)).await?;
        }
        let wait = Wait::start();
        while self.instance(&old.id).await?.is_some_and(|now| now.state() != "terminated") {
            wait.pause(TO_FINISH, format!("{} to terminate", old.id)).await?;
        }
        Ok(())
    }
}

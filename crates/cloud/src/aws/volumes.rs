//! The nodes' EBS volumes.

use anyhow::{Context, Result, bail, ensure};
use kubestead_spec::cloud_state::{self, Server, Volume, label};
use kubestead_spec::{ClusterId, Diagnostic, Name};

use super::Aws;
use super::fault;
use super::inventory::by_node;
use super::query::{Query, ec2};
use super::wait::{TO_FINISH, TO_SHOW, Wait};
use super::xml::Element;

/// Returns the ID of the instance that the volume is attached to, is attaching to, or is detaching from.
pub fn holder(volume: &Element) -> Option<&str> {
    let attachments = volume.all("attachmentSet/item");
    attachments.into_iter().find(|entry| entry.get("status") != "detached").map(|entry| entry.get("instanceId"))
}

pub fn volume(volume: &Element) -> Result<Volume> {
    let id = volume.get("volumeId");
    Ok(Volume {
        id: id.into(),
        size: volume.get("size").parse().with_context(|| format!("AWS gives no size for {id}"))?,
        server: holder(volume).filter(|_| volume.get("attachmentSet/item/status") == "attached").map(str::to_owned),
        device: format!("/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{}", id.replace('-', "")),
        protected: false,
        made_for: volume.tags().get(label::MADE_FOR).cloned(),
    })
}

impl Aws {
    async fn volume(&self, id: &str) -> Result<Option<Element>> {
        Ok(self.volumes().await?.into_iter().find(|volume| volume.get("volumeId") == id && volume.is_alive()))
    }

    async fn volume_until(&self, id: &str, goal: &str, is_there: impl Fn(&Element) -> bool) -> Result<Element> {
        let wait = Wait::start();
        loop {
            match self.volume(id).await? {
                Some(found) if found.state() == "error" => bail!("AWS says that the volume {id} has failed"),
                Some(found) if is_there(&found) => return Ok(found),
                Some(found) => wait.pause(TO_FINISH, format!("{id} to {goal}; it is {}", found.state())).await?,
                None => wait.pause(TO_SHOW * 3, format!("{id} to be listed with this cluster's tags")).await?,
            }
        }
    }

    /// Starts a change, and returns the text that describes the wait for it. `begun` holds the error codes that AWS
    /// returns if the change has already begun. They are not failures here, so the caller's wait decides the outcome.
    async fn begin(&self, query: Query, begun: &[&str], goal: &str) -> Result<String> {
        let is_begun = |error: &anyhow::Error| begun.contains(&fault::code(error));
        let outcome = match self.client.send(&query, true).await {
            Err(error) if fault::is_unknown_id(&error) && !is_begun(&error) => self.client.change(&query).await,
            outcome => outcome,
        };
        match outcome {
            Err(error) if is_begun(&error) => Ok(format!("{goal} ({error})")),
            outcome => outcome.map(|_| goal.into()),
        }
    }

    async fn find_or_make(&self, id: ClusterId, node: &Name, instance: &Element, size: u32) -> Result<String> {
        let find = || async {
            Ok(by_node(&self.volumes().await?, id, "volumeId")?.get(node).map(|old| old.get("volumeId").into()))
        };
        if let Some(old) = find().await? {
            return Ok(old);
        }
        let mut tags = cloud_state::stamp(id, self.cluster.name());
        tags.extend([label::NODE, "Name"].map(|key| (key.into(), node.to_string())));
        tags.insert(label::MADE_FOR.into(), instance.get("instanceId").into());
        let query = ec2("CreateVolume").with("AvailabilityZone", instance.zone()).with("Size", size);
        let query = query.with("VolumeType", "gp3").with("Encrypted", true).tagged("volume", &tags);
        let made = |new: &Element| new.is_alive().then(|| new.get("volumeId").into());
        self.make_once(query, &format!("{id} {node} {}", instance.get("instanceId")), &[], made, find).await
    }

    pub(super) async fn provide_volume(
        &self,
        id: ClusterId,
        node: &Name,
        server: &Server,
        size: u32,
    ) -> Result<Volume> {
        let (owner, instance) = self.own(server).await?;
        ensure!(owner == id, "{} is not this cluster's, so it is left alone", server.id);
        let own = &self.find_or_make(id, node, &instance, size).await?;
        let mut now = self.volume_until(own, "be made", |now| now.state() != "creating").await?;
        ensure!(now.zone() == instance.zone(), "the volume of {node} is in {}, and its machine is not", now.zone());
        if volume(&now)?.size < size {
            let query = ec2("ModifyVolume").with("VolumeId", own).with("Size", size);
            let goal = self.begin(query, &["IncorrectModificationState"], "grow").await?;
            now = self.volume_until(own, &goal, |now| volume(now).is_ok_and(|now| now.size >= size)).await?;
        }
        let is_leaving = now.get("attachmentSet/item/status") == "detaching";
        if let Some(other) = holder(&now).filter(|holder| *holder != server.id || is_leaving) {
            let is_dying = self.instance(other).await?.is_some_and(|other| !other.is_alive());
            ensure!(
                is_dying || is_leaving,
                Diagnostic::new(format!("{own}, the volume of {node}, is attached to {other}"), "detach it there")
            );
            now = self.volume_until(own, &format!("come off {other}"), |now| now.state() == "available").await?;
        }
        if holder(&now).is_none() {
            let used = instance.texts("blockDeviceMapping/item/deviceName");
            let letter = ('f'..='p').find(|letter| !used.iter().any(|name| name.ends_with(&format!("d{letter}"))));
            let device = format!("/dev/sd{}", letter.with_context(|| format!("{} has no room for a disk", server.id))?);
            let query = ec2("AttachVolume").with("VolumeId", own).with("InstanceId", &server.id).with("Device", device);
            self.begin(query, &["VolumeInUse"], "").await?;
        }
        let is_attached = |now: &Element| volume(now).is_ok_and(|now| now.server.as_ref() == Some(&server.id));
        volume(&self.volume_until(own, &format!("be attached to {}", server.id), is_attached).await?)
    }

    pub(super) async fn remove_volume(&self, id: ClusterId, own: &str) -> Result<()> {
        let Some(now) = self.volume(own).await? else { return Ok(()) };
        ensure!(now.owner() == Some(id) && now.node().is_some(), "{own} is not this cluster's, so it is left alone");
        if let Some(holder) = holder(&now) {
            let instance = self.instance(holder).await?.filter(|instance| instance.owner() == Some(id));
            ensure!(
                instance.is_some(),
                "{own} is attached to {holder}, which is not this cluster's, so it is left alone"
            );
            let query = ec2("DetachVolume").with("VolumeId", own).with("InstanceId", holder);
            let goal = format!("come off {holder}, which must not have it mounted");
            let goal = self.begin(query, &["IncorrectState", "InvalidAttachment.NotFound"], &goal).await?;
            self.volume_until(own, &goal, |now| now.state() == "available").await?;
        }
        match self.client.send(&ec2("DeleteVolume").with("VolumeId", own), true).await {
            Err(error) if !fault::is_unknown_id(&error) && fault::code(&error) != "IncorrectState" => {
                return Err(error);
            }
            _ => {}
        }
        let wait = Wait::start();
        while let Some(now) = self.volume(own).await? {
            wait.pause(TO_SHOW * 3, format!("{own} to be deleted; it is {}", now.state())).await?;
        }
        Ok(())
    }
}

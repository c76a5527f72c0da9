//! Manages volumes. Hetzner neither formats nor mounts them. The agent does that, and formats only a blank volume.

use anyhow::{Context, Result, ensure};
use kubestead_spec::cloud_state::{self, label, stamp};
use kubestead_spec::{ClusterId, Diagnostic, Name};
use serde_json::{Value, json};

use super::Hetzner;
use super::client::Tries;
use super::model::{Resource, Volume};

pub(super) fn describe(volume: &Resource<Volume>) -> cloud_state::Volume {
    let Resource { id, own, protection, .. } = volume;
    let server = own.server.map(|id| id.to_string());
    cloud_state::Volume {
        id: id.to_string(),
        size: own.size as u32,
        server,
        made_for: volume.label(label::MADE_FOR).map(Into::into),
        device: own.linux_device.clone(),
        protected: protection.delete,
    }
}

impl Hetzner {
    pub(super) async fn attach_volume(
        &self,
        id: ClusterId,
        node: &Name,
        server: &cloud_state::Server,
        size: u32,
    ) -> Result<cloud_state::Volume> {
        let server = server.id.parse::<u64>()?;
        let mut tries = Tries::new();
        let known = self.known().volumes.get(node).copied();
        let path = match known {
            Some(volume) => format!("volumes/{volume}"),
            None => {
                let mut labels = stamp(id, self.cluster.name());
                labels.extend([(label::NODE.into(), node.to_string()), (label::MADE_FOR.into(), server.to_string())]);
                let body = json!({"name": node, "labels": labels, "size": size, "server": server, "automount": false});
                match self.make::<Volume>(id, "volumes", &body).await? {
                    (made, true) => {
                        return Ok(cloud_state::Volume { server: Some(server.to_string()), ..describe(&made) });
                    }
                    (found, false) => format!("volumes/{}", found.id),
                }
            }
        };
        for _ in 0..100 {
            let volume: Resource<Volume> = self.client.one(&path, "volume").await?.context("the volume has gone")?;
            ensure!(volume.cluster() == Some(id), "the volume {} does not bear this cluster's ID", volume.name);
            ensure!(
                volume.own.server.is_none_or(|holder| holder == server),
                Diagnostic::new(format!("the volume {} is attached to another server", volume.name), "detach it there")
            );
            let (action, body) = match volume.own.server {
                _ if (volume.own.size as u32) < size => ("resize", json!({"size": size})),
                None => ("attach", json!({"server": server, "automount": false})),
                Some(_) => return Ok(describe(&volume)),
            };
            tries.judge(self.client.act(&path, action, &body).await).await?;
        }
        anyhow::bail!("the volume of {node} stays locked or unchanged")
    }

    pub(super) async fn remove_volume(&self, id: ClusterId, volume: &cloud_state::Volume) -> Result<()> {
        let path = format!("volumes/{}", volume.id);
        let mut tries = Tries::new();
        while let Some(found) = self
            .client
            .one::<Resource<Volume>>(&path, "volume")
            .await?
            .filter(|found| found.cluster() == Some(id) && !found.protection.delete)
        {
            let Some(holder) = found.own.server else { break };
            // A server that is being deleted releases the volume by itself, so a server that no longer exists is no
            // error.
            let holder = self.client.one::<Resource<Value>>(&format!("servers/{holder}"), "server").await?;
            ensure!(
                holder.is_none_or(|server| server.cluster() == Some(id)),
                "the volume {} is attached to a server that is not this cluster's",
                found.name
            );
            if tries.judge(self.client.act(&path, "detach", &Value::Null).await).await?.is_some() {
                break;
            }
        }
        self.remove(id, &path, "volume").await
    }
}

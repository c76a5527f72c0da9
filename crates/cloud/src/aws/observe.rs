//! Builds the `CloudState` from the inventory and the catalogue.

use std::time::Duration;

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use kubestead_spec::ClusterId;
use kubestead_spec::cloud_state::{CloudState, label};
use kubestead_spec::layout::CONTROL_PLANE_GROUP;

use super::client::Client;
use super::inventory::Inventory;
use super::network::obstacle;
use super::query::ec2;
use super::steps::edits;
use super::{Aws, instances, volumes};

/// How many instances are checked for termination protection, which AWS reports for one instance at a time. For the
/// other instances, protection shows only when a deletion is refused.
const MOST_PROTECTIONS: usize = 20;
const TO_ASK_ELSEWHERE: Duration = Duration::from_secs(10);

impl Aws {
    async fn has_instances(&self, region: &str, id: ClusterId) -> Result<bool> {
        let query = ec2("DescribeInstances").filter(&format!("tag:{}", label::CLUSTER), [id]);
        let found =
            Client::new(region, &self.environment)?.list(query, "reservationSet/item/instancesSet/item").await?;
        Ok(found.iter().any(|instance| instance.is_alive()))
    }

    /// Looks for another region that has the cluster's machines. Accounts often forbid other regions, so a region whose
    /// request fails counts as having none.
    async fn other_region(&self, id: ClusterId) -> Option<String> {
        let listed = self.client.list(ec2("DescribeRegions"), "regionInfo/item").await.ok()?;
        let is_name = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let regions = listed.iter().map(|region| region.get("regionName")).filter(is_name);
        let regions: Vec<&str> = regions.filter(|region| *region != self.spec.region).collect();
        let asked = regions.iter().map(|region| tokio::time::timeout(TO_ASK_ELSEWHERE, self.has_instances(region, id)));
        let answers = join_all(asked.collect::<Vec<_>>()).await;
        regions
            .iter()
            .zip(answers)
            .find(|(_, answer)| matches!(answer, Ok(Ok(true))))
            .map(|(region, _)| region.to_string())
    }

    async fn is_protected(&self, instance: String) -> Result<Option<String>> {
        let query =
            ec2("DescribeInstanceAttribute").with("InstanceId", &instance).with("Attribute", "disableApiTermination");
        match self.lookup(query, "disableApiTermination/value").await {
            Err(error) if super::fault::is_unknown_id(&error) => Ok(None),
            values => Ok(values?.iter().any(|value| value.text == "true").then_some(instance)),
        }
    }

    /// Returns the IDs of the instances with termination protection. At most `MOST_PROTECTIONS` are checked:
    /// control-plane nodes first, and then nodes with volumes.
    async fn protected(&self, found: &Inventory) -> Result<Vec<String>> {
        let mut servers = Vec::from_iter(&found.servers);
        servers.sort_by_key(|(node, server)| {
            (server.tag(label::GROUP) != CONTROL_PLANE_GROUP, !found.volumes.contains_key(node))
        });
        let asked =
            servers.iter().take(MOST_PROTECTIONS).map(|(_, server)| self.is_protected(server.get("instanceId").into()));
        Ok(try_join_all(asked.collect::<Vec<_>>()).await?.into_iter().flatten().collect())
    }

    pub(super) async fn cloud_state(&self, ours: Option<ClusterId>) -> Result<CloudState> {
        let found = self.remember(self.survey(ours).await?);
        let mut obstacles = [self.network_obstacles(&found), self.balancer_obstacles(&found)].concat();
        let (mut undeletable, protected) = futures::try_join!(self.strangers(&found), self.protected(&found))?;
        if let Some(id) = ours.filter(|id| found.owner != Some(*id))
            && let Some(region) = self.elsewhere.get_or_init(|| self.other_region(id)).await
        {
            let cause = format!("the cluster's machines are in {region}");
            undeletable.push(cause.clone());
            obstacles.push(obstacle("provider.aws.region", cause, format!("a cluster cannot move; write {region}")));
        }
        let mut cloud_state = CloudState {
            owner: found.owner,
            network_id: found.vpc().map(str::to_owned),
            shared_edits: edits(self.shared_steps(&found)),
            balancer: found.balancing.summary(),
            balancer_edits: edits(self.balancer_steps(&found)),
            operator_keys: self.operator_keys(&mut obstacles).await?,
            catalogue: self.catalogue(&found, &mut obstacles).await?,
            obstacles,
            undeletable,
            ..CloudState::default()
        };
        for (node, instance) in &found.servers {
            let mut server = instances::server(instance)?;
            server.protected = protected.contains(&server.id);
            cloud_state.servers.insert(node.clone(), server);
        }
        for (node, volume) in &found.volumes {
            let is_foreign = |holder: &&str| found.instances.iter().all(|own| own.get("instanceId") != *holder);
            let stranger = volumes::holder(volume).filter(is_foreign);
            cloud_state
                .undeletable
                .extend(stranger.map(|holder| format!("the volume of {node} is attached to {holder}")));
            cloud_state.volumes.insert(node.clone(), volumes::volume(volume)?);
        }
        Ok(cloud_state)
    }
}

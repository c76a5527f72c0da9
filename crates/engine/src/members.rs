//! Pausing a node's repairs, and revoking a node.

use anyhow::{Context, Result, bail};
use futures::stream::{self, StreamExt};
use kubestead_kubeapi::{Client, JSON};
use kubestead_plan::objects::{self, nodes};
use kubestead_plan::{Observed, foresight, roster};
use kubestead_protocol::Request;
use kubestead_spec::roster::Roster;
use kubestead_spec::{BadInput, Diagnostic, Name};
use serde_json::json;

use crate::lease::{self, Lease};
use crate::{Engine, PARALLEL, Revocation};

/// Deletes the pods of a node at once, since no kubelet will ever say that they have ended.
pub(crate) async fn drop_pods(client: &Client, node: &str) -> Result<()> {
    for pod in client.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")).await? {
        let path = format!("/api/v1/namespaces/{}", foresight::title(&pod).replacen('/', "/pods/", 1));
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
        client.write(("DELETE", path, JSON, options)).await?;
    }
    Ok(())
}

impl Engine {
    /// Observes the machines and their agents, checks that they are this cluster's, and returns that with the roster.
    pub(crate) async fn own_members(&self) -> Result<(Observed, Roster)> {
        let observed = self.observe_machines().await?;
        self.require_existing(&observed)?;
        let name = self.cluster().name();
        // Only the control plane's reports decide ownership. Otherwise a worker could keep itself from being revoked.
        let machines =
            self.control_plane(&observed).into_iter().map(|(name, machine)| (name.clone(), machine.clone())).collect();
        self.require_ours(&Observed { owner: observed.owner, machines, ..Observed::default() })?;
        let roster = observed.roster.clone().with_context(|| {
            Diagnostic::new(format!("no agent of {name} has a roster"), "`kubestead status` says why")
        })?;
        Ok((observed, roster))
    }

    /// Pauses or resumes the repairs on nodes. When it returns, no repair is under way on a paused node. `consent` is
    /// called after the names have been checked.
    pub async fn pause(
        &self,
        nodes: &[String],
        paused: bool,
        consent: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Name>> {
        let (observed, _) = self.own_members().await?;
        let nodes = nodes.iter().map(|node| self.find(&observed, node)).collect::<Result<Vec<_>>>()?;
        consent()?;
        self.on_each(&nodes, async |node| self.links.tell(node, Request::Pause(paused)).await).await.map(|()| nodes)
    }

    /// Finds a worker by name. A revoked node is found too, so that a run that was killed can be repeated.
    fn find_worker(&self, observed: &Observed, roster: &Roster, node: &str) -> Result<Name> {
        let former =
            roster.revoked.iter().find(|former| former.name.as_str() == node).map(|former| former.name.clone());
        let name = former
            .or(roster.members.keys().find(|name| name.as_str() == node).cloned())
            .map_or_else(|| self.find(observed, node), Ok)?;
        match roster.members.get(&name) {
            Some(member) if member.is_control_plane() => bail!(BadInput::new(
                format!("{name} is a control-plane node, and holds the cluster's keys"),
                "only workers can be revoked"
            )),
            None if !roster.banned().contains(&name) => {
                bail!(BadInput::new(format!("{name} is no member yet"), "take it out of the file"))
            }
            _ => Ok(name),
        }
    }

    /// Removes workers from the roster for good, ends their rights, and deletes their Nodes and pods. It does not touch
    /// their machines, and applies no pending edit of the cluster file.
    pub async fn revoke(&self, nodes: &[String], consent: impl FnOnce() -> Result<()>) -> Result<Vec<Revocation>> {
        let (observed, roster) = self.own_members().await?;
        let nodes = nodes.iter().map(|node| self.find_worker(&observed, &roster, node)).collect::<Result<Vec<_>>>()?;
        consent()?;
        let lease = Lease::new(lease::holder("revoke"), self.links.clone());
        lease.extend(self.cluster(), &observed).await?;
        lease.require_majority()?;

        let (observed, _) = self.own_members().await?;
        lease.confirm().await?;
        let roster = roster::barring(self.cluster(), &observed, &nodes).context("no agent has a roster")?;
        lease.guard(self.distribute(&roster, &observed)).await?;
        let half = |error| {
            anyhow::anyhow!(Diagnostic::new(
                format!("it can no longer renew, but its certificates still have their rights: {error:#}"),
                "run this again once the API answers"
            ))
        };
        let ban = async {
            let client = self.api_server(&observed).await?.client;
            for name in &nodes {
                self.ban(&client, &roster, name).await?;
                // Its kubelet may read the Secrets of its pods for as long as they exist.
                drop_pods(&client, name.as_str()).await?;
            }
            anyhow::Ok(())
        };
        lease.guard(ban).await.map_err(half)?;
        let until =
            |name: &Name| roster.revoked.iter().filter(|former| former.name == *name).map(|former| former.until).max();
        Ok(nodes.into_iter().map(|name| Revocation { until: until(&name).unwrap_or(observed.at), name }).collect())
    }

    /// Takes the rights of a former member away, and deletes its Node.
    pub(crate) async fn ban(&self, client: &Client, roster: &Roster, name: &Name) -> Result<()> {
        for write in objects::member_writes(roster) {
            client.write(write.request()).await?;
        }
        match nodes::write(self.cluster(), roster, name, client.get(&nodes::path(name)).await?.as_ref()) {
            Some(write) => client.write(write.request()).await,
            None => Ok(()),
        }
    }

    /// Tells the other nodes that these are revoked, and returns the new roster.
    pub(crate) async fn expel(&self, nodes: &[Name], observed: &Observed) -> Result<Roster> {
        let roster = roster::without(self.cluster(), observed, nodes).context("no agent has a roster")?;
        self.distribute(&roster, observed).await.map(|()| roster)
    }

    /// Gives a roster to its members that answer. Only a control-plane node's failure is an error.
    async fn distribute(&self, roster: &Roster, observed: &Observed) -> Result<()> {
        let signed = self.secrets()?.sign(roster)?;
        let put = async |node: &Name| self.links.tell(node, Request::PutRoster(signed.clone())).await;
        let reached = roster.members.iter().filter(|(name, _)| observed.report(name).is_some());
        let (control_plane_nodes, workers): (Vec<_>, Vec<_>) =
            reached.partition(|(_, member)| member.is_control_plane());
        self.on_each(&control_plane_nodes.iter().map(|(name, _)| (*name).clone()).collect::<Vec<_>>(), &put).await?;
        // A worker that misses the roster fetches it within a minute.
        stream::iter(workers).for_each_concurrent(PARALLEL, async |(name, _)| drop(put(name).await)).await;
        Ok(())
    }
}

//! Takes a node out of the cluster: out of the roster, the role bindings and the API.

use anyhow::{Context, Result};
use futures::stream;
use futures::stream::StreamExt;
use kubestead_k8s::Pod;
use kubestead_kubeapi::{Client, JSON};
use kubestead_plan::objects::nodes;
use kubestead_plan::{Observed, objects, roster};
use kubestead_protocol::call;
use kubestead_spec::Name;
use kubestead_spec::roster::Roster;
use serde_json::json;

use crate::each_node::{PARALLEL, on_each};
use crate::run::Run;

/// Deletes the pods of a node at once, since no kubelet will ever say that they have ended.
pub async fn drop_pods(client: &Client, node: &str) -> Result<()> {
    for pod in client.list_as::<Pod>(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")).await? {
        let path = format!("/api/v1/namespaces/{}/pods/{}", pod.metadata.namespace, pod.metadata.name);
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.metadata.uid}});
        client.write(("DELETE", path, JSON, options)).await?;
    }
    Ok(())
}

/// Takes the rights of a former member away, and deletes its Node.
pub async fn ban(run: &Run, client: &Client, roster: &Roster, name: &Name) -> Result<()> {
    for write in objects::member_writes(roster) {
        client.write(write.request()).await?;
    }
    match nodes::write(run.cluster(), roster, name, client.get_as(&nodes::path(name)).await?.as_ref()) {
        Some(write) => client.write(write.request()).await,
        None => Ok(()),
    }
}

/// Tells the other nodes that these are revoked, and returns the new roster.
pub(crate) async fn expel(run: &Run, nodes: &[Name], observed: &Observed) -> Result<Roster> {
    let roster = roster::without(run.cluster(), observed, nodes).context("no agent has a roster")?;
    distribute(run, &roster, observed).await.map(|()| roster)
}

/// Gives a roster to its members that answer. Only a control-plane node's failure is an error.
pub async fn distribute(run: &Run, roster: &Roster, observed: &Observed) -> Result<()> {
    let signed = run.secrets()?.sign(roster)?;
    let put = async |node: &Name| run.links.ask(node, &call::put_roster(signed.clone())).await;
    let reached = roster.members.iter().filter(|(name, _)| observed.report(name).is_some());
    let (control_plane_nodes, workers): (Vec<_>, Vec<_>) = reached.partition(|(_, member)| member.is_control_plane());
    on_each(&control_plane_nodes.iter().map(|(name, _)| (*name).clone()).collect::<Vec<_>>(), &put).await?;
    // A worker that misses the roster fetches it within a minute.
    stream::iter(workers).for_each_concurrent(PARALLEL, async |(name, _)| drop(put(name).await)).await;
    Ok(())
}

//! Pausing a node's repairs, and revoking a node.

use anyhow::{Context, Result, bail};
use kubestead_engine::each_node::on_each;
use kubestead_engine::lease::Lease;
use kubestead_engine::members::{ban, distribute, drop_pods};
use kubestead_engine::observe::{find_node, own_members};
use kubestead_engine::{Run, lease};
use kubestead_plan::{Observed, roster};
use kubestead_protocol::call;
use kubestead_spec::roster::Roster;
use kubestead_spec::{BadInput, Diagnostic, Name};

use crate::status::Revocation;

/// Pauses or resumes the repairs on nodes. When it returns, no repair is under way on a paused node. `consent` is
/// called after the names have been checked.
pub async fn pause_nodes(
    run: &Run,
    nodes: &[String],
    paused: bool,
    consent: impl FnOnce() -> Result<()>,
) -> Result<Vec<Name>> {
    let (observed, _) = own_members(run).await?;
    let nodes = nodes.iter().map(|node| find_node(run, &observed, node)).collect::<Result<Vec<_>>>()?;
    consent()?;
    on_each(&nodes, async |node| run.links.ask(node, &call::pause(paused)).await).await.map(|()| nodes)
}

/// Finds a worker by name. A revoked node is found too, so that a run that was killed can be repeated.
fn find_worker(run: &Run, observed: &Observed, roster: &Roster, node: &str) -> Result<Name> {
    let former = roster.revoked.iter().find(|former| former.name.as_str() == node).map(|former| former.name.clone());
    let name = former
        .or(roster.members.keys().find(|name| name.as_str() == node).cloned())
        .map_or_else(|| find_node(run, observed, node), Ok)?;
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
pub async fn revoke(run: &Run, nodes: &[String], consent: impl FnOnce() -> Result<()>) -> Result<Vec<Revocation>> {
    let (observed, roster) = own_members(run).await?;
    let nodes = nodes.iter().map(|node| find_worker(run, &observed, &roster, node)).collect::<Result<Vec<_>>>()?;
    consent()?;
    let lease = Lease::new(lease::holder("revoke"), run.links.clone());
    lease::extend(&lease, run.cluster(), &observed).await?;
    lease.require_majority()?;

    let (observed, _) = own_members(run).await?;
    lease.confirm().await?;
    let roster = roster::barring(run.cluster(), &observed, &nodes).context("no agent has a roster")?;
    lease.guard(distribute(run, &roster, &observed)).await?;
    let half = |error| {
        anyhow::anyhow!(Diagnostic::new(
            format!("it can no longer renew, but its certificates still have their rights: {error:#}"),
            "run this again once the API answers"
        ))
    };
    let ban = async {
        let client = run.api_server(&observed).await?.client;
        for name in &nodes {
            ban(run, &client, &roster, name).await?;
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

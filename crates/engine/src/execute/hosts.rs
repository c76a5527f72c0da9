//! The steps that only borrowed hosts have.

use anyhow::{Context, Result};
use kubestead_plan::{Machine, Observed, hosts};
use kubestead_providers::borrowed::place_agent;
use kubestead_spec::lock::Lock;
use kubestead_spec::survey::Owner;
use kubestead_spec::{ClusterId, Name, layout};

use super::artifacts::{agent_artifact, announce_upload};
use crate::observe::unasked;
use crate::run::Run;
use crate::ui::Event;

pub(super) fn pin_host_keys(run: &Run, observed: &Observed) -> Result<Lock> {
    let lock = hosts::lock(&run.desired, observed);
    run.workspace.write_lock(&lock).map(|()| lock)
}

/// Marks a host as this cluster's and sends it the agent. Returns the agent's path on the host.
pub(super) async fn send_agent(run: &Run, node: &Name, machine: &Machine, cluster: ClusterId) -> Result<String> {
    // Note which shared folders are new, for a later wipe. Only a borrowed host is ever wiped.
    let is_new = |folder: &String| machine.survey.as_ref().is_some_and(|survey| !survey.folders.contains(folder));
    let made = layout::SHARED_FOLDERS.map(String::from).into_iter().filter(is_new).collect();
    let owner = Owner { cluster, name: node.clone(), cluster_name: Some(run.cluster().name().clone()), made };
    let source = run.workspace.agent_file(machine.arch);
    let agent = agent_artifact(run, machine.arch)?;
    let announce = |offset| announce_upload(run, node, "the agent", agent, offset);
    place_agent(&run.provider.transport(node).await?, &owner, (&source, agent), run.wait_timeout, announce).await
}

/// Wipes a host with this release's agent, so that it also works on a host that a killed run has left half done.
pub(super) async fn wipe_host(run: &Run, node: &Name, observed: &Observed) -> Result<Machine> {
    let (machine, cluster) =
        observed.machines.get(node).zip(observed.owner).context("nothing bears the cluster's ID")?;
    let program = match agent_artifact(run, machine.arch) {
        Ok(_) => send_agent(run, node, machine, cluster).await?,
        Err(_) => layout::AGENT.into(),
    };
    run.links.forget(node);
    let wipe = [&program, "agent", "wipe", "--yes", &cluster.to_string()];
    let said = run.provider.transport(node).await?.run(&wipe, &[], run.wait_timeout).await?;
    for notice in said.lines().filter(|line| line.starts_with('/')) {
        run.ui.event(Event::Notice(&format!("{node}: {notice}")));
    }
    let blank = run.provider.survey(node, None).await.map(unasked).context("the host is not a borrowed one")?;
    Ok(Machine { address: machine.address, ..blank })
}

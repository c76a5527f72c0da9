//! Observations for commands that need an existing cluster. Each refuses machines that are not this cluster's.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kubestead_plan::Observed;
use kubestead_spec::roster::Roster;
use kubestead_spec::{BadInput, Diagnostic, Name, yaml};

use super::machines::{observe_addresses, observe_machines};
use crate::api::Server;
use crate::run::Run;

/// A lone API server on a slow host misses a readiness check now and then, which must not fail a user's command.
const TRIES: u32 = 3;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

pub async fn live_server(run: &Run) -> Result<Server> {
    // A server's certificate proves which cluster it belongs to, so borrowed hosts need neither root nor the other hosts.
    let machines = if run.cluster().spec.provider.borrows() {
        run.secrets()?;
        None
    } else {
        Some(own_machines(run).await?)
    };
    let find = async || match &machines {
        Some(machines) => run.api_server(machines).await,
        None => run.api_server_among(run.cluster().control_plane_nodes().iter()).await,
    };
    for _ in 1..TRIES {
        match find().await {
            Ok(server) => return Ok(server),
            Err(_) => tokio::time::sleep(BETWEEN_TRIES).await,
        }
    }
    let cure = "`kubestead status` says why, and `kubestead apply` starts a stopped cluster";
    find().await.map_err(|error| anyhow!(Diagnostic::new(format!("no API server is ready: {error:#}"), cure)))
}

/// Returns the provider's machines, after checking that they belong to this cluster.
pub async fn own_machines(run: &Run) -> Result<Observed> {
    let observed = observe_addresses(run).await?;
    ensure!(
        observed.owner.is_some() && !observed.machines.is_empty(),
        Diagnostic::new(format!("the cluster {} has no machines", run.cluster().name()), "run `kubestead apply`")
    );
    run.require_ours(&observed)?;
    Ok(observed)
}

pub fn find_node(run: &Run, observed: &Observed, node: &str) -> Result<Name> {
    if let Some(name) = observed.machines.keys().find(|name| name.as_str() == node) {
        return Ok(name.clone());
    }
    ensure!(
        run.cluster().nodes().iter().all(|declared| declared.name.as_str() != node),
        Diagnostic::new(format!("{node} does not exist yet"), "run `kubestead apply`")
    );
    let names = || observed.machines.keys().map(Name::as_str);
    let cure = match names().find(|name| name.ends_with(&format!("-{node}"))).or_else(|| yaml::nearest(node, names())) {
        Some(name) => format!("did you mean {name}?"),
        None => "`kubestead status` lists the nodes".into(),
    };
    bail!(BadInput::new(format!("there is no node {node:?}"), cure))
}

/// Observes the machines and their agents, checks that they are this cluster's, and returns that with the roster.
pub async fn own_members(run: &Run) -> Result<(Observed, Roster)> {
    let observed = observe_machines(run).await?;
    let roster = require_members(run, &observed)?;
    Ok((observed, roster))
}

/// Checks that the observed machines are this cluster's, and returns the roster.
pub fn require_members(run: &Run, observed: &Observed) -> Result<Roster> {
    run.require_existing(observed)?;
    let name = run.cluster().name();
    // Only the control plane's reports decide ownership. Otherwise a worker could keep itself from being revoked.
    let machines =
        run.control_plane(observed).into_iter().map(|(name, machine)| (name.clone(), machine.clone())).collect();
    run.require_ours(&Observed { owner: observed.owner, machines, ..Observed::default() })?;
    observed
        .roster
        .clone()
        .with_context(|| Diagnostic::new(format!("no agent of {name} has a roster"), "`kubestead status` says why"))
}

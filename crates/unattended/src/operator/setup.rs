//! Making an engine out of the resource, the operator's inputs and what this node holds.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kubestead_engine::run::Caller;
use kubestead_engine::workspace::operator_inputs::OperatorInputs;
use kubestead_engine::workspace::{OwnNode, Workspace, named};
use kubestead_engine::{Engine, Run};
use kubestead_plan::Refusal;
use kubestead_plan::objects::{APPLIED, sealed_lock};
use kubestead_providers::artifacts::Cache;
use kubestead_providers::inside::Inside;
use kubestead_providers::local::machine_api::MachineApi;
use kubestead_providers::rented::Rented;
use kubestead_providers::{Provider, clouds};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::lock::{Arch, Lock};
use kubestead_spec::{Diagnostic, layout, resource};
use kubestead_sys::files;

use super::driver::Driver;
use super::status::{Reporter, Resource};

/// The same timeout as the command line's default.
const WAIT_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns the path of the operator's cluster file, which is on a file system in memory.
pub(super) fn file() -> PathBuf {
    Path::new(layout::RUN).join("operator/cluster.yaml")
}

fn machines(cluster: &Cluster, operator_inputs: &OperatorInputs) -> Result<Option<Arc<dyn Provider>>> {
    let given = operator_inputs
        .cluster
        .spec
        .operator
        .credentials_file
        .as_ref()
        .and_then(|file| operator_inputs.files.get(file));
    clouds::use_credentials(clouds::credentials(given.map_or("", |text| text.expose()))?);
    if !operator_inputs.cluster.spec.operator.machines {
        return Ok(None);
    }
    let provider: Arc<dyn Provider> = if cluster.spec.provider.is_cloud() {
        Arc::new(Rented::new(cluster, &file()).within())
    } else {
        Arc::new(MachineApi)
    };
    Ok(Some(provider))
}

/// Makes the operator's engine and its driver. An error of type `Refusal` or `Problems` means that a retry is useless.
pub(super) async fn engine(
    own_node: OwnNode,
    reporter: &Arc<Reporter>,
    resource: &Resource,
) -> Result<(Engine, Arc<Driver>)> {
    let client = reporter.client().await?;
    let secrets = own_node.secrets;
    let file = file();
    let unfinished = |cause: &str| Refusal::new(cause, "run `kubestead apply`");
    let operator_inputs = OperatorInputs::read(&client, &secrets, &secrets.trusted_signers()?)
        .await?
        .map_err(|error| unfinished(&format!("{error:#}")))?;
    ensure!(
        secrets.rotating().is_empty(),
        unfinished("a rotation is not finished, and the operator never changes keys")
    );
    let own = named::agent(layout::OWN_BINARY.as_ref())?;
    ensure!(
        operator_inputs.agents.get(&Arch::OURS) == Some(&own),
        unfinished("the last `apply` has not brought its agent to this node")
    );

    let folder = file.parent().context("it has a folder")?;
    files::remove(folder)?;
    files::make_private_folder(folder)?;
    files::write(&file, resource::as_file(resource.json(), &operator_inputs.cluster.metadata), files::PRIVATE)?;
    let workspace = Workspace::open(&file)?;
    let cluster = workspace.file.cluster.clone();
    if let Some(why) = Diagnostic::join(resource::refusals(&operator_inputs.cluster, &cluster)) {
        bail!(Refusal { why, field: None });
    }
    let applied = client.get_as(APPLIED.0).await?.unwrap_or_default();
    let lock = sealed_lock(&applied, &secrets)
        .ok_or_else(|| unfinished("the cluster's record of its lock is missing or has been edited"))?;
    workspace.write_lock(&Lock { zones: Vec::from_iter(cluster.zone()), ..lock })?;

    let provider = Arc::new(Inside::new(
        secrets.cluster_id,
        own_node.node.clone(),
        &own_node.roster,
        machines(&cluster, &operator_inputs)?,
    ));
    let driver = Arc::new(Driver {
        reporter: reporter.clone(),
        resource: resource.clone(),
        settings: cluster.spec.operator,
        begun: Default::default(),
    });
    let workspace = Workspace {
        operator_inputs: Some(operator_inputs),
        node_secrets: Some((secrets, own_node.recipients)),
        ..workspace
    };
    let desired = workspace.desired()?;
    let caller = Caller::Operator(own_node.node);
    let run = Run::new(workspace, desired, caller, Cache::on_node(), provider, driver.clone(), WAIT_TIMEOUT);
    Ok((Engine::new(run), driver))
}

//! Checks before a plan runs that the cluster could be recovered. That needs a working bucket, an age key that lasts,
//! and an SSH login of the user's own.

use anyhow::Result;
use kubestead_backup::Bucket;
use kubestead_plan::{Action, Observed, Plan, Refusal, warnings};
use kubestead_protocol::call;
use kubestead_spec::Name;
use kubestead_spec::backup::BucketSpec;
use kubestead_spec::node::NodeSpec;

use crate::run::Run;

/// Returns whether a node runs with this bucket. The comparison is redacted, since a report has only a hash of the
/// secret key.
fn has_bucket(running: &NodeSpec, bucket: &BucketSpec) -> bool {
    let mut wanted = running.clone();
    let Some(rules) = &mut wanted.backup else { return false };
    rules.s3 = Some(bucket.clone());
    wanted.redacted().backup == running.backup
}

/// Refuses a plan that would leave the cluster without a way to recover it. The checks change nothing.
pub(crate) async fn require_recoverable(run: &Run, plan: &Plan, observed: &Observed) -> Result<()> {
    if plan.has(Action::GenerateSecrets) {
        run.workspace.require_lasting_age_key()?;
    }
    // A restore may be the last resort, so it is not blocked by checks that only serve a later restore.
    if run.restoring.is_some() || !(plan.has(Action::ConfigureNode) || plan.has(Action::ReconfigureNode)) {
        return Ok(());
    }
    require_own_login(run, plan, observed)?;
    require_working_bucket(run, observed).await
}

/// Returns whether a control-plane node accepts an SSH key that is not derived from the secrets file.
fn has_own_login(run: &Run, observed: &Observed) -> Result<bool> {
    let Some(secrets) = &run.desired.secrets else { return Ok(false) };
    let derived: Vec<String> = secrets.login_keys()?.into_iter().map(|key| key.public).collect();
    let revision = Some(secrets.revision());
    // Nodes with another revision of the secrets are skipped, as they may still accept a key that a rotation has
    // retired.
    let mut current = observed.specs().filter(|spec| spec.keys.as_ref().is_some_and(|keys| keys.revision == revision));
    Ok(current.any(|spec| spec.host.ssh_keys.iter().any(|key| !derived.contains(key))))
}

/// Refuses to leave a cloud's machines without a login of the user's own. A cluster that has always run without one
/// only gets a warning.
fn require_own_login(run: &Run, plan: &Plan, observed: &Observed) -> Result<()> {
    if !warnings::lacks_own_login(&run.desired, observed) {
        return Ok(());
    }
    if !plan.has(Action::FoundCluster) && !has_own_login(run, observed)? {
        return Ok(());
    }
    let Some(cloud) = run.cluster().spec.provider.cloud() else { return Ok(()) };
    let refusal = Refusal::new(
        "the machines would have no login of your own, so a lost age key would lock you out for good",
        "nothing was changed; add `sshKeys` here, with your public key or the name of one in the cloud",
    );
    Err(run.explain(refusal.at(format!("spec.provider.{}", cloud.key))))
}

/// Returns why a node cannot use a bucket, if so. An error means that the node could not be asked.
async fn try_bucket_on(run: &Run, node: &Name, bucket: &BucketSpec) -> Result<Option<String>> {
    let fault = run.links.ask(node, &call::try_bucket(bucket.clone())).await?;
    Ok(Some(fault).filter(|fault| !fault.is_empty()))
}

/// Tests a bucket that no node uses yet. The control plane is what must reach the bucket, so this machine tests it
/// only if no control-plane node can be asked.
async fn require_working_bucket(run: &Run, observed: &Observed) -> Result<()> {
    let Some(bucket) = run.desired.bucket()? else { return Ok(()) };
    if observed.specs().any(|running| has_bucket(running, &bucket)) {
        return Ok(());
    }
    let refuse = |cause: String, more: &str| {
        let cure = format!(
            "nothing was changed; correct this, and check that the bucket exists and that the key may list it and write to it{more}"
        );
        Err(run.explain(Refusal::new(cause, cure).at("spec.backup.s3")))
    };
    for (node, _) in run.control_plane(observed).into_iter().filter(|(_, machine)| machine.report().is_some()) {
        match try_bucket_on(run, node, &bucket).await {
            Ok(None) => return Ok(()),
            Ok(Some(fault)) => return refuse(format!("{node} {fault}"), ""),
            Err(error) => tracing::debug!("{node} does not try the bucket: {error:#}"),
        }
    }
    match async { Bucket::new(&bucket)?.try_out().await }.await {
        Ok(()) => Ok(()),
        Err(fault) => refuse(
            format!("this machine {fault:#}"),
            "; if only the nodes can reach it, apply once without it, and they try it the next time",
        ),
    }
}

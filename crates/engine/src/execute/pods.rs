//! The steps that update the CA bundles and tokens in pods while keys are rotated.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_k8s::{self as k8s, Namespace, PodCounts, read};
use kubestead_kubeapi::{Client, MERGE, Method};
use kubestead_plan::bundles::Workload;
use kubestead_plan::{Observed, bundles, keys};
use kubestead_protocol::call;
use kubestead_spec::Name;
use serde_json::json;
use tokio::time::sleep;

use crate::ca_bundles::{list_bundles, next_authority, warning_of_cached, with_old_bundle};
use crate::run::Run;
use crate::ui::Event;
use crate::wait::{await_api, await_healthy, start_waiting};

/// Kubernetes' client libraries read a token again after a minute.
const REREAD: Duration = Duration::from_secs(62);

/// Returns why a workload's rollout is not finished, or `None` once all its pods are updated and available.
fn rollout_waits(workload: &Workload, object: &k8s::Workload) -> Option<String> {
    let PodCounts { wanted, present, updated, available } =
        if workload.plural == "daemonsets" { object.daemon_counts() } else { object.replica_counts() };
    let is_finished = object.is_observed() && [present, updated, available] == [wanted; 3];
    (!is_finished).then(|| format!("the {workload} is restarting"))
}

pub(super) async fn await_bundles(run: &Run, observed: &Observed) -> Result<()> {
    let new = next_authority(run).context("no CA is being replaced")?;
    await_api(run, run.cluster().name(), observed, async |client| {
        let bundles = list_bundles(client).await?;
        let namespaces = client.list_as::<Namespace>("/api/v1/namespaces?fieldSelector=status.phase%3DActive").await?;
        let old = bundles.iter().filter(|bundle| !bundles::has_authority(bundle, &new));
        let mut live = old
            .filter(|bundle| namespaces.iter().any(|namespace| namespace.metadata.name == bundle.metadata.namespace));
        Ok(live.next().map(|bundle| format!("the ConfigMap {} lacks the new CA", bundle.metadata.title())))
    })
    .await?;
    let mut cached = with_old_bundle(run, observed).await?;
    cached.retain(|workload| !run.desired.orders.restart_workloads || workload.plural == "pods");
    warning_of_cached(run, &cached).inspect(|warning| run.ui.event(Event::Warning(warning)));
    Ok(())
}

pub(super) async fn restart_workloads(run: &Run, observed: &Observed) -> Result<()> {
    let stamp = json!({"spec": {"template": {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": Timestamp::now()}}}}});
    for workload in with_old_bundle(run, observed).await?.iter().filter(|workload| workload.plural != "pods") {
        let path = format!("/apis/apps/v1/namespaces/{}/{}/{}", workload.namespace, workload.plural, workload.name);
        let restart = async |client: &Client| {
            let Some(object) = client.get_as::<k8s::Workload>(&path).await? else { return Ok(None) };
            if object.spec.paused || !object.spec.update_strategy.replaces_all_pods() {
                run.ui
                    .event(Event::Warning(&format!("the {workload} does not roll by itself, so it is left as it is")));
                return Ok(None);
            }
            Ok(rollout_waits(workload, &read(&client.send(Method::PATCH, &path, MERGE, &stamp).await?)))
        };
        await_api(run, run.cluster().name(), observed, restart).await?;
    }
    Ok(())
}

pub(super) async fn refresh_pods(run: &Run, node: &Name) -> Result<()> {
    let Some(mut query) = keys::pod_query(run.secrets()?)? else { return Ok(()) };
    let waiting = start_waiting(run);
    query.refresh = true;
    loop {
        let stale = run.links.ask(node, &call::stale_pods(query.clone())).await?;
        let may_stay = run.desired.orders.retire_now && query.authorities.is_none();
        let pod = match stale.first() {
            Some(pod) if !may_stay => pod,
            _ => return await_healthy(run, node).await.map(drop),
        };
        let cure = if query.old_key_ids.is_empty() { "delete it" } else { "delete it, or rotate with --now" };
        waiting.on(
            node.as_str(),
            &format!("the pod with the UID {pod} has not got its new files; if that lasts, {cure}"),
        )?;
        query.refresh = false;
        sleep(Duration::from_millis(250)).await;
    }
}

pub(super) async fn await_clients(run: &Run, observed: &Observed) -> Result<()> {
    let pods = run.api_server(observed).await?.client.list("/api/v1/pods?fieldSelector=status.phase%3DRunning").await?;
    if !pods.is_empty() {
        let reason =
            format!("Waiting {} s for pods to read their new tokens; `rotate` with --now does not.", REREAD.as_secs());
        run.ui.event(Event::Notice(&reason));
        sleep(REREAD).await;
    }
    Ok(())
}

//! The steps that update the CA bundles and tokens in pods while keys are rotated.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use kubestead_kubeapi::{Client, MERGE, Method};
use kubestead_plan::Observed;
use kubestead_plan::bundles::{self, BUNDLE, Workload};
use kubestead_plan::foresight::title;
use kubestead_plan::keys;
use kubestead_protocol::{Request, Response};
use kubestead_spec::Name;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{Engine, Event};

/// Kubernetes' client libraries read a token again after a minute.
const REREAD: Duration = Duration::from_secs(62);

/// Returns why a workload's rollout is not finished, or `None` once all its pods are updated and available.
fn rollout_waits(workload: &Workload, object: &Value) -> Option<String> {
    let (number, status) = (|value: &Value| value.as_u64().unwrap_or(0), &object["status"]);
    let (wanted, counts) = match workload.plural {
        "daemonsets" => {
            (&status["desiredNumberScheduled"], ["updatedNumberScheduled", "numberAvailable", "currentNumberScheduled"])
        }
        _ => (&object["spec"]["replicas"], ["updatedReplicas", "availableReplicas", "replicas"]),
    };
    let is_seen = number(&status["observedGeneration"]) >= number(&object["metadata"]["generation"]);
    (!is_seen || counts.iter().any(|count| number(&status[count]) != number(wanted)))
        .then(|| format!("the {workload} is restarting"))
}

impl Engine {
    async fn bundles(client: &Client) -> Result<Vec<Value>> {
        client.list(&format!("/api/v1/configmaps?fieldSelector=metadata.name%3D{BUNDLE}")).await
    }

    /// Returns the new CA of a rotation, which is trusted but does not sign yet.
    fn next_authority(&self) -> Option<String> {
        Some(keys::pod_query(self.desired.secrets.as_ref()?).ok()??.authorities?.1)
    }

    pub(crate) async fn with_old_bundle(&self, observed: &Observed) -> Result<BTreeSet<Workload>> {
        let client = self.api_server(observed).await?.client;
        let (pods, bundles) = tokio::try_join!(client.list("/api/v1/pods"), Self::bundles(&client))?;
        Ok(bundles::with_old_bundle(&pods, &bundles, self.next_authority().as_deref()))
    }

    pub(super) async fn await_bundles(&self, observed: &Observed) -> Result<()> {
        let new = self.next_authority().context("no CA is being replaced")?;
        self.await_api(self.cluster().name(), observed, async |client| {
            let (bundles, namespaces) = (
                Self::bundles(client).await?,
                client.list("/api/v1/namespaces?fieldSelector=status.phase%3DActive").await?,
            );
            let old = bundles.iter().filter(|bundle| !bundles::has_authority(bundle, &new));
            let mut live = old.filter(|bundle| {
                namespaces.iter().any(|namespace| namespace["metadata"]["name"] == bundle["metadata"]["namespace"])
            });
            Ok(live.next().map(|bundle| format!("the ConfigMap {} lacks the new CA", title(bundle))))
        })
        .await?;
        let mut cached = self.with_old_bundle(observed).await?;
        cached.retain(|workload| !self.desired.orders.restart_workloads || workload.plural == "pods");
        self.warning_of_cached(&cached).inspect(|warning| self.ui.event(Event::Warning(warning)));
        Ok(())
    }

    pub(crate) fn warning_of_cached(&self, workloads: &BTreeSet<Workload>) -> Option<String> {
        let names = workloads.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let until =
            if self.cluster().spec.pki.ca.is_some() { "lose the API once the new one signs" } else { "trust it" };
        (!workloads.is_empty())
            .then(|| format!("these may have cached the old CA, and {until} until they are restarted: {names}"))
    }

    pub(super) async fn restart_workloads(&self, observed: &Observed) -> Result<()> {
        let stamp = json!({"spec": {"template": {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": Timestamp::now()}}}}});
        for workload in self.with_old_bundle(observed).await?.iter().filter(|workload| workload.plural != "pods") {
            let path = format!("/apis/apps/v1/namespaces/{}/{}/{}", workload.namespace, workload.plural, workload.name);
            let restart = async |client: &Client| {
                let Some(object) = client.get(&path).await? else { return Ok(None) };
                let strategy = &object["spec"]["updateStrategy"];
                if object["spec"]["paused"] == true
                    || strategy["type"] == "OnDelete"
                    || strategy["rollingUpdate"]["partition"].as_u64() > Some(0)
                {
                    self.ui.event(Event::Warning(&format!(
                        "the {workload} does not roll by itself, so it is left as it is"
                    )));
                    return Ok(None);
                }
                Ok(rollout_waits(workload, &client.send(Method::PATCH, &path, MERGE, &stamp).await?))
            };
            self.await_api(self.cluster().name(), observed, restart).await?;
        }
        Ok(())
    }

    pub(super) async fn refresh_pods(&self, node: &Name) -> Result<()> {
        let Some(mut query) = keys::pod_query(self.secrets()?)? else { return Ok(()) };
        let waiting = self.waiting();
        query.refresh = true;
        loop {
            let Response::Pods(stale) = self.links.call(node, &Request::Pods(query.clone()), &[]).await? else {
                bail!(kubestead_protocol::Error::Malformed)
            };
            let may_stay = self.desired.orders.retire_now && query.authorities.is_none();
            let Some(pod) = stale.first().filter(|_| !may_stay) else {
                return self.await_healthy(node).await.map(drop);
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

    pub(super) async fn await_clients(&self, observed: &Observed) -> Result<()> {
        let pods =
            self.api_server(observed).await?.client.list("/api/v1/pods?fieldSelector=status.phase%3DRunning").await?;
        if !pods.is_empty() {
            let reason = format!(
                "Waiting {} s for pods to read their new tokens; `rotate` with --now does not.",
                REREAD.as_secs()
            );
            self.ui.event(Event::Notice(&reason));
            sleep(REREAD).await;
        }
        Ok(())
    }
}

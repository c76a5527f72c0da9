//! The steps of a rotation: the secrets file, and what pods and stored objects hold of the old keys.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kubestead_kubeapi::{Client, JSON, MERGE, Method, refusal};
use kubestead_pki::{KeyKind, Secrets};
use kubestead_plan::foresight::title;
use kubestead_plan::keys::{self, BUNDLE, Workload};
use kubestead_plan::{Detail, KeyChange, Machine, Observed, Step};
use kubestead_protocol::{Request, Response};
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::{Engine, Event, named};

/// Kubernetes' client libraries read a token again after a minute.
const REREAD: Duration = Duration::from_secs(62);
const AT_ONCE: usize = 16;
const LEGACY: &str = "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io/service-account-token";

fn secret_path(secret: &Value) -> String {
    format!("/api/v1/namespaces/{}", title(secret).replacen('/', "/secrets/", 1))
}

/// One that someone else has written or deleted meanwhile needs nothing more.
async fn write_secret(client: &Client, method: Method, kind: &str, secret: &Value, body: &Value) -> Result<()> {
    let (path, uid) = (secret_path(secret), &secret["metadata"]["uid"]);
    match client.send(method, &path, kind, body).await {
        // That is also the answer for one that has outlived its namespace.
        Err(error)
            if refusal(&error) == Some(404)
                && client.get(&path).await?.is_some_and(|found| found["metadata"]["uid"] == *uid) =>
        {
            Err(error)
        }
        Err(error) if !matches!(refusal(&error), Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}

/// Has the controller manager fill in anew each token Secret that is not from a key among these. Returns one that is still to be.
pub(super) async fn reissue_tokens(client: &Client, good: &[String]) -> Result<Option<String>> {
    let (mut pending, accounts) = (None, client.list("/api/v1/serviceaccounts").await?);
    for secret in client.list(LEGACY).await? {
        let token = BASE64_STANDARD.decode(secret["data"]["token"].as_str().unwrap_or_default()).unwrap_or_default();
        if kubestead_pki::token_key_id(&token).is_some_and(|id| good.contains(&id)) {
            continue;
        }
        if !token.is_empty() {
            let patch = json!({"metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]}, "data": {"token": null}});
            write_secret(client, Method::PATCH, MERGE, &secret, &patch).await?;
        }
        // One whose account is gone would never get a token.
        let (metadata, name) =
            (&secret["metadata"], &secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]);
        if accounts.iter().any(|account| {
            (&account["metadata"]["namespace"], &account["metadata"]["name"]) == (&metadata["namespace"], name)
        }) {
            pending = Some(format!("the Secret {} has no new token yet", title(&secret)));
        }
    }
    Ok(pending)
}

/// None once every pod of a workload is new and available.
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
    pub(super) fn update_secrets(&self, step: &Step) -> Result<Secrets> {
        let (old, asked) = (self.secrets()?, &self.desired.orders.rotate);
        let new = match step.detail {
            Detail::Keys(KeyChange::Begin) => {
                let own =
                    if asked.contains(&KeyKind::Authorities) { named::own_authority(&self.desired)? } else { None };
                old.begun(asked, own, Timestamp::now())?
            }
            Detail::Keys(KeyChange::Advance) => old.advanced(),
            Detail::Keys(KeyChange::RevokeAdmins) => old.with_new_admins(),
            _ => old.clone(),
        };
        self.workspace.write_secrets(&new, &self.desired.recipients)?;
        self.api.disconnect();
        Ok(new)
    }

    async fn bundles(client: &Client) -> Result<Vec<Value>> {
        client.list(&format!("/api/v1/configmaps?fieldSelector=metadata.name%3D{BUNDLE}")).await
    }

    /// The CA that is trusted and does not sign yet.
    fn next_authority(&self) -> Option<String> {
        Some(keys::pod_query(self.desired.secrets.as_ref()?).ok()??.authorities?.1)
    }

    pub(crate) async fn with_old_bundle(&self, observed: &Observed) -> Result<BTreeSet<Workload>> {
        let client = self.api_server(observed).await?.client;
        let (pods, bundles) = tokio::try_join!(client.list("/api/v1/pods"), Self::bundles(&client))?;
        Ok(keys::with_old_bundle(&pods, &bundles, self.next_authority().as_deref()))
    }

    pub(super) async fn await_bundles(&self, observed: &Observed) -> Result<()> {
        let new = self.next_authority().context("no CA is being replaced")?;
        self.await_api(self.cluster().name(), observed, async |client| {
            let (bundles, namespaces) = (
                Self::bundles(client).await?,
                client.list("/api/v1/namespaces?fieldSelector=status.phase%3DActive").await?,
            );
            let old = bundles.iter().filter(|bundle| !keys::has_authority(bundle, &new));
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

    /// The API server stores an unchanged object again if it was under another key than the first.
    pub(super) async fn rewrite_secrets(&self, observed: &Observed) -> Result<()> {
        let next = Mutex::new(String::new());
        let rewrite = async |client: &Client| loop {
            let mut token = next.lock().await;
            let (secrets, more) = match client.page("/api/v1/secrets", 100, &token).await {
                // The list has outlived etcd's history. What has been rewritten is then only read again.
                Err(error) if refusal(&error) == Some(410) => client.page("/api/v1/secrets", 100, "").await?,
                page => page?,
            };
            let writes = stream::iter(&secrets).map(|secret| write_secret(client, Method::PUT, JSON, secret, secret));
            writes.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.into_iter().collect::<Result<()>>()?;
            *token = more;
            if token.is_empty() {
                return Ok(None);
            }
        };
        self.await_api(self.cluster().name(), observed, rewrite)
            .await
            .context("the old key stays, since a Secret cannot be rewritten")?;
        self.require_one_key(observed).await
    }

    /// By what etcd holds, and not by the API's word.
    async fn require_one_key(&self, observed: &Observed) -> Result<()> {
        let runs =
            |(_, machine): &(&Name, &Machine)| machine.report().is_some_and(|report| report.runs(Component::Etcd));
        let (node, _) = self.control_plane(observed).into_iter().find(runs).context("no member of etcd is healthy")?;
        let Response::Counts(counts) = self.links.call(node, &Request::CountSecrets, &[]).await? else {
            bail!(kubestead_protocol::Error::Malformed)
        };
        match self.secrets()?.encryption_keys.iter().skip(1).find_map(|key| Some((&key.name, counts.get(&key.name)?))) {
            Some((name, count)) => bail!(
                "the old key stays, since etcd still has {count} Secrets under {name}\nhelp: run `kubestead apply` to rewrite them again"
            ),
            None => Ok(()),
        }
    }
}

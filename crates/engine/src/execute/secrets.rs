//! The steps that write the secrets file, and that bring stored Secrets under the new keys.

use anyhow::{Context, Result, bail};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, stream};
use kubestead_kubeapi::{Client, JSON, MERGE, Method, refusal};
use kubestead_pki::Secrets;
use kubestead_plan::foresight::title;
use kubestead_plan::{KeyChange, Machine, Observed};
use kubestead_protocol::call;
use kubestead_spec::node::Component;
use kubestead_spec::{Diagnostic, Name};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::run::Run;
use crate::tokens;
use crate::wait::await_api;

const AT_ONCE: usize = 16;

const LEGACY: &str = "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io/service-account-token";

fn secret_path(secret: &Value) -> String {
    format!("/api/v1/namespaces/{}", title(secret).replacen('/', "/secrets/", 1))
}

/// Writes a Secret. If someone else has changed or deleted it meanwhile, it needs nothing more, and that is no error.
async fn write_secret(client: &Client, method: Method, kind: &str, secret: &Value, body: &Value) -> Result<()> {
    let (path, uid) = (secret_path(secret), &secret["metadata"]["uid"]);
    match client.send(method, &path, kind, body).await {
        // The API also answers 404 for a Secret that has outlived its namespace, and that is an error.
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

/// Clears each token Secret that no key in `good` has signed, so that the controller manager fills it in again. Returns
/// a message that names one that still lacks its new token, if any does.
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
        // A Secret whose service account is gone would never get a token, so it is not waited for.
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

pub(super) fn update_secrets(run: &Run, change: &KeyChange) -> Result<Secrets> {
    let old = run.secrets()?;
    let new = match change {
        KeyChange::Begin(planned) => Secrets::clone(planned),
        KeyChange::Advance => old.advanced(),
        KeyChange::FinishAdoption => old.with_adoption_finished(),
        KeyChange::RevokeAdmins => old.with_new_admins(),
        KeyChange::Save => old.clone(),
    };
    run.workspace.write_secrets(&new, &run.desired.recipients)?;
    run.api.disconnect();
    Ok(new)
}

pub(super) async fn await_new_tokens(run: &Run, observed: &Observed) -> Result<()> {
    let ids = run.secrets()?.token_key_ids()?;
    await_api(run, run.cluster().name(), observed, async |client| reissue_tokens(client, &ids[..1]).await).await
}

pub(super) async fn delete_tokens(run: &Run, observed: &Observed) -> Result<()> {
    let delete = async |client: &Client| tokens::delete_all(client).await.map(|()| None);
    await_api(run, run.cluster().name(), observed, delete).await
}

/// Writes every Secret back unchanged. The API server stores it again if it was encrypted with any key but the
/// first.
pub(super) async fn rewrite_secrets(run: &Run, observed: &Observed) -> Result<()> {
    let next = Mutex::new(String::new());
    let rewrite = async |client: &Client| loop {
        let mut token = next.lock().await;
        let (secrets, more) = match client.page("/api/v1/secrets", 100, &token).await {
            // The continue token has expired, so list from the start. Secrets that are already rewritten are only
            // read again.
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
    await_api(run, run.cluster().name(), observed, rewrite)
        .await
        .context("the old key stays, since a Secret cannot be rewritten")?;
    require_one_key(run, observed).await
}

/// Fails if a Secret is still encrypted with an old key. It counts them in etcd itself, and does not rely on the
/// API.
async fn require_one_key(run: &Run, observed: &Observed) -> Result<()> {
    let runs = |(_, machine): &(&Name, &Machine)| machine.report().is_some_and(|report| report.runs(Component::Etcd));
    let (node, _) = run.control_plane(observed).into_iter().find(runs).context("no member of etcd is healthy")?;
    let counts = run.links.ask(node, &call::count_secrets()).await?;
    match run.secrets()?.encryption_keys.iter().skip(1).find_map(|key| Some((&key.name, counts.get(&key.name)?))) {
        Some((name, count)) => bail!(Diagnostic::new(
            format!("the old key stays, since etcd still has {count} Secrets under {name}"),
            "run `kubestead apply` to rewrite them again"
        )),
        None => Ok(()),
    }
}

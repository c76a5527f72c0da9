//! Pool tokens. They are Kubernetes' bootstrap tokens, so the API checks them, and removes them once they have expired.

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_k8s::{self as k8s, ObjectMeta};
use kubestead_kubeapi::Client;
use kubestead_spec::cluster::{POOL_LABEL, Pool};
use kubestead_spec::pool::{TOKEN_GROUP, token_group};
use kubestead_spec::{Name, Secret};
use serde::Serialize;
use serde_json::{Value, json};

use crate::run::Run;

pub const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

pub const PREFIX: &str = "bootstrap-token-";

#[derive(Debug, Serialize)]
pub struct Token {
    pub id: String,
    pub pool: String,
    pub expires: Option<Timestamp>,
}

/// Returns the bootstrap token Secret that makes the API accept a token.
pub fn object(pool: &Name, id: &str, secret: &str, expires: Option<Timestamp>) -> Value {
    let mut object = json!({
        "metadata": {"name": format!("{PREFIX}{id}"), "labels": {POOL_LABEL: pool}},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "token-id": id,
            "token-secret": secret,
            "usage-bootstrap-authentication": "true",
            "auth-extra-groups": format!("{TOKEN_GROUP},{}", token_group(pool)),
        },
    });
    if let Some(expires) = expires {
        object["stringData"]["expiration"] = json!(expires);
    }
    object
}

fn read_token(secret: &k8s::Secret) -> Option<Token> {
    let expires = secret.bytes("expiration").unwrap_or_default();
    Some(Token {
        id: secret.metadata.name.strip_prefix(PREFIX)?.into(),
        pool: secret.metadata.label(POOL_LABEL)?.into(),
        expires: String::from_utf8_lossy(&expires).parse().ok(),
    })
}

/// Lists the pool tokens, each with the metadata of its Secret.
pub async fn list(client: &Client) -> Result<Vec<(Token, ObjectMeta)>> {
    let secrets: Vec<k8s::Secret> = client.list_as(&format!("{SECRETS}?labelSelector={POOL_LABEL}")).await?;
    Ok(secrets.into_iter().filter_map(|secret| Some((read_token(&secret)?, secret.metadata))).collect())
}

pub(crate) async fn delete_all(client: &Client) -> Result<()> {
    for (token, secret) in list(client).await? {
        client.delete(&format!("{SECRETS}/{PREFIX}{}", token.id), &secret).await?;
    }
    Ok(())
}

pub fn token_of(run: &Run, pool: &Pool) -> Result<(String, Secret)> {
    let serial = run.cluster().pull().context("the provider is not `pull`")?.token_serial;
    Ok(run.secrets()?.pool_token(&pool.name, serial))
}

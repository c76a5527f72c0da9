//! Pool tokens. They are Kubernetes' bootstrap tokens, so the API checks them, and removes them once they have expired.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use kubestead_kubeapi::{Client, JSON, Method};
use kubestead_spec::cluster::POOL_LABEL;
use kubestead_spec::layout::{self, port};
use kubestead_spec::pool::{Invitation, TOKEN_GROUP, config_name, token_group};
use kubestead_spec::{BadInput, Diagnostic, Endpoint, Name, Secret, shell_quote, yaml};
use kubestead_sys::files::Record;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Engine;

pub(crate) const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
pub(crate) const PREFIX: &str = "bootstrap-token-";

#[derive(Debug, Serialize)]
pub struct Token {
    pub id: String,
    pub pool: String,
    pub expires: Option<Timestamp>,
}

/// Returns a random word for a token. Kubernetes allows 36 characters there, and using 32 makes each equally likely.
fn random_word<const N: usize>() -> String {
    kubestead_pki::random::<N>()
        .iter()
        .map(|byte| char::from(b"abcdefghijklmnopqrstuvwxyz234567"[usize::from(byte & 31)]))
        .collect()
}

/// Returns the cloud-init document that joins a machine to a pool. It keeps the token in in-memory files that only root
/// can read, and never passes it as a command's argument.
fn cloud_init(invitation: &Invitation, pool: &Name, control_plane_nodes: &[String]) -> Result<String> {
    let servers =
        invitation.servers.iter().map(|server| format!("{}:{}", server.host, server.port.unwrap_or(port::API)));
    let variables = [
        ("CONFIG", config_name(pool)),
        ("SERVERS", servers.collect::<Vec<_>>().join(" ")),
        ("PLANES", control_plane_nodes.join(" ")),
    ];
    let variables: String = variables.iter().map(|(name, value)| format!("{name}={}\n", shell_quote(value))).collect();
    let file = |name: &str, content: String| json!({"path": format!("{}/{name}", layout::INVITATION_FOLDER), "permissions": "0600", "content": content});
    let document = json!({
        "write_files": [
            file("invitation.json", String::from_utf8(invitation.to_bytes()?)? + "\n"),
            file("ca.crt", invitation.trust.clone()),
            file("header", format!("Authorization: Bearer {}\n", invitation.token.expose())),
            file("join.sh", variables + include_str!("join.sh")),
        ],
        "runcmd": [["sh", format!("{}/join.sh", layout::INVITATION_FOLDER)]],
    });
    Ok(format!("#cloud-config\n{}", yaml::to_string(&document)))
}

/// Returns the bootstrap token Secret that makes the API accept a token.
pub(crate) fn object(pool: &Name, id: &str, secret: &str, expires: Option<Timestamp>) -> Value {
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
    expires.into_iter().for_each(|expires| object["stringData"]["expiration"] = json!(expires));
    object
}

/// Lists the pool tokens, each with its Secret.
pub(crate) async fn list(client: &Client) -> Result<Vec<(Token, Value)>> {
    let token = |secret: Value| {
        let expires =
            BASE64_STANDARD.decode(secret["data"]["expiration"].as_str().unwrap_or_default()).unwrap_or_default();
        let (id, pool) = (
            secret["metadata"]["name"].as_str()?.strip_prefix(PREFIX)?,
            secret["metadata"]["labels"][POOL_LABEL].as_str()?,
        );
        Some((
            Token { id: id.into(), pool: pool.into(), expires: String::from_utf8_lossy(&expires).parse().ok() },
            secret,
        ))
    };
    Ok(client.list(&format!("{SECRETS}?labelSelector={POOL_LABEL}")).await?.into_iter().filter_map(token).collect())
}

pub(crate) async fn delete_all(client: &Client) -> Result<()> {
    for (token, secret) in list(client).await? {
        client.delete(&format!("{SECRETS}/{PREFIX}{}", token.id), &secret).await?;
    }
    Ok(())
}

impl Engine {
    /// Returns the token's description, and the cloud-init document that holds it.
    pub async fn create_token(
        &self,
        pool: &str,
        lifetime: Duration,
        consent: impl FnOnce() -> Result<()>,
    ) -> Result<(Token, Secret)> {
        let pools = &self.cluster().spec.pools;
        let Some(declared) = pools.iter().find(|declared| declared.name.as_str() == pool) else {
            let nearest = yaml::nearest(pool, pools.iter().map(|pool| pool.name.as_str()));
            let cure = nearest.map_or("add it to the file's pools, with `allowJoin: true`".into(), |name| {
                format!("did you mean {name}?")
            });
            bail!(BadInput::new(format!("there is no pool {pool:?}"), cure))
        };
        let closed = || {
            BadInput::new(
                format!("the pool {pool} does not allow joining"),
                "give it `allowJoin: true`, and run `kubestead apply`",
            )
        };
        ensure!(declared.allow_join, closed());
        let ((observed, roster), secrets, pool) = (self.own_members().await?, self.secrets()?, &declared.name);
        let client = self.api_server(&observed).await?.client;
        let published =
            client.get(&format!("/api/v1/namespaces/{}/configmaps/{}", layout::NAMESPACE, config_name(pool))).await?;
        ensure!(
            published.is_some(),
            Diagnostic::new(format!("the pool {pool} is not in the cluster yet"), "run `kubestead apply`")
        );
        consent()?;

        let (id, secret) = (random_word::<6>(), random_word::<16>());
        let expires = Timestamp::from_second(Timestamp::now().as_second().saturating_add_unsigned(lifetime.as_secs()))?;
        client.send(Method::POST, SECRETS, JSON, &object(pool, &id, &secret, Some(expires))).await?;

        let control_plane_nodes = || roster.control_plane().map(|(_, member)| member.address.to_string());
        let invitation = Invitation {
            servers: control_plane_nodes().map(|host| Endpoint { host, port: None }).collect(),
            trust: secrets.client_trust(),
            cluster: secrets.cluster_id,
            signers: secrets.trusted_signers()?,
            token: Secret::new(format!("{id}.{secret}")),
        };
        let control_plane_nodes: Vec<String> =
            control_plane_nodes().map(|host| format!("{host}:{}", port::AGENT_HTTP)).collect();
        Ok((
            Token { id, pool: pool.to_string(), expires: Some(expires) },
            Secret::new(cloud_init(&invitation, pool, &control_plane_nodes)?),
        ))
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        Ok(list(&self.live_server().await?.client).await?.into_iter().map(|(token, _)| token).collect())
    }

    /// Deletes a pool token. Nodes that have already joined by it stay in the cluster.
    pub async fn delete_token(&self, id: &str, consent: impl FnOnce() -> Result<()>) -> Result<()> {
        let cure = "raise provider.pull.tokenSerial, and make new tokens";
        ensure!(!self.cluster().is_pulled(), BadInput::new("the hosts would put that token back", cure));
        let client = self.live_server().await?.client;
        let Some((_, secret)) = list(&client).await?.into_iter().find(|(token, _)| token.id == id) else {
            // The error does not repeat the argument, since the user may have typed a whole token.
            bail!(BadInput::new("there is no such token", "give an ID that `kubestead token list` shows"))
        };
        consent()?;
        client.delete(&format!("{SECRETS}/{PREFIX}{id}"), &secret).await
    }
}

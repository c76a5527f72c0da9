//! The commands that create, list and delete pool tokens.

mod pull;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use kubestead_engine::Run;
use kubestead_engine::observe::{live_server, own_members};
use kubestead_engine::tokens::{PREFIX, SECRETS, Token, list, object};
use kubestead_kubeapi::{JSON, Method};
use kubestead_spec::layout::port;
use kubestead_spec::pool::{Invitation, config_name};
use kubestead_spec::{BadInput, Diagnostic, Endpoint, Name, Secret, layout, shell_quote, yaml};
use kubestead_sys::files::Record;
use serde_json::json;

pub use self::pull::pull_token;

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

/// Returns the token's description, and the cloud-init document that holds it.
pub async fn create_token(
    run: &Run,
    pool: &str,
    lifetime: Duration,
    consent: impl FnOnce() -> Result<()>,
) -> Result<(Token, Secret)> {
    let pools = &run.cluster().spec.pools;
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
    let (observed, roster) = own_members(run).await?;
    let secrets = run.secrets()?;
    let pool = &declared.name;
    let client = run.api_server(&observed).await?.client;
    let published =
        client.get(&format!("/api/v1/namespaces/{}/configmaps/{}", layout::NAMESPACE, config_name(pool))).await?;
    ensure!(
        published.is_some(),
        Diagnostic::new(format!("the pool {pool} is not in the cluster yet"), "run `kubestead apply`")
    );
    consent()?;

    let id = random_word::<6>();
    let secret = random_word::<16>();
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

pub async fn list_tokens(run: &Run) -> Result<Vec<Token>> {
    Ok(list(&live_server(run).await?.client).await?.into_iter().map(|(token, _)| token).collect())
}

/// Deletes a pool token. Nodes that have already joined by it stay in the cluster.
pub async fn delete_token(run: &Run, id: &str, consent: impl FnOnce() -> Result<()>) -> Result<()> {
    let cure = "raise provider.pull.tokenSerial, and make new tokens";
    ensure!(!run.cluster().is_pulled(), BadInput::new("the hosts would put that token back", cure));
    let client = live_server(run).await?.client;
    let Some((_, secret)) = list(&client).await?.into_iter().find(|(token, _)| token.id == id) else {
        // The error does not repeat the argument, since the user may have typed a whole token.
        bail!(BadInput::new("there is no such token", "give an ID that `kubestead token list` shows"))
    };
    consent()?;
    client.delete(&format!("{SECRETS}/{PREFIX}{id}"), &secret).await
}

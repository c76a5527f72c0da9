//! Keeps the pools' tokens in the API.

use std::collections::BTreeMap;

use anyhow::Result;
use kubestead_engine::observe::live_server;
use kubestead_engine::tokens::{PREFIX, SECRETS, token_of};
use kubestead_engine::{Run, tokens};
use kubestead_kubeapi::{JSON, Method};

/// Makes the API accept each pool's token, and deletes every other pool token.
pub async fn keep_pull_tokens(run: &Run) -> Result<()> {
    let client = live_server(run).await?.client;
    let mut missing = BTreeMap::new();
    for pool in run.cluster().spec.pools.iter().filter(|pool| run.cluster().takes_tokens(pool)) {
        let (id, secret) = token_of(run, pool)?;
        missing.insert(id.clone(), tokens::object(&pool.name, &id, secret.expose(), None));
    }
    for (token, found) in tokens::list(&client).await? {
        if missing.remove(&token.id).is_none() {
            client.delete(&format!("{SECRETS}/{PREFIX}{}", token.id), &found).await?;
        }
    }
    for object in missing.values() {
        client.send(Method::POST, SECRETS, JSON, object).await?;
    }
    Ok(())
}

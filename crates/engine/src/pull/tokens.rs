//! Pool tokens that are derived from the secrets, so that a worker can have one before the cluster exists.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use kubestead_kubeapi::{JSON, Method};
use kubestead_spec::cluster::Pool;
use kubestead_spec::pool::{Invitation, PoolToken};
use kubestead_spec::{BadInput, Endpoint, Secret};
use kubestead_sys::files::Record;

use crate::tokens::{self, PREFIX, SECRETS};
use crate::{Engine, Token};

impl Engine {
    fn token_of(&self, pool: &Pool) -> Result<(String, Secret)> {
        let serial = self.cluster().pull().context("the provider is not `pull`")?.token_serial;
        Ok(self.secrets()?.pool_token(&pool.name, serial))
    }

    /// Returns a pool's token and the content of a worker's token file. No host is contacted.
    pub fn pull_token(&self, pool: &str) -> Result<(Token, Secret)> {
        let cluster = self.cluster();
        let open = || cluster.spec.pools.iter().filter(|pool| cluster.takes_tokens(pool));
        let Some(pool) = open().find(|open| open.name.as_str() == pool) else {
            let others: String = open().map(|open| format!(", or name {}", open.name)).collect();
            bail!(BadInput::new(
                format!("no pool {pool:?} takes workers"),
                format!("list hosts in it, or give it `allowJoin: true`{others}")
            ));
        };
        let ((id, secret), secrets) = (self.token_of(pool)?, self.secrets()?);
        let control_plane_nodes = cluster.listed().filter(|host| host.pool.is_none()).map(|host| host.address);
        let here = super::PullHost::here()
            .filter(|host| host.secrets == *secrets && cluster.spec.control_plane.hosts.is_none());
        let invitation = Invitation {
            servers: control_plane_nodes
                .chain(here.map(|host| host.address))
                .map(|host| Endpoint { host: host.to_string(), port: None })
                .collect(),
            trust: secrets.client_trust(),
            cluster: secrets.cluster_id,
            signers: secrets.trusted_signers()?,
            token: Secret::new(format!("{id}.{}", secret.expose())),
        };
        let text = String::from_utf8(PoolToken { pool: pool.name.clone(), invitation }.to_bytes()?)?;
        Ok((Token { id, pool: pool.name.to_string(), expires: None }, Secret::new(text + "\n")))
    }

    /// Makes the API accept each pool's token, and deletes every other pool token.
    pub async fn keep_pull_tokens(&self) -> Result<()> {
        let (client, mut missing) = (self.live_server().await?.client, BTreeMap::new());
        for pool in self.cluster().spec.pools.iter().filter(|pool| self.cluster().takes_tokens(pool)) {
            let (id, secret) = self.token_of(pool)?;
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
}

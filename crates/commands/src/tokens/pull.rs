//! Pool tokens that are derived from the secrets, so that a worker can have one before the cluster exists.

use anyhow::{Result, bail};
use kubestead_engine::Run;
use kubestead_engine::tokens::{Token, token_of};
use kubestead_engine::workspace::PullHost;
use kubestead_spec::pool::{Invitation, PoolToken};
use kubestead_spec::{BadInput, Endpoint, Secret};
use kubestead_sys::files::Record;

/// Returns a pool's token and the content of a worker's token file. No host is contacted.
pub fn pull_token(run: &Run, pool: &str) -> Result<(Token, Secret)> {
    let cluster = run.cluster();
    let open = || cluster.spec.pools.iter().filter(|pool| cluster.takes_tokens(pool));
    let Some(pool) = open().find(|open| open.name.as_str() == pool) else {
        let others: String = open().map(|open| format!(", or name {}", open.name)).collect();
        bail!(BadInput::new(
            format!("no pool {pool:?} takes workers"),
            format!("list hosts in it, or give it `allowJoin: true`{others}")
        ));
    };
    let (id, secret) = token_of(run, pool)?;
    let secrets = run.secrets()?;
    let control_plane_nodes = cluster.listed().filter(|host| host.pool.is_none()).map(|host| host.address);
    let here = PullHost::here().filter(|host| host.secrets == *secrets && cluster.spec.control_plane.hosts.is_none());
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

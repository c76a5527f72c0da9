//! Pull mode on a worker. It makes the agent join with the token, and from then on only keeps its binaries available.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kubestead_node::pull::{Host, host_name, own_address};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::pool::PoolToken;
use kubestead_spec::{Diagnostic, Endpoint};
use kubestead_sys::files::{self, Record};

use super::status_line::StatusLine;
use super::supply::Supply;
use super::{Options, POLL, inputs, place};

fn read_token(path: &Path) -> Result<PoolToken> {
    let wrong = |cause: String| {
        anyhow!(Diagnostic::new(
            format!("cannot read {}: {cause}", path.display()),
            "put there what `kubestead token create POOL` prints"
        ))
    };
    let bytes = files::read_up_to(path, 1 << 20).map_err(|error| wrong(error.to_string()))?;
    // serde's own message could quote the token.
    PoolToken::from_bytes("it", &bytes).map_err(|error| wrong(error.to_string()))
}

async fn join(options: &Options, host: &Host, cluster: &Cluster, mut token: PoolToken) -> Result<()> {
    let entry = place::entry(cluster)?;
    let pool = &token.pool;
    match entry.map(|entry| (entry.name, entry.pool)) {
        Some((name, None)) => {
            bail!(Diagnostic::new(
                format!("this is the control-plane host {name}"),
                "give it --secrets in place of --token"
            ))
        }
        Some((name, Some(own))) => {
            ensure!(
                own == pool,
                Diagnostic::new(
                    format!("the token is for the pool {pool}, and {name} is in {own}"),
                    format!("give it the token of {own}")
                )
            )
        }
        None => ensure!(
            cluster.pool(pool).is_some_and(|pool| pool.allow_join),
            Diagnostic::new(
                "the file lists no address of this host",
                format!("list it in the pool {pool}, or give that `allowJoin: true`")
            )
        ),
    }
    let listed = cluster.listed().filter(|host| host.pool.is_none());
    let listed = listed.map(|host| Endpoint { host: host.address.to_string(), port: None }).collect();
    let choices = [options.servers.clone(), listed, token.invitation.servers];
    token.invitation.servers = choices
        .into_iter()
        .find(|servers| !servers.is_empty())
        .with_context(|| Diagnostic::new("no control-plane host is known", "name one with --server"))?;
    let name = entry.map(|entry| entry.name.clone()).or(options.name.clone()).map_or_else(host_name, Ok)?;
    let address = entry.map(|entry| entry.address).or(options.address);
    let address = address.map_or_else(|| own_address(&token.invitation.servers), Ok)?;
    host.join(token, name, address).await
}

async fn follow(options: &Options, host: &Host, supply: &mut Supply, token: &Path) -> Result<String> {
    let cluster = inputs::cluster(&options.file)?;
    supply.keep(&cluster)?;
    host.take_binaries_by_path(supply.release().is_some())?;
    let report = host.report().await?;
    if report.as_ref().is_none_or(|report| report.generation.is_none()) {
        join(options, host, &cluster, read_token(token)?).await?;
    }
    let Some(report) = report else { return Ok("the agent is starting".into()) };
    ensure!(
        report.founding.is_none(),
        Diagnostic::new(
            "this host has been a control-plane node",
            "stop this, and run `kubestead agent wipe`, before it is a worker"
        )
    );
    Ok(report.status.waiting.first().cloned().unwrap_or("the node is healthy".into()))
}

pub(super) async fn keep(options: &Options, host: &Host, mut supply: Supply, token: &Path) {
    let mut status_line = StatusLine::default();
    loop {
        status_line.say(&follow(options, host, &mut supply, token).await.unwrap_or_else(|error| format!("{error:#}")));
        tokio::time::sleep(POLL).await;
    }
}

//! Tests the network paths between hosts before anything is installed on them. It writes no file.
//!
//! A connection can be refused by a firewall or because the port is unused, so something must listen.
//! `systemd-socket-activate` listens on the target, and bash connects from the source.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use kubestead_spec::Name;
use kubestead_spec::survey::{Path, Port};
use kubestead_sys::process;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};
use tokio::time::timeout;

use crate::Provider;

/// How long to wait for datagrams that are still in transit.
const STRAGGLERS: Duration = Duration::from_secs(3);
const KNOCKS_AT_ONCE: usize = 64;

struct Listener {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

async fn listen(provider: &dyn Provider, node: &Name, paths: &[(usize, &Path)]) -> Result<Listener> {
    let ports: BTreeSet<_> = paths.iter().map(|(_, path)| (path.address, path.port)).collect();
    let start = |(address, port): &(_, Port)| {
        let how = match port {
            Port::Tcp(port) => format!("--accept -l {address}:{port} true"),
            Port::Udp(port) => format!("--datagram -l {address}:{port} sh -c 'exec cat <&3'"),
        };
        format!("{{ exec timeout 900 systemd-socket-activate {how}; }} 2>&1 & all=\"$all $!\"\n")
    };
    let starts: String = ports.iter().map(start).collect();
    let script =
        format!("export SYSTEMD_LOG_TARGET=console SYSTEMD_LOG_LEVEL=info\n{starts}read -r _; kill $all; wait");
    let mut command = provider.transport(node).await?.shell(&script, &[], false);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("it was piped")?).lines();
    let mut ready = 0;
    while ready < ports.len() {
        match timeout(process::QUICK, lines.next_line()).await??.context("the listeners ended")? {
            line if line.contains("Listening on") => ready += 1,
            line if line.contains("ailed to") => bail!(line),
            _ => {}
        }
    }
    Ok(Listener { child, lines })
}

/// Tries each path from `node`, and returns the numbers of the TCP paths that are closed.
async fn knock(provider: &dyn Provider, node: &Name, paths: &[(usize, &Path)]) -> Result<Vec<usize>> {
    let knock = |(number, path): &(usize, &Path)| match (path.address, path.port) {
        (to, Port::Tcp(port)) => {
            format!("{{ timeout 5 bash -c 'exec 3<>/dev/tcp/{to}/{port}' || echo closed {number}; }} &\n")
        }
        (to, Port::Udp(port)) => {
            format!("for _ in 1 2 3; do echo heard {number} >/dev/udp/{to}/{port}; sleep 0.01; done &\n")
        }
    };
    let script: String =
        paths.chunks(KNOCKS_AT_ONCE).map(|batch| batch.iter().map(knock).collect::<String>() + "wait\n").collect();
    let deadline = process::QUICK * paths.len().div_ceil(KNOCKS_AT_ONCE) as u32;
    let said = provider.transport(node).await?.run(&["bash", "-s"], script.as_bytes(), deadline).await?;
    Ok(said.lines().filter_map(|line| line.rsplit_once("closed ")?.1.parse().ok()).collect())
}

impl Listener {
    /// Stops the listeners, and returns the numbers of the expected datagrams that never arrived. It waits for the
    /// ports to be free again.
    async fn finish(mut self, mut expected: BTreeSet<usize>) -> BTreeSet<usize> {
        let hear = async {
            while !expected.is_empty()
                && let Ok(Some(line)) = self.lines.next_line().await
            {
                line.rsplit_once("heard ")
                    .and_then(|(_, number)| number.parse().ok())
                    .map(|number| expected.remove(&number));
            }
        };
        let _ = timeout(STRAGGLERS, hear).await;
        // `wait` closes the script's standard input, which tells the script to exit.
        let _ = timeout(process::QUICK, self.child.wait()).await;
        expected
    }
}

/// Returns the paths that are closed. A path that could not be tested does not count as closed.
pub async fn closed_paths(provider: &dyn Provider, paths: &[Path]) -> Vec<Path> {
    let untried =
        |node: &Name, error: anyhow::Error| tracing::warn!("the ports of {node} could not be tried: {error:#}");
    let mut by_target = BTreeMap::<_, Vec<_>>::new();
    let mut by_source = BTreeMap::<_, Vec<_>>::new();
    for (number, path) in paths.iter().enumerate().filter(|(_, path)| path.listen) {
        by_target.entry(&path.to).or_default().push((number, path));
    }
    let start = by_target.iter().map(async |(node, paths)| {
        Some((*node, listen(provider, node, paths).await.map_err(|error| untried(node, error)).ok()?))
    });
    let listeners: BTreeMap<&Name, Listener> = join_all(start).await.into_iter().flatten().collect();
    for (number, path) in paths.iter().enumerate().filter(|(_, path)| !path.listen || listeners.contains_key(&path.to))
    {
        by_source.entry(&path.from).or_default().push((number, path));
    }
    let knocks = by_source.iter().map(async |(node, paths)| {
        Some((*node, knock(provider, node, paths).await.map_err(|error| untried(node, error)).ok()?))
    });
    let knocked: BTreeMap<&Name, Vec<usize>> = join_all(knocks).await.into_iter().flatten().collect();
    let finish = listeners.into_iter().map(|(node, listener)| {
        let sent = by_target[node]
            .iter()
            .filter(|(_, path)| matches!(path.port, Port::Udp(_)) && knocked.contains_key(&path.from));
        listener.finish(sent.map(|(number, _)| *number).collect())
    });
    let unheard = join_all(finish).await.into_iter().flatten();
    knocked.values().flatten().copied().chain(unheard).filter_map(|number| paths.get(number).cloned()).collect()
}

//! Forwards a loopback port to an API server that only SSH reaches, so that kubectl can connect to it.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use kubestead_providers::ApiRoute;
use kubestead_spec::ClusterId;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep};

/// How long a connection waits for an SSH session. sshd limits the number of concurrent sessions, and one becomes free
/// when kubectl closes a connection that it turns out not to need.
const QUEUE: Duration = Duration::from_secs(8);

async fn carry(mut client: TcpStream, route: ApiRoute) -> Result<()> {
    client.set_nodelay(true)?;
    let deadline = Instant::now() + QUEUE;
    let server = loop {
        match route.open().await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(200)).await,
            opened => break opened?,
        }
    };
    // A pipe cannot be half closed, so the first side to end ends both.
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = tokio::io::split(server);
    tokio::select! {
        sent = tokio::io::copy(&mut from_client, &mut to_server) => sent?,
        received = tokio::io::copy(&mut from_server, &mut to_client) => received?,
    };
    Ok(())
}

/// Starts the tunnel and returns its local port. The tunnel serves until this process ends.
pub(super) async fn serve(route: ApiRoute, cluster: ClusterId) -> Result<u16> {
    // kubectl keeps a cache for each port, so the same few ports are tried first for a given cluster.
    let usual = 20_000 + u16::from_be_bytes([cluster.0[0], cluster.0[1]]) % 10_000;
    let ports: Vec<_> = (usual..usual + 8).chain([0]).map(|port| (Ipv4Addr::LOCALHOST, port).into()).collect();
    let listener = TcpListener::bind(ports.as_slice()).await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let carried = carry(client, route.clone());
            tokio::spawn(async { carried.await.inspect_err(|error| tracing::debug!("a tunnel ended: {error:#}")) });
        }
    });
    Ok(port)
}

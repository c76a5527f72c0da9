//! kubectl's way to an API server that only SSH reaches: a proxy on loopback that leads to that one place.
//!
//! As a proxy it leaves the server's URL the same in every run, which kubectl's cache goes by.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use kubestead_providers::ApiRoute;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

const MAX_HEAD: u64 = 16 << 10;

async fn carry(client: TcpStream, route: ApiRoute) -> Result<()> {
    client.set_nodelay(true)?;
    let (mut client, mut head) = (BufReader::new(client), Vec::new());
    let mut request = (&mut client).take(MAX_HEAD);
    while !head.ends_with(b"\r\n\r\n") {
        ensure!(request.read_until(b'\n', &mut head).await? > 0, "the request broke off");
    }
    let server = route.open().await?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    // A pipe cannot be half closed, so the first side to end ends both.
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    tokio::select! {
        sent = tokio::io::copy(&mut from_client, &mut to_server) => sent?,
        received = tokio::io::copy(&mut from_server, &mut to_client) => received?,
    };
    Ok(())
}

/// Returns the proxy's URL. It serves until this process ends.
pub(super) async fn serve(route: ApiRoute) -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let carried = carry(client, route.clone());
            tokio::spawn(async { carried.await.inspect_err(|error| tracing::debug!("a tunnel ended: {error:#}")) });
        }
    });
    Ok(url)
}

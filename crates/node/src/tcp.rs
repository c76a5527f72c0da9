//! How the agent and the balancer listen and keep their connections.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::sleep;

pub(crate) fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(1024)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

/// Accepts the next connection, and retries on errors. Running out of file descriptors is temporary, and must not end
/// the server.
pub(crate) async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                keep_alive(&stream);
                return stream;
            }
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// Turns on TCP keepalive, so that a peer that has lost power is noticed within half a minute. If the option cannot be
/// set, noticing only takes longer.
pub(crate) fn keep_alive(stream: &TcpStream) {
    let timing =
        TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5)).with_retries(3);
    let _ = SockRef::from(stream).set_tcp_keepalive(&timing);
    let _ = stream.set_nodelay(true);
}

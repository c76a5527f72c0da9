//! In-memory connections that take time, and that can be made to stand still.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::sync::watch;
use tokio::time::sleep;

pub(crate) const BUFFER: usize = 1 << 16;

/// A switch that holds up whatever has to pass it. It is open at first.
#[derive(Clone, Default)]
pub(crate) struct Gate {
    is_closed: Arc<watch::Sender<bool>>,
}

impl Gate {
    pub fn close(&self) {
        self.is_closed.send_replace(true);
    }

    pub fn open(&self) {
        self.is_closed.send_replace(false);
    }

    pub async fn pass(&self) {
        self.is_closed.subscribe().wait_for(|is_closed| !is_closed).await.unwrap();
    }
}

/// Carries bytes in one direction. As with TCP, what was sent before the sender died still arrives, and the end of the
/// connection arrives after it.
async fn carry(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, delay: Duration, gate: Gate) {
    let mut bytes = Vec::with_capacity(BUFFER);
    loop {
        bytes.clear();
        let has_ended = !matches!(from.read_buf(&mut bytes).await, Ok(1..));
        sleep(delay).await;
        gate.pass().await;
        if has_ended || to.write_all(&bytes).await.is_err() {
            // The error is ignored, since the receiver may have gone already.
            let _ = to.shutdown().await;
            return;
        }
    }
}

/// Returns the two ends of a new connection. Nothing crosses it while the gate is closed.
pub(crate) fn connection(delay: Duration, gate: &Gate) -> (DuplexStream, DuplexStream) {
    let (client, near) = duplex(BUFFER);
    let (server, far) = duplex(BUFFER);
    let (from_client, to_client) = split(near);
    let (from_server, to_server) = split(far);
    tokio::spawn(carry(from_client, to_server, delay, gate.clone()));
    tokio::spawn(carry(from_server, to_client, delay, gate.clone()));
    (client, server)
}

//! Framing. Each side first sends the line `kubestead-agent <version>`. A message is then two
//! big-endian 32-bit lengths, that many bytes of JSON, and that many bytes of body.

use std::time::Duration;

use kubestead_spec::Name;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::call::{self, Call};
use crate::{Error, Request, Response, Result, VERSION};

const GREETING: &str = "kubestead-agent ";
/// A login script may print this much before the greeting.
const MAX_NOISE: u64 = 64 << 10;
/// The largest message, without its body.
pub const MAX_JSON: usize = 16 << 20;
/// The largest body, and so the largest piece of an artifact.
pub const MAX_PIECE: usize = 1 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Channel(BufReader<Box<dyn Stream>>);

impl Channel {
    /// Exchanges greetings. Both sides call this.
    pub async fn open(stream: impl Stream + 'static) -> Result<Self> {
        let mut stream = BufReader::new(Box::new(stream) as Box<dyn Stream>);
        stream.write_all(format!("{GREETING}{VERSION}\n").as_bytes()).await?;
        stream.flush().await?;
        let mut noise = (&mut stream).take(MAX_NOISE);
        let mut line = Vec::new();
        loop {
            line.clear();
            if noise.read_until(b'\n', &mut line).await? == 0 {
                return Err(if noise.limit() == 0 { Error::Greeting } else { Error::Closed });
            }
            let text = String::from_utf8_lossy(&line);
            match text.rsplit_once(GREETING).and_then(|(_, version)| version.trim_end().parse().ok()) {
                Some(VERSION) => return Ok(Self(stream)),
                Some(other) => return Err(Error::Version(other)),
                None => {}
            }
        }
    }

    pub async fn send(&mut self, message: &impl Serialize, body: &[u8]) -> Result<()> {
        let json = serde_json::to_vec(message).map_err(|_| Error::Malformed)?;
        if json.len() > MAX_JSON || body.len() > MAX_PIECE {
            return Err(Error::TooLarge(json.len() + body.len()));
        }
        let lengths = [json.len(), body.len()].map(|length| (length as u32).to_be_bytes());
        self.0.write_all(&[lengths.as_flattened(), &json].concat()).await?;
        self.0.write_all(body).await?;
        Ok(self.0.flush().await?)
    }

    /// Receives a message and its body. After `Error::Malformed` the whole message has been consumed, so a server can
    /// refuse it and continue.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        if self.0.fill_buf().await?.is_empty() {
            return Err(Error::Closed);
        }
        let json = self.0.read_u32().await? as usize;
        let body = self.0.read_u32().await? as usize;
        if json > MAX_JSON || body > MAX_PIECE {
            return Err(Error::TooLarge(json.saturating_add(body)));
        }
        let mut json = vec![0; json];
        let mut body = vec![0; body];
        self.0.read_exact(&mut json).await?;
        self.0.read_exact(&mut body).await?;
        Ok((serde_json::from_slice(&json).map_err(|_| Error::Malformed)?, body))
    }

    /// Makes one call and returns its answer. After any error except `Refused` and `Held`, the channel must not be used
    /// again.
    pub async fn ask<T>(&mut self, call: &Call<T>, deadline: Duration) -> Result<T> {
        let (response, body) = self.call(&call.request, &call.body, deadline).await?;
        call.answer(response, body)
    }

    /// Has the agent relay this connection to another node, and returns a channel to that node's agent. Each of the two
    /// agents has `deadline` to answer.
    pub async fn relay_to(mut self, node: &Name, deadline: Duration) -> Result<Self> {
        self.ask(&call::relay(node.clone()), deadline).await?;
        tokio::time::timeout(deadline, Self::open(self.into_stream())).await.map_err(|_| Error::SilentRelay)?
    }

    /// Works like [`Channel::ask`], for a caller that passes on requests of any kind.
    pub async fn call(&mut self, request: &Request, body: &[u8], deadline: Duration) -> Result<(Response, Vec<u8>)> {
        let exchange = async {
            self.send(request, body).await?;
            self.receive().await
        };
        match tokio::time::timeout(deadline, exchange).await.map_err(|_| Error::Timeout(deadline.as_secs()))?? {
            (Response::Refused(reason), _) => Err(Error::Refused(reason)),
            answer => Ok(answer),
        }
    }

    /// Returns once the other side has disconnected. It consumes nothing from the stream, and is safe to cancel.
    pub async fn closed(&mut self) {
        if self.0.fill_buf().await.is_ok_and(|waiting| !waiting.is_empty()) {
            std::future::pending().await
        }
    }

    /// Returns the rest of the stream as raw bytes, for a relay.
    pub fn into_stream(self) -> impl Stream + 'static {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn hearing(bytes: &[u8]) -> Result<Channel> {
        Channel::open(tokio::io::join(std::io::Cursor::new(bytes.to_vec()), tokio::io::sink())).await
    }

    #[tokio::test]
    async fn a_login_banner_is_passed_over_and_another_version_is_named() {
        assert!(hearing(b"Welcome \xff\nno newline: kubestead-agent 1\n").await.is_ok());
        assert!(matches!(hearing(b"kubestead-agent 2\n").await, Err(Error::Version(2))));
        assert!(matches!(hearing(b"sh: not found\n").await, Err(Error::Closed)));
        assert!(matches!(hearing(&[b'x'; 100_000]).await, Err(Error::Greeting)));
    }

    #[tokio::test]
    async fn an_unknown_request_leaves_the_channel_in_step_and_a_huge_one_is_not_read() {
        let frames =
            b"kubestead-agent 1\n\0\0\0\x05\0\0\0\x01\"new\"x\0\0\0\x0b\0\0\0\x02\"getRoster\"ab\xff\0\0\0\0\0\0\0";
        let mut channel = hearing(frames).await.unwrap();
        assert!(matches!(channel.receive::<Request>().await, Err(Error::Malformed)));
        assert!(matches!(channel.receive().await, Ok((Request::GetRoster, body)) if body == b"ab"));
        assert!(matches!(channel.receive::<Request>().await, Err(Error::TooLarge(_))));
    }
}

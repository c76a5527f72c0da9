//! One connection to a member's gateway, over any stream.
//!
//! It speaks HTTP/1.1, because on a port without TLS etcd takes every HTTP/2 connection for gRPC.

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use kubestead_protocol::{Stream, tls};
use kubestead_spec::Secret;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_rustls::TlsConnector;

use crate::messages::{ListMembers, Members, Request};

/// The largest answer, and the longest line of a streamed answer.
const MAX_ANSWER: usize = 256 << 20;

/// The CAs that a client trusts, and its own certificate and key.
#[derive(Clone)]
pub struct Credentials(Arc<ClientConfig>);

impl Credentials {
    pub fn from_pem(trust: &str, certificate: &str, key: &Secret) -> Result<Self> {
        let certificates = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(certificates(trust).context("etcd's CA cannot be read")?);
        let chain = certificates(certificate).context("the certificate for etcd cannot be read")?;
        // The parser's error is discarded, because it could quote the key.
        let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes()).ok();
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key.context("the key for etcd cannot be read")?)?;
        Ok(Self(config.into()))
    }
}

/// An error that etcd has answered with.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    status: StatusCode,
    message: String,
}

impl Refused {
    /// Returns whether the member cannot serve just now, as during an election.
    pub(crate) fn is_unavailable(&self) -> bool {
        self.status == StatusCode::SERVICE_UNAVAILABLE
    }
}

#[derive(Deserialize)]
struct ErrorMessage {
    message: String,
}

/// A connection that carries one request at a time. Its requests have no time limit of their own.
pub struct Connection(http1::SendRequest<Full<Bytes>>);

impl Connection {
    pub(crate) async fn open_plain(stream: impl Stream + 'static) -> Result<Self> {
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(driver);
        Ok(Self(sender))
    }

    /// Connects to a member whose certificate has this name or address.
    pub async fn open(stream: impl Stream + 'static, server_name: &str, credentials: &Credentials) -> Result<Self> {
        let connector = TlsConnector::from(credentials.0.clone());
        Self::open_plain(connector.connect(server_name.to_owned().try_into()?, stream).await?).await
    }

    /// Returns the version of etcd that the member runs.
    pub async fn version(&mut self) -> Result<String> {
        #[derive(Deserialize)]
        struct Versions {
            etcdserver: String,
        }
        let body = self.send(Method::GET, "/version", Vec::new()).await?;
        Ok(parse::<Versions>(&collect(body).await?)?.etcdserver)
    }

    /// Returns the members as a quorum knows them.
    pub async fn members(&mut self) -> Result<Members> {
        self.call(&ListMembers { linearizable: true }).await
    }

    pub(crate) async fn call<R: Request>(&mut self, request: &R) -> Result<R::Answer> {
        let body = self.send(Method::POST, R::PATH, serde_json::to_vec(request)?).await?;
        parse(&collect(body).await?)
    }

    /// Sends a request that etcd answers with a stream.
    pub(crate) async fn call_streaming<R: Request>(&mut self, request: &R) -> Result<Answers<R::Answer>> {
        let body = self.send(Method::POST, R::PATH, serde_json::to_vec(request)?).await?;
        Ok(Answers { body, buffer: Vec::new(), searched: 0, answer: PhantomData })
    }

    async fn send(&mut self, method: Method, path: &str, body: Vec<u8>) -> Result<Incoming> {
        let request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .header("host", "localhost")
            .header("content-type", "application/json")
            .header("user-agent", "kubestead")
            .body(body.into())?;
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let body = collect(body).await?;
        let message = match serde_json::from_slice::<ErrorMessage>(&body) {
            Ok(error) => error.message,
            Err(_) if head.status == StatusCode::NOT_FOUND => {
                "etcd's JSON gateway is off; remove the flag enable-grpc-gateway from etcd's settings".into()
            }
            Err(_) => format!("etcd answers {}: {:.200}", head.status, String::from_utf8_lossy(&body).trim()),
        };
        Err(Refused { status: head.status, message }.into())
    }
}

/// The answers to a streaming request, which arrive one on each line.
pub(crate) struct Answers<T> {
    body: Incoming,
    buffer: Vec<u8>,
    /// How many bytes at the start of the buffer are known to hold no newline.
    searched: usize,
    answer: PhantomData<T>,
}

#[derive(Deserialize)]
struct Line<T> {
    result: Option<T>,
    error: Option<ErrorMessage>,
}

impl<T: DeserializeOwned> Answers<T> {
    /// Returns the next answer, or `None` at the end of the stream.
    pub async fn next(&mut self) -> Result<Option<T>> {
        let Some(line) = self.next_line().await? else { return Ok(None) };
        let line: Line<T> = parse(&line)?;
        if let Some(error) = line.error {
            bail!("{}", error.message);
        }
        line.result.context("etcd has sent an empty answer").map(Some)
    }

    async fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            if let Some(offset) = self.buffer[self.searched..].iter().position(|byte| *byte == b'\n') {
                let rest = self.buffer.split_off(self.searched + offset + 1);
                self.searched = 0;
                return Ok(Some(std::mem::replace(&mut self.buffer, rest)));
            }
            self.searched = self.buffer.len();
            ensure!(self.buffer.len() < MAX_ANSWER, "etcd's answer is too large");
            match self.body.frame().await {
                Some(frame) => self.buffer.extend_from_slice(&frame?.into_data().unwrap_or_default()),
                None if self.buffer.is_empty() => return Ok(None),
                // An error that ends the stream may come without a newline.
                None => self.buffer.push(b'\n'),
            }
        }
    }
}

async fn collect(body: Incoming) -> Result<Bytes> {
    Ok(Limited::new(body, MAX_ANSWER).collect().await.map_err(|error| anyhow!(error))?.to_bytes())
}

/// Parses an answer. serde's error is discarded, because it could quote a Secret.
fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).ok().context("etcd's answer cannot be read")
}

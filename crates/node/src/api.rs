//! The agent's own way to the Kubernetes API.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_kubeapi::{Client, Credential};
use kubestead_spec::Secret;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Authority, Leaf};
use tokio::net::TcpStream;

use crate::Agent;

const CONNECT: Duration = Duration::from_secs(10);

impl Agent {
    /// A new connection through the node's balancer, with the certificate that is on disk now.
    pub async fn api(&self, leaf: Leaf) -> Result<Client> {
        let read =
            |path: String| std::fs::read_to_string(self.root.at(&path)).with_context(|| format!("cannot read {path}"));
        let credential = Credential { certificate: read(leaf.cert_path())?, key: Secret::new(read(leaf.key_path())?) };
        let open = async {
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port::API_BALANCER)).await?;
            stream.set_nodelay(true)?;
            Client::open(stream, &read(Authority::Kubernetes.trust_path())?, &credential).await
        };
        tokio::time::timeout(CONNECT, open)
            .await
            .unwrap_or_else(|late| Err(late.into()))
            .context("cannot reach the API")
    }
}

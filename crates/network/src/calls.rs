//! Calls from the agent and the CNI plugin to whichever process maintains the network. A call and its answer are each
//! one line of JSON.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use kubestead_spec::{Name, layout};
use kubestead_sys::files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::Topology;

pub(crate) const SOCKET: &str = "socket";
const ORDERS: &str = "orders.json";
const MAX_LINE: u64 = 1 << 20;

pub fn path(name: &str) -> PathBuf {
    Path::new(layout::NETWORK_RUN).join(name)
}

/// The network that the agent wants on this node. It is stored in a file, so that a restarted `kubestead network` pod
/// need not wait for the agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub node: Name,
    pub topology: Topology,
    pub mtu: u32,
}

impl Orders {
    pub fn save(&self) -> Result<()> {
        files::make_private_folder(layout::NETWORK_RUN.as_ref())?;
        files::ensure(&path(ORDERS), serde_json::to_vec(self)?, files::PRIVATE).map(drop)
    }

    pub fn load() -> Result<Self> {
        let bytes = files::read(&path(ORDERS))?.context("the agent has not described this node's network")?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

/// A pod that has just been given its addresses.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub addresses: Vec<IpAddr>,
}

impl Claim {
    pub(crate) fn key(&self) -> kubestead_kubeapi::ObjectKey {
        (self.namespace.clone(), self.name.clone())
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Call {
    /// Reads the orders again, and corrects whatever differs from them.
    Keep,
    /// Admits a new pod. The answer comes once the kernel has the pod's rules.
    Admit(Claim),
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Answer {
    pub changes: Vec<String>,
    /// Why the policies have not been read yet.
    pub waiting: Option<String>,
    /// Whether the reason in `waiting` is a missing permission, which only a run can grant.
    pub forbidden: bool,
    /// Whether the answer comes from `kubestead network` rather than from the agent.
    pub apart: bool,
}

pub(crate) async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?)
}

pub(crate) async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE)).read_line(&mut line).await?;
    serde_json::from_str(&line).ok().context("the connection has ended")
}

/// Sends a call and returns its answer. The outer error means that no process answered, so a retry may help.
pub async fn call(call: &Call) -> Result<Result<Answer>> {
    let mut stream = UnixStream::connect(path(SOCKET)).await?;
    send(&mut stream, call).await?;
    Ok(receive::<Result<Answer, String>>(&mut stream).await?.map_err(|reason| anyhow!(reason)))
}

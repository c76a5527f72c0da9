//! The node agent. It keeps a host equal to its current generation, and answers the agent protocol.

mod agent;
pub mod balancer;
mod facts;

mod install;
mod pass;
mod peers;
mod probe;
mod serve;
mod state;
mod systemd;
mod wipe;

use anyhow::Result;
use kubestead_network::Netlink;
use kubestead_spec::layout::port;

pub use agent::{Agent, Root};
pub use install::{connect, connect_api, install};
pub use serve::{Caller, listen_tls, session};
pub use wipe::wipe;

/// Runs the agent of this host until it fails, or must make way for another binary.
pub async fn run() -> Result<()> {
    let agent = Agent::open(Root::host(), port::AGENT)?;
    let (socket, port) = (serve::bind_socket(&agent)?, serve::bind_port(&agent)?);
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    tokio::select! {
        result = serve::listen_socket(agent.clone(), socket) => result,
        result = listen_tls(agent.clone(), port) => result,
        result = pass::keep(agent.clone(), Netlink::open()?) => result,
    }
}

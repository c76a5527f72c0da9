//! Pull mode. Each host has the cluster file, and runs this process beside its agent. A worker only joins the cluster.
//! One control-plane host runs the ordinary plan, once all control-plane hosts have the same files.

mod admin_access;
mod agreement;
mod control_plane;
mod driver;
mod founding;
mod inputs;
mod kubeconfig;
mod lock;
mod place;
mod poll;
mod schedule;
mod secrets;
mod secrets_file;
mod status_line;
mod supply;
mod tokens;
mod worker;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use kubestead_node::pull::Host;
use kubestead_spec::{Endpoint, Name};

/// How often a host reads its files and polls the other hosts.
const POLL: Duration = Duration::from_secs(2);

/// The credential that a host has in addition to the cluster file. Its file may appear later, as files in `/run` do.
pub enum Holds {
    Secrets(PathBuf),
    /// The host makes its own secrets, as the only control-plane host.
    OwnSecrets,
    Token(PathBuf),
}

pub struct Options {
    /// The absolute path of the cluster file.
    pub file: PathBuf,
    pub holds: Holds,
    pub own_units: bool,
    pub kubeconfig_group: Option<String>,
    /// `name` and `address` are for a host that the cluster file does not list.
    pub name: Option<Name>,
    pub address: Option<Ipv4Addr>,
    /// The servers at which a worker asks to join, in place of the control-plane hosts that the file lists.
    pub servers: Vec<Endpoint>,
    pub wait_timeout: Duration,
}

/// Runs pull mode. After startup, an error only makes it wait and try again. The node does not depend on this process.
pub async fn run(options: Options) -> Result<()> {
    let host = Host::take(options.own_units).await?;
    let supply = supply::Supply::new()?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    match &options.holds {
        Holds::Token(token) => worker::keep(&options, &host, supply, token).await,
        _ => control_plane::keep(&options, &host, supply).await,
    }
    Ok(())
}

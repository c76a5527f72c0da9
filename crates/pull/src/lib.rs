//! Pull mode. Each host has the cluster file, and runs this beside its agent. A worker only joins. On the control plane,
//! one host runs the ordinary plan, once all have the same files.

mod agreement;
mod control_plane;
mod driver;
mod founding;
mod inputs;
mod kubeconfig;
mod place;
mod poll;
mod secrets;
mod status_line;
mod supply;
mod worker;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use kubestead_node::pull::Host;
use kubestead_spec::{Endpoint, Name};

/// How often the files are read, and the other hosts asked.
const POLL: Duration = Duration::from_secs(2);

/// What a host holds beside the cluster file. Each file may come later, as those in /run do.
pub enum Holds {
    Secrets(PathBuf),
    /// Those that it makes itself, as the only control-plane host.
    OwnSecrets,
    Token(PathBuf),
}

pub struct Options {
    /// An absolute path.
    pub file: PathBuf,
    pub holds: Holds,
    pub own_units: bool,
    pub kubeconfig_group: Option<String>,
    /// These two are for a host that the file does not list.
    pub name: Option<Name>,
    pub address: Option<Ipv4Addr>,
    /// Where a worker asks to join, in place of the listed control plane.
    pub servers: Vec<Endpoint>,
    pub wait_timeout: Duration,
}

/// Once it has started, whatever is wrong is a reason to wait. The node does not depend on it.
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

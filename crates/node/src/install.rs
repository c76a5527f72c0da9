//! The short-lived commands that the command line runs on a node.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_render::{agent_unit, unit_path};
use kubestead_spec::node::Component;
use kubestead_spec::{Name, layout};
use kubestead_sys::{files, process, store};
use tokio::time::{Instant, sleep};

use crate::{Root, systemd};

/// How long systemd may take to answer on a machine that has just been started.
const BOOT: Duration = Duration::from_secs(120);

/// Installs this binary as the agent and starts it. A working agent binary is not replaced, because the node's
/// generation decides which binary runs.
pub async fn install() -> Result<()> {
    let root = Root::host();
    let name = Component::Agent.binary().parse::<Name>()?;
    let link = root.at(layout::AGENT);
    let store = root.store();
    if process::run(layout::AGENT, ["--version"]).await.is_err() {
        let own = store::measure(layout::OWN_BINARY.as_ref())?;
        if !store.has(&name, &own) && !store.borrow(&root.seed(), &name, &own)? {
            store.add(&name, File::open(layout::OWN_BINARY)?)?;
        }
        files::ensure_link(&link, &store.path(&name, &own))?;
    }
    let deadline = Instant::now() + BOOT;
    while !root.at("/run/systemd/private").exists() && Instant::now() < deadline {
        sleep(Duration::from_millis(10)).await;
    }
    let unit = root.at(unit_path(Component::Agent));
    let known = unit.symlink_metadata().is_ok();
    files::ensure(&unit, agent_unit(), files::PUBLIC)?;
    // systemd loads a new unit by itself, so only an existing unit needs a reload.
    if known {
        systemd::reload().await?;
    }
    process::run("systemctl", ["restart", &Component::Agent.unit()]).await?;
    systemd::enable(&root, Component::Agent).map(drop)
}

/// Joins standard input and output to the running agent, and returns when either side ends.
pub fn connect(wait_timeout: Duration) -> Result<()> {
    let deadline = std::time::Instant::now() + wait_timeout;
    let mut socket = loop {
        match UnixStream::connect(layout::AGENT_SOCKET) {
            // Stop retrying once the agent's binary is gone. On a host that is being wiped no agent will start, and
            // this process must not be left behind.
            Err(_) if std::time::Instant::now() < deadline && Root::host().at(layout::AGENT).exists() => {
                std::thread::sleep(Duration::from_millis(20))
            }
            result => break result.context("the agent is not running")?,
        }
    };
    let mut inward = socket.try_clone()?;
    std::thread::spawn(move || {
        // Errors are ignored here. The main thread reports the end, once the agent has seen this direction close.
        let _ = pump(&mut std::io::stdin(), &mut inward);
        let _ = inward.shutdown(Shutdown::Both);
    });
    Ok(pump(&mut socket, &mut std::io::stdout())?)
}

/// Joins standard input and output to this node's API server. It needs no running agent.
pub fn connect_api() -> Result<()> {
    let mut socket =
        TcpStream::connect((Ipv4Addr::LOCALHOST, layout::port::API)).context("the API server does not listen")?;
    socket.set_nodelay(true)?;
    writeln!(std::io::stdout(), "{}", kubestead_protocol::API_MARK)?;
    let mut inward = socket.try_clone()?;
    std::thread::spawn(move || {
        let _ = pump(&mut std::io::stdin(), &mut inward);
        let _ = inward.shutdown(Shutdown::Both);
    });
    Ok(pump(&mut socket, &mut std::io::stdout())?)
}

/// Copies with a flush after each read, which `io::copy` does not do.
fn pump(from: &mut impl Read, to: &mut impl Write) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count]).and_then(|()| to.flush())?,
        }
    }
}

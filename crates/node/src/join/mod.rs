//! Joins a pool by a token. The command records the request and starts the agent, which retries until it has joined.

mod attempt;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use attempt::Joiner;
use kubestead_protocol::{Channel, Report, call};
use kubestead_spec::layout::{self, port};
use kubestead_spec::pool::Invitation;
use kubestead_spec::survey::Owner;
use kubestead_spec::{BadInput, ClusterId, Diagnostic, Endpoint, Name};
use kubestead_sys::files::{self, Record};
use kubestead_sys::process;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use crate::{Root, install};

const FILE: &str = "join.json";

pub struct JoinOptions {
    pub config: String,
    pub namespace: Name,
    pub invitation: PathBuf,
    pub name: Option<Name>,
    pub address: Option<Ipv4Addr>,
    pub wait_timeout: Duration,
}

/// The request to join, as stored on disk. It holds the token, and is removed once the node has its first generation.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wish {
    pub invitation: Invitation,
    pub config: String,
    pub namespace: Name,
    pub name: Name,
    pub address: Ipv4Addr,
}

impl Record for Wish {
    const FORMAT: u32 = 1;
}

impl Wish {
    pub async fn make(&self, root: &Root) -> Result<()> {
        claim(root, self.invitation.cluster, &self.name).await?;
        self.save(&root.state(FILE)).map(drop)
    }
}

fn socket(server: &Endpoint) -> (&str, u16) {
    (&server.host, server.port.unwrap_or(port::API))
}

fn read_invitation(path: &Path) -> Result<Invitation> {
    let cure =
        "use the cloud-init document that `kubestead token create` prints, or name its invitation with --invitation";
    let wrong = |cause: String| BadInput::new(format!("cannot read {}: {cause}", path.display()), cure);
    let bytes = files::read_up_to(path, 1 << 20).map_err(|error| wrong(error.to_string()))?;
    // The error does not use serde's own message, which could quote the token.
    Ok(Invitation::from_bytes("it", &bytes).map_err(|error| wrong(error.to_string()))?)
}

pub fn host_name() -> Result<Name> {
    let host = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let name = host.split('.').next().unwrap_or_default().parse();
    Ok(name.map_err(|_| {
        BadInput::new(format!("the host's name {host:?} is no name for a node"), "give one with --name")
    })?)
}

/// Returns the address from which this host would reach the API. No packet is sent to the servers.
pub fn own_address(servers: &[Endpoint]) -> Result<Ipv4Addr> {
    let from = |server: SocketAddr| {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        match socket.connect(server).and_then(|()| socket.local_addr()) {
            Ok(SocketAddr::V4(own)) => Some(*own.ip()),
            _ => None,
        }
    };
    let mut servers = servers.iter().flat_map(|server| socket(server).to_socket_addrs().into_iter().flatten());
    servers.find_map(from).with_context(|| {
        Diagnostic::new("this host has no route to the API", "give it one, or name its address with --address")
    })
}

pub(crate) async fn require_unused(root: &Root) -> Result<()> {
    let is_hosts_own = |pattern: &&str| pattern.starts_with(layout::UNITS) && root.has_own_units();
    let written =
        layout::written().split_whitespace().filter(|pattern| !is_hosts_own(pattern)).collect::<Vec<_>>().join(" ");
    let script = format!(
        r#"for path in {} {}; do [ ! -e "$path" ] || echo "$path"; done; grep -oE '(containerd|docker|crio)[.]sock$' /proc/net/unix || true"#,
        written,
        layout::ENROLMENT
    );
    let found = process::run("sh", ["-c", &script]).await?;
    // The user's own unit for `agent pull` may have a name like those of our units, and does not count.
    let is_pulls = |line: &&str| line.ends_with("/kubestead-pull.service") && root.pull_store().is_some();
    let found: Vec<&str> = found.lines().filter(|line| !is_pulls(line)).take(3).collect();
    let cure = "nothing was changed; use a host with no other Kubernetes or container engine";
    ensure!(found.is_empty(), Diagnostic::new(format!("this host is in use: it has {}", found.join(", ")), cure));
    Ok(())
}

/// Writes the owner's stamp, unless the host belongs to another cluster or holds files that a node would overwrite.
pub(crate) async fn claim(root: &Root, cluster: ClusterId, name: &Name) -> Result<()> {
    let path = root.at(layout::OWNER);
    let made = match Owner::load(&path)? {
        Some(owner) if owner.cluster == cluster => owner.made,
        Some(owner) => bail!(Diagnostic::new(
            format!("this host is the node {} of another cluster", owner.name),
            "nothing was changed"
        )),
        None => {
            require_unused(root).await?;
            layout::SHARED_FOLDERS.into_iter().filter(|folder| !root.at(folder).exists()).map(String::from).collect()
        }
    };
    Owner { cluster, name: name.clone(), cluster_name: None, made }.save(&path).map(drop)
}

pub(crate) async fn report(root: &Root, since: u64) -> Result<Box<Report>> {
    let mut channel = Channel::open(UnixStream::connect(root.at(layout::AGENT_SOCKET)).await?).await?;
    Ok(channel.ask(&call::report(Some(since)), process::QUICK).await?)
}

/// Joins this host to a pool, and returns once the node is healthy. A node that has already joined keeps its
/// configuration, whatever the options say.
pub async fn join(options: JoinOptions) -> Result<()> {
    let root = Root::host();
    let config = options.config;
    if config.is_empty() || !config.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c)) {
        bail!(BadInput::new(format!("{config:?} is not the name of a ConfigMap"), "a pool's is pool-NAME"));
    }
    let configured = !files::list(&root.state("generations"))?.is_empty();
    let invitation = (!configured).then(|| read_invitation(&options.invitation)).transpose()?;
    ensure!(rustix::process::geteuid().is_root(), Diagnostic::new("joining needs root", "run this with sudo"));
    ensure!(
        root.at("/run/systemd/system").exists(),
        Diagnostic::new("a node needs systemd", "use a host that boots with it")
    );
    if let Some(invitation) = invitation {
        let address = options.address.map_or_else(|| own_address(&invitation.servers), Ok)?;
        let wish = Wish {
            invitation,
            config,
            namespace: options.namespace,
            name: options.name.map_or_else(host_name, Ok)?,
            address,
        };
        wish.make(&root).await?;
    }
    if !configured || report(&root, u64::MAX).await.is_err() {
        install().await?;
    }

    let deadline = Instant::now() + options.wait_timeout;
    let mut revision = u64::MAX;
    let mut said = String::new();
    loop {
        match report(&root, revision).await {
            Ok(report) => {
                let Some(reason) = report.status.waiting.first() else { return Ok(()) };
                if *reason != said {
                    tracing::info!("{reason}");
                }
                revision = report.revision;
                said = reason.clone();
            }
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
        let cure = "the agent goes on trying; `journalctl -u kubestead-agent` follows it";
        ensure!(
            Instant::now() < deadline,
            Diagnostic::new(
                format!("the node is not healthy after {} s: {said}", options.wait_timeout.as_secs()),
                cure
            )
        );
    }
}

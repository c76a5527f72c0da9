//! A temporary member, for reading data that no cluster serves.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use kubestead_sys::process;
use tokio::process::Child;

use crate::client::Client;

/// The name of the client socket. etcd wants even a socket's URL to have a port.
const SOCKET: &str = "clients:0";
/// The time limit for starting, which includes replaying the write-ahead log.
const START: Duration = Duration::from_secs(600);
/// Runs its arguments, and kills them when its standard input closes. That also happens if this process is killed.
const GUARD: &str = r#"exec 3<&0; { read -r _ <&3; kill -KILL $$; } & exec "$@""#;

/// A single member that can be reached only through Unix sockets in its own folder. Dropping this value ends the
/// process.
pub struct Scratch {
    client: Client,
    _process: Child,
}

impl Scratch {
    /// Starts the program `etcd` as a new one-member cluster, so the member forgets its peers. `folder` must be
    /// private, and must hold the member's data in `data`.
    pub async fn start(etcd: &Path, folder: &Path) -> Result<Self> {
        let log = folder.join("log");
        let url = format!("unix://{SOCKET}");
        let mut process = process::command("sh", ["-c", GUARD, "sh"])
            .arg(etcd)
            .args(["--data-dir=data", "--force-new-cluster", "--listen-peer-urls=unix://peers:0"])
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url, "--quota-backend-bytes=-1"])
            .args(["--heartbeat-interval=10", "--election-timeout=100"])
            .env_clear()
            .current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .spawn()?;
        let client = Client::at_socket(folder, SOCKET)?;
        let started = Instant::now();
        // Alarms are stored with the data, and a corruption alarm would make etcd refuse every read.
        while client.connect().await.is_err() || client.disarm_alarms().await.is_err() {
            if process.try_wait()?.is_some() || started.elapsed() > START {
                bail!("etcd does not start on this data: {:.300}", cause_in(&fs::read(&log)?));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(Self { client, _process: process })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }
}

/// Returns the line of etcd's log that best says why it has not started.
fn cause_in(log: &[u8]) -> String {
    let log = String::from_utf8_lossy(log);
    match log.lines().find(|line| line.contains("panic") || line.contains("fatal")) {
        Some(line) => line.into(),
        None => process::last_lines(&log, 1),
    }
}

//! Runs etcd's own tools, for a node's etcd member or for a temporary member in a scratch folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::*;
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::{Authority, Leaf};
use kubestead_sys::process;
use serde_json::Value;
use tokio::process::Command;

use crate::applied::{self, Published};

/// The timeout for commands that read or write the whole database.
const SLOW: Duration = Duration::from_secs(3600);
/// Limits the keys in one page. Even with values of the largest size, a page needs far less memory than a backup does.
const PAGE: &str = "--limit=8";

#[derive(Debug, Clone)]
pub struct Etcdctl {
    program: PathBuf,
    folder: PathBuf,
    options: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct MemberStatus {
    pub cluster: u64,
    pub member: u64,
    pub leader: u64,
    pub revision: u64,
    pub size: u64,
    pub used: u64,
    /// The alarms of the whole cluster, each with the ID of the member that raised it.
    pub alarms: Vec<(u64, String)>,
}

/// Runs a tool to its end. A failure is reported by the last line alone, because the tools print their logs before the
/// error.
async fn finish(command: &mut Command, deadline: Duration) -> Result<String> {
    process::finish(command, &[], deadline).await.map_err(|error| match error.downcast_ref::<process::Failed>() {
        Some(failed) => anyhow!("{}", process::last_lines(&failed.said, 1).trim_start_matches("Error: ")),
        None => error,
    })
}

fn bytes(text: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(text.as_str().unwrap_or_default()).unwrap_or_default()
}

impl Etcdctl {
    /// Returns a client for the etcd member on this node.
    pub fn local() -> Self {
        let options = vec![
            format!("--endpoints=https://127.0.0.1:{}", port::ETCD_CLIENT),
            format!("--cacert={}", Authority::Etcd.trust_path()),
            format!("--cert={}", Leaf::EtcdAdmin.cert_path()),
            format!("--key={}", Leaf::EtcdAdmin.key_path()),
        ];
        Self { program: Path::new(layout::BIN).join("etcdctl"), folder: "/".into(), options }
    }

    async fn run(&self, arguments: &[&str], deadline: Duration) -> Result<String> {
        let mut command = Command::new(&self.program);
        finish(command.env_clear().current_dir(&self.folder).args(&self.options).args(arguments), deadline).await
    }

    pub async fn tell(&self, arguments: &[&str]) -> Result<()> {
        self.run(arguments, process::QUICK).await.map(drop)
    }

    pub async fn tell_slowly(&self, arguments: &[&str]) -> Result<()> {
        self.run(&[arguments, &["--command-timeout=1h"]].concat(), SLOW).await.map(drop)
    }

    pub async fn ask(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&[arguments, &["--write-out=json"]].concat(), process::QUICK).await?)?)
    }

    /// Returns the member's status. This works without a quorum.
    pub async fn status(&self) -> Result<MemberStatus> {
        let answer = self.ask(&["endpoint", "status"]).await?;
        let (status, number) = (&answer[0]["Status"], |value: &Value| value.as_u64().unwrap_or(0));
        let alarm = |error: &Value| {
            let (member, kind) = error.as_str()?.strip_prefix("memberID:")?.split_once("alarm:")?;
            Some((member.trim().parse().ok()?, kind.trim().to_owned()))
        };
        Ok(MemberStatus {
            cluster: number(&status["header"]["cluster_id"]),
            member: number(&status["header"]["member_id"]),
            leader: number(&status["leader"]),
            revision: number(&status["header"]["revision"]),
            size: number(&status["dbSize"]),
            used: number(&status["dbSizeInUse"]),
            alarms: status["errors"].as_array().into_iter().flatten().filter_map(alarm).collect(),
        })
    }

    /// Reads the `applied` ConfigMap. A member answers only if it has a quorum and has caught up.
    pub async fn applied(&self) -> Result<Published> {
        Ok(Published::read(&bytes(&self.ask(&["get", applied::KEY]).await?["kvs"][0]["value"])))
    }

    /// Saves a snapshot. etcdctl makes the file accessible only to root, and gives it its final name once the hash is
    /// right.
    pub async fn snapshot(&self, to: &Path) -> Result<()> {
        self.run(&["snapshot", "save", &to.to_string_lossy()], SLOW).await.map(drop).context("cannot save a snapshot")
    }

    pub async fn count(&self, prefix: &str) -> Result<u64> {
        Ok(self.ask(&["get", prefix, "--prefix", "--keys-only", "--limit=1"]).await?["count"].as_u64().unwrap_or(0))
    }

    /// Counts the Secrets by the name of the encryption key that wrote them. Unencrypted Secrets are counted under the
    /// empty name.
    pub async fn secrets_by_key(&self) -> Result<BTreeMap<String, u64>> {
        let (mut counts, mut from) = (BTreeMap::new(), "/registry/secrets/".to_owned());
        loop {
            let page = self.ask(&["get", &from, "/registry/secrets0", PAGE]).await?;
            for entry in page["kvs"].as_array().into_iter().flatten() {
                let value = bytes(&entry["value"]);
                let name = value.strip_prefix(b"k8s:enc:").and_then(|rest| rest.split(|byte| *byte == b':').nth(2));
                *counts.entry(String::from_utf8_lossy(name.unwrap_or_default()).into_owned()).or_default() += 1;
                // The next page starts just after this key: no name contains a space, or any character that sorts
                // before a space.
                from = format!("{} ", String::from_utf8_lossy(&bytes(&entry["key"])));
            }
            if page["more"] != true {
                return Ok(counts);
            }
        }
    }

    /// Makes a member's data folder from a snapshot. etcdutl checks the hash that the snapshot carries.
    pub async fn restore(etcdutl: &Path, snapshot: &Path, to: &Path, options: &[String]) -> Result<()> {
        let mut command = Command::new(etcdutl);
        command.env_clear().args(["snapshot", "restore"]).arg(snapshot).arg("--data-dir").arg(to).args(options);
        finish(&mut command, SLOW).await.map(drop).context("cannot restore the snapshot")
    }
}

/// A single etcd member that can be reached only through Unix sockets in its own folder. Dropping this value ends the
/// process.
pub struct Scratch {
    pub ctl: Etcdctl,
    _process: tokio::process::Child,
}

impl Scratch {
    /// Starts etcd as a new one-member cluster, so the member forgets its peers. `folder` must be private, and must
    /// hold the member's data in `data`.
    pub async fn start(etcd: &Path, etcdctl: &Path, folder: &Path) -> Result<Self> {
        let (clients, log) = ("unix://clients:0", folder.join("log"));
        // The shell kills etcd when its standard input closes, which also happens if this process is killed.
        let guard = r#"exec 3<&0; { read -r _ <&3; kill -KILL $$; } & exec "$@""#;
        let mut command = process::command("sh", ["-c", guard, "sh"]);
        command.arg(etcd).args(["--data-dir=data", "--force-new-cluster", "--listen-peer-urls=unix://peers:0"]);
        command.args(["--listen-client-urls", clients, "--advertise-client-urls", clients, "--quota-backend-bytes=-1"]);
        command.args(["--heartbeat-interval=10", "--election-timeout=100"]).env_clear().current_dir(folder);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(std::fs::File::create(&log)?).spawn()?;
        let ctl =
            Etcdctl { program: etcdctl.into(), folder: folder.into(), options: vec![format!("--endpoints={clients}")] };
        let started = std::time::Instant::now();
        // Alarms are stored with the data, and a corruption alarm would make etcd refuse every read.
        while !folder.join("clients:0").exists() || ctl.tell(&["alarm", "disarm"]).await.is_err() {
            if process.try_wait()?.is_some() || started.elapsed() > SLOW / 6 {
                let said = String::from_utf8_lossy(&std::fs::read(&log)?).into_owned();
                let cause = said.lines().find(|line| line.contains("panic") || line.contains("fatal"));
                bail!(
                    "etcd does not start on this data: {:.300}",
                    cause.map_or(process::last_lines(&said, 1), Into::into)
                );
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(Self { ctl, _process: process })
    }
}

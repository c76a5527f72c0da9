//! Creates, starts, stops and deletes one local machine.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use kubestead_spec::{ClusterId, Digest, Name};
use kubestead_sys::files::{self, Record};
use kubestead_sys::{cgroups, process};
use serde::{Deserialize, Serialize};

use super::network::{self, Network};
use super::{container, rootfs};
use crate::Transport;
use crate::transport::COMMANDS_CGROUP;

pub(super) const FOLDER: &str = "machines";
pub(super) const SEED: &str = "seed";
pub(super) const RESOLVERS: &str = "resolv.conf";
const CARD: &str = "machine.json";

#[derive(Serialize, Deserialize)]
struct Card {
    address: Ipv4Addr,
}

impl Record for Card {
    const FORMAT: u32 = 1;
}

/// A record of what starting the machine has created, or may have created.
#[derive(Serialize, Deserialize)]
struct Power {
    cgroups: BTreeSet<PathBuf>,
    /// The PID and start time of the machine's init process, set once the start is complete. The PID alone would not
    /// do, because PIDs are reused.
    running: Option<(u32, String)>,
}

impl Record for Power {
    const FORMAT: u32 = 1;
}

pub(super) struct Machine {
    name: Name,
    cluster: PathBuf,
    disk: PathBuf,
    run: PathBuf,
    cgroup: String,
    network: Network,
}

/// Returns a process's start time, or `None` if the process has exited, whether or not it has been reaped.
fn start_time(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let time = *fields.get(19)?;
    let is_zombie = fields[0] == "Z";
    if is_zombie { None } else { Some(time.to_owned()) }
}

impl Machine {
    pub fn new(cluster: &Path, network: Network, id: ClusterId, name: &Name) -> Self {
        Self {
            name: name.clone(),
            cluster: cluster.to_owned(),
            disk: cluster.join(FOLDER).join(name.as_str()),
            run: network.run.join(FOLDER).join(name.as_str()),
            cgroup: format!("kubestead-{}-{name}", id.short()),
            network,
        }
    }

    pub fn address(&self) -> Result<Ipv4Addr> {
        let missing =
            || format!("the machine {} does not exist, or has lost {}", self.name, self.disk.join(CARD).display());
        Ok(Card::load(&self.disk.join(CARD))?.with_context(missing)?.address)
    }

    pub fn transport(&self) -> Transport {
        Transport::Runc { root: self.run.join("runc"), container: self.name.to_string() }
    }

    fn power(&self) -> PathBuf {
        self.run.join("power.json")
    }

    pub fn is_running(&self) -> bool {
        let running = Power::load(&self.power()).ok().flatten().and_then(|power| power.running);
        running
            .is_some_and(|(pid, since)| start_time(pid) == Some(since) && network::has_link(&pid.to_string(), "eth0"))
    }

    /// Returns the hidden path under which a disk is created and removed, so that a disk with the machine's name is
    /// always complete.
    fn hidden(&self) -> PathBuf {
        self.disk.with_file_name(format!(".{}", self.name))
    }

    pub async fn create(&self, address: Ipv4Addr) -> Result<()> {
        ensure!(!self.disk.exists(), "the machine {} exists already", self.name);
        let new = self.hidden();
        files::remove(&new)?;
        ["upper/etc", "work", "rootfs"].into_iter().try_for_each(|folder| fs::create_dir_all(new.join(folder)))?;
        let machine_id =
            Digest::of(format!("{}{:?}", self.cgroup, std::time::SystemTime::now()).as_bytes()).to_string();
        let hosts = format!("127.0.0.1 localhost\n::1 localhost\n{address} {}", self.name);
        for (file, content) in [("hostname", self.name.as_str()), ("hosts", &hosts), ("machine-id", &machine_id[..32])]
        {
            files::write(&new.join("upper/etc").join(file), format!("{content}\n"), files::PUBLIC)?;
        }
        process::run("cp", ["-a".into(), self.cluster.join(rootfs::FOLDER).join("var/lib"), new.join("var-lib")])
            .await?;
        Card { address }.save(&new.join(CARD))?;
        fs::rename(&new, &self.disk)?;
        Ok(files::sync_parent(&self.disk)?)
    }

    pub async fn start(&self, seed_at: &str) -> Result<()> {
        let address = self.address()?;
        self.stop().await?;
        let mut power = Power { cgroups: cgroups::places(&self.cgroup)?, running: None };
        power.save(&self.power())?;
        let config = container::config(
            &self.name,
            &self.cgroup,
            (&self.cluster.join(SEED), seed_at),
            &self.cluster.join(RESOLVERS),
        )?;
        fs::write(self.disk.join("config.json"), config.to_string())?;

        let pid = self.create_container().await.with_context(|| format!("cannot start the machine {}", self.name))?;
        if cgroups::is_v2() {
            // systemd would create this cgroup too, but perhaps only after the first command needs it.
            let cgroup = format!("/proc/{pid}/root/sys/fs/cgroup/{COMMANDS_CGROUP}");
            fs::create_dir_all(&cgroup).with_context(|| format!("cannot make {cgroup}"))?;
        }
        self.network.attach(pid, address).await?;
        process::run(
            "runc",
            ["--root".as_ref(), self.run.join("runc").as_os_str(), "start".as_ref(), self.name.as_str().as_ref()],
        )
        .await?;
        power.running =
            Some((pid, start_time(pid).with_context(|| format!("{} ended at once: {}", self.name, self.console()))?));
        power.save(&self.power()).map(drop)
    }

    fn console(&self) -> String {
        process::last_lines(&fs::read_to_string(self.disk.join("console.log")).unwrap_or_default(), 5)
    }

    /// Creates the container, and returns its PID. The overlay is mounted in a mount namespace that only the container
    /// keeps alive, so the host never sees the mount.
    async fn create_container(&self) -> Result<u32> {
        let script = format!(
            r#"mount -t overlay overlay -o lowerdir=../../{},upperdir=upper,workdir=work rootfs
               exec runc --root "$1/runc" create --pid-file "$1/pid" "$2""#,
            rootfs::FOLDER
        );
        // If this run is killed, the next one waits on this lock until runc has finished.
        let mut command = process::command("flock", ["--close".as_ref(), self.run.join("starting").as_os_str()]);
        command.args(["unshare", "--mount", "sh", "-ec", &script, "sh"]).arg(&self.run).arg(self.name.as_str());
        // The container inherits standard output and standard error, so they cannot be pipes.
        let console = File::create(self.disk.join("console.log"))?;
        command.current_dir(&self.disk).stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
        let path = [std::env::var("PATH").unwrap_or_default().as_str(), kubestead_spec::layout::SYSTEM_PATH].join(":");
        command.env("PATH", path);
        let status = tokio::time::timeout(process::QUICK, command.status()).await.context("runc did not finish")??;
        ensure!(status.success(), "{}", self.console());
        Ok(fs::read_to_string(self.run.join("pid"))?.trim().parse()?)
    }

    /// Stops the machine, and removes whatever a killed start has left.
    pub async fn stop(&self) -> Result<()> {
        let Some(power) = Power::load(&self.power())? else { return Ok(()) };
        let starting = crate::claim::wait(&self.run.join("starting")).await?;
        // The network link is removed first, because a machine that loses power does not close its connections.
        self.network.detach(self.address()?).await;
        cgroups::remove(&power.cgroups).await?;
        drop(starting);
        files::remove(&self.run)
    }

    pub async fn delete(&self) -> Result<()> {
        self.stop().await?;
        let gone = self.hidden();
        files::remove(&gone)?;
        files::optional(fs::rename(&self.disk, &gone))?;
        tokio::task::spawn_blocking(move || files::remove(&gone)).await?
    }
}

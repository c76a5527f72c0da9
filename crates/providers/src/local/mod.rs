//! The local provider: each machine is a runc container with systemd as its first process.
//!
//! A cluster's disks and records are in `/var/lib/kubestead-local/<name>`, and the state that does not survive a reboot
//! is in `/run/kubestead-local/<id>`. Links, nftables tables and cgroups have the cluster's ID in their names.

mod container;
mod machine;
pub mod machine_api;
mod nat;
pub mod network;
mod rootfs;
mod routes;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use kubestead_protocol::Holder;
use kubestead_spec::{BadInput, Cidr, ClusterId, Diagnostic, Name};
use kubestead_sys::files::{self, Record};
use kubestead_sys::store::Store;
use kubestead_sys::{require, resolver};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use self::machine::Machine;
use self::network::Network;
use crate::artifacts::Cache;
use crate::paths::make_private_folder;
use crate::{ApiRoute, Claim, Inventory, MachineInfo, Machines, Provider, Transport, claim};

const STATE: &str = "/var/lib/kubestead-local";
const RUN: &str = "/run/kubestead-local";
const STAMP: &str = "cluster.json";

/// What the cluster file asks of this provider.
pub struct Wish {
    pub offline: bool,
    pub machines: usize,
    /// Ranges that the machines' subnet must not overlap.
    pub avoid: Vec<Cidr>,
    /// Debian packages beyond those that a node needs.
    pub packages: Vec<&'static str>,
    /// The path at which machines see the seed, the store of binaries that they share.
    pub seed_at: &'static str,
    /// Whether the operator may make and delete machines.
    pub machine_api: bool,
}

/// The default asks for no machines and no route to the internet.
impl Default for Wish {
    fn default() -> Self {
        let (avoid, packages) = Default::default();
        Self { offline: true, machines: 0, avoid, packages, seed_at: kubestead_spec::layout::SEED, machine_api: false }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Stamp {
    id: ClusterId,
    subnet: Cidr,
}

impl Record for Stamp {
    const FORMAT: u32 = 1;
}

pub struct Local {
    name: Name,
    folder: PathBuf,
    wish: Wish,
    cache: Cache,
    /// This lock is held while an address is chosen for a new machine.
    addresses: tokio::sync::Mutex<()>,
}

/// Returns the folder that holds all local clusters. `KUBESTEAD_LOCAL_DIR` moves it to another disk.
fn state() -> PathBuf {
    kubestead_sys::path_variable("KUBESTEAD_LOCAL_DIR")
        .and_then(|path| std::path::absolute(path).ok())
        .unwrap_or(STATE.into())
}

fn require_root() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        Diagnostic::new("the local provider needs root", "run this command with sudo")
    );
    Ok(())
}

impl Local {
    pub fn new(name: Name, wish: Wish, cache: Cache) -> Self {
        Self { folder: state().join(name.as_str()), name, wish, cache, addresses: Default::default() }
    }

    /// The cluster's folder on this machine.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Makes a machine, and leaves its power off.
    pub async fn make_disk(&self, node: &Name) -> Result<Ipv4Addr> {
        let stamp = self.existing()?;
        let machine = self.machine(&stamp, node);
        let _turn = self.addresses.lock().await;
        let taken = self.machines(&stamp)?.iter().map(|(_, other)| other.address()).collect::<Result<Vec<_>>>()?;
        let address =
            self.network(&stamp).addresses().find(|address| !taken.contains(address)).context("the subnet is full")?;
        machine.create(address).await.map(|()| address)
    }

    fn stamp(&self) -> Result<Option<Stamp>> {
        if !self.folder.exists() {
            return Ok(None);
        }
        require_root()?;
        let stamp = Stamp::load(&self.folder.join(STAMP))?;
        let unstamped = stamp.is_none() && !files::list(&self.folder)?.is_empty();
        ensure!(
            !unstamped,
            Diagnostic::new(
                format!("{} has no {STAMP}, so it is not provably ours", self.folder.display()),
                "move it away, or choose another name"
            )
        );
        Ok(stamp)
    }

    fn existing(&self) -> Result<Stamp> {
        self.stamp()?.with_context(|| {
            Diagnostic::new(format!("the cluster {} does not exist", self.name), "run `kubestead apply`")
        })
    }

    /// Returns the folder's stamp, if there is one. Fails if the stamp has another cluster's ID.
    fn owned(&self, id: ClusterId) -> Result<Option<Stamp>> {
        match self.stamp()? {
            Some(stamp) if stamp.id != id => {
                bail!("{} belongs to another cluster, {}", self.folder.display(), stamp.id)
            }
            stamp => Ok(stamp),
        }
    }

    fn network(&self, stamp: &Stamp) -> Network {
        Network::new(Path::new(RUN).join(stamp.id.to_string()), stamp.id, stamp.subnet)
    }

    fn machine(&self, stamp: &Stamp, node: &Name) -> Machine {
        Machine::new(&self.folder, self.network(stamp), stamp.id, node)
    }

    fn machines(&self, stamp: &Stamp) -> Result<Vec<(Name, Machine)>> {
        let names = files::list(&self.folder.join(machine::FOLDER))?.into_iter().filter_map(|name| name.parse().ok());
        Ok(names.map(|name| (Name::clone(&name), self.machine(stamp, &name))).collect())
    }

    /// Returns the content of the machines' `/etc/resolv.conf`.
    fn resolvers(&self) -> String {
        let upstreams = resolver::upstreams(|path| std::fs::read_to_string(path).ok());
        let reachable = upstreams.iter().filter(|server| server.is_ipv4() && !self.wish.offline);
        reachable.map(|server| format!("nameserver {server}\n")).collect()
    }

    async fn work(&self, stamp: &Stamp) -> Result<Option<&'static str>> {
        let network = self.network(stamp);
        Ok(if !self.folder.join(rootfs::FOLDER).exists() {
            Some("the machines' root file system is missing")
        } else if !network.is_up() {
            Some("the machines' network is down")
        } else if network.is_online().await == self.wish.offline {
            Some(if self.wish.offline {
                "the machines must lose their route out"
            } else {
                "the machines need a route out"
            })
        } else if files::read(&self.folder.join(machine::RESOLVERS))?.as_deref() != Some(self.resolvers().as_bytes()) {
            Some("this machine's name servers have changed")
        } else if machine_api::is_running(&self.folder) != self.wish.machine_api {
            Some(if self.wish.machine_api {
                "the operator needs its porter on this machine"
            } else {
                "the operator's porter must end"
            })
        } else {
            None
        })
    }

    /// Creates the cluster's folder together with its stamp in one atomic step. The stamp records a subnet that nothing
    /// else uses.
    async fn found_folder(&self, id: ClusterId) -> Result<Stamp> {
        let _turn = claim::wait(&Path::new(RUN).join(".subnets")).await?;
        let state = state();
        let mut taken = self.wish.avoid.clone();
        taken.extend(routes::routed().await?.into_iter().map(|(range, _)| range));
        for other in files::list(&state)? {
            taken.extend(Stamp::load(&state.join(other).join(STAMP)).ok().flatten().map(|stamp| stamp.subnet));
        }
        let stamp = Stamp { id, subnet: network::free_subnet(&taken)? };
        let new = state.join(format!(".{}.new", self.name));
        make_private_folder(&new)?;
        stamp.save(&new.join(STAMP))?;
        std::fs::rename(&new, &self.folder).and_then(|()| files::sync_parent(&self.folder))?;
        Ok(stamp)
    }
}

#[async_trait]
impl Provider for Local {
    async fn inventory(&self) -> Result<Inventory> {
        let Some(stamp) = self.stamp()? else {
            return Ok(Inventory {
                work: Some("the machines need a network and a root file system".into()),
                ..Inventory::default()
            });
        };
        let info = |(name, machine): (Name, Machine)| {
            Ok((name, MachineInfo::Made { address: machine.address()?, running: machine.is_running() }))
        };
        let machines = self.machines(&stamp)?.into_iter().map(info).collect::<Result<_>>()?;
        Ok(Inventory { owner: Some(stamp.id), work: self.work(&stamp).await?.map(Into::into), machines })
    }

    fn check(&self) -> Result<()> {
        if self.wish.machines > network::MAX_MACHINES {
            let cause = format!(
                "the local provider holds {} nodes, and the file has {}",
                network::MAX_MACHINES,
                self.wish.machines
            );
            bail!(BadInput::new(cause, "use fewer nodes"));
        }
        require_root()?;
        let effective = rustix::thread::capabilities(None)?.effective;
        ensure!(
            effective.contains(CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN),
            Diagnostic::new(
                "the local provider needs CAP_SYS_ADMIN and CAP_NET_ADMIN",
                "run it on the machine itself, or in a privileged container"
            )
        );
        let mut tools = vec![
            ("runc", "runc"),
            ("ip", "iproute2"),
            ("nsenter", "util-linux"),
            ("unshare", "util-linux"),
            ("flock", "util-linux"),
        ];
        if !self.wish.offline {
            tools.push(("nft", "nftables"));
        }
        if !self.folder.join(rootfs::FOLDER).exists() && !rootfs::cached(&self.cache, &self.wish.packages).exists() {
            tools.push(("mmdebstrap", "mmdebstrap and debian-archive-keyring"));
        }
        tools.into_iter().try_for_each(|(program, package)| require(program, package, "the local provider"))
    }

    fn claim(&self, holder: &Holder) -> Result<Claim> {
        require_root()?;
        Ok(Box::new(claim::take(&Path::new(RUN).join(format!("{}.claim", self.name)), holder)?))
    }

    fn machines(&self) -> Result<&dyn Machines> {
        Ok(self)
    }

    async fn transport(&self, node: &Name) -> Result<Transport> {
        Ok(self.machine(&self.existing()?, node).transport())
    }

    async fn api(&self, node: &Name) -> Result<ApiRoute> {
        Ok(ApiRoute::Direct(self.machine(&self.existing()?, node).address()?.to_string()))
    }

    fn seed(&self) -> Option<Store> {
        Some(Store::new(self.folder.join(machine::SEED)))
    }
}

#[async_trait]
impl Machines for Local {
    async fn prepare(&self, id: ClusterId) -> Result<()> {
        let stamp = match self.owned(id)? {
            Some(stamp) => stamp,
            None => self.found_folder(id).await?,
        };
        let network = self.network(&stamp);
        make_private_folder(&self.folder.join(machine::SEED))?;
        // The file is written in place, because running machines have it bind-mounted.
        std::fs::write(self.folder.join(machine::RESOLVERS), self.resolvers())?;
        machine_api::keep(&self.folder, &self.name, self.wish.machine_api).await?;
        let connect = async {
            network.bring_up().await?;
            network.set_online(!self.wish.offline).await
        };
        tokio::try_join!(rootfs::provide(&self.cache, &self.wish.packages, &self.folder), connect).map(drop)
    }

    async fn create(&self, node: &Name) -> Result<Ipv4Addr> {
        let address = self.make_disk(node).await?;
        self.start(node).await.map(|()| address)
    }

    async fn start(&self, node: &Name) -> Result<()> {
        let machine = self.machine(&self.existing()?, node);
        if machine.is_running() { Ok(()) } else { machine.start(self.wish.seed_at).await }
    }

    async fn stop(&self, node: &Name) -> Result<()> {
        self.machine(&self.existing()?, node).stop().await
    }

    async fn delete(&self, id: ClusterId, node: &Name) -> Result<()> {
        match self.owned(id)? {
            Some(stamp) => self.machine(&stamp, node).delete().await,
            None => Ok(()),
        }
    }

    async fn release(&self, id: ClusterId) -> Result<()> {
        let Some(stamp) = self.owned(id)? else { return Ok(()) };
        ensure!(self.machines(&stamp)?.is_empty(), "the cluster {} still has machines", self.name);
        self.network(&stamp).take_down().await?;
        // The stamp is removed last, so that after a killed run it still proves that the rest belongs to this cluster.
        for name in files::list(&self.folder)?.iter().filter(|name| *name != STAMP) {
            files::remove(&self.folder.join(name))?;
        }
        files::remove(&self.folder)
    }
}

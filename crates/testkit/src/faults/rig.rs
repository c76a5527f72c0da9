//! The cluster that the trials share, with control over its machines' power and network links.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use kubestead_providers::artifacts::Cache;
use kubestead_providers::local::{Local, Wish};
use kubestead_providers::{MachineInfo, Machines, Provider};
use kubestead_spec::Name;
use serde_json::json;
use tokio::runtime::Runtime;

use crate::writer::{Access, Writer};
use crate::{Cluster, Kubeadm, Output, eventually, replicas, run};

pub const VERSIONS: [&str; 2] = ["1.33.4", "1.34.3"];
/// A cluster's size is its number of control-plane nodes and its number of workers.
pub const SMALL: [u32; 2] = [1, 1];
pub const LARGE: [u32; 2] = [3, 2];

/// The cluster is declared first so that it is dropped while its hosts still exist.
pub struct Rig {
    pub cluster: Cluster,
    kubeadm: Option<Kubeadm>,
    program: PathBuf,
    /// The cluster's size, or `None` while there is no cluster that Kubestead has made.
    size: Option<[u32; 2]>,
    has_replicas: bool,
    pub is_upgraded: bool,
    /// This provider controls the machines directly. `machine stop` would fail, because the command under test holds
    /// the provider's claim.
    local: Local,
    runtime: Runtime,
}

impl Rig {
    pub fn new(program: &Path) -> Self {
        let cluster = Cluster::new(program, json!({"version": VERSIONS[0], "backup": {"schedule": "off"}}));
        let local = Local::new(cluster.name.parse().unwrap(), Wish::default(), Cache::from_environment().unwrap());
        let program = program.into();
        let runtime = Runtime::new().unwrap();
        Self { cluster, kubeadm: None, program, size: None, has_replicas: false, is_upgraded: false, local, runtime }
    }

    pub fn start_over(&mut self) {
        *self = Self::new(&self.program);
    }

    pub fn resize(&mut self, [control_plane_nodes, workers]: [u32; 2]) {
        self.cluster
            .edit(json!({"controlPlane": {"count": control_plane_nodes}, "pools": [{"name": "w", "count": workers}]}));
        self.size = Some([control_plane_nodes, workers]);
    }

    /// Provides a cluster of this size. It runs three replicas with a PodDisruptionBudget, so that drains have work to
    /// do.
    pub fn provide(&mut self, size: [u32; 2]) {
        if self.kubeadm.is_some() {
            self.start_over();
        }
        if self.size != Some(size) {
            self.resize(size);
            self.cluster.apply();
        }
        if !std::mem::replace(&mut self.has_replicas, true) {
            self.cluster.load_image();
            self.cluster.create(&replicas());
        }
        self.cluster.kubectl("rollout status deployment/three --timeout=240s").ok();
    }

    pub fn hand_to_kubeadm(&mut self) {
        self.start_over();
        let kubeadm = Kubeadm::prepare(3, 1, &VERSIONS[1..]);
        kubeadm.create();
        kubeadm.await_nodes();
        self.cluster = kubeadm.servers.cluster(&self.program, 3, 1);
        self.kubeadm = Some(kubeadm);
    }

    fn provider(&self) -> &Local {
        self.kubeadm.as_ref().map_or(&self.local, |kubeadm| kubeadm.servers.lab.provider())
    }

    /// Returns the running machines. The listing is retried, because it may fail while a machine is made or deleted.
    pub fn machines(&self) -> BTreeMap<Name, Ipv4Addr> {
        let inventory = eventually("the machines", || {
            self.runtime.block_on(self.provider().inventory()).map_err(|error| error.to_string())
        });
        let running = |(name, info)| match info {
            MachineInfo::Made { address, running: true } => Some((name, address)),
            _ => None,
        };
        inventory.machines.into_iter().filter_map(running).collect()
    }

    /// Starts a client that writes to the API. Returns `None` if no machine is running.
    pub fn writer(&self) -> Option<Writer> {
        let servers: Vec<String> = self.machines().values().map(ToString::to_string).collect();
        let access = self.kubeadm.as_ref().map_or_else(|| Access::of(&self.cluster), Access::of_kubeadm);
        (!servers.is_empty()).then(|| Writer::start(access, servers))
    }

    /// Powers a machine on or off. Returns false if the machine has been deleted meanwhile.
    pub fn power(&self, machine: &Name, on: bool) -> bool {
        self.runtime.block_on(if on { self.provider().start(machine) } else { self.provider().stop(machine) }).is_ok()
    }

    fn nft(&self, machine: &Name, script: &str) -> Output {
        let transport = self.runtime.block_on(self.provider().transport(machine));
        let mut command = transport
            .map_or_else(|_| tokio::process::Command::new("false"), |way| way.command(&["nft", script], false));
        run(command.as_std_mut(), &[])
    }

    /// Blocks a machine's traffic in both directions, or unblocks it. Returns false if the machine has been deleted
    /// meanwhile.
    pub fn partition(&self, machine: &Name, apart: bool) -> bool {
        let chains = [("prerouting", "iifname"), ("postrouting", "oifname")].map(|(hook, link)| {
            format!("chain {hook} {{ type filter hook {hook} priority -500; {link} eth0 drop; }};")
        });
        let script = if apart {
            format!("table inet partition {{ {} }}", chains.concat())
        } else {
            "delete table inet partition".into()
        };
        self.nft(machine, &script).code == Some(0)
    }
}

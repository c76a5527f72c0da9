//! The state of a simulated cluster, and the clock that moves it on.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_spec::node::Component;
use kubestead_spec::{ClusterId, Locked, Name};
use tokio::time::sleep;

use crate::api::{PODS, Store, controllers, workload};
use crate::etcd::Etcd;
use crate::invariants::Invariants;
use crate::journal::Journal;
use crate::machine::Machine;

/// The time between two passes on every machine.
const TICK: Duration = Duration::from_millis(200);
/// The controllers do their work in every so many ticks.
const TICKS_PER_ROUND: u64 = 5;
/// The first address of a machine, from a range that is set aside for documentation. Nothing ever connects to it.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

pub(crate) type SharedModel = Arc<Mutex<Model>>;

pub(crate) struct Model {
    /// The folder for the machines' disks, and for the store of binaries that they share.
    folder: PathBuf,
    /// The ID with which the provider's resources are stamped.
    pub owner: Option<ClusterId>,
    pub machines: BTreeMap<Name, Machine>,
    /// Each etcd cluster by its token. A restore makes a new one.
    pub etcds: BTreeMap<String, Etcd>,
    pub journal: Journal,
    pub invariants: Invariants,
    /// The nodes whose kubelet has been restarted while they had pods.
    pub restarted_under_pods: Vec<Name>,
    pub random: fastrand::Rng,
    machines_made: u32,
    ticks: u64,
}

impl Model {
    /// Makes a model with no machines, and starts its clock.
    pub fn start(folder: PathBuf, seed: u64) -> SharedModel {
        let model = Arc::new(Mutex::new(Self {
            folder,
            owner: None,
            machines: BTreeMap::new(),
            etcds: BTreeMap::new(),
            journal: Journal::default(),
            invariants: Invariants::default(),
            restarted_under_pods: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            machines_made: 0,
            ticks: 0,
        }));
        let ticking = model.clone();
        tokio::spawn(async move {
            loop {
                sleep(TICK).await;
                ticking.locked().tick();
            }
        });
        model
    }

    pub fn seed_folder(&self) -> PathBuf {
        self.folder.join("seed")
    }

    /// Adds a blank machine, with an address and a disk that no machine has had before.
    pub fn add_machine(&mut self, name: &Name) -> Ipv4Addr {
        let address = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + self.machines_made);
        self.machines_made += 1;
        let machine = Machine::new(name.clone(), address, self.folder.join(address.to_string()), &self.seed_folder());
        self.machines.insert(name.clone(), machine);
        address
    }

    pub fn machine(&mut self, name: &Name) -> Result<&mut Machine> {
        self.machines.get_mut(name).with_context(|| format!("there is no machine {name}"))
    }

    /// Returns the etcd cluster that has a quorum.
    pub fn live_etcd(&self) -> Option<&Etcd> {
        self.etcds.values().find(|etcd| etcd.has_quorum())
    }

    pub fn live_etcd_mut(&mut self) -> Option<&mut Etcd> {
        self.etcds.values_mut().find(|etcd| etcd.has_quorum())
    }

    pub fn has_api_server(&self) -> bool {
        self.machines.values().any(|machine| machine.units.works(Component::ApiServer))
    }

    fn tick(&mut self) {
        self.ticks += 1;
        self.start_units();
        self.connect_members();
        for machine in self.machines.values_mut() {
            machine.check_control_plane(&self.etcds);
        }
        let has_api_server = self.has_api_server();
        let mut api = self.etcds.values_mut().find(|etcd| has_api_server && etcd.has_quorum());
        for machine in self.machines.values_mut() {
            machine.check_other_units(api.as_mut().map(|etcd| &mut etcd.store));
            machine.finish_pass();
        }
        if let Some(etcd) = api
            && self.ticks.is_multiple_of(TICKS_PER_ROUND)
        {
            run_controllers(&self.machines, &mut etcd.store);
        }
        self.check_invariants();
    }

    fn start_units(&mut self) {
        for machine in self.machines.values_mut() {
            if !machine.start_units(&mut self.etcds).contains(&Component::Kubelet) {
                continue;
            }
            let mut pods = self.etcds.values().filter(|etcd| etcd.has_quorum()).flat_map(|etcd| etcd.store.list(PODS));
            if pods.any(|pod| workload::node_of(pod) == machine.name.as_str()) {
                self.restarted_under_pods.push(machine.name.clone());
            }
        }
    }

    /// Tells each etcd cluster which of its members run.
    fn connect_members(&mut self) {
        for (token, etcd) in &mut self.etcds {
            let running = self.machines.values().filter(|machine| machine.units.has_started(Component::Etcd));
            let own = running.filter_map(|machine| machine.member.as_ref()).filter(|member| member.cluster == *token);
            etcd.connect(&own.map(|member| member.id).collect::<Vec<_>>());
        }
    }

    /// Records what does not hold at this moment.
    pub fn check_invariants(&mut self) {
        self.connect_members();
        self.invariants.check(&self.machines, &self.etcds);
    }
}

fn run_controllers(machines: &BTreeMap<Name, Machine>, store: &mut Store) {
    let leader = machines.values().find(|machine| machine.units.works(Component::ControllerManager));
    let Some(spec) = leader.and_then(|leader| leader.units.spec()) else { return };
    controllers::run_controller_manager(store, spec);
    let running = machines.values().filter(|machine| machine.is_on && machine.has_served);
    workload::run_round(store, &running.map(|machine| machine.name.as_str()).collect::<Vec<_>>());
}

//! Test hosts that act as the servers of any cloud: bare Debian with sshd, and cloud-init that reads a seed from disk.
//!
//! Threads may share [`Machines`]. Work on one machine does not block another, and no method waits for a boot.

mod fittings;
mod image;
mod volume;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ipnet::Ipv4Net;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub use self::fittings::Admit;
use self::fittings::Fittings;
pub(crate) use self::image::FIT;
pub use self::image::{CLOUD_PACKAGES, Seed};
use self::volume::Volume;
use crate::{Lab, Output, Servers, eventually, run};

struct Machine {
    host: usize,
    public: Ipv4Addr,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    on: bool,
    boots: usize,
    fittings: Fittings,
}

/// A cloud's machines and volumes. Dropping this removes them all.
pub struct Machines {
    lab: Lab,
    made: AtomicUsize,
    machines: Mutex<BTreeMap<String, Arc<Machine>>>,
    volumes: Mutex<BTreeMap<String, Volume>>,
}

/// Locks a mutex even if it is poisoned, because a panic in one thread must not prevent the cleanup.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn in_network<T: Send>(namespace: &std::path::Path, work: impl FnOnce() -> T + Send) -> T {
    let namespace = File::open(namespace).unwrap();
    let enter = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

impl Machines {
    /// Creates a network that has no machines yet.
    pub fn up() -> Self {
        let lab = Lab::up(0, &[Servers::PACKAGES, CLOUD_PACKAGES].concat());
        image::prepare(&lab.root());
        Self { lab, made: AtomicUsize::new(0), machines: Mutex::default(), volumes: Mutex::default() }
    }

    /// Returns the folder that every machine sees read-only at `/share`.
    pub fn share(&self) -> PathBuf {
        self.lab.share()
    }

    #[track_caller]
    fn get(&self, name: &str) -> Arc<Machine> {
        lock(&self.machines).get(name).cloned().unwrap_or_else(|| panic!("no machine is named {name}"))
    }

    fn disk(&self, machine: &Machine) -> PathBuf {
        self.lab.folder().join("machines").join(Lab::hostname(machine.host))
    }

    /// Starts a new machine and returns its public address. `private` is its private address with its network's prefix
    /// length.
    pub fn create(&self, name: &str, user_data: &str, private: Option<Ipv4Net>) -> Ipv4Addr {
        let public = self.reserve(name);
        self.seed(name, &Seed { hostname: name, user_data, root_keys: &[] });
        self.set_private(name, private.as_slice());
        self.power_on(name);
        public
    }

    /// Makes a blank machine that is powered off, and returns its public address. This is the first step of `create`.
    pub fn reserve(&self, name: &str) -> Ipv4Addr {
        let host = self.made.fetch_add(1, Ordering::Relaxed);
        let public = self.lab.add(host);
        let machine = Arc::new(Machine { host, public, state: Mutex::default() });
        assert!(lock(&self.machines).insert(name.into(), machine).is_none(), "two machines are named {name}");
        public
    }

    /// Writes cloud-init's seed to a machine's disk. Call this before the first boot.
    pub fn seed(&self, name: &str, seed: &Seed) {
        seed.write(&self.disk(&self.get(name)));
    }

    pub fn power_on(&self, name: &str) {
        let machine = self.get(name);
        let mut state = lock(&machine.state);
        self.lab.start(machine.host);
        state.boots += usize::from(!state.on);
        state.on = true;
    }

    /// Cuts a machine's power without a shutdown.
    pub fn power_off(&self, name: &str) {
        let machine = self.get(name);
        let mut state = lock(&machine.state);
        self.lab.cut_power(machine.host);
        state.on = false;
    }

    /// Asks the system to shut down, and returns once it has, or has lost its power in another way.
    pub fn shut_down(&self, name: &str) {
        let Some(machine) = lock(&self.machines).get(name).cloned() else { return };
        let boot = lock(&machine.state).boots;
        eventually("a machine to shut down", || {
            let mut state = lock(&machine.state);
            if state.boots != boot {
                return Ok(());
            }
            // The request is repeated on each attempt, because a system that is only just starting misses it.
            let ask = "systemctl start --no-block --job-mode=replace-irreversibly poweroff.target || true";
            if state.on && self.lab.on(machine.host, ask).code == Some(0) {
                return Err("it still runs".into());
            }
            self.lab.cut_power(machine.host);
            state.on = false;
            Ok(())
        });
    }

    /// Deletes a machine and keeps its volumes.
    pub fn delete(&self, name: &str) {
        let Some(machine) = lock(&self.machines).remove(name) else { return };
        let mut state = lock(&machine.state);
        self.lab.remove(machine.host);
        state.on = false;
    }

    pub fn on(&self, name: &str, script: &str) -> Output {
        self.lab.on(self.get(name).host, script)
    }

    /// Changes a machine's addresses, firewall or volumes. The change applies now if the machine runs, and at each
    /// boot.
    fn refit(&self, machine: &Machine, change: impl FnOnce(&mut Fittings)) {
        let mut state = lock(&machine.state);
        let before = state.fittings.clone();
        change(&mut state.fittings);
        if state.fittings == before {
            return;
        }
        let folder = self.disk(machine).join("var-lib");
        let script = state.fittings.script(machine.public);
        fs::write(folder.join("fittings.new"), script).unwrap();
        fs::rename(folder.join("fittings.new"), folder.join("fittings")).unwrap();
        if state.on {
            let done = self.lab.on(machine.host, FIT).result();
            // A machine that has just shut itself down gets the change at its next boot.
            assert!(done.is_ok() || self.lab.on(machine.host, "true").code != Some(0), "{done:?}");
        }
    }

    /// Replaces a machine's private addresses. The first address of each network belongs to the gateway.
    pub fn set_private(&self, name: &str, addresses: &[Ipv4Net]) {
        for address in addresses {
            let gateway = format!("{}/{}", address.hosts().next().unwrap(), address.prefix_len());
            self.at_gateway(|| run(Command::new("ip").args(["address", "replace", &gateway, "dev", "br0"]), &[]).ok());
        }
        self.refit(&self.get(name), |fittings| fittings.private = addresses.into());
    }

    /// Makes a machine drop traffic to its public address unless a rule admits it. `None` admits everything.
    pub fn set_filter(&self, name: &str, rules: Option<Vec<Admit>>) {
        self.refit(&self.get(name), |fittings| fittings.filter = rules);
    }

    /// Makes a volume of this many bytes, or grows the one of that name.
    /// Hosts lack `CAP_SYS_RESOURCE`, so they can grow a mounted XFS but only an unmounted ext4.
    pub fn size_volume(&self, volume: &str, bytes: u64) {
        let mut volumes = lock(&self.volumes);
        let file = self.lab.folder().join(format!("volume-{volume}"));
        match volumes.get_mut(volume) {
            Some(known) => known.grow(bytes),
            None => drop(volumes.insert(volume.into(), Volume::new(file, bytes, &self.lab.run_folder()))),
        }
    }

    /// Attaches a volume to a machine, where it appears at `path`, which is below `/dev`.
    pub fn attach_volume(&self, volume: &str, name: &str, path: &str) {
        let device = lock(&self.volumes)[volume].device.clone();
        self.refit(&self.get(name), |fittings| drop(fittings.volumes.insert(volume.into(), (device, path.into()))));
    }

    pub fn detach_volume(&self, volume: &str) {
        let machines: Vec<_> = lock(&self.machines).values().cloned().collect();
        machines.iter().for_each(|machine| self.refit(machine, |fittings| drop(fittings.volumes.remove(volume))));
    }

    pub fn delete_volume(&self, volume: &str) {
        self.detach_volume(volume);
        lock(&self.volumes).remove(volume);
    }

    /// Runs `work` in the network namespace of the machines' gateway, which reaches their public and private addresses
    /// and nothing else. Sockets and programs that are started there stay in that namespace.
    pub fn at_gateway<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        in_network(&self.lab.run_folder().join("switch"), work)
    }

    /// Runs `work` in the network namespace of a running machine.
    pub fn inside<T: Send>(&self, name: &str, work: impl FnOnce() -> T + Send) -> T {
        let pid = fs::read_to_string(
            self.lab.run_folder().join("machines").join(Lab::hostname(self.get(name).host)).join("pid"),
        );
        in_network(format!("/proc/{}/ns/net", pid.unwrap().trim()).as_ref(), work)
    }

    /// Connects to a machine's private or public address.
    pub fn connect(&self, address: Ipv4Addr, port: u16, timeout: Duration) -> io::Result<TcpStream> {
        self.at_gateway(|| TcpStream::connect_timeout(&(address, port).into(), timeout))
    }
}

//! Bare Debian hosts on an offline network. They are the local provider's machines, with no agent.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use kubestead_providers::artifacts::Cache;
use kubestead_providers::local::{Local, Wish};
use kubestead_providers::{Machines, Provider};
use kubestead_spec::{Cidr, ClusterId, Name};
use tokio::runtime::Runtime;

use crate::{Output, Stranger, eventually, run, unique};

/// A set of bare hosts on one network. Dropping this removes the hosts.
pub struct Lab {
    id: ClusterId,
    provider: Local,
    runtime: Runtime,
    pub addresses: Vec<Ipv4Addr>,
}

fn name(host: usize) -> Name {
    format!("host{host}").parse().unwrap()
}

impl Lab {
    /// Boots hosts `0..count`, with these Debian packages beyond a node's own.
    pub fn up(count: usize, packages: &[&'static str]) -> Self {
        let avoid = vec![Cidr::around([10, 244, 0, 0], 16), Cidr::around([10, 96, 0, 0], 12)];
        let wish = Wish { machines: count, avoid, packages: packages.into(), seed_at: "/share", ..Wish::default() };
        let provider = Local::new(unique("lab").parse().unwrap(), wish, Cache::from_environment().unwrap());
        let mut lab = Self {
            id: ClusterId(kubestead_pki::random()),
            provider,
            runtime: Runtime::new().unwrap(),
            addresses: Vec::new(),
        };
        lab.runtime.block_on(lab.provider.prepare(lab.id)).unwrap();
        lab.addresses =
            (0..count).map(|host| lab.runtime.block_on(lab.provider.create(&name(host))).unwrap()).collect();
        (0..count).for_each(|host| lab.await_boot(host));
        lab
    }

    pub(crate) fn provider(&self) -> &Local {
        &self.provider
    }

    fn await_boot(&self, host: usize) {
        eventually("a host to boot", || self.on(host, "systemctl is-active multi-user.target").result());
    }

    pub fn hostname(host: usize) -> String {
        name(host).to_string()
    }

    /// Returns the folder that every host sees read-only at `/share`.
    pub fn share(&self) -> PathBuf {
        self.provider.folder().join("seed")
    }

    /// Returns the root file system that the hosts share, without the changes that each host has made.
    pub fn root(&self) -> PathBuf {
        self.provider.folder().join("root")
    }

    pub fn feed(&self, host: usize, arguments: &[&str], input: &[u8]) -> Output {
        run(
            self.runtime.block_on(self.provider.transport(&name(host))).unwrap().command(arguments, false).as_std_mut(),
            input,
        )
    }

    pub fn on(&self, host: usize, script: &str) -> Output {
        self.feed(host, &["sh", "-ec", script], &[])
    }

    #[track_caller]
    pub fn write(&self, host: usize, path: &str, content: impl AsRef<[u8]>) {
        self.feed(host, &["sh", "-ec", r#"mkdir -p "${1%/*}"; cat >"$1""#, "sh", path], content.as_ref()).ok();
    }

    pub fn cut_power(&self, host: usize) {
        self.runtime.block_on(self.provider.stop(&name(host))).unwrap();
    }

    pub fn restore_power(&self, host: usize) {
        self.start(host);
        self.await_boot(host);
    }

    /// Powers a host on. This does not wait for the boot, because an etcd member finishes booting only with a quorum.
    pub fn start(&self, host: usize) {
        self.runtime.block_on(self.provider.start(&name(host))).unwrap();
    }

    /// Adds a host that is powered off, and returns its address.
    pub(crate) fn add(&self, host: usize) -> Ipv4Addr {
        self.runtime.block_on(self.provider.make_disk(&name(host))).unwrap()
    }

    pub(crate) fn remove(&self, host: usize) {
        self.runtime.block_on(self.provider.delete(self.id, &name(host))).unwrap();
    }

    /// Connects one more host to the network. That host is only a network namespace.
    pub fn stranger(&self) -> Stranger {
        Stranger::beside(self.run_folder().join("switch"), self.addresses[0])
    }

    pub(crate) fn folder(&self) -> &Path {
        self.provider.folder()
    }

    /// Returns the folder that holds the network's namespace, `switch`, and a folder below `machines` for each running
    /// host.
    pub(crate) fn run_folder(&self) -> PathBuf {
        Path::new("/run/kubestead-local").join(self.id.to_string())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() && crate::keeps_failed() {
            return eprintln!("the hosts are kept in {}", self.provider.folder().display());
        }
        let removed = self.runtime.block_on(async {
            let machines = self.provider.inventory().await?.machines;
            join_all(machines.keys().map(|name| self.provider.delete(self.id, name))).await;
            self.provider.release(self.id).await
        });
        assert!(removed.is_ok() || std::thread::panicking(), "{removed:?}");
    }
}

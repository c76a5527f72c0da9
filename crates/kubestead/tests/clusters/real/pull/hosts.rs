//! Hosts that are set up as the manual says, and that no `apply` ever reaches.

use std::fs;

use kubestead_testkit::{Cluster, Lab, Output, Programs, eventually, shell, workload};
use serde_json::{Value, json};

pub const IN_FORCE: &str = "the cluster is as the files say";
const KUBECTL: [&str; 2] = ["/share/kubectl", "--kubeconfig=/run/kubestead-admin/kubeconfig"];

pub fn await_said(lab: &Lab, host: usize, words: &str) {
    eventually(words, || {
        let said = lab.on(host, "systemctl show -P StatusText kubestead-pull").result()?;
        if said.contains(words) { Ok(()) } else { Err(format!("host{host} says: {said}")) }
    });
}

pub fn explain(lab: &Lab) {
    for host in 0..lab.addresses.len() {
        let journal =
            "journalctl -q --no-hostname -n 25 -u kubestead-pull; journalctl -q --no-hostname -n 8 -u kubestead-agent";
        eprintln!("-- host{host}\n{}", lab.on(host, journal).stdout);
    }
}

/// The hosts of a cluster in pull mode. The first are the control plane, and the others are the pool `w`. Each node has
/// its host's name.
pub struct Hosts {
    /// The user's folder.
    pub cluster: Cluster,
    pub lab: Lab,
    control_plane_nodes: usize,
}

impl Hosts {
    /// Makes the hosts, and leaves them powered off.
    pub fn new(control_plane_nodes: usize, workers: usize, version: &str) -> Self {
        Self::with(control_plane_nodes, workers, |hosts| hosts.name_release(version))
    }

    /// Makes the hosts, and calls `supply` to put the binaries into the cluster file.
    pub fn with(control_plane_nodes: usize, workers: usize, supply: impl FnOnce(&mut Self)) -> Self {
        let lab = Lab::up(control_plane_nodes + workers, &[]);
        let cluster = crate::cluster(json!({"provider": {"local": null, "pull": {}}}));
        let mut hosts = Self { cluster, lab, control_plane_nodes };
        Programs::of("1.34.3").link("kubectl", &hosts.lab.share());
        supply(&mut hosts);
        fs::copy(crate::program(), hosts.lab.share().join("kubestead")).unwrap();
        let pools = json!([{"name": "w", "hosts": hosts.entries(control_plane_nodes..control_plane_nodes + workers)}]);
        hosts.cluster.edit(json!({"controlPlane": {"hosts": hosts.entries(0..control_plane_nodes)}, "pools": pools}));
        hosts.cluster.run(&["secrets", "create", "--yes"]).ok();
        for host in 0..control_plane_nodes + workers {
            hosts.set_up(host);
            hosts.lab.cut_power(host);
        }
        hosts
    }

    pub fn entries(&self, hosts: impl IntoIterator<Item = usize>) -> Value {
        hosts
            .into_iter()
            .map(|host| json!({"name": Lab::hostname(host), "address": self.lab.addresses[host]}))
            .collect()
    }

    /// The binaries get Nix's marks, so that the hosts link them and need no copies.
    pub fn name_release(&mut self, version: &str) {
        let folder = self.lab.share().join(version);
        let links = self.lab.share().join("links");
        let place =
            |package: &std::path::Path| format!("/share/{version}/{}/bin", package.file_name().unwrap().display());
        let packages = Programs::of(version).lay_out(&links, place);
        shell(&format!(
            "cp -r {links:?} {folder:?}; rm -r {links:?}; cd {folder:?}; chmod 555 */bin/*; touch -d @1 */bin/*"
        ))
        .ok();
        self.cluster.edit(json!({"version": version, "artifacts": {"source": "paths", "packages": packages}}));
    }

    fn set_up(&self, host: usize) {
        let manual = include_str!("../../../../../../docs/pull.md");
        let unit = manual.split_once("```ini\n").unwrap().1.split_once("```").unwrap().0;
        let unit = unit.replace("/usr/local/bin", "/share");
        let secrets = "--secrets /etc/keys/secrets.sops.yaml";
        if host < self.control_plane_nodes {
            for name in ["secrets.sops.yaml", "age.key"] {
                self.lab.write(host, &format!("/etc/keys/{name}"), fs::read(self.cluster.path(name)).unwrap());
            }
        } else {
            self.lab.write(host, "/etc/keys/token", self.cluster.run(&["token", "create", "w"]).ok());
        }
        let holds = if host < self.control_plane_nodes {
            format!("{secrets} --kubeconfig-group root")
        } else {
            "--token /etc/keys/token".into()
        };
        self.lab.write(host, "/etc/systemd/system/kubestead-pull.service", unit.replace(secrets, &holds));
        self.lab.on(host, "systemctl enable --no-reload kubestead-pull").ok();
        self.hand_out([host]);
    }

    /// Gives these hosts the user's file.
    pub fn hand_out(&self, hosts: impl IntoIterator<Item = usize>) {
        for host in hosts {
            self.lab.write(host, "/etc/kubestead/new", fs::read(self.cluster.path("cluster.yaml")).unwrap());
            self.lab.on(host, "cd /etc/kubestead; mv new cluster.yaml").ok();
        }
    }

    /// Boots a host, and waits for it to log `words`.
    pub fn boot(&self, host: usize, words: &str) {
        self.lab.start(host);
        self.await_said(host, words);
    }

    pub fn await_said(&self, host: usize, words: &str) {
        await_said(&self.lab, host, words);
    }

    pub fn is_blank(&self, host: usize) -> bool {
        self.lab.on(host, "[ ! -e /var/lib/kubestead/founding.json ]; [ ! -e /var/lib/etcd/member ]").code == Some(0)
    }

    pub fn kubectl_with(&self, arguments: &[&str], input: &str) -> Output {
        self.lab.feed(0, &[&KUBECTL, arguments].concat(), input.as_bytes())
    }

    /// Runs kubectl on the first host. `words` is split at spaces.
    pub fn kubectl(&self, words: &str) -> Output {
        self.kubectl_with(&words.split(' ').collect::<Vec<_>>(), "")
    }

    pub fn serve(&self, server: usize, client: usize) {
        self.cluster.load_image();
        self.kubectl("delete pod web client --ignore-not-found --force").ok();
        workload::serve(&Lab::hostname(server), &Lab::hostname(client), |arguments, input| {
            self.kubectl_with(arguments, input)
        });
    }

    /// Wipes a host, and leaves it with its files and with pull mode stopped.
    pub fn wipe(&self, host: usize) {
        let wipe = format!("/share/kubestead agent wipe --yes {}", self.cluster.secrets().cluster_id);
        self.lab.on(host, &wipe).fails(1, &["stop its unit first"]);
        self.lab.on(host, &format!("systemctl stop kubestead-pull; {wipe}; [ -s /etc/kubestead/cluster.yaml ]")).ok();
    }

    pub fn start(&self, host: usize) {
        self.lab.on(host, "systemctl start kubestead-pull").ok();
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        if std::thread::panicking() {
            explain(&self.lab);
        }
    }
}

//! What the NixOS module generates, on Debian hosts with a real Nix store and read-only units.

use std::fs;

use kubestead_testkit::{Lab, Programs, Suite, eventually, nix, scenario_test, scenarios, workload};
use serde_json::{Map, Value, json};

const MASTER: usize = 0;
const WORKER: usize = 1;

/// This unit recreates at each boot what differs on NixOS.
const READ_ONLY: &str = "[Unit]\nDefaultDependencies=no\nBefore=sysinit.target\n[Service]\nType=oneshot\n\
    ExecStart=mount -o bind,ro /share/nix/store /nix/store\n\
    ExecStart=mount -o bind,ro /etc/systemd/system /etc/systemd/system\n\
    ExecStart=mount -o bind,ro /usr/local /usr/local\n\
    [Install]\nWantedBy=sysinit.target\n";

struct NixosHosts {
    lab: Lab,
    store: Map<String, Value>,
}

impl NixosHosts {
    fn evaluate(&self, given: &str) -> Value {
        // No build of these two packages is available.
        let absent = ["cri-tools", "kubernetes-helm"].map(|name| (name.into(), self.store["absent"].clone()));
        nix::system(&self.store.clone().into_iter().chain(absent).collect(), given).json()
    }

    fn install(&self, host: usize, given: &str) {
        let lab = &self.lab;
        let system = self.evaluate(given);
        for (path, text) in system["files"].as_object().unwrap() {
            lab.write(host, path, text.as_str().unwrap());
        }
        for group in system["groups"].as_array().unwrap() {
            lab.on(host, &format!("groupadd {group}; useradd -m -G {group} member; useradd -m other")).ok();
        }
        lab.write(host, "/etc/systemd/system/read-only.service", READ_ONLY);
        lab.on(host, "mkdir -p /nix/store /nix/var/nix/gcroots; cd /etc/systemd/system; systemctl enable read-only $(grep -l ^WantedBy kubestead-*)").ok();
        self.reboot(host);
        lab.on(host, "! touch /etc/systemd/system/x && ! touch /usr/local/bin/x").ok();
    }

    fn reboot(&self, host: usize) {
        self.lab.cut_power(host);
        self.lab.restore_power(host);
    }

    /// Runs a command as a user, in a login shell on the host that has the role `master`.
    fn as_user(&self, user: &str, arguments: &[&str], input: &str) -> kubestead_testkit::Output {
        let login =
            ["setpriv", "--reset-env", "--init-groups", "--reuid", user, "--regid", user, "sh", "-lc", r#""$@""#, "sh"];
        self.lab.feed(MASTER, &[&login, arguments].concat(), input.as_bytes())
    }

    fn await_healthy(&self, nodes: usize) {
        eventually("a healthy cluster", || {
            let text = self.as_user("root", &["kubestead", "status", "-o", "json"], "").result()?;
            let status: Value = serde_json::from_str(&text).unwrap();
            let is_whole = status["healthy"] == true
                && status["underWay"][0].is_null()
                && status["nodes"].as_array().unwrap().len() == nodes;
            if is_whole { Ok(()) } else { Err(text) }
        });
    }

    fn serve(&self, server: &str, client: &str) {
        workload::serve(server, client, |arguments, input| {
            self.as_user("member", &[&["kubectl"], arguments].concat(), input)
        });
    }
}

impl Drop for NixosHosts {
    fn drop(&mut self) {
        if std::thread::panicking() {
            super::pull::explain(&self.lab);
        }
    }
}

scenario_test! { #[ignore = "needs containers and Nix"] real_nix_module_makes_a_cluster = suite }

fn suite() -> Suite<NixosHosts> {
    scenarios! { Suite::in_turn(set_up) =>
        #[set_up] two_lines_are_a_cluster_that_a_group_can_use,
        a_worker_joins_by_the_masters_address,
        the_hosts_units_run_the_stores_binaries_as_ours_would,
        #[needs(a_worker_joins_by_the_masters_address)]
        a_host_comes_back_from_its_own_disk,
    }
}

fn set_up() -> NixosHosts {
    let lab = Lab::up(2, &[]);
    let share = lab.share();
    let work = lab.share().join("work");
    let mut store = Programs::of("1.34.3").lay_out(&work, |folder| nix::add(&share, folder));
    for (package, binaries) in [("kubestead", &["kubestead"][..]), ("absent", &["crictl", "helm"])] {
        let bin = work.join(package).join("bin");
        fs::create_dir_all(&bin).unwrap();
        for binary in binaries {
            fs::copy(if package == "absent" { "/bin/false".into() } else { crate::program() }, bin.join(binary))
                .unwrap();
        }
        store.insert(package.into(), json!({"version": "1", "path": nix::add(&share, &work.join(package))}));
    }
    fs::copy(workload::image(), share.join("image.tar")).unwrap();
    NixosHosts { lab, store }
}

fn two_lines_are_a_cluster_that_a_group_can_use(hosts: &NixosHosts) {
    hosts.install(MASTER, r#"{ enable = true; roles = [ "master" "node" ]; }"#);
    hosts.install(
        WORKER,
        &format!(r#"{{ enable = true; roles = [ "node" ]; masterAddress = "{}"; }}"#, hosts.lab.addresses[MASTER]),
    );
    super::pull::await_said(&hosts.lab, MASTER, "the cluster is as the files say");
    assert_eq!(hosts.as_user("member", &["kubectl", "get", "nodes", "-o", "name"], "").ok(), "node/nixos-cp-1");
    hosts.as_user("other", &["cat", "/run/kubestead-admin/kubeconfig"], "").fails(1, &["Permission denied"]);
}

fn a_worker_joins_by_the_masters_address(hosts: &NixosHosts) {
    super::pull::await_said(&hosts.lab, WORKER, "cannot read /var/lib/kubestead-token");
    let token = hosts.as_user("root", &["kubestead", "token", "create", "workers"], "").ok();
    hosts.lab.write(WORKER, "/var/lib/kubestead-token", token);
    super::pull::await_said(&hosts.lab, WORKER, "the node is healthy");
    hosts.as_user("root", &["kubestead", "image", "load", "--yes", "/share/image.tar"], "").ok();
    hosts.serve("nixos-cp-1", "host1");
    hosts.await_healthy(2);
}

fn the_hosts_units_run_the_stores_binaries_as_ours_would(hosts: &NixosHosts) {
    let rendered = hosts.lab.on(MASTER, "cd /var/lib/kubestead/units; ls *.service").ok();
    assert_eq!(rendered.lines().count(), 10);
    let by_exec =
        ["ExecStart=", " ", "Environment", "UnsetEnvironment=", "LimitNOFILE=", "OOMScoreAdjust=", "#", "WantedBy="];
    for unit in rendered.lines() {
        let read = |folder: &str| hosts.lab.on(MASTER, &format!("cat {folder}/{unit}")).ok();
        let ours = read("/var/lib/kubestead/units");
        let theirs = read("/etc/systemd/system");
        for line in ours.lines().filter(|line| !by_exec.iter().any(|start| line.starts_with(start))) {
            assert!(theirs.lines().any(|own| own == line), "the module's {unit} lacks {line}");
        }
        assert!(theirs.contains("X-RestartIfChanged=false"));
        let program = hosts.lab.on(MASTER, &format!("readlink /proc/$(systemctl show -P MainPID {unit})/exe")).ok();
        assert!(program.starts_with("/nix/store/"), "{unit} runs {program}");
        hosts.lab.on(MASTER, &format!("readlink /nix/var/nix/gcroots/kubestead/* | grep -x {program}")).ok();
    }
}

fn a_host_comes_back_from_its_own_disk(hosts: &NixosHosts) {
    hosts.lab.on(WORKER, "rm /var/lib/kubestead-token /etc/kubestead/cluster.yaml").ok();
    hosts.reboot(WORKER);
    eventually("the worker", || {
        hosts.lab.on(WORKER, "curl -fsS --noproxy '*' 127.0.0.1:6448/metrics | grep -x 'kubestead_healthy 1'").result()
    });
}

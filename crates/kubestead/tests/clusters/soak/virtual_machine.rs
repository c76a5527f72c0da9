//! What containers cannot show: a kernel of the node's own, cgroup v2, swap, and a real power cut.

use std::fs;

use kubestead_providers::artifacts::Cache;
use kubestead_spec::{shell_quote, yaml};
use kubestead_testkit::{Lab, VirtualMachine, eventually, run, scenarios, turn, workload};
use serde_json::{Value, json};

#[test]
#[ignore = "long"]
fn a_stock_server() {
    let _turn = turn();
    let mut machine = VirtualMachine::boot();
    assert_eq!(machine.on("stat -fc %T /sys/fs/cgroup; swapon --noheadings --show=NAME").ok(), "cgroup2fs\n/dev/vdb");
    scenarios!(&mut machine => over_ssh_and_through_a_power_cut, bring_a_bundle, the_host_provider_with_swap_on, the_local_provider);
}

fn over_ssh_and_through_a_power_cut(machine: &mut VirtualMachine) {
    let mut cluster = machine.cluster(crate::program());
    let sysctls = json!({"vm.max_map_count": 262_144, "net.bridge.bridge-nf-call-iptables": 0});
    cluster.edit(json!({"system": {"swap": "disable", "modules": ["br_netfilter"], "sysctls": sysctls}}));
    let state = "wc -l </proc/swaps; cat /proc/sys/vm/max_map_count /proc/sys/net/bridge/bridge-nf-call-iptables";
    cluster.apply();
    cluster.load_image();
    cluster.serve("cp-1", "cp-1");
    assert_eq!(machine.on(state).ok(), "1\n262144\n0");
    assert!(machine.on("systemctl list-units 'cri-containerd-*'").ok().contains(".scope"));

    cluster.kubectl("create configmap last-words").ok();
    machine.cut_power();
    machine.restore_power(&[]);
    // Emulation takes longer than one wait of the tests.
    eventually("etcd", || machine.on("etcdctl endpoint health").result());
    cluster.await_healthy();
    assert_eq!(machine.on(state).ok(), "1\n262144\n0");
    cluster.kubectl("get configmap last-words").ok();
    cluster.serve("cp-1", "cp-1");
    assert_eq!(cluster.plan(), [""; 0]);

    cluster.run(&["destroy", "--yes"]).ok();
    assert_bare(machine);
}

#[track_caller]
fn assert_bare(machine: &VirtualMachine) {
    let everything = "ps -eo comm; cat /proc/mounts; ip -o link; nft list ruleset; find /sys/fs/cgroup -type d; ls /etc /etc/systemd/system /var/lib /var/log /run";
    assert_eq!(
        machine
            .on(&format!(
                "{{ {everything}; }} | grep -Ei 'kube|containerd|cni|veth|etcd' | grep -vx kubestead-local || true"
            ))
            .ok(),
        ""
    );
    assert_eq!(machine.on("swapon --noheadings --show=NAME").ok(), "/dev/vdb");
}

fn bring_a_bundle(machine: &VirtualMachine) {
    let user = crate::cluster(json!({}));
    run(user.command(&["bundle", "--to", "site.bundle", "--image"]).arg(workload::image()), &[]).ok();
    machine.feed("cat >site.bundle", &fs::read(user.path("site.bundle")).unwrap()).ok();
    machine.feed("cat >program; chmod +x program", &fs::read(&user.program).unwrap()).ok();
}

fn from_inside(machine: &VirtualMachine, provider: Value) {
    let spec =
        json!({"version": "1.34", "artifacts": {"source": "bundle", "path": "site.bundle"}, "provider": provider});
    let file = json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": "one"}, "spec": spec});
    machine.feed("cat >cluster.yaml", yaml::to_string(&file).as_bytes()).ok();
    machine.on("./program apply --yes").ok();
    workload::serve("one-cp-1", "one-cp-1", |arguments, input| {
        let words: Vec<String> = arguments.iter().map(|word| shell_quote(word)).collect();
        machine.feed(&format!("./program kubectl -- {}", words.join(" ")), input.as_bytes())
    });
    assert_eq!(machine.on("swapon --noheadings --show=NAME").ok(), "/dev/vdb");
    machine.on("./program plan --check; ./program destroy --yes").ok();
    assert_bare(machine);
}

fn the_host_provider_with_swap_on(machine: &VirtualMachine) {
    from_inside(machine, json!({"host": {}}));
}

/// With no way to Debian, it finds the nodes' root file system in its cache.
fn the_local_provider(machine: &VirtualMachine) {
    drop(Lab::up(0, &[]));
    let (roots, scratch) =
        (Cache::from_environment().unwrap().folder("rootfs"), tempfile::NamedTempFile::new().unwrap());
    let plain = r#"cd "$0"; for root in *; do [ -e "$root/usr/sbin/sshd" ] || [ -e "$root/usr/bin/ctr" ] || echo "$root"; done | tar -cf "$1" -T -"#;
    run(std::process::Command::new("sh").args(["-ec", plain]).arg(roots).arg(scratch.path()), &[]).ok();
    machine.feed("mkdir -p .cache/kubestead/rootfs; tar -xC .cache/kubestead/rootfs", &fs::read(scratch).unwrap()).ok();
    from_inside(machine, json!({"local": {"offline": true}}));
}

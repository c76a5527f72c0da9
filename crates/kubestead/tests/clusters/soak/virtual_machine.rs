//! What containers cannot show: a kernel of the node's own, cgroup v2, swap, and a real power cut.

use std::fs;
use std::time::Instant;

use kubestead_providers::artifacts::Cache;
use kubestead_spec::{shell_quote, yaml};
use kubestead_testkit::{
    Cluster, Suite, VirtualMachine, eventually, prefetch, run, scenario_test, scenarios, workload,
};
use serde_json::{Value, json};

scenario_test! { #[ignore = "long"] a_stock_server = suite }

fn suite() -> Suite<VirtualMachine> {
    scenarios! { Suite::in_turn(set_up) =>
        over_ssh_and_through_a_power_cut,
        bring_a_bundle,
        #[needs(bring_a_bundle)]
        the_host_provider_with_swap_on,
        #[needs(bring_a_bundle)]
        the_local_provider_with_the_kernels_wireguard,
    }
}

fn set_up() -> VirtualMachine {
    let machine = VirtualMachine::boot();
    assert_eq!(machine.on("stat -fc %T /sys/fs/cgroup; swapon --noheadings --show=NAME").ok(), "cgroup2fs\n/dev/vdb");
    machine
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

    other_clocks(machine, &cluster);
    cluster.run(&["destroy", "--yes"]).ok();
    assert_bare(machine);
}

/// Our own clock is the true one, so the node is asked from inside.
fn other_clocks(machine: &mut VirtualMachine, cluster: &Cluster) {
    let service = cluster.kubectl("get service web -o jsonpath={.spec.clusterIP}").ok();
    let await_serving = |machine: &VirtualMachine, year: i16| {
        let script = format!(
            r#"[ $(date +%Y) = {year} ]; get() {{ bash -c 'exec 3<>/dev/tcp/$0/$1; printf "GET $2 HTTP/1.0\r\n\r\n" >&3; cat <&3' "$@"; }}
            get 127.0.0.1 6448 /metrics | awk -v now=$(date +%s) '/^kubestead_certificate/ && $2 > now && $2 < now + 2600000 {{ n++ }} END {{ exit n != 14 }}'
            get 127.0.0.1 6448 /healthz | grep '200 OK'; get {service} 80 / | grep served"#
        );
        let started = Instant::now();
        // Emulation takes longer than one wait of the tests.
        eventually("etcd", || machine.on("etcdctl endpoint health").result());
        eventually("the node to serve", || machine.on(&script).result());
        eprintln!("serving in {year} after {:.0} s", started.elapsed().as_secs_f64());
    };
    let now = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC);
    machine.cut_power();
    let later = now.checked_add(jiff::Span::new().years(2)).unwrap();
    machine.restore_power(&["-rtc", &format!("base={}", later.date())]);
    await_serving(machine, later.year());
    machine.on("journalctl -b -u kubestead-agent | grep 'apiserver: it has expired'").ok();

    // While it runs, and past the end of the certificate that the API server makes for itself.
    machine.on(&format!("date -s {}-06-01", now.year() + 8)).ok();
    eventually("a restart", || {
        machine.on("journalctl -b -u kubestead-agent | grep 'restarted kube-apiserver'").result()
    });
    await_serving(machine, now.year() + 8);

    machine.cut_power();
    machine.restore_power(&[]);
    machine.on(&format!("date -s @{}", jiff::Timestamp::now().as_second())).ok();
    await_serving(machine, now.year());
    cluster.await_healthy();
    cluster.serve("cp-1", "cp-1");
}

#[track_caller]
fn assert_bare(machine: &VirtualMachine) {
    let everything = "ps -eo comm; cat /proc/mounts; ip -o link; nft list ruleset; find /sys/fs/cgroup -type d; ls /etc /etc/systemd/system /var/lib /var/log /run";
    // The kernel's shared workers are not ours, although an idle one bears the name of the last queue that it served.
    let not_ours = "kubestead-local|kworker/u?[0-9]+:[0-9]+-.*";
    let traces =
        format!("{{ {everything}; }} | grep -Ei 'kube|containerd|cni|veth|etcd' | grep -Evx '{not_ours}' || true");
    // The kernel takes a network namespace down in the background, and WireGuard's threads end only then.
    eventually("the last traces to go", || {
        let left = machine.on(&traces).ok();
        if left.is_empty() { Ok(()) } else { Err(left) }
    });
    assert_eq!(machine.on("swapon --noheadings --show=NAME").ok(), "/dev/vdb");
}

fn bring_a_bundle(machine: &VirtualMachine) {
    let user = crate::cluster(json!({}));
    run(user.command(&["bundle", "--to", "site.bundle", "--image"]).arg(workload::image()), &[]).ok();
    machine.feed("cat >site.bundle", &fs::read(user.path("site.bundle")).unwrap()).ok();
    machine.feed("cat >program; chmod +x program", &fs::read(&user.program).unwrap()).ok();
}

/// Makes a cluster from inside the machine, serves a page to the node `client`, and runs a script before destroying it.
fn from_inside(machine: &VirtualMachine, mut spec: Value, client: &str, check: &str) {
    spec["version"] = "1.34".into();
    spec["artifacts"] = json!({"source": "bundle", "path": "site.bundle"});
    let file = json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": "one"}, "spec": spec});
    machine.feed("cat >cluster.yaml", yaml::to_string(&file).as_bytes()).ok();
    // Without a terminal, an age key is made only in a file that the user names.
    machine.on("SOPS_AGE_KEY_FILE=$HOME/.config/sops/age/keys.txt ./program apply --yes").ok();
    workload::serve("one-cp-1", client, |arguments, input| {
        let words: Vec<String> = arguments.iter().map(|word| shell_quote(word)).collect();
        machine.feed(&format!("./program kubectl -- {}", words.join(" ")), input.as_bytes())
    });
    assert_eq!(machine.on("swapon --noheadings --show=NAME").ok(), "/dev/vdb");
    machine.on(check).ok();
    machine.on("./program plan --check; ./program destroy --yes").ok();
    assert_bare(machine);
}

fn the_host_provider_with_swap_on(machine: &VirtualMachine) {
    from_inside(machine, json!({"provider": {"host": {}}}), "one-cp-1", "nft list table inet kubestead-firewall");
}

/// With no way to Debian, it finds the nodes' root file system in its cache.
fn the_local_provider_with_the_kernels_wireguard(machine: &VirtualMachine) {
    prefetch::local_machines();
    let roots = Cache::from_environment().unwrap().folder("rootfs");
    let scratch = tempfile::NamedTempFile::new().unwrap();
    let plain = r#"cd "$0"; for root in *; do [ -e "$root/usr/sbin/sshd" ] || [ -e "$root/usr/bin/ctr" ] || echo "$root"; done | tar -cf "$1" -T -"#;
    run(std::process::Command::new("sh").args(["-ec", plain]).arg(roots).arg(scratch.path()), &[]).ok();
    machine.feed("mkdir -p .cache/kubestead/rootfs; tar -xC .cache/kubestead/rootfs", &fs::read(scratch).unwrap()).ok();
    let spec = json!({"provider": {"local": {"offline": true}}, "pools": [{"name": "w"}], "network": {"encryption": "wireguard"}});
    let in_the_kernel = "./program exec one-w-1 -- ip -details link show kubestead-wg | grep -w wireguard
        ./program exec one-w-1 -- bridge fdb show dev kubestead0 | grep 'via kubestead-wg'; [ -z \"$(pgrep wireguard-go)\" ]";
    from_inside(machine, spec, "one-w-1", in_the_kernel);
}

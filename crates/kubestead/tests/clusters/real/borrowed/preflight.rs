//! Tests the problems for which a command refuses to run before it changes anything.

use std::fs;

use kubestead_testkit::shell;
use serde_json::json;

use super::BorrowedHosts;
use super::set_up::private_address;

/// Replaces a program on a host with a script. The hosts share this machine's clock and processor, so only a script can
/// report different ones.
fn fake(hosts: &BorrowedHosts, host: usize, program: &str, script: &str) {
    hosts.servers.lab.write(host, &format!("/usr/local/bin/{program}"), format!("#!/bin/sh\n{script}\n"));
    hosts.on(host, &format!("chmod +x /usr/local/bin/{program}"));
}

pub fn every_problem_is_reported_at_once_and_nothing_changes(hosts: &mut BorrowedHosts) {
    let id = hosts.on(1, "cat /etc/machine-id");
    hosts.on(
        0,
        "touch /etc/kubernetes/admin.conf; ip route add 10.244.7.0/24 dev eth0; echo ENABLED=yes >/etc/ufw/ufw.conf",
    );
    hosts.on(0, "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }; add rule inet wall in tcp dport 2380-6443 reject; add rule inet wall in udp dport 6450 drop'");
    hosts.on(1, "systemd-run --unit=docker sleep 1d; systemd-run --unit=squatter -p Type=exec systemd-socket-activate -l 10250 true; until ss -ltn | grep -q 10250; do sleep 0.1; done");
    fake(hosts, 1, "date", "exec /usr/bin/date -d '+7 minutes' \"$@\"");
    fake(hosts, 2, "uname", "echo Linux 5.4.0 aarch64");
    hosts.on(2, &format!("echo {id} >/run/clone; mount --bind /run/clone /etc/machine-id"));
    let before = hosts.traces();

    let [control_plane_node, first, second] = super::NODES.map(|node| hosts.cluster.node(node));
    let problems = [
        &format!(
            "{control_plane_node}: it has another Kubernetes' files, which we will not overwrite: /etc/kubernetes/admin.conf"
        ),
        &format!("{control_plane_node}: the pod range 10.244.0.0/16 overlaps 10.244.7.0/24"),
        &format!("{control_plane_node}: ufw is on, and must let the other nodes reach 2380/tcp, 6443/tcp"),
        &format!("{second}: cannot reach {control_plane_node} at {} on 6443/tcp, 6450/udp", private_address(0)),
        &format!("{first}: docker runs there"),
        &format!("{first}: a node needs ports that are in use: 10250/tcp"),
        &format!("{first}: its clock is 7 min ahead"),
        &format!("{first}, {second}: they have the same machine ID"),
        &format!("{second}: its kernel is 5.4.0"),
        "name that file in artifacts.agents.arm64",
        "nothing was changed",
    ];
    hosts.cluster.run(&["apply", "--yes"]).fails(1, &problems);
    hosts.assert_as(&before);
    assert!(!hosts.cluster.path("secrets.sops.yaml").exists() && !hosts.cluster.path("cluster.lock").exists());

    // An agent for that architecture answers the complaint, but only if it is one.
    let mut header = fs::read(&hosts.cluster.program).unwrap()[..64].to_vec();
    let agents = json!({"artifacts": {"agents": {"arm64": "agent"}}});
    fs::write(hosts.cluster.path("agent"), &header).unwrap();
    hosts.cluster.with_edit(agents.clone(), |cluster| cluster.run(&["plan"]).fails(2, &["is not a program for arm64"]));
    header[18] = 0xb7;
    fs::write(hosts.cluster.path("agent"), &header).unwrap();
    assert!(
        !hosts
            .cluster
            .with_edit(agents, |cluster| cluster.run(&["plan"]).fails(1, &["its kernel"]).stderr)
            .contains("architecture")
    );

    hosts.on(
        0,
        "rm /etc/kubernetes/admin.conf /etc/ufw/ufw.conf; ip route delete 10.244.7.0/24; nft delete table inet wall",
    );
    hosts.on(1, "systemctl stop docker squatter; systemctl reset-failed; rm /usr/local/bin/date");
    hosts.on(2, "umount /etc/machine-id; rm /run/clone /usr/local/bin/uname");
    assert_eq!(
        hosts.cluster.plan()[..3],
        ["generate-secrets secrets.sops.yaml", "lock-artifacts cluster.lock", "pin-host-keys cluster.lock"]
    );
    let fingerprint = hosts.on(1, "ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub | cut -d' ' -f2");
    let shown = hosts.cluster.run(&["plan"]).ok();
    assert!(shown.contains(&format!("{}: ssh-ed25519 {fingerprint}", hosts.servers.address(1))), "{shown}");
    hosts.assert_pristine();
}

pub fn a_host_that_cannot_be_used_is_named(hosts: &mut BorrowedHosts) {
    let node = hosts.cluster.node("w-2");
    let address = hosts.servers.address(2);
    let with_host = |hosts: &mut BorrowedHosts, host: serde_json::Value, code, words: &[&str]| {
        let pools = json!({"pools": [{"name": "w", "hosts": [{"address": hosts.servers.address(1)}, host]}]});
        hosts.cluster.with_edit(pools, |cluster| cluster.run(&["apply", "--yes"]).fails(code, words));
    };
    with_host(hosts, json!({"address": address, "port": 2222}), 1, &[&node, "Connection refused"]);
    with_host(hosts, json!({"address": address, "user": "nobody"}), 1, &[&node, "Permission denied", "ssh-agent"]);
    with_host(
        hosts,
        json!({"address": address, "privateAddress": "198.18.7.99"}),
        1,
        &["does not have the address 198.18.7.99"],
    );
    with_host(hosts, json!({"address": "a $(reboot) 'b'"}), 2, &["is not a host that ssh takes"]);
    hosts.on(2, "mv /etc/sudoers.d/ops /root");
    with_host(hosts, json!({"address": address, "user": "ops"}), 1, &[&node, "sudo without a password"]);
    hosts.on(2, "mv /root/ops /etc/sudoers.d");

    let other_key = fs::read_to_string(hosts.servers.key().with_extension("pub")).unwrap();
    fs::write(hosts.cluster.path("known_hosts"), format!("{address} {other_key}")).unwrap();
    shell(&format!("ssh-keygen -qHf {:?} 2>&1", hosts.cluster.path("known_hosts"))).ok();
    hosts.cluster.run(&["apply", "--yes"]).fails(1, &[&node, "not the one in your known_hosts"]);
    fs::remove_file(hosts.cluster.path("known_hosts")).unwrap();
    assert!(!hosts.cluster.path("secrets.sops.yaml").exists());
    hosts.assert_pristine();
}

pub fn a_host_of_another_cluster_or_name_is_refused(hosts: &mut BorrowedHosts) {
    let pids = hosts.cluster.pids();
    let other = hosts.servers.cluster(crate::program(), 1, 0);
    other.run(&["apply", "--yes"]).fails(1, &["of another Kubestead cluster", &hosts.cluster.name]);
    assert!(other.run(&["destroy", "--yes"]).ok().contains("does not exist"));

    let mut clone = hosts.servers.cluster(crate::program(), 1, 2);
    clone.name.clone_from(&hosts.cluster.name);
    clone.edit(json!({}));
    for command in ["apply", "destroy"] {
        clone.run(&[command, "--yes"]).fails(1, &["secrets.sops.yaml does not", "git"]);
    }

    // Without the host keys in the lock file, the hosts themselves say who they are.
    let lock = fs::read_to_string(hosts.cluster.path("cluster.lock")).unwrap();
    fs::write(hosts.cluster.path("cluster.lock"), lock.split_once("hostKeys:").unwrap().0).unwrap();
    let swapped = json!({"pools": [{"name": "w", "hosts": hosts.servers.entries([2, 1])}]});
    hosts.cluster.with_edit(swapped, |cluster| {
        assert_eq!(cluster.plan(), ["pin-host-keys cluster.lock", "publish-objects cluster"])
    });
    let renamed = json!({"pools": [{"name": "w", "hosts": [{"address": hosts.servers.address(1), "name": "other"}]}]});
    hosts.cluster.with_edit(renamed, |cluster| {
        cluster.run(&["apply", "--yes"]).fails(1, &[&format!("`name: {}`", cluster.node("w-1"))])
    });
    fs::write(hosts.cluster.path("cluster.lock"), lock).unwrap();
    assert_eq!(hosts.cluster.pids(), pids);
}

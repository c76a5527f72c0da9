//! The way out of an online cluster's subnet.
//!
//! "This machine", a node and "the internet" are three network namespaces of the test's own, so no
//! packet leaves it and no real setting changes.

use std::process::Command;

use kubestead_providers::local::network::Network;
use kubestead_spec::ClusterId;
use kubestead_testkit::{Background, run, shell};

const INSIDE: &str = "KUBESTEAD_TEST_IN_NAMESPACE";

fn namespace() -> Background {
    let mut holder =
        Background::start(Command::new("unshare").args(["--net", "sh", "-c", "echo made; exec sleep 600"]));
    holder.await_line("made");
    holder
}

#[test]
#[ignore = "needs containers"]
fn online_nodes_get_out_by_nat_and_offline_ones_do_not() {
    if std::env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again
            .args(["--net", "--mount"])
            .arg(std::env::current_exe().unwrap())
            .args(["--ignored", "real::nat::"])
            .env(INSIDE, "1");
        return assert!(run(&mut again, &[]).ok().contains("1 passed"));
    }
    let internet = namespace();
    let node = namespace();
    let folder = tempfile::tempdir().unwrap();
    let inside = |holder: &Background, script: &str| {
        run(Command::new("nsenter").args(["-n", "-t", &holder.id().to_string(), "sh", "-ec", script]), &[])
    };
    shell(&format!(
        "ip link add out mtu 1400 up type veth peer in mtu 1400 netns {}; ip address add 198.18.0.1/24 dev out",
        internet.id()
    ))
    .ok();
    inside(&internet, "ip address add 198.18.0.2/24 dev in; ip link set in up").ok();
    // As Docker leaves it.
    shell("echo 0 >/proc/sys/net/ipv4/ip_forward; ip route add default via 198.18.0.2; iptables -P FORWARD DROP").ok();
    let state = || {
        shell("nft -s list ruleset 2>/dev/null; iptables -S; ip -br link | cut -d' ' -f1; grep . /proc/sys/net/ipv4/conf/*/forwarding").ok()
    };
    let before = state();

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let network = Network::new(folder.path().join("cluster"), ClusterId([7; 16]), "10.213.0.0/24".parse().unwrap());
    runtime.block_on(network.bring_up()).unwrap();
    runtime.block_on(network.set_online(true)).unwrap();
    runtime.block_on(network.attach(node.id(), network.addresses().next().unwrap())).unwrap();
    assert!(inside(&node, "ip link show eth0").ok().contains("mtu 1400"));
    assert_eq!(shell("cat /proc/sys/net/ipv4/ip_forward").ok(), "0");

    // The internet has no route to the subnet, so only a translated request gets its refusal back.
    let knock =
        || inside(&node, "timeout 3 bash -c 'exec 3<>/dev/tcp/198.18.0.2/9'").stderr.contains("Connection refused");
    assert!(knock());
    // Nor does the way out make this machine a router between its other networks.
    let office = namespace();
    shell(&format!("ip link add vpn up type veth peer in netns {}; ip address add 198.19.0.1/24 dev vpn", office.id()))
        .ok();
    inside(&office, "ip address add 198.19.0.2/24 dev in; ip link set in up").ok();
    let received = || inside(&office, "awk '/^Ip: [0-9]/ {print $4}' /proc/net/snmp").ok();
    shell("iptables -P FORWARD ACCEPT").ok();
    inside(&internet, "ip route add 198.19.0.0/24 via 198.18.0.1; ! timeout 1 bash -c 'exec 3<>/dev/tcp/198.19.0.2/9'")
        .ok();
    assert_eq!(received(), "0");
    shell("iptables -P FORWARD DROP; ip link del vpn").ok();
    runtime.block_on(network.set_online(false)).unwrap();
    assert!(!knock());
    runtime.block_on(network.set_online(true)).unwrap();
    runtime.block_on(network.take_down()).unwrap();
    assert_eq!(state(), before);
}

//! WireGuard between the nodes, as someone sees it who listens in on their link.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kubestead_testkit::{Capture, Cluster, Stranger, WAIT_TIMEOUT, eventually, workload};
use serde_json::json;

use super::{NODES, address, policies};

const MARK: &str = "a-marked-page";

/// Starts a pod on `w-1` that serves the marked page and echoes, and one on `w-2` that fetches that page for ever.
pub fn a_marked_page_crosses_the_link(cluster: &Cluster) {
    let serve = format!(
        "mkdir -p /www; echo {MARK} >/www/index.html; busybox httpd -h /www; exec busybox nc -ll -p 7 -e busybox cat"
    );
    let fetch =
        "while busybox usleep 200000; do busybox timeout 10 busybox wget -qO- $MARKED_SERVICE_HOST || echo lost; done";
    let mut service = workload::service("marked", "marked", "NodePort");
    service["spec"]["ports"] = json!([{"name": "echo", "port": 7}, {"name": "page", "port": 80}]);
    cluster.create(&[service, workload::pod("marked", Some(&cluster.node("w-1")), &serve)]);
    cluster.await_on(
        "w-2",
        &format!("curl -fsS -m 3 {}", cluster.kubectl("get service marked -o jsonpath={.spec.clusterIP}").ok()),
    );
    cluster.create(&[workload::pod("reader", Some(&cluster.node("w-2")), fetch)]);
    await_a_page(cluster);
    assert_is_in_the_clear(&cluster.stranger());
}

fn assert_is_in_the_clear(stranger: &Stranger) {
    let mut capture = stranger.capture();
    eventually("the page on the link", || capture.has_seen(MARK).then_some(()).ok_or_else(String::new));
}

fn await_a_page(cluster: &Cluster) {
    let pages = || cluster.kubectl("logs reader").stdout.matches(MARK).count();
    let before = pages();
    eventually("two more pages", || (pages() > before + 1).then_some(()).ok_or_else(String::new));
}

#[track_caller]
fn assert_is_hidden(cluster: &Cluster, capture: &mut Capture) {
    await_a_page(cluster);
    assert!(!capture.has_seen(MARK));
}

/// Applies a setting while one connection, which a node masquerades on its way to another, echoes without a break.
fn switch_under_load(cluster: &mut Cluster, stranger: &Stranger, encryption: &str) {
    let port = cluster.kubectl("get service marked -o jsonpath={.spec.ports[0].nodePort}").ok();
    let door = format!("{}:{port}", cluster.address("cp-1"));
    let mut stream = stranger.within(|| TcpStream::connect(door).unwrap());
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let lost = |cluster: &Cluster| cluster.kubectl("logs reader").ok().matches("lost").count();
    let is_done = AtomicBool::new(false);
    let pids = cluster.pids();
    let lost_before = lost(cluster);
    cluster.edit(json!({"network": {"encryption": encryption}}));
    let applied = std::thread::scope(|scope| {
        scope.spawn(|| {
            // It takes several full packets, from a pod that has the MTU of before.
            let mut page = [7; 8000];
            while !is_done.load(Ordering::Relaxed) {
                stream.write_all(&page).unwrap();
                stream.read_exact(&mut page).unwrap();
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let applied = cluster.run(&["apply", "--yes"]);
        is_done.store(true, Ordering::Relaxed);
        applied
    });
    applied.ok();
    await_a_page(cluster);
    assert_eq!((cluster.plan(), cluster.restarted_since(&pids)), (vec![], vec![]));
    assert_eq!(lost(cluster), lost_before);
}

/// Returns whether `w-1` takes a VXLAN packet that only claims to come from `w-2`.
fn takes_forged_vxlan(cluster: &Cluster, stranger: &Stranger) -> bool {
    let node = cluster.address("w-1");
    let peer = cluster.address("w-2");
    let web = address(cluster, "default", "web");
    let hardware = cluster.on("w-1", "cat /sys/class/net/kubestead0/address").ok();
    let unheard = || cluster.in_pod("web", "busybox awk '/^Udp: [0-9]/ {print $3}' /proc/net/snmp").ok();
    let before = unheard();
    let overlay = format!(
        "ip address add {peer}/32 dev lo; ip link add forged up type vxlan id 1 local {peer} remote {node} dstport 8472
        ip address add {}/32 dev forged; ip route add {web} dev forged; ip neighbour add {web} lladdr {hardware} dev forged",
        address(cluster, "green", "b")
    );
    stranger.on(&overlay).ok();
    stranger.within(|| UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"forged", format!("{web}:9")).unwrap());
    stranger.on(&format!("ip link del forged; ip address del {peer}/32 dev lo")).ok();
    unheard() != before
}

pub fn it_is_switched_on_under_load_and_hides_the_page(cluster: &mut Cluster) {
    let stranger = cluster.stranger();
    assert!(takes_forged_vxlan(cluster, &stranger));
    switch_under_load(cluster, &stranger, "wireguard");
    let mut capture = stranger.capture();
    assert_is_hidden(cluster, &mut capture);
    assert!(!takes_forged_vxlan(cluster, &stranger));
    let from_own_address =
        format!("curl -fsS -m 60 --interface {} {}", cluster.address("w-2"), address(cluster, "default", "marked"));
    assert_eq!(cluster.on("w-2", &from_own_address).ok(), MARK);

    cluster.create(&[workload::pod("fresh", Some(&cluster.node("w-2")), "exec busybox sleep 1d")]);
    cluster.kubectl("wait --for=condition=Ready pod/fresh --timeout=240s").ok();
    assert_eq!(cluster.in_pod("fresh", "busybox cat /sys/class/net/eth0/mtu").ok(), "1390");
    cluster.in_pod("marked", "busybox head -c 3000000 /dev/urandom >/www/large").ok();
    let large = format!("busybox wget -qO- {}/large | busybox wc -c", address(cluster, "default", "marked"));
    assert_eq!(cluster.in_pod("fresh", &large).ok(), "3000000");
    cluster.kubectl("delete pod fresh").ok();

    // Each leaves the packets with less that could keep them off the link.
    for damage in [
        "systemctl kill --signal=KILL kubestead-wireguard",
        "nft delete table inet kubestead-firewall; systemctl stop kubestead-wireguard",
        "nft delete table inet kubestead-firewall; ip link del kubestead0",
    ] {
        cluster.on("w-1", damage).ok();
        assert_is_hidden(cluster, &mut capture);
    }
    cluster.await_healthy();
}

pub fn policies_hold_with_it(cluster: &Cluster) {
    let only_red = json!({"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "red"}}}]}]});
    cluster.create(&[json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "green", "name": "only-red"}, "spec": only_red})]);
    policies::assert_matrix(cluster, false);
    policies::clear(cluster);
}

pub fn the_whole_matrix_holds_with_it(cluster: &Cluster) {
    policies::the_matrix_is_the_evaluators(cluster);
}

pub fn the_page_stays_hidden_through_a_reboot_and_new_keys(cluster: &Cluster) {
    let keys = || NODES.map(|node| cluster.on(node, "wg show kubestead-wg public-key").ok());
    let mut capture = cluster.stranger().capture();
    let before = keys();
    cluster.run(&["rotate", "all", "--yes"]).ok();
    assert!(keys().iter().all(|key| !before.contains(key)));
    assert_is_hidden(cluster, &mut capture);
    cluster.power("stop", &["w-1"]);
    cluster.power("start", &["w-1"]);
    cluster.await_healthy();
    assert_is_hidden(cluster, &mut capture);
}

pub fn it_is_switched_off_under_load(cluster: &mut Cluster) {
    let stranger = cluster.stranger();
    switch_under_load(cluster, &stranger, "off");
    assert_is_in_the_clear(&stranger);
    cluster
        .on(
            "w-1",
            "[ ! -e /sys/class/net/kubestead-wg ] && [ -z \"$(pgrep wireguard-go; ip route show type blackhole)\" ]",
        )
        .ok();
    cluster.kubectl("delete pod/marked pod/reader service/marked").ok();
}

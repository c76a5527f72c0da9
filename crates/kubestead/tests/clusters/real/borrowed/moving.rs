//! Hosts that leave the file, living or dead.

use std::fs;

use serde_json::json;

use super::BorrowedHosts;

pub fn a_host_leaves_for_a_second_cluster_and_a_dead_one_is_forgotten(hosts: &BorrowedHosts) {
    let mut blue = hosts.servers.cluster(crate::program(), 1, 2);
    let servers = &hosts.servers;
    blue.edit(json!({"network": {"nodeCIDR": "198.18.7.0/24"}}));
    blue.apply();
    let pool = |indices: &[usize], level: u32| json!({"pools": [{"name": "w", "hosts": servers.entries(indices.to_vec()), "kubelet": {"flags": {"v": level}}}]});

    // The entry before it goes, and the lock with it, but the second worker keeps its name.
    blue.edit(pool(&[2], 0));
    let lock = fs::read_to_string(blue.path("cluster.lock")).unwrap();
    fs::write(blue.path("cluster.lock"), lock.split_once("hostKeys:").unwrap().0).unwrap();
    let steps = blue.apply();
    assert!(["drain-node w-1", "wipe-host w-1"].iter().all(|step| steps.contains(&(*step).into())), "{steps:?}");
    assert_eq!(hosts.traces()[1], hosts.pristine[1]);
    assert_eq!(blue.address("w-2"), super::set_up::private_address(2));

    let mut green = servers.cluster(crate::program(), 1, 0);
    green.edit(json!({"controlPlane": {"hosts": servers.entries([1])}}));
    green.apply();
    assert_eq!(blue.plan(), [""; 0]);
    drop(green);

    // A worker that is down holds up no other.
    blue.edit(json!({"provider": {"ssh": {"connectTimeout": "2s"}}}));
    servers.lab.cut_power(2);
    blue.edit(pool(&[2, 1], 1));
    blue.run(&["apply", "--yes"]).fails(1, &[&format!("{}: the machine cannot be reached", blue.node("w-2"))]);
    blue.kubectl(&format!("wait --for=condition=Ready node/{}", blue.node("w-1"))).ok();
    blue.edit(pool(&[1], 1));
    blue.run(&["apply", "--yes"]).fails(1, &[&format!("--forget {}", blue.node("w-2"))]);
    blue.run(&["apply", "--yes", "--forget", &blue.node("w-2")]).ok();
    assert_eq!((blue.nodes().len(), blue.plan()), (2, Vec::new()));

    servers.restore_power(2);
    hosts.on(
        2,
        &format!("iptables -N theirs; /var/lib/kubestead/bin/kubestead agent wipe --yes {}", blue.secrets().cluster_id),
    );
    drop(blue);
    hosts.assert_pristine();
}

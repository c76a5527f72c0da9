//! Components that die, and that start too early.

use std::thread::sleep;
use std::time::Duration;

use kubestead_spec::Digest;
use kubestead_testkit::Cluster;

use super::traffic::await_served;

fn restarts_of_pods(cluster: &Cluster) -> String {
    cluster.kubectl("get pod web far -o jsonpath={..restartCount}").ok()
}

/// Each round kills every component of every node, in an order that follows from its number.
pub fn kill_everything(cluster: &Cluster, rounds: std::ops::Range<u32>) {
    let mut units: Vec<(String, String)> = cluster.pids().into_keys().collect();
    for round in rounds {
        units.sort_by_cached_key(|unit| Digest::of(format!("{round} {unit:?}").as_bytes()));
        for (node, component) in &units {
            // It has no process if it has not come back since the last round.
            cluster
                .on(node, &format!("systemctl kill --kill-whom=main --signal=KILL kubestead-{component} || true"))
                .ok();
        }
    }
    cluster.await_healthy();
    await_served(cluster);
}

pub fn components_that_are_killed_at_random_converge(cluster: &Cluster) {
    let pods = restarts_of_pods(cluster);
    let pids = cluster.pids();
    kill_everything(cluster, 0..2);
    assert_eq!(cluster.restarted_since(&pids).len(), pids.len());
    kill_everything(cluster, 2..3);
    assert_eq!(restarts_of_pods(cluster), pods);
    assert_eq!(cluster.plan(), [""; 0]);
}

/// This scenario simulates a boot after which the agent starts late.
pub fn components_that_start_before_their_inputs_converge_quietly(cluster: &Cluster) {
    const WAIT: u64 = 20;
    let nodes = ["cp-3", "w-2"];
    for node in nodes {
        cluster.run(&["pause", "--yes", &cluster.node(node)]).ok();
        let script = "units=$(cd /etc/systemd/system; ls kubestead-*.service | grep -v agent); systemctl kill --kill-whom=main -sKILL $units
            rm -r /etc/kubestead /etc/kubernetes /var/lib/kubelet/pki /var/lib/kubestead/api-servers.json
            journalctl --cursor-file=/run/cursor -n1 >/dev/null; systemctl restart --no-block $units";
        cluster.on(node, script).ok();
    }
    sleep(Duration::from_secs(WAIT));
    for node in nodes {
        let status = cluster.run(&["status"]).ok();
        assert!(status.contains("kubelet waits for /etc/"), "{status}");
        let lines = cluster.on(node, "journalctl -q --cursor-file=/run/cursor -o short-unix").ok();
        let second = |line: &str| line.split('.').next()?.parse::<u64>().ok();
        let seconds: Vec<u64> = lines.lines().filter_map(second).collect();
        let rate = seconds.len() as u64 / (seconds[seconds.len() - 1] - seconds[0]).max(WAIT);
        eprintln!("{node}: {rate} lines a second while nothing can start");
        assert!(rate < 20 && lines.matches(" agent[").count() < 10, "{lines}");
        cluster.run(&["resume", "--yes", &cluster.node(node)]).ok();
    }
    cluster.await_healthy();
    await_served(cluster);
}

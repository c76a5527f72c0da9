//! Measures what an idle agent costs, and how soon it repairs a node. Nothing here asks an agent to reconcile.

use std::thread::sleep;
use std::time::{Duration, Instant};

use kubestead_testkit::{Cluster, eventually, workload};

use crate::Bench;
use crate::create::{create, three_and_two};
use crate::report::seconds;

const NODES: [&str; 5] = ["cp-1", "cp-2", "cp-3", "w-1", "w-2"];
const IDLE: Duration = Duration::from_secs(300);

/// Returns the CPU time of a node's agent, including that of the programs that it has run.
fn cpu_seconds(cluster: &Cluster, node: &str) -> f64 {
    let script = "awk -v tick=$(getconf CLK_TCK) '{print ($14 + $15 + $16 + $17) / tick}' /proc/$(systemctl show -P MainPID kubestead-agent)/stat";
    cluster.on(node, script).ok().parse().unwrap()
}

/// Returns the time until a damaged node is healthy again. The clock starts just after the agent has reconciled, when
/// its next pass is furthest away.
fn repair(cluster: &Cluster, damage: &str) -> f64 {
    let count = |name: &str| {
        format!("$(curl -s 127.0.0.1:6448/metrics | awk '/^kubestead_{name}/ {{n += $2}} END {{print n + 0}}')")
    };
    let passes = count("passes");
    let repairs = count("repairs");
    let script = format!(
        "n={passes}; while [ {passes} = $n ]; do sleep 0.1; done; n={repairs}; start=$(date +%s.%N); {damage}
        while [ {repairs} -le $n ] || ! curl -fs 127.0.0.1:6448/healthz >/dev/null; do sleep 0.1; done
        awk \"BEGIN {{print $(date +%s.%N) - $start}}\""
    );
    cluster.run(&["exec", &cluster.node("w-1"), "--", "timeout", "240", "sh", "-ec", &script]).ok().parse().unwrap()
}

/// Returns the time from powering on nodes with expired certificates until a pod fetches a page from another node.
fn expired(cluster: &Cluster, nodes: &[&str]) -> f64 {
    cluster.power("stop", nodes);
    nodes.iter().for_each(|node| cluster.expire_leaves(node));
    let time = seconds(|| {
        cluster.power("start", nodes);
        eventually("a page", || cluster.in_pod("far", "busybox timeout 1 busybox wget -qO- web").result());
    });
    cluster.await_healthy();
    time
}

pub fn five_nodes(bench: &mut Bench) {
    let cluster = Cluster::new(&bench.program, three_and_two());
    create(&cluster, "w-2");
    cluster.create(&[workload::pod("far", Some(&cluster.node("w-2")), "exec busybox sleep 1d")]);
    let idle = ["Idle agent, control plane", "Idle agent, worker"];
    let started = Instant::now();
    let before = NODES.map(|node| cpu_seconds(&cluster, node));
    sleep(IDLE);
    for (node, before) in NODES.into_iter().zip(before) {
        let share = (cpu_seconds(&cluster, node) - before) / started.elapsed().as_secs_f64();
        bench.report.sample(idle[usize::from(node.starts_with('w'))], 100.0 * share);
    }
    idle.into_iter().for_each(|series| bench.report.limit(series, "% of a core", 0.5));

    for (series, damage) in [
        ("Repair a deleted file", "rm /etc/kubestead/kubelet.json"),
        ("Repair a stopped kubelet", "systemctl stop kubestead-kubelet"),
        ("Repair a stopped agent", "n=0; systemctl stop kubestead-agent"),
        ("Repair a flushed ruleset", "nft flush ruleset"),
    ] {
        (0..bench.runs).for_each(|_| bench.report.sample(series, repair(&cluster, damage)));
        bench.report.limit(series, "s", 15.0);
    }
    for (series, nodes) in
        [("Boot a worker, every leaf expired", &NODES[4..]), ("Boot 3 + 2, every leaf expired", &NODES)]
    {
        (0..bench.runs).for_each(|_| bench.report.sample(series, expired(&cluster, nodes)));
        bench.report.limit(series, "s", 60.0);
    }
}

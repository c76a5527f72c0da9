//! Measures rotating every key, restoring, and the memory that a large backup needs.

use kubestead_testkit::{Cluster, run};
use serde_json::json;

use crate::Bench;
use crate::create::{KUBEADM_FIVE, create, kubeadm, three_and_two, warm_cache};
use crate::report::seconds;

/// The rotation does not wait for tokens. The restore is onto new machines, until the workload is served there afresh.
pub fn five_nodes(bench: &mut Bench) {
    let [rotate, restore, own] =
        ["Rotate all on 3 + 2", "Restore 3 + 2, against our own create", "Create 3 + 2, beside the restore"];
    let baseline = format!("{KUBEADM_FIVE}, beside the rotation");
    for _ in 0..bench.runs {
        bench.report.sample(&baseline, kubeadm(3, 2));
        warm_cache(bench);
        let cluster = Cluster::new(&bench.program, three_and_two());
        bench.report.sample(own, create(&cluster, "w-2"));
        bench.report.sample(rotate, seconds(|| drop(cluster.run(&["rotate", "all", "--now", "--yes"]).ok())));
        cluster.kubectl("delete pod web client --force").ok();
        cluster.run(&["backup", "create", "--to", "backup"]).ok();
        cluster.run(&["destroy", "--yes"]).ok();
        let time = seconds(|| {
            cluster.run(&["restore", "--yes", "backup"]).ok();
            cluster.load_image();
            cluster.serve("cp-1", "w-2");
        });
        bench.report.sample(restore, time);
    }
    bench.report.ratio(rotate, &baseline, 3.0);
    bench.report.ratio(restore, own, 1.5);
}

/// Returns the peak memory, in megabytes, of a command that starts no large program.
fn peak(cluster: &Cluster, arguments: &[&str]) -> f64 {
    let watch = r#""$@" >/dev/null & while kb=$(awk '/VmHWM/ {print $2}' /proc/$!/status 2>/dev/null) && [ -n "$kb" ]; do echo "$kb"; sleep 0.05; done; wait $!"#;
    let said =
        run(cluster.as_user("sh".as_ref()).args(["-c", watch, "sh"]).arg(&cluster.program).args(arguments), &[]).ok();
    said.lines().last().unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Measures the memory for a large backup. The values are random, so compression saves nothing.
pub fn large_backup(bench: &mut Bench) {
    let series = ["Agent memory, backup of 1 GB", "Command's memory, backup of 1 GB", "Command's memory, verifying it"];
    let cluster = Cluster::new(&bench.program, json!({"backup": {"maxSize": 1}}));
    cluster.apply();
    cluster.on("cp-1", "for i in $(seq 1000); do head -c 1000000 /dev/urandom | etcdctl put junk$i; done").ok();
    for _ in 0..bench.runs {
        bench.report.sample(series[1], peak(&cluster, &["backup", "create", "--yes", "--to", "backup"]));
        let script = "awk '/VmHWM/ {print $2 * 1024 / 1e6}' /proc/$(systemctl show -P MainPID kubestead-agent)/status";
        bench.report.sample(series[0], cluster.on("cp-1", script).ok().parse().unwrap());
        bench.report.sample(series[2], peak(&cluster, &["backup", "verify", "backup"]));
    }
    series.into_iter().for_each(|series| bench.report.limit(series, "MB", 64.0));
}

//! Measures upgrading a cluster, and planning for a large one.

use kubestead_plan::checker;
use kubestead_sim::world::World;
use kubestead_testkit::{Cluster, Kubeadm, replicas};
use serde_json::json;

use crate::Bench;
use crate::create::{create, three_and_two};

use crate::report::seconds;

const VERSIONS: [&str; 2] = ["1.33.4", "1.34.3"];
const ROLLED_OUT: &str = "rollout status deployment/three --timeout=240s";

fn ours(bench: &Bench) -> f64 {
    let mut cluster = Cluster::new(&bench.program, three_and_two());
    cluster.edit(json!({"version": VERSIONS[0]}));
    create(&cluster, "w-2");
    cluster.create(&replicas());
    cluster.kubectl(ROLLED_OUT).ok();
    cluster.edit(json!({"version": VERSIONS[1]}));
    seconds(|| {
        cluster.apply();
        cluster.kubectl(ROLLED_OUT).ok();
    })
}

fn theirs() -> f64 {
    let kubeadm = Kubeadm::prepare(3, 2, &VERSIONS);
    kubeadm.create();
    kubeadm.add_replicas();
    seconds(|| kubeadm.upgrade(VERSIONS[1]))
}

pub fn upgrade(bench: &mut Bench) {
    let series = "Upgrade 3 + 2 by one minor";
    let baseline = "kubeadm upgrade";
    Cluster::new(&bench.program, json!({"version": VERSIONS[1]})).apply();
    for _ in 0..bench.runs {
        bench.report.sample(baseline, theirs());
        bench.report.sample(series, ours(bench));
    }
    bench.report.ratio(series, baseline, 0.15);
}

/// Returns the time of the slowest of three plans, each with its check: no change, a flag on every kubelet, and an
/// upgrade by three minor versions.
fn plan(world: &mut World, file: &str) -> f64 {
    let edits = [
        format!("version: 1.31.4, {file}"),
        format!("version: 1.31.4, {file}, kubelet: {{flags: {{v: 2}}}}"),
        format!("version: 1.34.3, {file}"),
    ];
    let time = |edit: String| {
        let World { desired, observed, .. } = world.edit(&edit);
        seconds(|| {
            checker::check(&kubestead_plan::plan(desired, observed).unwrap(), &desired.cluster, observed).unwrap()
        })
    };
    edits.map(time).into_iter().fold(0.0, f64::max)
}

pub fn planning(bench: &mut Bench) {
    let large = "Plan for 5,000 nodes";
    let growth = "That, in plans for 500";
    let [mut few, mut many] = [500, 5000].map(|nodes| {
        let pools: Vec<String> = (0..5).map(|pool| format!("{{name: p{pool}, count: {}}}", nodes / 5 - 1)).collect();
        let file =
            format!("network: {{podCIDR: 10.128.0.0/11}}, controlPlane: {{count: 5}}, pools: [{}]", pools.join(", "));
        (World::running(&format!("version: 1.31.4, {file}")), file)
    });
    for _ in 0..bench.runs * 3 {
        let small = plan(&mut few.0, &few.1);
        let big = plan(&mut many.0, &many.1);
        bench.report.sample(large, big);
        bench.report.sample(growth, big / small);
    }
    bench.report.limit(large, "s", 1.0);
    bench.report.limit(growth, "times", 12.0);
}

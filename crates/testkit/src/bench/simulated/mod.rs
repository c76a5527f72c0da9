//! The real executor and a real control-plane node, with a hundred and a thousand simulated workers.

pub mod driver;
mod hosts;

use kubestead_testkit::{Cluster, run};
use serde_json::{Value, json};

use crate::Bench;

const SIZES: [usize; 2] = [100, 1000];
const WORK: [&str; 3] = ["Add", "No-op apply,", "Change a flag on"];
const FIGURES: [(&str, &str); 3] = [("time", "s"), ("memory", "MB"), ("API requests", "requests")];

fn series(work: &str, size: usize, figure: &str) -> String {
    format!("{work} {size} simulated hosts: {figure}")
}

fn measure(bench: &mut Bench, size: usize) {
    // The simulated kubelets report once, and send no heartbeats.
    let control_plane =
        json!({"runWorkloads": false, "controllerManager": {"flags": {"node-monitor-grace-period": "1h"}}});
    let mut cluster =
        Cluster::new(&bench.program, json!({"controlPlane": control_plane, "network": {"podCIDR": "10.128.0.0/13"}}));
    cluster.apply();
    let socket = cluster.path("hosts.sock");
    let pool = |kubelet: Value| json!({"pools": [{"name": "w", "count": size, "kubelet": kubelet, "rollout": {"maxUnavailable": "10%"}}]});
    let _hosts = hosts::serve(&cluster, &socket);
    for (work, edit) in WORK.into_iter().zip([pool(json!({})), pool(json!({})), pool(json!({"flags": {"v": 1}}))]) {
        let figures = cluster.with_edit(edit, |cluster| {
            let mut driver = cluster.as_user(&std::env::current_exe().unwrap());
            run(driver.arg(driver::WORD).arg(&bench.program).arg(&socket), &[]).json()
        });
        assert_eq!(figures[3] == 0, work == WORK[1], "only a no-op has no steps");
        for (index, (figure, _)) in FIGURES.iter().enumerate() {
            bench.report.sample(&series(work, size, figure), figures[index].as_f64().unwrap());
        }
    }
}

pub fn growth(bench: &mut Bench) {
    (0..bench.runs).for_each(|_| SIZES.into_iter().for_each(|size| measure(bench, size)));
    for (work, (figure, unit)) in WORK.into_iter().flat_map(|work| FIGURES.map(|figure| (work, figure))) {
        let [small, large] = SIZES.map(|size| series(work, size, figure));
        bench.report.growth(&large, &small, unit, (SIZES[1] / SIZES[0]) as f64);
    }
}

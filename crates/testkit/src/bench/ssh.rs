//! Measures three control-plane nodes and two workers over SSH, on hosts that have booted and hold the binaries in
//! their seed. The time includes the preflight checks.

use kubestead_providers::artifacts::Cache;
use kubestead_spec::layout;
use kubestead_spec::lock::Lock;
use kubestead_sys::store::Store;
use kubestead_testkit::{Cluster, Servers};
use serde_json::json;

use crate::Bench;
use crate::create::{create, kubeadm, warm_cache};
use crate::report::seconds;

fn seed(servers: &Servers, bench: &Bench, lock: &Lock) {
    let cache = Cache::from_environment().unwrap().store();
    let seed = Store::new(servers.lab.share());
    lock.releases[0].binaries().for_each(|(name, _, file)| seed.share(&cache, name, &file).unwrap());
    seed.add(&"kubestead".parse().unwrap(), std::fs::File::open(&bench.program).unwrap()).unwrap();
    for host in 0..5 {
        servers.lab.on(host, &format!("mkdir {}; ln -s /share {}", layout::STATE, layout::SEED)).ok();
    }
}

pub fn five_hosts(bench: &mut Bench) {
    let [series, no_op, baseline] = ["Create 3 + 2 over SSH", "No-op apply over SSH", "kubeadm 3 + 2, beside SSH"];
    let down = "Naming a silent host";
    let warm = Cluster::new(&bench.program, json!({}));
    warm.apply();
    let lock = Lock::parse("", &std::fs::read(warm.path("cluster.lock")).unwrap()).unwrap();
    drop(warm);
    for _ in 0..bench.runs {
        bench.report.sample(baseline, kubeadm(3, 2));
        warm_cache(bench);
        let servers = Servers::up(5, &[]);
        seed(&servers, bench, &lock);
        let cluster = servers.cluster(&bench.program, 3, 2);
        bench.report.sample(series, create(&cluster, "w-2"));
        (0..3).for_each(|_| bench.report.sample(no_op, seconds(|| assert_eq!(cluster.apply(), [""; 0]))));
        // The host does not answer at all, as behind a firewall, which is the failure that takes longest to notice.
        servers
            .lab
            .on(4, "nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; policy drop; }'")
            .ok();
        bench.report.sample(down, seconds(|| drop(cluster.run(&["apply", "--yes"]).fails(1, &[&cluster.node("w-2")]))));
        servers.lab.on(4, "nft delete table ip wall").ok();
    }
    bench.report.ratio(series, baseline, 0.5);
    bench.report.limit(no_op, "s", 1.5);
    bench.report.limit(down, "s", 15.0);
}

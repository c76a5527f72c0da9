//! Counts the requests to Hetzner that a hundred servers cost.

use std::time::Duration;

use kubestead_testkit::hetzner::Hetzner;
use kubestead_testkit::{Project, ZONE};
use serde_json::json;

use crate::Bench;

const SERVERS: usize = 100;

/// Counts the requests for a hundred servers. The servers have no hosts, so the run ends at the first login, and the
/// one request for that login is added for each server.
pub fn hundred_servers(bench: &mut Bench) {
    let creating = "Requests to create 100 servers";
    let looking = "Requests of a no-op apply for them";
    for _ in 0..bench.runs {
        let spec = json!({"controlPlane": {"count": 3}, "pools": [{"name": "w", "count": SERVERS - 3}], "loadBalancer": {}, "dns": {"zone": ZONE}});
        let project = Project::new(&bench.program, Hetzner::start(), spec);
        // This is about the time that a real server takes. It matters because a longer wait polls more often.
        project.cloud.set_action_time(Duration::from_secs(10));
        project.cluster.run(&["apply", "--yes", "--timeout=1s"]).fails(1, &["there is no login"]);
        assert_eq!(project.names("servers").len(), SERVERS);
        bench.report.sample(creating, (project.cloud.calls().len() + SERVERS) as f64);
        project.cloud.clear_calls();
        project.cluster.plan();
        bench.report.sample(looking, project.cloud.calls().len() as f64);
        project.cloud.set_action_time(Duration::ZERO);
    }
    bench.report.limit(creating, "requests", 400.0);
    bench.report.limit(looking, "requests", 20.0);
}

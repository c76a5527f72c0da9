//! Each tested minor. The other tests run the newest.

use kubestead_testkit::turn;
use serde_json::json;

#[test]
#[ignore = "needs containers"]
fn every_tested_minor_serves() {
    let _turn = turn();
    for version in ["1.31.4", "1.32.3", "1.33.4"] {
        let cluster = crate::cluster(json!({"version": version, "pools": [{"name": "w"}]}));
        cluster.apply();
        let versions = cluster.kubectl("version -o json").json();
        assert!(
            ["clientVersion", "serverVersion"]
                .iter()
                .all(|side| versions[side]["gitVersion"].as_str().unwrap().contains(version)),
            "{versions}"
        );
        cluster.load_image();
        cluster.serve("cp-1", "w-1");
        assert_eq!(cluster.kubectl("logs web").ok(), "listening");
        assert_eq!(cluster.plan(), [""; 0]);
    }
}

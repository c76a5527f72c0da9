//! The rotations, restores and etcd troubles that CI has no time for.

use std::fs;

use kubestead_spec::node::Authority;
use kubestead_testkit::{Cluster, Servers, Suite, eventually, replicas, scenario_test, scenarios, turn};
use serde_json::{Value, json};

use crate::real::recovering::restoring::{names, revision};
use crate::real::recovering::{
    assert_secrets_are_under_the_only_key, backups, legacy_token, plant, rotating, status_for_token,
};

scenario_test! { #[ignore = "long"] one_node_rotates_and_goes_back_in_time = one_node_suite }

fn one_node_suite() -> Suite<Cluster> {
    scenarios! { Suite::in_turn(one_node_with_frequent_backups) =>
        each_key_is_replaced_by_itself,
        a_backup_from_before_an_upgrade_starts_at_its_own_version,
        scheduled_backups_reach_the_bucket_and_only_the_last_stays,
        #[needs(each_key_is_replaced_by_itself)]
        the_backup_and_the_age_key_are_enough,
    }
}

fn one_node_with_frequent_backups() -> Cluster {
    let cluster = crate::cluster(json!({"version": "1.33.4", "backup": {"schedule": "* * * * *", "keep": 1}}));
    cluster.apply();
    cluster.load_image();
    plant(&cluster);
    cluster.create(&replicas());
    cluster.kubectl("rollout status deployment/three --timeout=240s").ok();
    cluster
}

fn each_key_is_replaced_by_itself(cluster: &mut Cluster) {
    let old = cluster.secrets();
    let token = legacy_token(cluster);
    let pods = names(cluster, "pods");
    cluster.run(&["rotate", "encryption", "--yes"]).ok();
    assert!(cluster.secrets().encryption_keys != old.encryption_keys);
    assert_secrets_are_under_the_only_key(cluster);
    cluster.run(&["rotate", "service-account", "--yes"]).fails(0, &["for pods to read their new tokens"]);
    let own = cluster
        .in_pod(pods.split(' ').next().unwrap(), "busybox cat /var/run/secrets/kubernetes.io/serviceaccount/token")
        .ok();
    assert_eq!([token, own].map(|token| status_for_token(cluster, &token)), ["401", "200"]);
    assert_eq!((rotating::opens(cluster, &old), names(cluster, "pods")), ([true; 2], pods.clone()));

    // To the user's own authority.
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 900 -subj /CN=ours -keyout ca.key -out ca.crt";
    kubestead_testkit::run(cluster.as_user("sh".as_ref()).args(["-c", make]), &[]).ok();
    cluster.edit(json!({"pki": {"ca": {"certFile": "ca.crt", "keyFile": "ca.key"}}}));
    cluster.run(&["apply", "--yes"]).fails(2, &["kubestead rotate ca"]);
    cluster.run(&["rotate", "ca", "--restart-workloads", "--yes"]).ok();
    assert_eq!(
        (rotating::opens(cluster, &old), cluster.secrets().trust(Authority::Kubernetes)),
        ([false; 2], fs::read_to_string(cluster.path("ca.crt")).unwrap())
    );
    assert!(names(cluster, "pods").split(' ').all(|pod| !pods.contains(pod)));
    cluster.run(&["rotate", "ca", "--yes"]).fails(2, &["name the next authority"]);
}

fn a_backup_from_before_an_upgrade_starts_at_its_own_version(cluster: &mut Cluster) {
    cluster.edit(json!({"version": "1.34.3"}));
    cluster.apply();
    cluster.kubectl("create configmap later").ok();
    let backup = backups::list(cluster).into_iter().find(|backup| backup["reason"] == "before-1.34").unwrap();
    for _ in 0..2 {
        let seen = revision(cluster);
        cluster.run(&["restore", "--yes", backup["name"].as_str().unwrap()]).fails(0, &["runs Kubernetes 1.33.4"]);
        assert!(revision(cluster) > seen && !names(cluster, "configmaps").contains("later"));
    }
    assert!(
        cluster.nodes()[0]["version"] == "1.33.4"
            && cluster.kubectl("version").ok().contains("Server Version: v1.33.4")
    );
    assert_eq!(cluster.on("cp-1", "ls -d /var/lib/etcd/member.replaced-* | wc -l").ok(), "2");
    cluster.edit(json!({"version": "1.33.4"}));
    assert!(cluster.apply().iter().all(|step| step == "publish-objects cluster"));
}

fn scheduled_backups_reach_the_bucket_and_only_the_last_stays(cluster: &mut Cluster) {
    let bucket = backups::serve_a_bucket(cluster, "cp-1");
    cluster.edit(json!({"backup": {"s3": bucket}}));
    cluster.apply();
    let mut last = Value::Null;
    for _ in 0..2 {
        last = eventually("the next scheduled backup", || {
            let scheduled: Vec<Value> =
                backups::list(cluster).into_iter().filter(|backup| backup["reason"] == "scheduled").collect();
            match scheduled.as_slice() {
                [only] if only["places"][1].is_string() && only["name"] != last => Ok(only["name"].clone()),
                other => Err(format!("{other:?}")),
            }
        });
    }
    cluster.on("cp-1", "systemctl kill -s KILL s3").ok();
    eventually("a warning", || {
        Some(cluster.status()["warnings"].to_string())
            .filter(|said| said.contains("only on the node"))
            .ok_or("none".into())
    });
    cluster.edit(json!({"backup": null}));
    cluster.apply();
}

fn the_backup_and_the_age_key_are_enough(cluster: &mut Cluster) {
    let secrets = cluster.secrets();
    cluster.run(&["backup", "create", "--to", "last.backup"]).ok();
    cluster.run(&["destroy", "--yes"]).ok();
    for file in ["cluster.yaml", "cluster.lock", "secrets.sops.yaml", "ca.crt", "ca.key"] {
        fs::remove_file(cluster.path(file)).unwrap();
    }

    cluster.run(&["restore", "--yes", "last.backup"]).ok();
    assert_eq!((cluster.secrets(), cluster.plan()), (secrets, Vec::new()));
    assert_secrets_are_under_the_only_key(cluster);
}

scenario_test! { #[ignore = "long"] backups_outlive_their_nodes_and_the_cluster = backup_suite }

fn backup_suite() -> Suite<Cluster> {
    scenarios! { Suite::in_turn(cluster_with_one_worker) =>
        the_only_control_plane_node_hands_its_backups_on,
        a_restore_is_undone_by_the_command_that_it_prints,
        a_workers_copy_brings_back_a_lost_control_plane,
        a_broken_cluster_is_destroyed_and_comes_back_from_what_was_saved,
    }
}

fn cluster_with_one_worker() -> Cluster {
    let cluster = crate::cluster(json!({"pools": [{"name": "w"}], "backup": {"schedule": "off"}}));
    cluster.apply();
    cluster.kubectl("create configmap first").ok();
    cluster
}

fn take(cluster: &Cluster) -> String {
    cluster.run(&["backup", "create", "-o", "json"]).json()["name"].as_str().unwrap().into()
}

fn places(cluster: &Cluster, name: &str) -> Value {
    backups::list(cluster).into_iter().find(|backup| backup["name"] == name).unwrap()["places"].take()
}

fn the_only_control_plane_node_hands_its_backups_on(cluster: &mut Cluster) {
    let name = take(cluster);
    cluster.run(&["replace", "--yes", &cluster.node("cp-1")]).ok();
    assert_eq!(places(cluster, &name), json!([cluster.node("cp-1")]));
    cluster.run(&["backup", "verify", &name]).ok();
}

fn a_restore_is_undone_by_the_command_that_it_prints(cluster: &mut Cluster) {
    let name = take(cluster);
    cluster.kubectl("create configmap second").ok();
    let said = cluster.run(&["restore", "--yes", &name]).ok();
    assert!(!names(cluster, "configmaps").contains("second"));
    let (_, undo) = said.split_once("To undo this restore, run: kubestead ").unwrap();
    cluster.run(&undo.split(' ').chain(["--yes"]).collect::<Vec<_>>()).ok();
    assert!(names(cluster, "configmaps").contains("second"));
}

fn a_workers_copy_brings_back_a_lost_control_plane(cluster: &mut Cluster) {
    cluster.kubectl("create configmap third").ok();
    let name = take(cluster);
    let title = format!("Node/{}", cluster.node("cp-1"));
    cluster.power("stop", &["cp-1"]);
    assert_eq!(places(cluster, &name), json!([cluster.node("w-1")]));
    cluster
        .run(&["restore", "--yes", &name, "--forget", &cluster.node("cp-1")])
        .fails(1, &["cannot be listed", &title]);
    cluster.run(&["restore", "--yes", &name, "--forget", &cluster.node("cp-1"), "--delete", &title]).ok();
    assert!(names(cluster, "configmaps").contains("third"));
}

fn a_broken_cluster_is_destroyed_and_comes_back_from_what_was_saved(cluster: &mut Cluster) {
    cluster.kubectl("create configmap last").ok();
    cluster.run(&["pause", "--yes", &cluster.node("cp-1")]).ok();
    cluster.on("cp-1", "systemctl kill -s STOP kubestead-etcd").ok();
    cluster.write("full", "");
    let mut destroy = cluster.command(&["destroy", "--yes"]);
    kubestead_testkit::run(destroy.env("XDG_STATE_HOME", cluster.path("full")), &[]).fails(1, &["XDG_STATE_HOME"]);
    cluster.run(&["destroy", "--yes"]).ok();

    let saved = backups::list(cluster).pop().unwrap();
    assert!(saved["reason"].as_str().unwrap().starts_with("salvaged"), "{saved}");
    for file in ["cluster.yaml", "cluster.lock", "secrets.sops.yaml"] {
        fs::remove_file(cluster.path(file)).unwrap();
    }
    cluster.run(&["restore", "--yes", saved["name"].as_str().unwrap()]).ok();
    assert!(names(cluster, "configmaps").contains("last"));
}

#[test]
#[ignore = "long"]
fn a_joined_node_takes_new_keys_and_a_backup_moves_to_another_host() {
    let _turn = turn();
    let servers = Servers::up(3, &[]);
    fs::create_dir_all(servers.lab.share())
        .and_then(|()| fs::copy(crate::program(), servers.lab.share().join("kubestead")))
        .unwrap();
    let mut cluster = servers.cluster(crate::program(), 1, 0);
    cluster.edit(json!({"provider": {"ssh": {"connectTimeout": "2s"}}, "pools": [{"name": "web", "hosts": [], "allowJoin": true}]}));
    cluster.apply();
    plant(&cluster);
    let document = kubestead_spec::yaml::parse(&cluster.run(&["token", "create", "web", "--yes"]).ok()).unwrap();
    servers.lab.write(
        1,
        "/root/invitation",
        document.entry("write_files").unwrap().1.items()[0].entry("content").unwrap().1.text().unwrap(),
    );
    servers.lab.on(1, "/share/kubestead agent --invitation /root/invitation --bootstrap-config-name pool-web").ok();

    let identity = || servers.lab.on(1, "grep '\"key\"' /var/lib/kubestead/identity.json | sha256sum").ok();
    let before = identity();
    cluster.run(&["rotate", "all", "--now", "--yes"]).ok();
    assert!(identity() != before && cluster.await_healthy()["nodes"][1]["joined"] == true);
    assert_eq!(
        servers.lab.on(1, "cat /etc/kubernetes/pki/ca.crt").ok(),
        cluster.secrets().trust(Authority::Kubernetes).trim()
    );
    assert_eq!(cluster.run(&["token", "list", "-o", "json"]).json(), json!({"tokens": []}));

    cluster.run(&["backup", "create", "--to", "site.backup"]).ok();
    servers.lab.cut_power(0);
    cluster.edit(json!({"controlPlane": {"hosts": servers.entries([2])}}));
    let old = cluster.node("cp-1");
    cluster.run(&["restore", "--yes", "site.backup"]).fails(1, &[&format!("--forget {old}")]);
    cluster.run(&["restore", "--yes", "site.backup", "--forget", &old]).fails(0, &["Dropped the Node host1"]);
    let nodes = cluster.nodes();
    assert!(nodes.len() == 1 && nodes[0]["address"] == servers.address(2) && cluster.plan().is_empty(), "{nodes:?}");
    assert_eq!(cluster.kubectl("get secret precious -o go-template={{.data.word|base64decode}}").ok(), "canary");
}

scenario_test! { #[ignore = "long"] etcd_is_looked_after = etcd_suite }

fn etcd_suite() -> Suite<Cluster> {
    scenarios! { Suite::in_turn(cluster_with_a_small_quota) =>
        history_that_fills_the_quota_is_cleared,
        data_that_fills_it_needs_a_higher_one,
        #[needs(history_that_fills_the_quota_is_cleared)]
        a_corrupt_member_is_rebuilt,
    }
}

fn cluster_with_a_small_quota() -> Cluster {
    let cluster =
        crate::cluster(json!({"controlPlane": {"count": 3, "etcd": {"flags": {"quota-backend-bytes": 40 << 20}}}}));
    cluster.apply();
    cluster
}

/// Writes to etcd until it refuses. `key` may contain the counter `$i`.
fn fill(cluster: &Cluster, key: &str) {
    let script = format!(
        "head -c 1000000 /dev/urandom >/root/value; for i in $(seq 200); do etcdctl put {key} </root/value || exit 0; done; exit 1"
    );
    cluster.on("cp-1", &script).fails(0, &["database space exceeded"]);
}

fn history_that_fills_the_quota_is_cleared(cluster: &mut Cluster) {
    let pids = cluster.pids();
    fill(cluster, "junk");
    for control_plane_node in ["cp-1", "cp-2", "cp-3"] {
        cluster.await_on(control_plane_node, "[ $(stat -c %s /var/lib/etcd/member/snap/db) -lt 30000000 ]");
    }
    cluster.await_on("cp-1", "etcdctl put room again");
    cluster.await_healthy();
    assert!(cluster.restarted_since(&pids).iter().all(|unit| !unit.ends_with("etcd")));
}

fn data_that_fills_it_needs_a_higher_one(cluster: &mut Cluster) {
    fill(cluster, "junk$i");
    // What is left after a first clearing is filled too.
    eventually("the alarm to stay", || {
        fill(cluster, "junk$i$$");
        let status = cluster.status();
        (status["waiting"].to_string().contains("quota")
            && status["warnings"].to_string().contains("quota-backend-bytes"))
        .then_some(())
        .ok_or(status["warnings"].to_string())
    });
    cluster.edit(json!({"controlPlane": {"etcd": {"flags": {"quota-backend-bytes": 200 << 20}}}}));
    cluster.apply();
    cluster.kubectl("create configmap room").ok();
}

fn a_corrupt_member_is_rebuilt(cluster: &mut Cluster) {
    cluster.on("cp-2", "systemctl kill -s STOP kubestead-etcd; dd if=/dev/urandom of=/var/lib/etcd/member/snap/db bs=4k count=8 conv=notrunc; systemctl kill -s KILL kubestead-etcd").ok();
    eventually("the damage to be named", || {
        Some(cluster.status()["warnings"].to_string())
            .filter(|said| said.contains("is damaged"))
            .ok_or("it is not".into())
    });
    assert!(cluster.apply().contains(&"remove-member cp-2".into()));
    cluster.run(&["etcd", "rebuild", "--yes", &cluster.node("cp-3")]).ok();
    for control_plane_node in ["cp-2", "cp-3"] {
        assert_eq!(
            cluster
                .on(control_plane_node, "test -d /var/lib/etcd/member.removed; etcdctl get room --print-value-only")
                .ok(),
            "again"
        );
    }
    assert_eq!((&cluster.status()["warnings"], cluster.plan()), (&json!([]), Vec::new()));
}

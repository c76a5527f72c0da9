//! Lost members, and lost clusters.

use kubestead_spec::node::Authority;
use kubestead_testkit::{Cluster, eventually};
use serde_json::json;

use super::{assert_secrets_are_under_the_only_key, backups, legacy_token, rotating, status_for_token};
use crate::real::changing::Busy;

pub fn revision(cluster: &Cluster) -> u64 {
    cluster.kubectl("get --raw /api/v1/namespaces").json()["metadata"]["resourceVersion"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

pub fn names(cluster: &Cluster, kind: &str) -> String {
    cluster.kubectl(&format!("get {kind} -o jsonpath={{.items[*].metadata.name}}")).ok().replace(&cluster.node(""), "")
}

pub fn two_of_three_members_are_lost(Busy { witness, cluster }: &mut Busy) {
    witness.stop_writing();
    cluster.run(&["etcd", "recover", "--yes"]).fails(2, &["has a quorum"]);
    // The first member is cut off and falls behind, so the newest data is not on the first node that answers.
    let hooks = ["input", "output"]
        .map(|hook| format!("chain {hook} {{ type filter hook {hook} priority 0; tcp dport 2380 drop; }};"));
    cluster.on("cp-1", &format!("nft 'table ip wall {{ {} }}'", hooks.concat())).ok();
    eventually("a write", || cluster.on("cp-2", "etcdctl put last words").result());
    eventually("the survivor to have it", || cluster.on("cp-3", "etcdctl get last | grep words").result());
    let before: u64 = cluster.on("cp-3", "etcdctl get last -w json").json()["header"]["revision"].as_u64().unwrap();
    cluster.power("stop", &["cp-2"]);

    // More than are kept, and none may make way for what is salvaged.
    let old = "/var/lib/kubestead/backups/2020";
    cluster
        .on(
            "cp-3",
            &format!(
                "mkdir -p $(dirname {old}); for n in $(seq 10 39); do touch {old}0101T0000${{n}}Z-old.tar.gz.age; done"
            ),
        )
        .ok();

    let lost = cluster.node("cp-2");
    cluster.run(&["etcd", "recover", "--yes"]).fails(1, &[&format!("--forget {lost}")]);
    let mut run = cluster.start(&["etcd", "recover", "--yes", "--forget", &lost, "--delete", &format!("Node/{lost}")]);
    run.await_line(&format!("{} has the newest data", cluster.node("cp-3")));
    assert_eq!(cluster.on("cp-3", &format!("rm -v {old}* | wc -l")).ok(), "30");
    run.await_line("start-member ...");
    cluster.on("cp-1", "nft delete table ip wall").ok();
    let (code, said) = run.finish();
    assert_eq!(code, Some(0), "{said}");

    assert_eq!(
        cluster.on("cp-2", "etcdctl get last --print-value-only; etcdctl member list | grep -c started").ok(),
        "words\n3"
    );
    cluster.on("cp-3", "test -s /var/lib/etcd/member.replaced-*/snap/db").ok();
    assert!(revision(cluster) > before + 1_000_000_000 && names(cluster, "configmaps").contains("after"));
    assert_eq!(cluster.plan(), [""; 0]);
}

/// It takes the backup that `backups` has left in the user's folder.
pub fn new_machines_get_the_data_from_before_the_rotation_and_none_of_its_keys(Busy { witness, cluster }: &mut Busy) {
    witness.stop_writing();
    let current = cluster.secrets();
    let said = cluster.run(&["destroy", "--yes"]).fails(0, &["Saved a backup"]).stderr;
    let saved = backups::list(cluster).into_iter().find(|backup| backup["reason"] == "before-destroy").unwrap();
    let path = saved["places"][0].as_str().unwrap();
    assert!(said.contains(path) && path.starts_with(cluster.path("state").to_str().unwrap()), "{said}");
    cluster.edit(json!({"controlPlane": {"count": null, "ids": [1, 4, 5]}, "pools": [{"name": "w", "ids": [2, 3]}]}));
    cluster.start(&["restore", "--yes", "first.backup"]).await_line("stop-member done");
    cluster.run(&["apply", "--yes"]).fails(1, &["did not finish"]);
    cluster.run(&["restore", "--yes", "first.backup"]).ok();

    assert_eq!(
        [names(cluster, "nodes"), names(cluster, "configmaps")],
        ["cp-1 cp-4 cp-5 w-2 w-3", "before kube-root-ca.crt"]
    );
    cluster.load_image();
    eventually("the replicas", || {
        let pages = cluster.kubectl("logs fetcher --tail=1").result()?;
        let ready = cluster.kubectl("get deployment three -o jsonpath={.status.readyReplicas}").result()?;
        (pages.trim() == "served" && ready == "3").then_some(()).ok_or(format!("{pages} {ready}"))
    });
    let now = cluster.secrets();
    assert_eq!(
        (&now.authorities, &now.signing_keys, &now.encryption_keys),
        (&current.authorities, &current.signing_keys, &current.encryption_keys)
    );
    assert_secrets_are_under_the_only_key(cluster);
    assert_eq!(
        (rotating::opens(cluster, &current), status_for_token(cluster, &legacy_token(cluster))),
        ([true; 2], "200".into())
    );
    let extension = cluster.kubectl("-n kube-system get configmap extension-apiserver-authentication -o json").json();
    assert_eq!(extension["data"]["client-ca-file"], now.trust(Authority::Kubernetes));
    assert_eq!(cluster.plan(), [""; 0]);
}

//! Backups: on the nodes, in a bucket and in a file.

use std::fs;
use std::path::Path;

use kubestead_pki::sops::Keyring;
use kubestead_testkit::{Cluster, run, s3};
use serde_json::{Value, json};

use crate::real::changing::Busy;

pub fn list(cluster: &Cluster) -> Vec<Value> {
    cluster.run(&["backup", "list", "-o", "json"]).json()["backups"].as_array().unwrap().clone()
}

/// Starts an S3 server on a worker, because the nodes reach nothing but each other. Returns the file's `backup.s3`.
pub fn serve_a_bucket(cluster: &Cluster, node: &str) -> Value {
    let address = cluster.address(node);
    let program = kubestead_sys::process::find("weed").unwrap();
    fs::copy(program, Path::new("/var/lib/kubestead-local").join(&cluster.name).join("seed/weed")).unwrap();
    let server =
        s3::server("/var/lib/kubestead/seed/weed", &address, &[8333, 8334, 8335, 8336, 8337, 8338, 8339, 8340]);
    cluster.feed(
        node,
        "mkdir /srv/s3; cat >/srv/s3/run; systemd-run --unit=s3 --working-directory=/srv/s3 sh run",
        &server,
    );
    s3::make_bucket(&format!("http://{address}:8333"));
    fs::write(cluster.path("s3.key"), format!("{}\n", s3::LOGIN[1])).unwrap();
    json!({"endpoint": format!("http://{address}:8333"), "bucket": s3::BUCKET, "prefix": "site/", "accessKeyId": s3::LOGIN[0], "secretKeyFile": "s3.key"})
}

pub fn a_backup_is_taken_listed_and_proven(busy: &mut Busy) {
    let cluster = &mut busy.cluster;
    let pids = cluster.pids();
    let bucket = serve_a_bucket(cluster, "w-1");
    cluster.edit(json!({"backup": {"s3": bucket}}));
    assert!(!cluster.run(&["plan"]).ok().contains(s3::LOGIN[1]));
    cluster.with_edit(json!({"backup": {"s3": {"bucket": "bakcups"}}}), |cluster| {
        cluster.run(&["apply", "--yes"]).fails(2, &[&cluster.node("cp-1"), "NoSuchBucket", "nothing was changed"])
    });
    cluster.apply();
    cluster.kubectl("create configmap before").ok();
    let made = cluster.run(&["backup", "create", "--to", "first.backup", "-o", "json"]).json();
    cluster.kubectl("create configmap after").ok();
    let name = made["name"].as_str().unwrap();
    let places = list(cluster).into_iter().find(|backup| backup["name"] == name).unwrap()["places"].clone();
    assert!(
        places[0] == made["node"]
            && places[1].as_str().unwrap().starts_with(&format!("s3://backups/site/{}/", cluster.name)),
        "{places}"
    );
    assert_eq!(places.as_array().unwrap()[2..], [cluster.node("w-1"), cluster.node("w-2")]);
    assert!(cluster.status()["backup"]["ageSeconds"].is_u64());

    // By its name, from the bucket, which is asked before the workers.
    cluster.on("cp-1", &format!("rm /var/lib/kubestead/backups/{name}")).ok();
    let found = cluster.run(&["backup", "verify", name, "-o", "json"]).json();
    assert!(
        found["secrets"] == 2 && found["objects"].as_u64() > Some(200) && found["kubernetes"] == "1.34.3",
        "{found}"
    );
    cluster.on("w-1", "systemctl kill -s KILL s3").ok();
    cluster.edit(json!({"backup": null}));
    cluster.apply();

    let mut bytes = fs::read(cluster.path("first.backup")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(cluster.path("damaged.backup"), bytes).unwrap();
    cluster.run(&["restore", "--yes", "damaged.backup"]).fails(2, &["is damaged", "nothing was changed"]);
    fs::write(cluster.path("other.key"), Keyring::generate().expose()).unwrap();
    let mut stranger = cluster.command(&["-f", "elsewhere/cluster.yaml", "restore", "--yes", "first.backup"]);
    run(stranger.env("SOPS_AGE_KEY_FILE", "other.key"), &[]).fails(2, &["none of your age keys opens"]);
    assert!(cluster.restarted_since(&pids).is_empty() && !cluster.path("elsewhere").exists());
    busy.assert_unharmed();
}

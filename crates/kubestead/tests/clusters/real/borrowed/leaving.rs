//! `destroy` on hosts that stay.

use kubestead_testkit::workload;
use serde_json::json;

use super::{BorrowedHosts, HOSTS};

pub fn destroy_removes_only_what_is_ours(hosts: &BorrowedHosts) {
    let cluster = &hosts.cluster;
    let node = hosts.cluster.node("w-1");
    // The kubelet mounts a local volume below its own folder, where a careless removal would empty it.
    hosts.on(1, "mkdir /srv/volume");
    let size = json!({"storage": "1Mi"});
    let on_node = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}]}});
    let volume = json!({"capacity": size, "accessModes": ["ReadWriteOnce"], "local": {"path": "/srv/volume"}, "nodeAffinity": on_node});
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": "data"});
    let object =
        |kind: &str, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "data"}, "spec": spec});
    let mut pod =
        workload::pod("writer", None, "echo precious >/data/file; echo too >/sub/file; exec busybox sleep 1d");
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}, {"name": "data", "mountPath": "/sub", "subPath": "sub"}]);
    pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 8080}]);
    cluster.allow_privileged_pods("default");
    cluster.create(&[object("PersistentVolume", volume), object("PersistentVolumeClaim", claim), pod]);
    cluster.kubectl("wait --for=condition=Ready pod/writer --timeout=240s").ok();
    hosts.on(1, "until [ -s /srv/volume/sub/file ]; do sleep 0.1; done");
    let by_hand = "/var/lib/kubelet/checkpoints/by hand";
    let snapshot = "/var/lib/etcd/snapshot.db";
    hosts.on(2, &format!("mkdir '{by_hand}'; mount -t tmpfs none '{by_hand}'; echo kept >'{by_hand}/file'"));
    hosts.on(0, &format!("echo kept >{snapshot}"));

    cluster.run(&["destroy"]).fails(2, &["wipe-host", "--yes"]);
    cluster.run(&["destroy", "--yes"]).fails(0, &[&format!("{by_hand} is a mount, so it and its data stay")]);
    assert_eq!(hosts.on(1, "cat /srv/volume/file /srv/volume/sub/file"), "precious\ntoo");
    assert_eq!(
        hosts.on(
            2,
            &format!(
                "cat '{by_hand}/file'; umount '{by_hand}'; rmdir '{by_hand}' /var/lib/kubelet/checkpoints /var/lib/kubelet"
            )
        ),
        "kept"
    );
    assert_eq!(hosts.on(0, &format!("cat {snapshot}; rm {snapshot}; rmdir /var/lib/etcd")), "kept");
    hosts.assert_pristine();
    for host in HOSTS {
        assert_eq!(
            hosts.on(host, "iptables -S theirs; cat /usr/local/bin/etcdctl /etc/containerd/config.toml"),
            "-N theirs\ntheirs\ntheirs"
        );
    }
    assert!(cluster.run(&["destroy", "--yes"]).ok().contains("does not exist"));
}

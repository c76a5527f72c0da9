//! The secure defaults, each tried from the side that it guards against.

use kubestead_testkit::{Cluster, eventually, run, shell, workload};
use serde_json::json;

const PKI: &str = "/etc/kubernetes/pki";

/// The pod runs the real kubectl, which verifies the server and finds its token as any client does.
pub fn a_pod_gets_what_rbac_grants_and_no_more(cluster: &Cluster) {
    let lock = kubestead_spec::lock::Lock::parse("", &std::fs::read(cluster.path("cluster.lock")).unwrap()).unwrap();
    let store = kubestead_providers::artifacts::Cache::from_environment().unwrap().store();
    let kubectl =
        std::fs::read(store.path(&"kubectl".parse().unwrap(), &lock.releases[0].binary("kubectl").unwrap().1)).unwrap();
    run(
        &mut cluster.command(&[
            "exec",
            &cluster.node("w-2"),
            "--",
            "sh",
            "-c",
            "cat >/opt/kubectl; chmod +x /opt/kubectl",
        ]),
        &kubectl,
    )
    .ok();
    cluster.kubectl("create serviceaccount reader").ok();
    cluster.kubectl("create role reader --verb=list --resource=pods").ok();
    cluster.kubectl("create rolebinding reader --role=reader --serviceaccount=default:reader").ok();
    let mut pod = workload::pod("reader", Some(&cluster.node("w-2")), "exec busybox sleep 1d");
    pod["spec"]["serviceAccountName"] = "reader".into();
    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    // kubectl needs the node's loader.
    for (index, (from, to)) in
        [("/opt/kubectl", "/bin/kubectl"), ("/usr/lib", "/lib"), ("/usr/lib64", "/lib64")].iter().enumerate()
    {
        volumes.push(json!({"name": format!("v{index}"), "hostPath": {"path": from}}));
        mounts.push(json!({"name": format!("v{index}"), "mountPath": to}));
    }
    pod["spec"]["volumes"] = volumes.into();
    pod["spec"]["containers"][0]["volumeMounts"] = mounts.into();
    cluster.allow_privileged_pods("default");
    cluster.create(&[pod]);
    assert!(
        eventually("the pod's request", || cluster.in_pod("reader", "kubectl get pods -o name").result())
            .contains("pod/reader")
    );
    cluster.in_pod("reader", "kubectl get secrets").fails(1, &["Forbidden", "system:serviceaccount:default:reader"]);
}

pub fn the_defaults_are_safe(cluster: &Cluster) {
    cluster.kubectl("create secret generic canary --from-literal=word=swordfish").ok();
    let stored = cluster.on("cp-1", "etcdctl get /registry/secrets/default/canary").ok();
    assert!(stored.contains("k8s:enc:secretbox:v1:key-") && !stored.contains("swordfish"));

    let etcd = |leaf: &str| {
        let client =
            if leaf.is_empty() { String::new() } else { format!("--cert {PKI}/{leaf}.crt --key {PKI}/{leaf}.key") };
        cluster
            .on("cp-1", &format!("curl -fsS --cacert {PKI}/etcd/ca.crt {client} https://127.0.0.1:2379/version"))
            .code
            == Some(0)
    };
    assert_eq!(["apiserver-etcd-client", "", "kube-proxy"].map(etcd), [true, false, false]);

    let kubelet = format!(
        "curl -s -o /dev/null -w %{{http_code}} --cacert {PKI}/ca.crt https://{}:10250/pods",
        cluster.address("w-1")
    );
    assert_eq!(cluster.on("w-2", &kubelet).ok(), "401");
    let anonymous = format!(
        "for path in healthz livez readyz version api; do
            curl -s -o /dev/null -w '%{{http_code}} ' --cacert {PKI}/ca.crt https://127.0.0.1:6443/$path
        done"
    );
    assert_eq!(cluster.on("cp-1", &anonymous).ok(), "200 200 200 401 401");
    cluster
        .kubectl("expose pod web --name=taken --port=80 --external-ip=192.0.2.1")
        .fails(1, &["external IPs is denied"]);
    cluster.in_pod("web", "busybox grep '^Seccomp:.2' /proc/1/status").ok();
    cluster.kubectl("get --raw /debug/pprof/").fails(1, &["NotFound"]);
    let aggregation = cluster.kubectl("-n kube-system get configmap extension-apiserver-authentication -o json").json();
    assert_eq!(aggregation["data"]["requestheader-allowed-names"], r#"["front-proxy-client"]"#);
    assert_ne!(aggregation["data"]["requestheader-client-ca-file"], aggregation["data"]["client-ca-file"]);
    let audit: String = super::CONTROL_PLANE_NODES
        .iter()
        .map(|node| cluster.on(node, "cat /var/log/kubernetes/audit.log").ok())
        .collect();
    assert!(audit.contains(r#""name":"canary""#) && !audit.contains("swordfish") && !audit.contains("c3dvcmRmaXNo"));

    // This machine is on the nodes' link, and is neither a node nor a pod.
    let ask = |server: &str| format!("timeout 2 bash -c 'exec 3<>/dev/tcp/{server}/53'");
    assert_eq!(cluster.on("w-2", &ask(&cluster.address("w-1"))).code, Some(0));
    assert_eq!(shell(&ask(&cluster.address("w-1"))).code, Some(124));

    let node = cluster.kubectl(&format!("get node {} -o json", cluster.node("cp-1"))).json();
    assert!(
        ["cpu", "memory"]
            .iter()
            .all(|resource| node["status"]["allocatable"][resource] != node["status"]["capacity"][resource])
    );
    assert!(cluster.on("w-1", "ctr images list | grep sandbox").ok().contains("io.cri-containerd.pinned=pinned"));
    assert_eq!(cluster.on("cp-1", "grep -rl 'PRIVATE KEY' /etc/kube* /var/lib/kubestead/*.json /var/lib/kubestead/generations | xargs stat -c %a | sort -u").ok(), "600");
}

pub fn a_worker_holds_no_power_over_the_cluster(cluster: &Cluster) {
    let keys = cluster.on("w-1", "grep -rl 'PRIVATE KEY' /etc/kube* /var/lib/kubestead/*.json /var/lib/kubestead/generations | xargs -n1 basename | sort | xargs").ok();
    assert_eq!(keys, "copy.json coredns.key identity.json kube-proxy.key");
    let as_kubelet = |arguments: &str| {
        cluster.on("w-2", &format!("/opt/kubectl --kubeconfig /etc/kubernetes/kubelet.conf {arguments}"))
    };
    as_kubelet(&format!("get node {}", cluster.node("w-2"))).ok();
    as_kubelet("get secret canary").fails(1, &["Forbidden"]);
    as_kubelet(&format!("label node {} a=b", cluster.node("w-1"))).fails(1, &["Forbidden"]);
    as_kubelet(&format!("label node {} node-restriction.kubernetes.io/a=b", cluster.node("w-2")))
        .fails(1, &["not allowed to modify labels"]);
}

//! Builds a cluster with real kubeadm, custom settings and a workload, and checks what an adoption must preserve.

use std::collections::BTreeSet;

use kubestead_testkit::{Cluster, Kubeadm, Lab, Output, Witness, eventually, pod_security, workload};
use serde_json::{Value, json};

pub const ISSUER: &str = "https://issuer.example.test";
pub const API_NAME: &str = "k8s.example.test";
/// These files belong to neither Kubestead nor kubeadm.
pub const NEIGHBOURS: [&str; 3] = ["/opt/cni/bin/portmap", "/etc/kubernetes/notes", "/var/lib/etcd/notes"];

/// Hosts that run a kubeadm cluster. The fields are dropped in this order, because the earlier ones need the hosts.
pub struct KubeadmHosts {
    pub witness: Option<Witness>,
    pub cluster: Cluster,
    pub kubeadm: Kubeadm,
    pub control_plane_nodes: usize,
    /// The containers of the workload, CoreDNS, kube-proxy and a static pod, before the adoption.
    containers: BTreeSet<String>,
    /// A service account's token from before the adoption.
    token: String,
}

fn configure(kubeadm: &mut Kubeadm, control_plane_nodes: usize) {
    let key = json!({"name": "theirs", "secret": "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="});
    let encryption = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"aescbc": {"keys": [key]}}, {"identity": {}}]}]});
    (0..control_plane_nodes)
        .for_each(|host| kubeadm.servers.lab.write(host, "/etc/at-rest/keys.json", encryption.to_string()));
    let flags =
        [("encryption-provider-config", "/at-rest/keys.json"), ("service-account-issuer", ISSUER), ("event-ttl", "2h")];
    kubeadm.config["apiServer"] = json!({
        "certSANs": [API_NAME],
        "extraArgs": flags.map(|(name, value)| json!({"name": name, "value": value})),
        "extraVolumes": [{"name": "at-rest", "hostPath": "/etc/at-rest", "mountPath": "/at-rest"}],
    });
}

impl KubeadmHosts {
    /// Creates the kubeadm cluster, and a cluster file that lists the hosts by address and says nothing else about it.
    pub fn build(control_plane_nodes: usize, workers: usize, version: &str) -> Self {
        let started = std::time::Instant::now();
        let mut kubeadm = Kubeadm::prepare(control_plane_nodes, workers, &[version]);
        eprintln!("   the hosts are prepared after {:.0?}", started.elapsed());
        configure(&mut kubeadm, control_plane_nodes);
        kubeadm.create();
        kubeadm.await_nodes();
        let mut cluster = kubeadm.servers.cluster(crate::program(), control_plane_nodes, workers);
        cluster.edit(json!({"version": version}));

        let lab = &kubeadm.servers.lab;
        let own = workload::pod("static", None, "exec busybox sleep 100000");
        lab.write(control_plane_nodes + workers - 1, "/etc/kubernetes/manifests/own.json", own.to_string());
        NEIGHBOURS.iter().for_each(|path| lab.write(0, path, "theirs"));
        // The control-plane nodes that joined have the taint.
        kubeadm.kubectl(&["taint", "nodes", "--all", "node-role.kubernetes.io/control-plane-"], "");
        let witness = Some(Witness::of_kubeadm(&kubeadm));
        let mut hosts =
            Self { witness, cluster, kubeadm, control_plane_nodes, containers: BTreeSet::new(), token: String::new() };
        hosts.kubectl("create secret generic old --from-literal=word=kept").ok();
        hosts.kubectl("create namespace legacy").ok();
        hosts.kubeadm.kubectl(&["apply", "-f", "-"], &pod_security::idle_host_deployment("legacy").to_string()).ok();
        hosts.token = hosts.kubectl("create token default --duration=2h").ok();
        hosts.containers = eventually("every pod to run", || {
            let found = hosts.containers();
            // Three replicas, two of CoreDNS, `web`, the fetcher, the static pod, and each node's kube-proxy.
            if found.len() == 8 + hosts.indices().len() { Ok(found) } else { Err(format!("{found:#?}")) }
        });
        eprintln!("   kubeadm's cluster is under load after {:.0?}", started.elapsed());
        hosts
    }

    pub fn indices(&self) -> std::ops::Range<usize> {
        0..self.kubeadm.servers.lab.addresses.len()
    }

    #[track_caller]
    pub fn on(&self, host: usize, script: &str) -> String {
        self.kubeadm.servers.lab.on(host, script).ok()
    }

    /// Runs kubectl with kubeadm's `admin.conf`. `words` is split at spaces.
    pub fn kubectl(&self, words: &str) -> Output {
        self.kubeadm.kubectl(&words.split(' ').collect::<Vec<_>>(), "")
    }

    fn items(&self, words: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&eventually("the API", || self.kubectl(words).result())).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    /// Returns each running container with its ID and restart count, except those of the control plane.
    fn containers(&self) -> BTreeSet<String> {
        let describe = |pod: &Value| {
            let status = &pod["status"]["containerStatuses"][0];
            let line = format!("{} {} {}", pod["metadata"]["name"], status["containerID"], status["restartCount"]);
            status["state"]["running"].is_object().then_some(line)
        };
        self.items("get pods -A -l tier!=control-plane -o json").iter().filter_map(describe).collect()
    }

    /// Returns the UID and the `spec` of each Node, which an adoption must not change.
    pub fn nodes(&self) -> Vec<Value> {
        self.items("get nodes -o json").iter().map(|node| json!([node["metadata"]["uid"], node["spec"]])).collect()
    }

    /// Lists kubeadm's files on a host, with their hashes.
    pub fn files(&self, host: usize) -> String {
        self.on(
            host,
            "find /etc/kubernetes /var/lib/kubelet/pki /var/lib/kubelet/config.yaml -type f | sort | xargs sha256sum",
        )
    }

    pub fn is_kubeadms(&self, host: usize) -> bool {
        let script = "systemctl is-active kubelet; systemctl is-enabled kubelet; test -e /var/lib/kubelet/config.yaml
            test ! -e /var/lib/kubestead/takeover.json; test ! -e /etc/systemd/system/kubestead-kubelet.service";
        self.kubeadm.servers.lab.on(host, script).code == Some(0)
    }

    /// Asserts that no acknowledged write is lost and no page request has failed. With three API servers, no write may
    /// fail.
    #[track_caller]
    pub fn assert_served(&mut self) {
        let kubectl = |arguments: &[&str]| self.kubeadm.kubectl(arguments, "");
        self.witness.as_mut().unwrap().assert_unharmed_by(kubectl, 3);
    }

    #[track_caller]
    pub fn assert_no_pod_has_restarted(&mut self) {
        assert_eq!(self.containers(), self.containers);
        self.assert_served();
    }

    /// Returns the prefix that shows how a Secret is encrypted in etcd.
    fn cipher(&self, name: &str) -> String {
        self.on(0, &format!("etcdctl get /registry/secrets/default/{name} | grep -ao 'k8s:enc:[a-z]*'"))
    }

    /// Asserts that Kubestead runs every node, and that all that clients had from kubeadm's cluster still works.
    #[track_caller]
    pub fn assert_adopted(&self) {
        assert_eq!(self.cluster.plan(), [""; 0]);
        assert_eq!(self.cluster.status()["healthy"], true);
        assert_eq!(self.kubectl("get pods -A -l tier=control-plane -o name").ok(), "", "mirror pods are left");
        assert_eq!(self.on(0, "etcdctl member list").matches(", started,").count(), self.control_plane_nodes);
        for host in self.indices() {
            // An upgrade of the kubelet's package would start the old unit like this.
            self.on(host, "systemctl start kubelet; ! systemctl is-active kubelet");
            assert_eq!(self.on(host, "systemctl is-active containerd kubestead-kubelet"), "active\nactive");
            // The API server now verifies the kubelet.
            let path = format!("/api/v1/nodes/{}/proxy/healthz", Lab::hostname(host));
            assert_eq!(self.kubectl(&format!("get --raw {path}")).ok(), "ok");
        }
        let server = format!("--server=https://127.0.0.1:6443 --tls-server-name={API_NAME}");
        let whoami = format!(
            "kubectl {server} --certificate-authority=/etc/kubernetes/pki/ca.crt --token={} auth whoami",
            self.token
        );
        assert!(self.on(self.control_plane_nodes - 1, &whoami).contains("system:serviceaccount:default:default"));
        assert_eq!(self.kubectl("get --raw /.well-known/openid-configuration").json()["issuer"], ISSUER);

        assert_eq!(self.kubectl("get secret old -o jsonpath={.data.word}").ok(), "a2VwdA==");
        self.kubectl("delete secret new --ignore-not-found").ok();
        self.kubectl("create secret generic new --from-literal=word=new").ok();
        assert_eq!([self.cipher("old"), self.cipher("new")], ["k8s:enc:aescbc", "k8s:enc:secretbox"]);

        pod_security::assert_only_privileged("legacy", |words| self.kubectl(words));

        // New pods get addresses, DNS and Services from the network, CoreDNS and kube-proxy of kubeadm's cluster.
        self.kubectl("delete pod web client --ignore-not-found --force").ok();
        self.kubeadm.serve();
    }
}

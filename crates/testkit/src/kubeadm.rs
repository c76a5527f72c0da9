//! Creates a cluster on bare hosts with real kubeadm, from the same binaries that Kubestead uses.
//!
//! `prepare` boots the hosts, starts the container runtime, loads images and sets up the pod network, so the benchmark
//! does not time that work. Workers join at the same time as the other control-plane nodes.

use std::fs;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use kubestead_kubeapi::Credential;
use kubestead_providers::artifacts::Cache;
use kubestead_spec::{Secret, yaml};
use serde_json::{Value, json};

use crate::{Lab, Output, Servers, eventually, replicas, run, shell, workload};

const ETCD_TAG: &str = "3.5.16-0";
const TOKEN: &str = "bench0.0123456789abcdef";
const AT_BOOT: &str = "[Install]\nWantedBy=multi-user.target\n";
const LENIENT: &str = "--ignore-preflight-errors=all";

pub struct Kubeadm {
    pub servers: Servers,
    control_plane_nodes: usize,
    /// The ClusterConfiguration that is passed to `kubeadm init`.
    pub config: Value,
}

/// Returns the folder with conda-forge's binaries of one Kubernetes version, and installs them if they are missing.
fn environment(version: &str) -> PathBuf {
    let folder = Cache::from_environment().unwrap().folder("bench").join(version);
    if !folder.join("bin/kubeadm").exists() {
        let packages = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}"));
        let mut command = std::process::Command::new("micromamba");
        run(
            command.args(["create", "-qy", "-c", "conda-forge", "coredns", "--prefix"]).arg(&folder).args(packages),
            &[],
        )
        .ok();
    }
    folder
}

fn has_cgroup_v2() -> bool {
    std::path::Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

impl Kubeadm {
    /// Prepares hosts for a cluster that starts at the first of `versions`. The hosts get the images of all versions.
    pub fn prepare(control_plane_nodes: usize, workers: usize, versions: &[&str]) -> Self {
        let packages = ["containerd", "runc", "containernetworking-plugins", "etcd-server", "catatonit", "openssl"];
        let servers = Servers::up(control_plane_nodes + workers, &packages);
        let config = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": versions[0],
                "controlPlaneEndpoint": format!("{}:6443", servers.address(0)), "networking": {"podSubnet": "10.244.0.0/16"}, "etcd": {"local": {"imageTag": ETCD_TAG}}});
        let share = servers.lab.share();
        let kubeadm = Self { servers, control_plane_nodes, config };
        fs::copy(workload::image(), share.join("busybox.tar")).unwrap();
        for version in versions {
            let from = environment(version).join("bin");
            let to = share.join(version);
            shell(&format!("cp -al {from:?} {to:?} 2>/dev/null || cp -aT {from:?} {to:?}")).ok();
            kubeadm.build_images(version);
        }
        std::thread::scope(|scope| {
            for host in 0..control_plane_nodes + workers {
                let kubeadm = &kubeadm;
                scope.spawn(move || kubeadm.prepare_host(host, versions[0]));
            }
        });
        kubeadm
    }

    fn image_names(&self, version: &str) -> String {
        self.servers
            .lab
            .on(0, &format!("/share/{version}/kubeadm config images list --kubernetes-version {version}"))
            .ok()
    }

    /// Builds each image that kubeadm would pull, from the image's program and the libraries that the program loads.
    fn build_images(&self, version: &str) {
        for name in self.image_names(version).lines() {
            let (repository, _) = name.split_once(':').unwrap();
            let part = repository.rsplit('/').next().unwrap();
            let (name, programs, entrypoint) = match part {
                "pause" => (name.to_owned(), "/usr/bin/catatonit".to_owned(), json!(["catatonit", "-P"])),
                "etcd" => (format!("{repository}:{ETCD_TAG}"), "/usr/bin/etcd".into(), Value::Null),
                // Without /etc/protocols, nft lists protocols by number, and every second full sync deletes every
                // Service.
                "kube-proxy" => {
                    (name.into(), format!("/share/{version}/{part} /usr/sbin/nft /etc/protocols"), Value::Null)
                }
                _ => (name.into(), format!("/share/{version}/{part}"), json!([part])),
            };
            // /bin/true adds the dynamic loader, which conda-forge's programs need although they load no library.
            let script = format!(
                "for file in {programs} $(ldd /bin/true {programs} 2>/dev/null | grep -o '/lib[^ ]*'); do echo $file $(realpath $file); done"
            );
            let content = |line: &str| {
                let (path, real) = line.split_once(' ').unwrap();
                let place = if path.starts_with("/lib") || path.starts_with("/etc") {
                    path.to_owned()
                } else {
                    format!("/usr/local/bin/{}", path.rsplit('/').next().unwrap())
                };
                let source = real.strip_prefix("/share/").map_or_else(
                    || self.servers.lab.root().join(&real[1..]),
                    |shared| self.servers.lab.share().join(shared),
                );
                (place, fs::read(source).unwrap())
            };
            let files: std::collections::BTreeMap<String, Vec<u8>> =
                self.servers.lab.on(0, &script).ok().lines().map(content).collect();
            let files: Vec<(&str, &[u8])> =
                files.iter().map(|(path, content)| (path.as_str(), content.as_slice())).collect();
            let archive = kubestead_sys::image::archive(
                &name,
                &files,
                &json!({"Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin"]}),
            );
            fs::write(self.servers.lab.share().join(format!("{part}-{version}.tar")), archive.unwrap()).unwrap();
        }
    }

    fn prepare_host(&self, host: usize, version: &str) {
        let lab = &self.servers.lab;
        let systemd_driver = has_cgroup_v2();
        let sandbox = self.image_names(version).lines().find(|name| name.contains("pause")).unwrap().to_owned();
        let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
        let runtime = format!(
            "version = 2\n[{cri}]\nsandbox_image = {sandbox:?}\nrestrict_oom_score_adj = true\ndisable_apparmor = true\ncni.bin_dir = '/usr/lib/cni'\n\
             [{cri}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\noptions.SystemdCgroup = {systemd_driver}\n"
        );
        lab.write(host, "/etc/containerd/config.toml", runtime);
        lab.write(
            host,
            "/etc/systemd/system/containerd.service.d/container.conf",
            "[Service]\nOOMScoreAdjust=0\nExecStartPre=\n",
        );
        let kubelet = "[Unit]\nStartLimitIntervalSec=0\n[Service]\nRestart=always\nRestartSec=1\nEnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\n\
            ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
            --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS\n";
        lab.write(host, "/etc/systemd/system/kubelet.service", [kubelet, AT_BOOT].concat());
        // CoreDNS does not start without an upstream server. The lab's gateway is named as one, and never answers.
        let [a, b, c, _] = lab.addresses[host].octets();
        lab.write(host, "/etc/pods-resolv.conf", format!("nameserver {a}.{b}.{c}.1\n"));
        // The hosts share a link, so plain routes are enough for the pod network.
        let ipam =
            json!({"type": "host-local", "subnet": format!("10.244.{host}.0/24"), "routes": [{"dst": "0.0.0.0/0"}]});
        lab.write(
            host,
            "/etc/cni/net.d/pods.conflist",
            json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}).to_string(),
        );
        let peers = lab.addresses.iter().enumerate().filter(|(peer, _)| *peer != host);
        let routes: String = peers
            .map(|(peer, address)| format!("ExecStart=ip route replace 10.244.{peer}.0/24 via {address}\n"))
            .collect();
        let unit = format!(
            "[Unit]\nAfter=network.target\n[Service]\nType=oneshot\nExecStart=sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'\n{routes}{AT_BOOT}"
        );
        lab.write(host, "/etc/systemd/system/pod-routes.service", unit);
        let unneeded = if host < self.control_plane_nodes { "^$" } else { "apiserver|controller|scheduler|etcd" };
        let script = format!(
            "for program in kubeadm kubelet kubectl; do ln -s /share/{version}/$program /usr/local/bin; done
            systemctl enable kubelet containerd pod-routes; systemctl start containerd pod-routes
            for image in $(ls /share/*.tar | grep -Ev '{unneeded}'); do ctr -n k8s.io images import $image; done"
        );
        lab.on(host, &script).ok();
    }

    fn write_config(&self) {
        let open_files: u64 = self.servers.lab.on(0, "ulimit -Hn").ok().parse().unwrap();
        let systemd_driver = has_cgroup_v2();
        let documents = [
            json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration", "bootstrapTokens": [{"token": TOKEN}],
                "certificateKey": "0".repeat(64), "nodeRegistration": {"taints": [], "imagePullPolicy": "Never"}}),
            self.config.clone(),
            json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "failSwapOn": false, "oomScoreAdj": 0,
                "cgroupDriver": if systemd_driver { "systemd" } else { "cgroupfs" }, "maxOpenFiles": open_files,
                "resolvConf": "/etc/pods-resolv.conf",
                "imageGCHighThresholdPercent": 100, "evictionHard": {"nodefs.available": "256Mi", "imagefs.available": "256Mi"}}),
            json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "nftables",
                "oomScoreAdj": 0, "conntrack": {"maxPerCore": 0}}),
        ];
        self.servers.lab.write(
            0,
            "/root/kubeadm.yaml",
            documents.map(|document| yaml::to_string(&document)).join("---\n"),
        );
    }

    fn endpoint(&self) -> String {
        format!("{}:6443", self.servers.lab.addresses[0])
    }

    /// Returns the CA certificate and the client credential from kubeadm's `admin.conf`.
    pub(crate) fn admin(&self) -> (String, Credential) {
        let config = self.kubectl(&["config", "view", "--raw", "-o", "json"], "").json();
        let pem = |data: &Value| String::from_utf8(BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap()).unwrap();
        let cluster = &config["clusters"][0]["cluster"];
        let user = &config["users"][0]["user"];
        let credential = Credential {
            certificate: pem(&user["client-certificate-data"]),
            key: Secret::new(pem(&user["client-key-data"])),
        };
        (pem(&cluster["certificate-authority-data"]), credential)
    }

    /// Runs kubectl on the first host, with kubeadm's `admin.conf`.
    pub fn kubectl(&self, arguments: &[&str], input: &str) -> Output {
        self.servers.lab.feed(
            0,
            &[&["kubectl", "--kubeconfig=/etc/kubernetes/admin.conf"], arguments].concat(),
            input.as_bytes(),
        )
    }

    /// Removes the cache options that kubeadm puts into the Corefile, because conda-forge's CoreDNS is too old for
    /// them.
    fn simplify_corefile(&self) -> Result<String, String> {
        let script = r"export KUBECONFIG=/etc/kubernetes/admin.conf
            kubectl -n kube-system get configmap coredns -o yaml | sed '/disable \(success\|denial\)/d' | kubectl replace -f -";
        self.servers.lab.on(0, script).result()
    }

    /// Runs the test workload, with the server pod on the first host and the client pod on the last.
    pub fn serve(&self) {
        workload::serve(&Lab::hostname(0), &Lab::hostname(self.servers.lab.addresses.len() - 1), |arguments, input| {
            self.kubectl(arguments, input)
        });
    }

    /// Adds the test replicas. The control-plane nodes are tainted first, so that they take no ordinary pods, as in a
    /// Kubestead cluster.
    pub fn add_replicas(&self) {
        for control_plane in 0..self.control_plane_nodes {
            self.kubectl(
                &[
                    "taint",
                    "--overwrite",
                    "node",
                    &Lab::hostname(control_plane),
                    "node-role.kubernetes.io/control-plane:NoSchedule",
                ],
                "",
            )
            .ok();
        }
        self.kubectl(
            &["apply", "-f", "-"],
            &json!({"apiVersion": "v1", "kind": "List", "items": replicas()}).to_string(),
        )
        .ok();
        self.await_replicas();
    }

    fn await_replicas(&self) {
        self.kubectl(&["rollout", "status", "deployment/three", "--timeout=240s"], "").ok();
    }

    /// Upgrades the cluster as kubeadm's manual says: first the control plane node by node, then each kubelet after a
    /// drain.
    pub fn upgrade(&self, version: &str) {
        let lab = &self.servers.lab;
        let kubeadm = format!("/share/{version}/kubeadm upgrade");
        for host in 0..lab.addresses.len() {
            let task = if host == 0 { format!("apply v{version} --yes") } else { "node".into() };
            lab.on(host, &format!("{kubeadm} {task} {LENIENT}")).ok();
        }
        eventually("CoreDNS' configuration", || self.simplify_corefile());
        for (host, node) in (0..lab.addresses.len()).map(|host| (host, Lab::hostname(host))) {
            // A new kubelet restarts its node's API server, which may be the one that kubectl reaches.
            eventually("the drain", || {
                self.kubectl(&["drain", &node, "--ignore-daemonsets", "--force", "--timeout=240s"], "").result()
            });
            lab.on(host, &format!("ln -sf /share/{version}/kubelet /usr/local/bin; systemctl restart kubelet")).ok();
            let reported = format!(
                "--for=jsonpath={{.status.nodeInfo.kubeletVersion}}={}",
                lab.on(host, "kubelet --version | cut -d' ' -f2").ok()
            );
            eventually("the kubelet", || {
                self.kubectl(&["wait", &reported, "--timeout=240s", &format!("node/{node}")], "").result()
            });
            eventually("the uncordon", || self.kubectl(&["uncordon", &node], "").result());
        }
        self.await_replicas();
    }

    pub fn join(&self, host: usize) {
        let control_plane = if host < self.control_plane_nodes {
            format!("--control-plane --certificate-key {}", "0".repeat(64))
        } else {
            String::new()
        };
        let join = format!(
            "kubeadm join {} --token {TOKEN} --discovery-token-unsafe-skip-ca-verification {LENIENT} {control_plane}",
            self.endpoint()
        );
        self.servers.lab.on(host, &join).ok();
    }

    pub fn create(&self) {
        self.create_on(self.servers.lab.addresses.len());
        self.serve();
    }

    /// Waits until every node is Ready. A cluster serves earlier than that, but `adopt` accepts only Ready nodes.
    pub fn await_nodes(&self) {
        self.kubectl(&["wait", "--for=condition=Ready", "nodes", "--all", "--timeout=240s"], "").ok();
    }

    /// Creates the cluster on the first `hosts` hosts only.
    pub fn create_on(&self, hosts: usize) {
        let lab = &self.servers.lab;
        self.write_config();
        lab.on(0, &format!("kubeadm init --config /root/kubeadm.yaml --upload-certs {LENIENT}")).ok();
        self.simplify_corefile().unwrap();
        std::thread::scope(|scope| {
            (self.control_plane_nodes..hosts).for_each(|worker| drop(scope.spawn(move || self.join(worker))));
            (1..self.control_plane_nodes).for_each(|control_plane| self.join(control_plane));
        });
    }
}

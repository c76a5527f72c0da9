//! Where things are on a node, and which ports it uses.

use crate::Digest;

/// The agent's state: identity, generations, roster and binaries.
pub const STATE: &str = "/var/lib/kubestead";
/// Binaries by hash, as `<sha256>/<name>`.
pub const STORE: &str = "/var/lib/kubestead/store";
/// A read-only store that a provider may mount, to save copying.
pub const SEED: &str = "/var/lib/kubestead/seed";
/// Links to the binaries of the current generation.
pub const BIN: &str = "/var/lib/kubestead/bin";
pub const AGENT: &str = "/var/lib/kubestead/bin/kubestead";
/// The program that runs now, even once its file has been replaced.
pub const OWN_BINARY: &str = "/proc/self/exe";
/// The first thing that we put on a borrowed host, and the last that we take away.
pub const OWNER: &str = "/var/lib/kubestead/owner.json";
/// The cluster that the node belongs to. A node without it is not enrolled.
pub const ENROLMENT: &str = "/var/lib/kubestead/enrolment.json";
/// etcd's `initial-cluster` settings, which the agent derives from the founding record.
pub const ETCD_ENVIRONMENT: &str = "/var/lib/kubestead/etcd.env";
/// The API servers that the balancer chooses from, which the agent derives from the roster.
pub const API_SERVERS: &str = "/var/lib/kubestead/api-servers.json";
/// While this exists, the agent repairs nothing.
pub const PAUSED: &str = "/var/lib/kubestead/paused";
/// Exists while a node moves from kubeadm's files to ours, or back.
pub const TAKEOVER: &str = "/var/lib/kubestead/takeover.json";
/// Where cloud-init puts what a machine needs to join.
pub const INVITATION_FOLDER: &str = "/run/kubestead-join";
/// In pull mode: the host's record, its lock, and the store that stands in for a seed.
pub const PULL: &str = "/var/lib/kubestead/pull";
/// Where this exists, the units in `UNITS` are the host's own, and each runs the one of its name in here.
pub const RENDERED_UNITS: &str = "/var/lib/kubestead/units";
/// What keeps Nix from collecting the binaries that a node may still run.
pub const NIX_ROOTS: &str = "/nix/var/nix/gcroots/kubestead";
/// What holds until the next boot.
pub const RUN: &str = "/run/kubestead";
pub const AGENT_SOCKET: &str = "/run/kubestead/agent.sock";

/// Those that no worker has.
pub const CONTROL_PLANE_BINARIES: &[&str] =
    &["etcd", "etcdctl", "etcdutl", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// What stands in the place of a pool's name for the control plane, in the names of nodes and in a cloud's labels.
pub const CONTROL_PLANE_GROUP: &str = "cp";

pub const CONFIG: &str = "/etc/kubestead";
/// On control-plane nodes, the key that signs generations and rosters.
pub const SIGNING_KEY: &str = "/etc/kubestead/signing.key";
/// On control-plane nodes, what each pool's published template leaves out.
pub const POOLS: &str = "/etc/kubestead/pools";
/// The user's own files for components.
pub const FILES: &str = "/etc/kubestead/files";
/// On control-plane nodes, the content of the secrets file: for backups, and to recover that file.
pub const SECRETS: &str = "/etc/kubestead/secrets.json";
pub const ENCRYPTION: &str = "/etc/kubestead/encryption.yaml";
/// On control-plane nodes.
pub const BACKUPS: &str = "/var/lib/kubestead/backups";
/// On control-plane nodes, the operator's cache.
pub const OPERATOR_CACHE: &str = "/var/lib/kubestead/operator";
/// On a local control-plane node, the operator's way to the machine that holds the containers.
pub const PORTER_SOCKET: &str = "/var/lib/kubestead-porter.sock";
pub const UNITS: &str = "/etc/systemd/system";
pub const KUBECONFIGS: &str = "/etc/kubernetes";
pub const PKI: &str = "/etc/kubernetes/pki";
/// The user's own certificate for the API, with its key: one file, so that both change at once.
pub const OWN_CERTIFICATE: &str = "/etc/kubernetes/pki/apiserver-sni.pem";
/// The current CA as the one before it has signed it. The API server shows it after its own certificate.
pub const BRIDGE: &str = "/etc/kubernetes/pki/ca-bridge.crt";
pub const AUDIT_LOG: &str = "/var/log/kubernetes/audit.log";
pub const ETCD_DATA: &str = "/var/lib/etcd";
pub const KUBELET_DATA: &str = "/var/lib/kubelet";
/// Where the kubelet keeps the certificates that it rotates.
pub const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
/// Upstream's default is below /usr, which may be read-only.
pub const VOLUME_PLUGINS: &str = "/var/lib/kubelet/volume-plugins";
/// Not containerd's default, where a host's earlier container engine may have left its data.
pub const CONTAINERD_DATA: &str = "/var/lib/kubestead-containerd";
pub const CONTAINERD_STATE: &str = "/run/kubestead-containerd";
/// Folders that a node fills, and that a host may have had before. `destroy` removes only those that it had not.
pub const SHARED_FOLDERS: [&str; 17] = [
    CRIO_DATA,
    "/etc/cni",
    CNI_CONFIG,
    "/opt/cni",
    CNI_PROGRAMS,
    KUBECONFIGS,
    CONFIG,
    STATE,
    ETCD_DATA,
    KUBELET_DATA,
    CONTAINERD_DATA,
    "/var/lib/cni",
    "/var/log/kubernetes",
    "/var/log/pods",
    "/var/log/containers",
    "/run/containerd",
    "/run/netns",
];
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const CRIO_SOCKET: &str = "/run/kubestead-crio/crio.sock";
/// Not the default, which Podman shares.
pub const CRIO_DATA: &str = "/var/lib/kubestead-crio";
pub const CRIO_STATE: &str = "/run/kubestead-crio";
/// Where other network plugins and other people's runtimes expect the CNI's configuration and programs.
pub const CNI_CONFIG: &str = "/etc/cni/net.d";
pub const CNI_PROGRAMS: &str = "/opt/cni/bin";
pub const CNI_PLUGINS: &[&str] = &["ptp", "host-local", "loopback", "portmap", "bridge"];
/// What the agent, the CNI plugin and whichever process keeps the built-in network share.
pub const NETWORK_RUN: &str = "/run/kubestead/network";
/// The runtime keeps one record for each pod, from when its network is whole until it is gone.
pub const CNI_RESULTS: &str = "/var/lib/cni/results";

/// Where system programs live, whether or not the caller's `PATH` says so.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub const NAMESPACE: &str = "kubestead-system";
pub const CLUSTER_DOMAIN: &str = "cluster.local";
pub const SANDBOX_IMAGE: &str = "localhost/kubestead/sandbox:1";

pub mod port {
    pub const DNS: u16 = 53;
    pub const ETCD_CLIENT: u16 = 2379;
    pub const ETCD_PEER: u16 = 2380;
    /// Loopback only.
    pub const ETCD_METRICS: u16 = 2381;
    pub const API: u16 = 6443;
    /// Loopback only.
    pub const API_BALANCER: u16 = 6446;
    pub const AGENT: u16 = 6447;
    /// Plain HTTP: the agent's health, its metrics and its own binary.
    pub const AGENT_HTTP: u16 = 6448;
    /// Plain HTTP: the health and the metrics of `kubestead network`.
    pub const NETWORK_HTTP: u16 = 6449;
    /// UDP. It is not WireGuard's usual port, which the host's own VPN may have.
    pub const WIREGUARD: u16 = 6450;
    /// UDP.
    pub const CALICO_VXLAN: u16 = 4789;
    /// UDP.
    pub const VXLAN: u16 = 8472;
    /// Loopback only.
    pub const DNS_METRICS: u16 = 9153;
    /// Loopback only.
    pub const KUBELET_HEALTH: u16 = 10248;
    pub const KUBELET: u16 = 10250;
    /// Loopback only.
    pub const PROXY_METRICS: u16 = 10249;
    pub const PROXY_HEALTH: u16 = 10256;
    /// Loopback only.
    pub const CONTROLLER_MANAGER: u16 = 10257;
    /// Loopback only.
    pub const SCHEDULER: u16 = 10259;
}

/// Whether a file follows from the cluster's secrets alone.
pub fn holds_keys(path: &str) -> bool {
    (path.starts_with(PKI) && path != OWN_CERTIFICATE) || [SECRETS, ENCRYPTION, SIGNING_KEY].contains(&path)
}

/// A binary's place in a store, relative to the store.
pub fn stored(sha256: &Digest, name: &str) -> String {
    format!("{sha256}/{name}")
}

/// What a node would overwrite, or what shows that a kubelet has been here, as patterns for a shell.
pub fn written() -> String {
    // Other files in that folder are left alone.
    let config = "Corefile audit-policy.yaml cni containerd.toml crio encryption.yaml files kube-proxy.json kubelet.json \
        pools proxy.env registries resolv.conf scheduler.json secrets.json signing.key";
    let config: String = config.split_whitespace().map(|name| format!(" {CONFIG}/{name}")).collect();
    let rotated = AUDIT_LOG.replace(".log", "-2*.log");
    format!(
        "{KUBECONFIGS}/*.conf {KUBECONFIGS}/manifests/*.yaml {PKI}/*.crt {PKI}/*.key {PKI}/*.pub {PKI}/*.pem {PKI}/etcd \
         {ETCD_DATA}/member {KUBELET_PKI} {KUBELET_DATA}/config.yaml {KUBELET_DATA}/pods/*/containers {AUDIT_LOG} {rotated} \
         {UNITS}/kubestead-*.service {AGENT} {TAKEOVER}{config}"
    )
}

/// On a cloud's machine, root's keys for SSH. The lines that end in the mark are ours.
pub const AUTHORIZED_KEYS: &str = "/root/.ssh/authorized_keys";
pub const KEY_MARK: &str = "kept-by-kubestead";

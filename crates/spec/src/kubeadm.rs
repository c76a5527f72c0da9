//! What kubeadm leaves on a host, and what is read of it for an adoption.

use std::collections::BTreeMap;

use crate::Secret;
use crate::node::Component;

pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
/// Every kubeadm node has this file, and no Kubestead node does.
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBELET_UNIT: &str = "kubelet.service";
/// This folder holds an adopted node's files from kubeadm, each under its full path. Kubestead never removes it.
pub const ASIDE: &str = "/var/lib/kubestead-kubeadm";

pub fn manifest(component: Component) -> String {
    format!("{MANIFESTS}/{component}.yaml")
}

/// A reading describes a kubeadm host, as far as a shell can tell.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub hostname: String,
    /// These are the arguments of the running kubelet, or None if no kubelet runs.
    pub kubelet: Option<Vec<String>>,
    /// The files are keyed by their paths on the host. Any of them may hold keys.
    pub files: BTreeMap<String, Secret>,
    pub cgroup_v2: bool,
    pub max_open_files: u64,
    pub cpus: u32,
}

impl Reading {
    pub fn file(&self, path: &str) -> Option<&str> {
        self.files.get(path).map(Secret::expose)
    }
}

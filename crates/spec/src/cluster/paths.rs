//! The source `paths`: binaries that are on each host already.

use crate::layout::CNI_PLUGINS;
use crate::{Name, Text, lock};

blocks! {
    /// Programs that are released together, in a folder that every host has.
    pub struct Installed {
        pub version: Text,
        /// The folder, by its absolute path.
        pub path: String,
    }
}

/// Each entry holds a package's name, whether every cluster needs the package, and the binaries that are taken from it.
pub(super) const PACKAGES: [(&str, bool, &[&str]); 9] = [
    (
        "kubernetes",
        true,
        &["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl"],
    ),
    ("etcd", true, &["etcd", "etcdctl", "etcdutl"]),
    ("containerd", true, &["containerd", "containerd-shim-runc-v2", "ctr"]),
    ("runc", true, &["runc"]),
    ("cni-plugins", true, CNI_PLUGINS),
    ("coredns", true, &["coredns"]),
    ("cri-tools", false, &["crictl"]),
    (lock::HELM, false, &["helm"]),
    (lock::CRIO, false, &["crio", "conmon", "pinns"]),
];

/// Returns the binaries that the folder of a package must have.
pub fn binaries_of(package: &Name) -> &'static [&'static str] {
    PACKAGES.iter().find(|(name, ..)| *name == package.as_str()).map_or(&[], |(.., binaries)| binaries)
}

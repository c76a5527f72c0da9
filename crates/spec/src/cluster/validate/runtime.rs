//! Checks that the chosen container runtime can take the other settings.

use super::faults::Faults;
use crate::cluster::{Cluster, RunAs, Runtime, Source, is_default};
use crate::node::Component;

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let spec = &cluster.spec;
    let is_plain =
        |path: &str| path.starts_with('/') && path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    match (spec.runtime, cluster.runtime_socket()) {
        (Runtime::External, None) => faults.add(
            "spec.runtime",
            "the runtime `external` needs `runtimeSocket`",
            "add it, as in /run/containerd/containerd.sock",
        ),
        (Runtime::External, Some(path)) if !is_plain(path) => faults.add(
            "spec.runtimeSocket",
            "this is not the path of a socket",
            "write it as /run/containerd/containerd.sock",
        ),
        (Runtime::Containerd | Runtime::Crio, Some(_)) => faults.add(
            "spec.runtimeSocket",
            "`runtimeSocket` is for the runtime `external`",
            "remove it, or choose that runtime",
        ),
        _ => {}
    }
    if spec.runtime == Runtime::External && !spec.registries.is_empty() {
        faults.add(
            "spec.registries",
            "Kubestead does not configure an external runtime",
            "remove this, and set it there",
        );
    }
    if spec.runtime == Runtime::Crio && spec.artifacts.source == Source::Packages {
        faults.add(
            "spec.runtime",
            "the source `packages` has no CRI-O",
            "use the source `upstream`, or a bundle made from it",
        );
    }
    if !cluster.takes_images() && spec.network.run_as == RunAs::DaemonSet {
        faults.add("spec.network.runAs", "only containerd can be given the image that each node builds", "use `host`");
    }
    for layer in cluster.layers() {
        if spec.runtime != Runtime::Containerd
            && layer.tuning(Component::Containerd).is_some_and(|tuning| !is_default(tuning))
        {
            faults.add(
                format!("{}.containerd", layer.path),
                "Kubestead runs no containerd here",
                "remove these settings",
            );
        }
    }
    for layer in cluster.layers().iter().skip(1) {
        if spec.network.dns_is_deployment()
            && layer.tuning(Component::CoreDns).is_some_and(|tuning| !is_default(tuning))
        {
            faults.add(
                format!("{}.coredns", layer.path),
                "CoreDNS is one Deployment for all nodes",
                "move these settings to spec.coredns",
            );
        }
    }
}

//! The built-in network's CNI configuration, and where a runtime finds it and the plugins.

use kubestead_spec::facts::Facts;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, File, NodeSpec};
use serde_json::json;

use crate::Files;

/// Returns whether the node uses the standard CNI folders, as other plugins' installers and external runtimes do.
pub(crate) fn is_shared(spec: &NodeSpec) -> bool {
    spec.network.is_none() || spec.components.external_runtime.is_some()
}

/// Returns the folder of the CNI configuration and the folder of the plugins.
pub(crate) fn folders(spec: &NodeSpec) -> (String, &'static str) {
    if is_shared(spec) {
        (layout::CNI_CONFIG.into(), layout::CNI_PROGRAMS)
    } else {
        (format!("{}/cni", layout::CONFIG), layout::BIN)
    }
}

pub(crate) fn path(spec: &NodeSpec) -> Option<String> {
    // A runtime uses the first file by name, and a shared folder may hold other files.
    spec.network
        .map(|_| format!("{}/{}-kubestead.conflist", folders(spec).0, if is_shared(spec) { "00" } else { "10" }))
}

/// Renders the CNI configuration. Pods are routed rather than bridged, so Services and policies work between pods on
/// the same node without `br_netfilter`.
pub(crate) fn render(spec: &NodeSpec, facts: &Facts, files: &mut Files) {
    let Some((network, path)) = spec.network.zip(path(spec)) else { return };
    let Some(mtu) = facts.pod_mtu(&network, spec.address) else { return };
    let ipv6 = network.range6_of(network.range).map(|range| (range.to_string(), "::/0"));
    let families = [(network.range.to_string(), "0.0.0.0/0")].into_iter().chain(ipv6);
    let (ranges, routes): (Vec<_>, Vec<_>) =
        families.map(|(range, all)| (json!([{"subnet": range}]), json!({"dst": all}))).unzip();
    let config = json!({"cniVersion": "1.0.0", "name": "kubestead", "plugins": [
        {"type": "ptp", "mtu": mtu, "ipMasq": false, "ipam": {
            "type": "host-local",
            // The folder is in memory, so that a power cut frees the addresses of the pods that it ends.
            "dataDir": "/run/kubestead/ipam",
            "ranges": ranges,
            "routes": routes,
        }},
        {"type": "portmap", "capabilities": {"portMappings": true}},
        {"type": Component::Agent.binary()},
    ]});
    files.insert(path, File::Text(format!("{config:#}\n")));
}

//! Fields of the design whose features have not landed. They are refused by name, so that nobody
//! takes them for a typing mistake or believes that they had an effect.

use crate::yaml::Node;
use crate::{Invalid, Problem};

/// A path, where `*` is any item of a list; and the refused values, or none to refuse the key.
const PENDING: &[(&str, &[&str])] = &[
    ("spec.addons", &[]),
    ("spec.controlPlane.machineType", &[]),
    ("spec.dns", &[]),
    ("spec.loadBalancer", &[]),
    ("spec.network.plugin", &["flannel", "calico", "cilium", "none"]),
    ("spec.network.runAs", &["daemonset"]),
    ("spec.operator", &[]),
    ("spec.pools.*.machineType", &[]),
    ("spec.pools.*.volume", &[]),
    ("spec.provider.aws", &[]),
    ("spec.provider.hetzner", &[]),
    ("spec.runtime", &["crio", "external"]),
    ("spec.runtimeSocket", &[]),
];

pub(super) fn not_yet(what: &str) -> Invalid {
    Invalid::new(
        format!("{what} is not supported yet"),
        "remove it; `kubestead schema` shows all that this release takes",
    )
}

pub(super) fn find(root: &Node) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (path, values) in PENDING {
        let mut found = vec![(root, root)];
        for step in path.split('.') {
            found = match step {
                "*" => found.iter().flat_map(|(_, node)| node.items()).map(|item| (item, item)).collect(),
                key => found.iter().filter_map(|(_, node)| node.entry(key)).map(|(key, value)| (key, value)).collect(),
            };
        }
        let shown = path.replace(".*", "[]");
        for (key, value) in found {
            if values.is_empty() {
                problems.push(not_yet(&format!("`{shown}`")).at(key.span.clone()));
            } else if let Some(text) = value.text().filter(|text| values.contains(text)) {
                problems.push(not_yet(&format!("`{shown}: {text}`")).at(value.span.clone()));
            }
        }
    }
    problems
}

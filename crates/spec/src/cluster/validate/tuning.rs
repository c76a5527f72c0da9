//! Checks feature gates, `files`, and the entries of `nodes`.

use std::collections::BTreeMap;

use super::faults::{Faults, MAX_PROBLEMS};
use crate::cluster::layers::Layer;
use crate::cluster::{Cluster, FeatureGates, NodeDecl, is_default, tuning_field};
use crate::node::Component;
use crate::{Name, layout, yaml};

fn gates(path: &str, gates: &FeatureGates, faults: &mut Faults) {
    for name in gates.keys().filter(|name| name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric())) {
        let cure = "write one for each line, as in `InPlacePodVerticalScaling: true`";
        faults.add(format!("{path}.featureGates.{name}"), format!("{name:?} is not the name of a feature gate"), cure);
    }
}

fn files(layer: &Layer<'_>, faults: &mut Faults) {
    for (name, file) in layer.files {
        let path = format!("{}.files.{name}", layer.path);
        let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !plain || name.len() > 128 {
            let cure = format!("use a name such as audit.yaml; on a node, the file is in {}", layout::FILES);
            faults.add(path, format!("{name:?} is not a plain file name"), cure);
        } else if file.from.is_some() == file.content.is_some() {
            faults.add(path, "a file takes either `from` or `content`", "give one of them");
        }
    }
}

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    gates("spec", &cluster.spec.feature_gates, faults);
    for layer in cluster.layers() {
        for (component, tuning) in layer.components.iter().filter(|(_, tuning)| !tuning.feature_gates.is_empty()) {
            let path = format!("{}.{}", layer.path, tuning_field(*component));
            gates(&path, &tuning.feature_gates, faults);
            if !component.is_kubernetes() && *component != Component::Etcd {
                faults.add(format!("{path}.featureGates"), format!("{component} has no feature gates"), "remove them");
            }
        }
        files(&layer, faults);
    }
}

/// Maps each ending of a node's name to the first node that has it, as `web-1` to `demo-web-1`.
fn by_ending<'a>(nodes: &'a [NodeDecl<'_>]) -> BTreeMap<&'a str, &'a str> {
    let mut endings = BTreeMap::new();
    for name in nodes.iter().map(|node| node.name.as_str()) {
        for (hyphen, _) in name.match_indices('-') {
            endings.entry(&name[hyphen + 1..]).or_insert(name);
        }
    }
    endings
}

/// Checks that each entry of `nodes` is for a node that can use it. This spells out every node's name.
pub(super) fn validate_nodes(cluster: &Cluster, faults: &mut Faults) {
    let nodes = cluster.nodes();
    let by_name: BTreeMap<&Name, &NodeDecl<'_>> = nodes.iter().map(|node| (&node.name, node)).collect();
    let endings = by_ending(&nodes);
    let others_may_join = cluster.spec.pools.iter().any(|pool| cluster.takes_tokens(pool));
    for (name, settings) in &cluster.spec.nodes {
        // Each hint takes a search through all names, so none is made for a fault that would not be shown.
        if faults.0.len() >= MAX_PROBLEMS {
            return;
        }
        let path = format!("spec.nodes.{name}");
        let node = by_name.get(name);
        let meant = endings.get(name.as_str()).copied();
        let for_control_plane =
            [&settings.api_server, &settings.controller_manager, &settings.scheduler, &settings.etcd];
        if node.is_none() && (!others_may_join || meant.is_some()) {
            let meant = meant.or_else(|| yaml::nearest(name.as_str(), nodes.iter().map(|node| node.name.as_str())));
            let cure = meant.map_or("remove this entry".into(), |meant| {
                format!("did you mean {meant}? If it has left, remove this entry")
            });
            faults.add(path, format!("the file has no node {name}"), cure);
        } else if !node.is_some_and(|node| node.is_control_plane()) && !for_control_plane.into_iter().all(is_default) {
            faults.add(path, format!("{name} is a worker, and runs no control plane"), "remove those settings");
        }
    }
}

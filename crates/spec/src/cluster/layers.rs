//! Merges the settings for the whole cluster, for a group and for one node into those that a node gets.

use std::collections::BTreeMap;

use super::{Cluster, ExtraFile, Files, NodeDecl, NodeSettings, Tuning, is_default, merge, tuning_field};
use crate::Name;
use crate::node::Component;

/// A layer holds the settings of one block of the cluster file.
pub(super) struct Layer<'a> {
    pub path: String,
    pub components: Vec<(Component, &'a Tuning)>,
    pub files: &'a Files,
}

impl<'a> Layer<'a> {
    pub fn tuning(&self, component: Component) -> Option<&'a Tuning> {
        self.components.iter().find(|(own, _)| *own == component).map(|(_, tuning)| *tuning)
    }
}

macro_rules! layer {
    ($path:expr, $block:expr $(, $component:ident: $field:ident)*) => {
        Layer {
            path: $path.into(),
            components: vec![
                $((Component::$component, &$block.$field),)*
                (Component::Kubelet, &$block.kubelet),
                (Component::KubeProxy, &$block.kube_proxy),
                (Component::Containerd, &$block.containerd),
                (Component::CoreDns, &$block.coredns),
            ],
            files: &$block.files,
        }
    };
    (control_plane $path:expr, $block:expr) => {
        layer!($path, $block, ApiServer: api_server, ControllerManager: controller_manager, Scheduler: scheduler, Etcd: etcd)
    };
}

impl Cluster {
    fn pool_layer(&self, index: usize) -> Layer<'_> {
        layer!(format!("spec.pools.{index}"), self.spec.pools[index])
    }

    fn node_layer<'a>((name, settings): (&Name, &'a NodeSettings)) -> Layer<'a> {
        layer!(control_plane format!("spec.nodes.{name}"), settings)
    }

    pub(super) fn layers(&self) -> Vec<Layer<'_>> {
        let mut layers =
            vec![layer!("spec", self.spec), layer!(control_plane "spec.controlPlane", self.spec.control_plane)];
        layers.extend((0..self.spec.pools.len()).map(|index| self.pool_layer(index)));
        layers.extend(self.spec.nodes.iter().map(Self::node_layer));
        layers
    }

    /// Returns a node's entry under `nodes`. A stand-in without an entry gets that of the node that it stands in for.
    pub fn node_settings(&self, node: &Name) -> Option<(&Name, &NodeSettings)> {
        let nodes = &self.spec.nodes;
        nodes.get_key_value(node).or_else(|| nodes.get_key_value(&node.stands_in_for()?))
    }

    /// Returns the layers that apply to a node, from the widest (the whole cluster) to the narrowest (the node itself).
    pub(super) fn layers_of(&self, node: &NodeDecl<'_>) -> Vec<Layer<'_>> {
        let index = node.pool.and_then(|pool| self.spec.pools.iter().position(|other| other.name == pool.name));
        let group = match index {
            Some(index) => self.pool_layer(index),
            None => layer!(control_plane "spec.controlPlane", self.spec.control_plane),
        };
        [layer!("spec", self.spec), group]
            .into_iter()
            .chain(self.node_settings(&node.name).map(Self::node_layer))
            .collect()
    }

    /// Returns the blocks that set something for a node's component, each with its path, from the widest to the
    /// narrowest.
    fn blocks(&self, node: &NodeDecl<'_>, component: Component) -> Vec<(String, &Tuning)> {
        let layers = self.layers_of(node);
        let blocks = layers.iter().filter_map(|layer| {
            let tuning = layer.tuning(component).filter(|tuning| !is_default(*tuning))?;
            Some((format!("{}.{}", layer.path, tuning_field(component)), tuning))
        });
        blocks.collect()
    }

    /// Returns everything that the cluster file sets for a node's component, with the layers merged.
    pub fn tuning(&self, node: &NodeDecl<'_>, component: Component) -> Tuning {
        let mut all = Tuning::default();
        if component.is_kubernetes() {
            all.feature_gates.clone_from(&self.spec.feature_gates);
        }
        for (_, tuning) in self.blocks(node, component) {
            all.flags.extend(tuning.flags.clone());
            all.feature_gates.extend(tuning.feature_gates.clone());
            merge(&mut all.config, &tuning.config);
        }
        all
    }

    /// Returns the dotted path of each setting that the cluster file gives a node's component, the narrowest first.
    pub fn tuning_paths(&self, node: &NodeDecl<'_>, component: Component) -> Vec<String> {
        let mut paths = Vec::new();
        for (path, tuning) in self.blocks(node, component).into_iter().rev() {
            paths.extend(tuning.flags.keys().map(|name| format!("{path}.flags.{name}")));
            paths.extend(tuning.feature_gates.keys().map(|name| format!("{path}.featureGates.{name}")));
            paths.extend(tuning.config.keys().map(|name| format!("{path}.config.{name}")));
        }
        if component.is_kubernetes() {
            paths.extend(self.spec.feature_gates.keys().map(|name| format!("spec.featureGates.{name}")));
        }
        paths
    }

    pub fn files(&self, node: &NodeDecl<'_>) -> BTreeMap<&String, &ExtraFile> {
        self.layers_of(node).into_iter().flat_map(|layer| layer.files).collect()
    }

    /// Returns the dotted path of the block of `files` that gives a node the most entries.
    pub fn files_path(&self, node: &NodeDecl<'_>) -> String {
        let fullest = self.layers_of(node).into_iter().max_by_key(|layer| layer.files.len());
        fullest.map_or("spec".into(), |layer| format!("{}.files", layer.path))
    }

    pub fn is_tuned(&self) -> bool {
        let mut blocks = self.layers().into_iter().flat_map(|layer| layer.components);
        !self.spec.feature_gates.is_empty() || blocks.any(|(_, tuning)| !is_default(tuning))
    }
}

//! The sizes that a cluster file must keep to, because the cluster stores a copy of it.

use super::Cluster;
use super::validate::Faults;

/// Kubernetes refuses a ConfigMap that holds more than this.
pub const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;
/// The record of the applied file shares its ConfigMap with the lock.
const MAX_RECORD_BYTES: usize = 1000 << 10;
/// The operator's resource repeats the file in an annotation, and Kubernetes allows 256 KiB for all annotations.
const MAX_RESOURCE_BYTES: usize = 255 << 10;

impl Cluster {
    /// Returns the size of this file as the cluster records it: in JSON, with its defaults.
    pub fn recorded_bytes(&self) -> usize {
        serde_json::to_vec(self).map_or(0, |json| json.len())
    }

    /// Returns the dotted path of the largest entry of `files` that has `content`.
    pub fn largest_inline_file(&self) -> Option<String> {
        let layers = self.layers();
        let entries = layers.iter().flat_map(|layer| layer.files.iter().map(move |(name, file)| (layer, name, file)));
        let sizes = entries.filter_map(|(layer, name, file)| Some((file.content.as_ref()?.len(), layer, name)));
        let (_, layer, name) = sizes.max_by_key(|(size, ..)| *size)?;
        Some(format!("{}.files.{name}", layer.path))
    }
}

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let (limit, holder) = match cluster.spec.operator.enabled {
        true => (MAX_RESOURCE_BYTES, "the operator's Cluster resource"),
        false => (MAX_RECORD_BYTES, "the cluster's record of it"),
    };
    let size = cluster.recorded_bytes();
    if size <= limit {
        return;
    }
    let cause = format!(
        "this file takes {} KiB in {holder}, which is over the limit of {} KiB",
        size.div_ceil(1024),
        limit >> 10
    );
    let cure = "move large `content` into files beside this one and name them with `from`, or shorten the file";
    faults.add(cluster.largest_inline_file().unwrap_or("spec".into()), cause, cure);
}

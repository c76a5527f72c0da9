//! The sizes that a cluster file must keep to, because the cluster stores a copy of it.

use super::Cluster;

/// Kubernetes refuses a ConfigMap that holds more than this.
pub const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;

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

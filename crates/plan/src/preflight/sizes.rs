//! Refuses a file whose content would not fit where the cluster keeps it or sends it.
//!
//! The sizes are worked out from the file alone, because they must be known before there are keys or machines.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::cluster::{ExtraFile, MAX_CONFIG_MAP_BYTES, NodeDecl};
use kubestead_spec::node::Component;
use serde_json::json;

use crate::{Desired, Observed, Refusal};

/// The bytes reserved in the cluster's record for the seal and whatever else it holds beside the file and the lock.
const REST_OF_RECORD: usize = 8 << 10;
/// The bytes reserved in a pool's template for Kubestead's own settings, binaries and certificates.
const REST_OF_TEMPLATE: usize = 24 << 10;
/// The bytes reserved in a generation for Kubestead's own settings and the cluster's keys.
const REST_OF_GENERATION: usize = 256 << 10;

/// How many times the text in a signed document is escaped. Such a document is JSON inside JSON.
const SIGNED: usize = 2;

/// Returns the size of a text after it has been escaped as a JSON string `times` times.
fn escaped_size(text: &str, times: usize) -> usize {
    let doubled = 1 << (times - 1);
    let size_of = |byte: u8| match byte {
        b'"' | b'\\' => 2 * doubled,
        b'\n' | b'\r' | b'\t' | 0x08 | 0x0c => doubled + 1,
        0..0x20 => doubled + 5,
        _ => 1,
    };
    text.bytes().map(size_of).sum()
}

/// The sizes of the user's content in signed documents.
struct Sizes<'a> {
    desired: &'a Desired,
    /// A cache of sizes, since many nodes share a file. The key is the text's address in memory and how often it is
    /// escaped.
    known: BTreeMap<(*const str, usize), usize>,
}

impl<'a> Sizes<'a> {
    fn text(&mut self, text: &'a str, times: usize) -> usize {
        *self.known.entry((text, times)).or_insert_with(|| escaped_size(text, times))
    }

    fn named_file(&mut self, name: &str, times: usize) -> usize {
        self.desired.files.get(name).map_or(0, |content| self.text(content.expose(), times))
    }

    /// Returns the total size of the entries of `files` that have `from`.
    fn secret_files(&mut self, node: &NodeDecl<'_>, times: usize) -> usize {
        let files = self.desired.cluster.files(node);
        files.values().filter_map(|file| file.from.as_ref()).map(|name| self.named_file(name, times)).sum()
    }

    /// Returns the total size of what is not secret, and so is published with a pool: inline files, settings and
    /// registries' CAs.
    fn public_parts(&mut self, node: &NodeDecl<'_>) -> usize {
        let cluster = &self.desired.cluster;
        let mut size = 0;
        for (name, ExtraFile { content, .. }) in cluster.files(node) {
            size += name.len() + self.text(content.as_deref().unwrap_or_default(), SIGNED);
        }
        for name in cluster.spec.registries.values().filter_map(|registry| registry.ca_file.as_ref()) {
            size += self.named_file(name, SIGNED);
        }
        let settings = Component::ALL.map(|component| cluster.tuning(node, component));
        size + escaped_size(&json!(settings).to_string(), SIGNED - 1)
    }
}

fn kibibytes(bytes: usize) -> usize {
    bytes.div_ceil(1024)
}

fn check_record(desired: &Desired) -> Result<(), Refusal> {
    let size = desired.cluster.recorded_bytes() + desired.lock.to_yaml().len();
    let limit = MAX_CONFIG_MAP_BYTES - REST_OF_RECORD;
    if size <= limit {
        return Ok(());
    }
    let cause = format!(
        "this file and cluster.lock take {} KiB in the cluster's record, which is over the limit of {} KiB",
        kibibytes(size),
        kibibytes(limit)
    );
    let cure = "move large `content` into files beside this one and name them with `from`, or shorten the file";
    Err(Refusal::new(cause, cure).at(desired.cluster.largest_inline_file().unwrap_or("spec".into())))
}

/// Refuses a pool whose templates would not fit in its ConfigMap, which holds one template for each architecture of the
/// control plane.
fn check_template(sizes: &mut Sizes<'_>, node: &NodeDecl<'_>, path: String, arches: usize) -> Result<(), Refusal> {
    let size = sizes.public_parts(node);
    let limit = MAX_CONFIG_MAP_BYTES / arches - REST_OF_TEMPLATE;
    if size <= limit {
        return Ok(());
    }
    let cause = format!(
        "inline files and settings take {} KiB in this pool's published template, which is over the limit of {} KiB",
        kibibytes(size),
        kibibytes(limit)
    );
    Err(Refusal::new(cause, "move large `content` into files beside this one and name them with `from`").at(path))
}

fn check_generation(sizes: &mut Sizes<'_>, node: &NodeDecl<'_>, held_for_pools: usize) -> Result<(), Refusal> {
    let pool_files = if node.is_control_plane() { held_for_pools } else { 0 };
    let size = sizes.public_parts(node) + sizes.secret_files(node, SIGNED) + pool_files;
    // A generation travels in one message of the agent protocol.
    let limit = kubestead_protocol::MAX_JSON - REST_OF_GENERATION;
    if size <= limit {
        return Ok(());
    }
    let shared = if pool_files > 0 { ", with those that it holds for pools that machines may join," } else { "" };
    let cause = format!(
        "the files of {}{shared} take {} KiB in its configuration, which is over the limit of {} KiB",
        node.name,
        kibibytes(size),
        kibibytes(limit)
    );
    let cure = "give each group only the files that it reads, and bring large data in an image or with `prepare`";
    Err(Refusal::new(cause, cure).at(sizes.desired.cluster.files_path(node)))
}

pub(super) fn check(desired: &Desired, observed: &Observed) -> Result<(), Refusal> {
    check_record(desired)?;
    let cluster = &desired.cluster;
    let arches: BTreeSet<_> = cluster.control_plane_nodes().iter().map(|name| observed.arch(name)).collect();
    let mut sizes = Sizes { desired, known: BTreeMap::new() };
    let mut held_for_pools = 0;
    for (index, pool) in cluster.spec.pools.iter().enumerate() {
        let any_node = NodeDecl { name: pool.name.clone(), pool: Some(pool), host: None };
        check_template(&mut sizes, &any_node, format!("spec.pools.{index}"), arches.len().max(1))?;
        check_generation(&mut sizes, &any_node, 0)?;
        if cluster.takes_tokens(pool) {
            // The control plane keeps a pool's secret files in one JSON file of its own, so they are escaped once more.
            held_for_pools += sizes.secret_files(&any_node, SIGNED + 1);
        }
    }
    for node in &cluster.nodes() {
        if node.is_control_plane() || cluster.node_settings(&node.name).is_some() {
            check_generation(&mut sizes, node, held_for_pools)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_escaped_size_is_that_of_real_json() {
        let text = "plain é \" \\ \n \r \t \u{8} \u{c} \u{1} \u{7f}";
        let mut escaped = text.to_owned();
        for times in 1..=3 {
            let quoted = json!(escaped).to_string();
            escaped = quoted[1..quoted.len() - 1].to_owned();
            assert_eq!(escaped_size(text, times), escaped.len(), "{times}");
        }
    }
}

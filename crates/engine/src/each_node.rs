//! Works on many nodes at once.

use anyhow::{Context, Result};
use futures::stream;
use futures::stream::StreamExt;
use kubestead_spec::Name;

use crate::failure::summarise;

/// The number of nodes that are worked on at once.
pub const PARALLEL: usize = 64;

pub async fn on_each(nodes: &[Name], work: impl AsyncFn(&Name) -> Result<()>) -> Result<()> {
    let work = async |node| work(node).await.with_context(|| format!("on {node}"));
    summarise(stream::iter(nodes).map(work).buffered(PARALLEL).filter_map(async |result| result.err()).collect().await)
}

//! Lists what a generation has put on the host, for the code that removes it again.

use anyhow::Result;
use kubestead_spec::node::NodeSpec;

use crate::{Root, facts};

/// Returns the paths of a generation's files, units and certificates, and of the tools that are not the host's own.
pub(crate) fn paths(root: &Root, spec: &NodeSpec) -> Result<Vec<String>> {
    // No path depends on the MTU, so any value will do.
    let rendered = kubestead_render::render(spec, &facts::measure(root, Some(1500)))?;
    let leaves = spec.certificates.iter().flat_map(|certificates| &certificates.leaves);
    let leaves = leaves.flat_map(|leaf| [leaf.cert_path(), leaf.key_path()]);
    let tools = rendered.tools.into_keys().filter(|path| root.may_write_tool(path));
    Ok(rendered.files.into_keys().chain(leaves).chain(tools).collect())
}

//! The steps that give nodes the images from `image load`.

use kubestead_spec::cluster::NodeDecl;

use crate::planner::picture::Picture;
use crate::planner::wanted::Wanted;
use crate::{Observed, Operation, Step};

/// Returns the nodes that lack some of the loaded images. Only a node that was configured before this plan, and has not
/// been retired, counts.
pub fn lacking<'n>(wanted: &Wanted<'_>, picture: &Picture<'_>, nodes: &[&'n NodeDecl<'n>]) -> Vec<&'n NodeDecl<'n>> {
    let observed = picture.observed;
    let Some((_, loaded)) = observed.loaded_images(wanted.cluster) else { return Vec::new() };
    let lacks_some = |node: &&NodeDecl<'_>| {
        let Some(report) = picture.report(&node.name) else { return false };
        let takes_images = report.generation.is_some() && !report.status.paused && !observed.is_joined(&node.name);
        takes_images && loaded.iter().any(|image| !report.images.contains(image))
    };
    nodes.iter().copied().filter(lacks_some).collect()
}

/// Returns a step for each of these nodes that can run the loaded images, if there are any.
pub fn copy(wanted: &Wanted<'_>, observed: &Observed, nodes: &[&NodeDecl<'_>]) -> Vec<Step> {
    let Some((holder, _)) = observed.loaded_images(wanted.cluster).filter(|(_, images)| !images.is_empty()) else {
        return Vec::new();
    };
    let receivers = nodes.iter().map(|node| &node.name).filter(|name| observed.arch(name) == observed.arch(&holder));
    let reason = "the other nodes have images from `image load`";
    receivers.map(|name| Step::new(Operation::CopyImages(name.clone()), reason)).collect()
}

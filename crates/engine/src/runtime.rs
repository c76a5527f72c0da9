//! Reaches the container runtime on a node.

use anyhow::{Result, ensure};
use kubestead_spec::BadInput;
use kubestead_spec::cluster::Cluster;
use kubestead_sys::ctr::Ctr;

/// Returns the `ctr` that reaches the images on the cluster's nodes, or refuses a runtime that takes no archives.
pub fn ctr_of(cluster: &Cluster) -> Result<Ctr> {
    let cure = "push the image to a registry that the nodes reach";
    ensure!(cluster.takes_images(), BadInput::new("only containerd takes image archives", cure));
    Ok(Ctr::new(cluster.runtime_socket()))
}

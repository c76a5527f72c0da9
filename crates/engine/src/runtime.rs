//! Reaches the container runtime on a node.

use anyhow::{Result, ensure};
use kubestead_spec::cluster::Cluster;
use kubestead_spec::{BadInput, layout};

/// Returns the start of a `ctr` command line that reaches a node's images. The socket's path needs no quotes.
pub fn ctr_command(cluster: &Cluster) -> Result<String> {
    let cure = "push the image to a registry that the nodes reach";
    ensure!(cluster.takes_images(), BadInput::new("only containerd takes image archives", cure));
    let socket = cluster.runtime_socket().unwrap_or(layout::CONTAINERD_SOCKET);
    Ok(format!("{}/ctr --address={socket} --namespace=k8s.io", layout::BIN))
}

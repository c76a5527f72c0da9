//! The binaries that a control-plane node keeps for the operator, beyond those of its generations.

use std::path::PathBuf;

use anyhow::Result;
use kubestead_protocol::stock_digest;
use kubestead_spec::lock::Artifact;
use kubestead_spec::{Digest, Name, layout};
use kubestead_sys::files;
use kubestead_sys::store::Store;

use crate::Root;

fn mark(root: &Root) -> PathBuf {
    root.at(layout::OPERATOR_CACHE).join("stock")
}

pub(crate) fn digest(root: &Root) -> Option<Digest> {
    std::fs::read_to_string(mark(root)).ok()?.parse().ok()
}

pub(crate) fn keep(root: &Root, binaries: &[(Name, Artifact)]) -> Result<()> {
    let folder = root.at(layout::OPERATOR_CACHE);
    let Some(digest) = stock_digest(binaries) else { return files::remove(&folder) };
    files::remove(&mark(root))?;
    files::make_private_folder(&folder)?;
    let stock = Store::new(folder.join("store"));
    binaries.iter().try_for_each(|(name, file)| stock.share(&root.store(), name, file))?;
    stock.retain(|stocked| binaries.iter().any(|(_, file)| file.sha256 == *stocked))?;
    files::write(&mark(root), digest.to_string(), files::PUBLIC)
}

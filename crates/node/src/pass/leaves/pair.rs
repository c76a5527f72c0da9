//! A certificate and its key on disk. They are two files, except that the kubelet's are one file behind a symlink.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use kubestead_spec::node::Leaf;
use kubestead_spec::{Secret, layout};
use kubestead_sys::files;

use crate::Root;

/// The contents of the certificate's file and the key's file. For a kubelet's pair, both are the same.
#[derive(Clone, PartialEq)]
pub(super) struct Pair {
    pub certificate: Secret,
    pub key: Secret,
}

/// Returns the file that a kubelet certificate's symlink points to. The kubelet refuses to rotate a certificate that is
/// not behind a symlink.
fn target(root: &Root, leaf: Leaf) -> Option<PathBuf> {
    Some(root.at(layout::KUBELET_PKI).join(fs::read_link(root.at(leaf.cert_path())).ok()?))
}

impl Pair {
    pub fn new(leaf: Leaf, certificate: &str, key: &Secret) -> Self {
        let both = Secret::new(format!("{certificate}{}", key.expose()));
        if leaf.is_kubelets() {
            Self { certificate: both.clone(), key: both }
        } else {
            Self { certificate: Secret::new(certificate), key: key.clone() }
        }
    }

    /// Reads a pair from disk. A file that cannot be read counts as empty.
    pub fn read(root: &Root, leaf: Leaf) -> Self {
        let read = |path: &Path| Secret::new(fs::read_to_string(path).unwrap_or_default());
        if leaf.is_kubelets() {
            let both = read(&target(root, leaf).unwrap_or_default());
            return Self { certificate: both.clone(), key: both };
        }
        Self { certificate: read(&root.at(leaf.cert_path())), key: read(&root.at(leaf.key_path())) }
    }

    /// Writes the pair to disk. A kubelet's pair goes into a new, dated file behind the symlink, as the kubelet itself
    /// would write it.
    pub fn write(&self, root: &Root, leaf: Leaf) -> Result<()> {
        if !leaf.is_kubelets() {
            files::ensure(&root.at(leaf.key_path()), self.key.expose(), files::PRIVATE)?;
            return files::ensure(&root.at(leaf.cert_path()), self.certificate.expose(), files::PUBLIC).map(drop);
        }

        let name = format!("{}-{}.pem", leaf.name(), Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S"));
        let path = root.at(layout::KUBELET_PKI).join(name);
        files::write(&path, self.key.expose(), files::PRIVATE)?;
        files::ensure_link(&root.at(leaf.cert_path()), &path).map(drop)
    }

    /// Returns whether the pair is on disk with the right owner and mode.
    pub fn is_guarded(&self, root: &Root, leaf: Leaf) -> bool {
        let holds = |path: PathBuf, text: &Secret, mode| files::holds(&path, text.expose().as_bytes(), mode);
        match target(root, leaf) {
            Some(path) if leaf.is_kubelets() => holds(path, &self.key, files::PRIVATE),
            _ => {
                holds(root.at(leaf.key_path()), &self.key, files::PRIVATE)
                    && holds(root.at(leaf.cert_path()), &self.certificate, files::PUBLIC)
            }
        }
    }
}

/// Removes the kubelet's replaced certificate files, which each hold a key and which the kubelet never removes. The
/// newest file stays too, because the kubelet may be about to link to it.
pub(super) fn prune(root: &Root, leaf: Leaf) -> Result<()> {
    let folder = root.at(layout::KUBELET_PKI);
    let current = target(root, leaf);
    let mut dated = files::list(&folder)?;
    dated.retain(|name| name.starts_with(&format!("{}-2", leaf.name())) && name.ends_with(".pem"));
    dated.pop();
    dated
        .iter()
        .map(|name| folder.join(name))
        .filter(|path| Some(path) != current.as_ref())
        .try_for_each(|path| files::remove(&path))
}

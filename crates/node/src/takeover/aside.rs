//! The saved copy of kubeadm's files. The administrators' kubeconfigs, and static pods other than the control plane's,
//! stay where they are.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_spec::kubeadm::{ASIDE, KUBELET_CONFIG, manifest};
use kubestead_spec::layout::{KUBECONFIGS, KUBELET_DATA, KUBELET_PKI, PKI};
use kubestead_spec::node::Component;
use kubestead_sys::files;

use crate::Root;

/// Returns the paths of kubeadm's that a generation overwrites.
fn shared() -> impl Iterator<Item = String> {
    let kubeconfigs = ["kubelet", "controller-manager", "scheduler"].map(|name| format!("{KUBECONFIGS}/{name}.conf"));
    [PKI, KUBELET_PKI].map(String::from).into_iter().chain(kubeconfigs)
}

/// Returns the paths of the files that would start kubeadm's processes again.
fn starting() -> impl Iterator<Item = String> {
    let of_kubelet = ["kubeadm-flags.env", "instance-config.yaml"].map(|name| format!("{KUBELET_DATA}/{name}"));
    of_kubelet.into_iter().chain([KUBELET_CONFIG.into()]).chain(Component::CONTROL_PLANE.map(manifest))
}

/// Copies a file or folder, and keeps symlinks and the modes and owners of files. A symlink to a folder is copied as
/// that folder, since the folder's contents will change.
fn copy(from: &Path, to: &Path) -> Result<()> {
    let Some(found) = files::optional(from.symlink_metadata())? else { return Ok(()) };
    if from.is_dir() {
        files::make_folder(to)?;
        return files::list(from)?.iter().try_for_each(|name| copy(&from.join(name), &to.join(name)));
    }
    if found.is_symlink() {
        return files::ensure_link(to, &fs::read_link(from)?).map(drop);
    }
    let content = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
    files::write(to, content, found.permissions().mode() & 0o7777)?;
    Ok(std::os::unix::fs::chown(to, Some(found.uid()), Some(found.gid()))?)
}

pub(super) fn has(root: &Root, path: &str) -> bool {
    Root(root.at(ASIDE)).at(path).symlink_metadata().is_ok()
}

/// Saves the copy, which appears complete or not at all. A copy from an earlier cluster on this host is kept beside it.
pub(super) fn save(root: &Root) -> Result<()> {
    let aside = root.at(ASIDE);
    let new = Root(root.at(format!("{ASIDE}.partial")));
    files::remove(&new.0)?;
    files::make_private_folder(&new.0)?;
    shared().chain(starting()).try_for_each(|path| copy(&root.at(&path), &new.at(&path)))?;
    if aside.exists() {
        fs::rename(&aside, root.at(format!("{ASIDE}.{}", Timestamp::now().as_millisecond())))?;
    }
    Ok(fs::rename(&new.0, &aside).and_then(|()| files::sync_parent(&aside))?)
}

pub(super) fn clear(root: &Root) -> Result<()> {
    for path in starting().filter(|path| has(root, path)).map(|path| root.at(path)) {
        files::remove(&path)?;
        files::sync_parent(&path)?;
    }
    Ok(())
}

pub(super) fn put_back(root: &Root) -> Result<()> {
    ensure!(has(root, KUBELET_CONFIG), "their copy in {ASIDE} is gone");
    let aside = Root(root.at(ASIDE));
    shared().chain(starting()).try_for_each(|path| copy(&aside.at(&path), &root.at(&path)))
}

/// Removes the copy. Call this only once all its files are back in place.
pub(super) fn discard(root: &Root) -> Result<()> {
    files::remove(&root.at(ASIDE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_come_back_as_they_were_and_those_of_others_never_move() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(folder.path().into());
        let key = root.at(format!("{PKI}/etcd/ca.key"));
        let link = root.at(format!("{KUBELET_PKI}/current.pem"));
        let others = ["/etc/kubernetes/admin.conf", "/etc/kubernetes/manifests/kube-vip.yaml"];
        let moved = [KUBELET_CONFIG.to_owned(), manifest(Component::Etcd)];
        for path in moved.iter().map(String::as_str).chain(others) {
            files::write(&root.at(path), path, files::PUBLIC).unwrap();
        }
        files::write(&key, "theirs", files::PRIVATE).unwrap();
        files::ensure_link(&link, "old.pem".as_ref()).unwrap();
        files::write(&root.at(ASIDE).join("earlier"), "", files::PUBLIC).unwrap();

        save(&root).and_then(|()| clear(&root)).unwrap();
        assert!(moved.iter().all(|path| !root.at(path).exists() && has(&root, path)));
        assert!(others.iter().all(|path| root.at(path).exists() && !has(&root, path)));
        files::write(&key, "ours", files::PUBLIC).unwrap();
        files::ensure_link(&link, "new.pem".as_ref()).unwrap();

        put_back(&root).and_then(|()| discard(&root)).unwrap();
        assert!(moved.iter().all(|path| files::holds(&root.at(path), path.as_bytes(), files::PUBLIC)));
        assert!(files::holds(&key, b"theirs", files::PRIVATE));
        assert_eq!(fs::read_link(&link).unwrap(), Path::new("old.pem"));
        let lib = root.at("/var/lib");
        assert!(files::list(&lib).unwrap().iter().any(|name| lib.join(name).join("earlier").exists()));
        assert!(put_back(&root).is_err());
    }
}

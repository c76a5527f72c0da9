//! Measures the file systems that the node writes to.

use std::os::unix::fs::MetadataExt;

use kubestead_protocol::{Disk, Fault, FaultKind};
use kubestead_render::unit_path;
use kubestead_spec::disk::{FOLDERS, FileSystem};
use rustix::fs::StatVfsMountFlags;

use crate::Root;

fn file_system(root: &Root, folder: &str) -> Option<FileSystem> {
    let path = root.at(folder);
    let space = rustix::fs::statvfs(&path).ok()?;
    Some(FileSystem {
        device: path.metadata().ok()?.dev(),
        folders: vec![folder.into()],
        size: space.f_blocks.saturating_mul(space.f_frsize),
        free: space.f_bavail.saturating_mul(space.f_frsize),
        inodes: space.f_files,
        free_inodes: space.f_ffree,
        read_only: space.f_flag.contains(StatVfsMountFlags::RDONLY),
    })
}

fn file_systems(root: &Root) -> Vec<FileSystem> {
    let mut all = Vec::new();
    for (folder, user) in FOLDERS {
        // A host may have the folder of a component that it does not run.
        if user.is_none_or(|component| root.at(unit_path(component)).exists())
            && let Some(found) = file_system(root, folder)
        {
            found.add_to(&mut all);
        }
    }
    all
}

/// Returns each file system once, with those of the node's folders that lie on it.
pub(crate) fn measure(root: &Root) -> Vec<Disk> {
    let disk = |FileSystem { folders, size, free, inodes, free_inodes, .. }: FileSystem| Disk {
        folders,
        size,
        free,
        inodes,
        free_inodes,
    };
    file_systems(root).into_iter().map(disk).collect()
}

/// Returns a fault for each file system that takes no more writes.
pub(crate) fn faults(root: &Root) -> Vec<Fault> {
    let fault = |disk: &FileSystem| {
        let found = disk.fault()?;
        let mut users = FOLDERS.into_iter().filter(|(folder, _)| disk.folders.iter().any(|held| held == *folder));
        let component = users.find_map(|(_, user)| user);
        Some(Fault { kind: FaultKind::Disk, component, cause: found.cause, cure: found.cure })
    };
    file_systems(root).iter().filter_map(fault).collect()
}

#[cfg(test)]
mod tests {
    use kubestead_spec::layout;
    use kubestead_spec::node::Component;
    use kubestead_sys::files;

    use super::*;

    #[test]
    fn the_folders_of_the_nodes_own_components_are_listed_by_file_system() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(folder.path().into());
        for path in [layout::ETCD_DATA, layout::KUBELET_DATA, layout::STATE] {
            files::make_folder(&root.at(path)).unwrap();
        }
        files::write(&root.at(unit_path(Component::Kubelet)), "", files::PUBLIC).unwrap();
        let disks = measure(&root);
        assert_eq!(disks.len(), 1);
        assert_eq!(disks[0].folders, [layout::KUBELET_DATA, layout::STATE]);
        assert!(disks[0].size > disks[0].free);
    }
}

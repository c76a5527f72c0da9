//! Fills the cache with what a test will need, so that the test does not spend its turn on downloads and builds.

use crate::{Lab, Programs, Servers};

/// Builds the root file system of the `local` provider's machines, which a [`Lab`] with no packages has too.
pub fn local_machines() {
    drop(Lab::up(0, &[]));
}

/// Builds the root file system of [`Servers`] with these packages.
pub fn servers(packages: &[&'static str]) {
    drop(Servers::up(0, packages));
}

/// Builds the root file system of the servers in a cloud's stand-in.
pub fn cloud_servers() {
    servers(crate::machines::CLOUD_PACKAGES);
}

/// Fetches the binaries of these versions of Kubernetes.
pub fn releases(versions: &[&str]) {
    for version in versions {
        Programs::of(version);
    }
}

//! The binaries that a simulated cluster is made of. Each is a line of text, and none is ever run.

use std::path::Path;

use kubestead_providers::artifacts::bundle;
use kubestead_sim::world;
use kubestead_spec::lock::Release;
use kubestead_sys::store::Store;

pub const OLD_VERSION: &str = "1.33.4";
pub const NEW_VERSION: &str = "1.34.3";

/// The names of the files that [`write`] makes.
pub(crate) const BUNDLE: &str = "bundle.tar";
pub(crate) const AGENT: &str = "agent";

fn stored_release(version: &str, store: &Store) -> Release {
    let mut release = world::release(version.parse().unwrap());
    for package in release.packages.values_mut() {
        for (name, artifact) in &mut package.binaries {
            *artifact = store.add(name, format!("# {name} {}\n", package.version).as_bytes()).unwrap();
        }
    }
    release
}

/// Writes the agent's binary, and a bundle with both versions of Kubernetes, into a folder.
pub(crate) fn write(folder: &Path) {
    let store = Store::new(folder.join("binaries"));
    let releases = [OLD_VERSION, NEW_VERSION].map(|version| stored_release(version, &store));
    bundle::write(&folder.join(BUNDLE), releases.into(), &store).unwrap();
    std::fs::write(folder.join(AGENT), "# the agent\n").unwrap();
}

//! Provides the real binaries of a release, for hosts that do not get them from `apply`.

use std::fs;
use std::path::{Path, PathBuf};

use kubestead_providers::artifacts::Cache;
use kubestead_spec::cluster::{Artifacts, Source, binaries_of};
use kubestead_spec::lock::{Arch, Release};
use serde_json::{Map, Value, json};

pub struct Programs(Release);

impl Programs {
    /// Fetches the binaries of a Kubernetes version from the source `packages`.
    pub fn of(version: &str) -> Self {
        let from = Artifacts { source: Source::Packages, ..Artifacts::default() };
        let cache = Cache::from_environment().unwrap();
        let release = cache.resolve(&from, version.parse().unwrap(), Arch::OURS);
        Self(tokio::runtime::Runtime::new().unwrap().block_on(release).unwrap())
    }

    pub fn path(&self, binary: &str) -> PathBuf {
        Cache::from_environment().unwrap().store().path(&binary.parse().unwrap(), &self.0.binary(binary).unwrap().1)
    }

    /// Hard-links or copies a binary into `folder`. The result may be the cache's own file, so nothing may change it.
    pub fn link(&self, binary: &str, folder: &Path) {
        let from = self.path(binary);
        let to = folder.join(binary);
        fs::create_dir_all(folder).unwrap();
        fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop)).unwrap();
    }

    /// Links each package's binaries into `folder/PACKAGE/bin`. Returns the versions, with the paths that `place` makes
    /// of each `folder/PACKAGE`.
    pub fn lay_out(&self, folder: &Path, place: impl Fn(&Path) -> String) -> Map<String, Value> {
        let package = |name: &str| {
            let binaries = binaries_of(&name.parse().unwrap());
            binaries.iter().for_each(|binary| self.link(binary, &folder.join(name).join("bin")));
            let version = self.0.binary(binaries[0]).unwrap().0.split(|c: char| !c.is_ascii_digit() && c != '.').next();
            (name.into(), json!({"version": version, "path": place(&folder.join(name))}))
        };
        ["kubernetes", "etcd", "containerd", "runc", "cni-plugins", "coredns"].into_iter().map(package).collect()
    }
}

//! Hashing everything that a control-plane host would build the cluster from, so that hosts can compare one hash.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kubestead_engine::workspace::{PullHost, read_cluster};
use kubestead_providers::beside;
use kubestead_spec::cluster::Cluster;
use kubestead_spec::{Diagnostic, Digest};
use kubestead_sys::files::{self, Stamp};
use kubestead_sys::store;
use serde_json::{Value, json};

use super::supply::Supply;

/// The limit on the nesting of folders. It exists only to end a loop of symbolic links.
const DEPTH: usize = 16;

pub(super) fn cluster(file: &Path) -> Result<Cluster> {
    let cluster = read_cluster(file)?.cluster;
    ensure!(
        cluster.is_pulled(),
        Diagnostic::new(format!("{} is for `kubestead apply`", file.display()), "give it `provider: {pull: {}}`")
    );
    Ok(cluster)
}

/// A cache of file hashes. A file is hashed again only after it has changed.
#[derive(Default)]
struct Hashes {
    known: BTreeMap<PathBuf, (Stamp, Digest)>,
    earlier: BTreeMap<PathBuf, (Stamp, Digest)>,
}

impl Hashes {
    fn of(&mut self, path: &Path, depth: usize) -> Result<Value> {
        let path = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
        if path.is_dir() {
            ensure!(depth > 0, "{} is nested too deeply", path.display());
            let entries = files::list(&path)?.into_iter().filter(|name| !name.starts_with('.'));
            return entries.map(|name| Ok(json!([name, self.of(&path.join(&name), depth - 1)?]))).collect();
        }
        ensure!(path.is_file(), "{} is not a plain file", path.display());
        let stamp = files::stamp(&path);
        let digest = match self.earlier.get(&path).filter(|(before, _)| *before == stamp) {
            Some((_, digest)) => *digest,
            None => store::measure(&path)?.sha256,
        };
        self.known.insert(path, (stamp, digest));
        Ok(json!(digest))
    }

    fn all(&mut self, file: &Path, cluster: &Cluster) -> Result<Vec<Value>> {
        self.earlier.append(&mut self.known);
        let lock = Some("cluster.lock").filter(|name| beside(file, name).exists());
        let hashes = cluster.named_paths().into_iter().chain(lock).map(|name| self.of(&beside(file, name), DEPTH));
        hashes.collect::<Result<_>>().inspect(|_| self.earlier.clear())
    }
}

pub(super) struct Inputs {
    pub supply: Supply,
    hashes: Hashes,
}

impl Inputs {
    pub fn new(supply: Supply) -> Self {
        Self { supply, hashes: Hashes::default() }
    }

    /// Returns the hash of all of this host's inputs. The cluster file's comments and layout do not affect it.
    pub fn digest(&mut self, host: &PullHost, cluster: &Cluster) -> Result<Digest> {
        self.supply.keep(cluster)?;
        let files = self.hashes.all(&host.file, cluster)?;
        let binaries = (self.supply.agent, self.supply.release());
        let all = json!([cluster, files, binaries, host.secrets.revision(), host.recipients]);
        Ok(Digest::of(all.to_string().as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_hashes_follow_every_named_file_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let mut hashes = Hashes::default();
        let file = folder.path().join("cluster.yaml");
        let spec = "{version: 1.34.3, provider: {pull: {}}, addons: [{name: app, manifests: [app]}], \
            network: {plugin: flannel, helm: {valuesFiles: [values.yaml]}}}";
        fs::write(folder.path().join("values.yaml"), "a: 1").unwrap();
        fs::write(
            &file,
            format!("{{apiVersion: kubestead.dev/v1, kind: Cluster, metadata: {{name: a}}, spec: {spec}}}"),
        )
        .unwrap();
        let cluster = cluster(&file).unwrap();
        assert!(hashes.all(&file, &cluster).unwrap_err().to_string().contains("cannot read"));
        let mut after = |name: &str, text: &str| {
            files::write(&folder.path().join(name), text, files::PUBLIC).unwrap();
            hashes.all(&file, &cluster).unwrap()
        };
        let first = after("app/deep/one.yaml", "1");
        assert_eq!(after("notes", "x"), first);
        assert_ne!(after("app/deep/one.yaml", "2"), first);
        assert_eq!(after("app/deep/one.yaml", "1"), first);
        assert_ne!(after("values.yaml", "a: 2"), first);
        assert_eq!(after("values.yaml", "a: 1"), first);
        assert_ne!(after("cluster.lock", "x"), first);
    }
}

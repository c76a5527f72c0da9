//! The locked programs that run on this machine: kubectl and Helm.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kubestead_spec::Name;
use kubestead_spec::lock::{Arch, HELM};

use crate::Engine;

impl Engine {
    /// Returns the path of a tool in the locked version, or else in the version that a run would lock. The tool is
    /// fetched if the cache lacks it.
    pub(crate) async fn tool(&self, name: &str) -> Result<PathBuf> {
        // Add-ons are applied concurrently, and the mutex lets one fetch serve them all.
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_turn, from, version) = (TURN.lock().await, self.workspace.artifacts(), self.cluster().spec.version);
        let mut release = match self.desired.locked(version, Arch::OURS) {
            Some(locked) => locked.clone(),
            None => self.cache.resolve(&from, version, Arch::OURS).await?,
        };
        self.cache.complete(&from, &mut release, &Vec::from_iter((name == HELM).then_some(HELM))).await?;
        let (name, store) = (name.parse::<Name>()?, self.cache.store());
        let (_, file) = release.binary(name.as_str()).with_context(|| format!("cluster.lock lacks {name}"))?;
        if !store.has(&name, &file) {
            self.fetch(&release).await?;
        }
        Ok(store.path(&name, &file))
    }
}

//! Locking binaries, and getting them onto nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use kubestead_plan::{Observed, Plan, operator};
use kubestead_protocol::{MAX_PIECE, Request, Response};
use kubestead_spec::lock::{Arch, Artifact, Lock, Release};
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_spec::{Name, Version};
use kubestead_sys::store::Store;
use tokio::sync::Mutex;

use crate::{Engine, Event};

/// Serializes fetching and copying binaries. Nodes are staged concurrently, and one fetch or copy serves them all.
static SUPPLY: Mutex<()> = Mutex::const_new(());

impl Engine {
    /// Writes the plan's releases to the lock. It keeps the releases that nodes still run, since a new node may have to
    /// start from one. In a restore it also keeps the cluster file's release.
    pub(super) async fn lock_artifacts(&self, plan: &Plan, observed: &Observed) -> Result<Lock> {
        let (from, mut lock, running) =
            (&self.workspace.artifacts(), self.desired.lock.clone(), BTreeSet::from_iter(observed.versions()));
        let is_needed = |version: &Version| {
            running.contains(version)
                || (self.restoring.is_some() && self.workspace.file.cluster.spec.version.admits(*version))
        };
        lock.releases.retain(|release| release.source == from.source && is_needed(&release.kubernetes));
        let mut chosen = BTreeMap::new();
        for (version, arch) in &plan.releases {
            let mut release = match self.desired.locked(*version, *arch) {
                Some(locked) => locked.clone(),
                // Every architecture gets the same patch version.
                None => self.cache.resolve(from, chosen.get(version).copied().unwrap_or(*version), *arch).await?,
            };
            chosen.insert(*version, release.kubernetes.into());
            lock.releases.retain(|other| *other != release);
            self.fit_etcd(&mut release).await?;
            self.cache.complete(from, &mut release, &self.desired.extras(*arch)).await?;
            lock.releases.push(release);
        }
        lock.releases.sort_by_key(|release| (release.kubernetes, release.arch));
        self.workspace.write_lock(&lock).map(|()| lock)
    }

    pub(super) async fn fetch_artifacts(&self, plan: &Plan) -> Result<()> {
        for release in plan.releases.iter().filter_map(|(version, arch)| self.desired.locked(*version, *arch)) {
            self.fetch(release).await?;
        }
        Ok(())
    }

    /// Fetches a release into the cache. The provider's seed is tried first, since it may have files that the source no
    /// longer offers.
    pub(crate) async fn fetch(&self, release: &Release) -> Result<()> {
        if let Some(seed) = self.provider.seed() {
            let mut seeded = release.binaries().filter(|(name, _, file)| seed.has(name, file));
            seeded.try_for_each(|(name, _, file)| self.cache.store().share(&seed, name, &file))?;
        }
        self.cache.fetch(&self.workspace.artifacts(), release).await
    }

    pub(super) fn agent(&self, arch: Arch) -> Result<Artifact> {
        self.desired.agents.get(&arch).map(|agent| agent.file).with_context(|| format!("there is no agent for {arch}"))
    }

    /// Puts the agent for an architecture into a store.
    pub(super) async fn supply_agent(&self, store: &Store, arch: Arch) -> Result<Name> {
        let (name, file, cache) = (Component::Agent.binary().parse()?, &self.agent(arch)?, self.cache.store());
        let _turn = SUPPLY.lock().await;
        if !cache.has(&name, file) {
            ensure!(
                self.cache.add_agent(&name, File::open(self.workspace.agent_file(arch))?)? == *file,
                "the agent's file changed during this run"
            );
        }
        store.share(&cache, &name, file).map(|()| name)
    }

    async fn missing(&self, node: &Name, wanted: &BTreeMap<Name, Artifact>) -> Result<BTreeMap<Name, u64>> {
        match self.links.call(node, &Request::Stage(wanted.clone()), &[]).await? {
            Response::Missing(missing) => {
                Ok(missing.into_iter().filter(|(name, _)| wanted.contains_key(name)).collect())
            }
            _ => bail!(kubestead_protocol::Error::Malformed),
        }
    }

    /// Sends what a node lacks of a spec's binaries, and only that.
    pub(super) async fn stage(&self, spec: &NodeSpec, release: &Release) -> Result<()> {
        self.send(&spec.name, spec.binaries.iter().map(|(name, binary)| (name.clone(), binary.file)).collect(), release)
            .await
    }

    pub(super) async fn stock(&self, node: &Name) -> Result<()> {
        for release in operator::stocked_releases(&self.desired) {
            let agent = (Component::Agent.binary().parse()?, self.agent(release.arch)?);
            self.send(
                node,
                release.binaries().map(|(name, _, file)| (name.clone(), file)).chain([agent]).collect(),
                release,
            )
            .await?;
        }
        self.links.tell(node, Request::Stock(operator::stock(&self.desired))).await
    }

    async fn send(&self, node: &Name, wanted: BTreeMap<Name, Artifact>, release: &Release) -> Result<()> {
        let store = self.cache.store();
        let mut missing = self.missing(node, &wanted).await?;
        if missing.is_empty() {
            return Ok(());
        }
        self.supply_agent(&store, release.arch).await?;
        let turn = SUPPLY.lock().await;
        if missing.keys().any(|name| !store.has(name, &wanted[name])) {
            self.fetch(release).await?;
        }
        if let Some(seed) = self.provider.seed().filter(|_| !self.links.is_forwarded(node)) {
            missing.keys().try_for_each(|name| seed.share(&store, name, &wanted[name]))?;
            drop(turn);
            missing = self.missing(node, &wanted).await?;
        } else {
            drop(turn);
        }
        for (name, offset) in missing {
            let mut sent = self.upload(node, &name, wanted[&name], offset).await;
            // The partial upload of an earlier run may be damaged. The node has deleted it by now, so start from the
            // beginning.
            if offset > 0
                && sent
                    .as_ref()
                    .is_err_and(|error| matches!(error.downcast_ref(), Some(kubestead_protocol::Error::Refused(_))))
            {
                sent = self.upload(node, &name, wanted[&name], 0).await;
            }
            sent.with_context(|| format!("cannot send {name}"))?;
        }
        Ok(())
    }

    pub(super) fn announce_upload(&self, node: &Name, what: &str, artifact: Artifact, offset: u64) {
        let reason = format!("sending {what} ({} MiB)", artifact.size.div_ceil(1 << 20));
        self.ui.event(Event::Waiting { target: node.as_str(), reason: &reason });
        if offset > 0 {
            self.ui.event(Event::Notice(&format!("{node}: resuming the upload of {what} from byte {offset}")));
        }
    }

    async fn upload(&self, node: &Name, name: &Name, artifact: Artifact, mut offset: u64) -> Result<()> {
        self.announce_upload(node, name.as_str(), artifact, offset);
        loop {
            let piece = self.cache.store().piece(name, &artifact, offset, MAX_PIECE)?;
            self.links.call(node, &Request::PutArtifact { name: name.clone(), artifact, offset }, &piece).await?;
            offset += piece.len() as u64;
            if offset >= artifact.size {
                return Ok(());
            }
        }
    }
}

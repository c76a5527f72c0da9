//! Locking binaries, and getting them onto nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use anyhow::{Context, Result, ensure};
use kubestead_plan::{Observed, Plan, adoption, operator};
use kubestead_protocol::{MAX_PIECE, call};
use kubestead_spec::lock::{Arch, Artifact, Lock, Release};
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_spec::{Name, Version};
use kubestead_sys::store::Store;

use crate::binaries::fetch_release;
use crate::run::Run;
use crate::ui::Event;

/// Writes the plan's releases to the lock. It keeps the releases that nodes still run, since a new node may have to
/// start from one. In a restore it also keeps the cluster file's release.
pub(super) async fn lock_artifacts(run: &Run, plan: &Plan, observed: &Observed) -> Result<Lock> {
    let from = &run.workspace.artifacts();
    let mut lock = run.desired.lock.clone();
    let running = BTreeSet::from_iter(observed.versions());
    let is_needed = |version: &Version| {
        running.contains(version)
            || (run.restoring.is_some() && run.workspace.file.cluster.spec.version.admits(*version))
    };
    lock.releases.retain(|release| release.source == from.source && is_needed(&release.kubernetes));
    let mut chosen = BTreeMap::new();
    for (version, arch) in &plan.releases {
        let mut release = match run.desired.locked(*version, *arch) {
            Some(locked) => locked.clone(),
            // Every architecture gets the same patch version.
            None => run.cache.resolve(from, chosen.get(version).copied().unwrap_or(*version), *arch).await?,
        };
        chosen.insert(*version, release.kubernetes.into());
        lock.releases.retain(|other| *other != release);
        fit_etcd(run, &mut release).await?;
        run.cache.complete(from, &mut release, &run.desired.extras(*arch)).await?;
        lock.releases.push(release);
    }
    lock.releases.sort_by_key(|release| (release.kubernetes, release.arch));
    run.workspace.write_lock(&lock).map(|()| lock)
}

pub(super) async fn fetch_artifacts(run: &Run, plan: &Plan) -> Result<()> {
    for release in plan.releases.iter().filter_map(|(version, arch)| run.desired.locked(*version, *arch)) {
        fetch_release(run, release).await?;
    }
    Ok(())
}

pub(super) fn agent_artifact(run: &Run, arch: Arch) -> Result<Artifact> {
    run.desired.agents.get(&arch).map(|agent| agent.file).with_context(|| format!("there is no agent for {arch}"))
}

/// Puts the agent for an architecture into a store.
pub(super) async fn supply_agent(run: &Run, store: &Store, arch: Arch) -> Result<Name> {
    let name = Component::Agent.binary().parse()?;
    let file = &agent_artifact(run, arch)?;
    let cache = run.cache.store();
    let _turn = run.supply.lock().await;
    if !cache.has(&name, file) {
        ensure!(
            run.cache.add_agent(&name, File::open(run.workspace.agent_file(arch))?)? == *file,
            "the agent's file changed during this run"
        );
    }
    store.share(&cache, &name, file).map(|()| name)
}

async fn missing_binaries(run: &Run, node: &Name, wanted: &BTreeMap<Name, Artifact>) -> Result<BTreeMap<Name, u64>> {
    let missing = run.links.ask(node, &call::stage(wanted.clone())).await?;
    Ok(missing.into_iter().filter(|(name, _)| wanted.contains_key(name)).collect())
}

/// Sends what a node lacks of a spec's binaries, and only that.
pub(super) async fn stage_binaries(run: &Run, spec: &NodeSpec, release: &Release) -> Result<()> {
    send_binaries(
        run,
        &spec.name,
        spec.binaries.iter().map(|(name, binary)| (name.clone(), binary.file)).collect(),
        release,
    )
    .await
}

pub(super) async fn stock_node(run: &Run, node: &Name) -> Result<()> {
    for release in operator::stocked_releases(&run.desired) {
        let agent = (Component::Agent.binary().parse()?, agent_artifact(run, release.arch)?);
        send_binaries(
            run,
            node,
            release.binaries().map(|(name, _, file)| (name.clone(), file)).chain([agent]).collect(),
            release,
        )
        .await?;
    }
    run.links.ask(node, &call::stock(operator::stock(&run.desired))).await
}

async fn send_binaries(run: &Run, node: &Name, wanted: BTreeMap<Name, Artifact>, release: &Release) -> Result<()> {
    let store = run.cache.store();
    let mut missing = missing_binaries(run, node, &wanted).await?;
    if missing.is_empty() {
        return Ok(());
    }
    supply_agent(run, &store, release.arch).await?;
    let turn = run.supply.lock().await;
    if missing.keys().any(|name| !store.has(name, &wanted[name])) {
        fetch_release(run, release).await?;
    }
    if let Some(seed) = run.provider.seed()
        && !run.links.is_forwarded(node)
    {
        missing.keys().try_for_each(|name| seed.share(&store, name, &wanted[name]))?;
        drop(turn);
        missing = missing_binaries(run, node, &wanted).await?;
    } else {
        drop(turn);
    }
    for (name, offset) in missing {
        let mut sent = upload_binary(run, node, &name, wanted[&name], offset).await;
        // The partial upload of an earlier run may be damaged. The node has deleted it by now, so start from the
        // beginning.
        if offset > 0
            && sent
                .as_ref()
                .is_err_and(|error| matches!(error.downcast_ref(), Some(kubestead_protocol::Error::Refused(_))))
        {
            sent = upload_binary(run, node, &name, wanted[&name], 0).await;
        }
        sent.with_context(|| format!("cannot send {name}"))?;
    }
    Ok(())
}

pub(super) fn announce_upload(run: &Run, node: &Name, what: &str, artifact: Artifact, offset: u64) {
    let reason = format!("sending {what} ({} MiB)", artifact.size.div_ceil(1 << 20));
    run.ui.event(Event::Waiting { target: node.as_str(), reason: &reason });
    if offset > 0 {
        run.ui.event(Event::Notice(&format!("{node}: resuming the upload of {what} from byte {offset}")));
    }
}

async fn upload_binary(run: &Run, node: &Name, name: &Name, artifact: Artifact, mut offset: u64) -> Result<()> {
    announce_upload(run, node, name.as_str(), artifact, offset);
    loop {
        let piece = run.cache.store().piece(name, &artifact, offset, MAX_PIECE)?;
        let length = piece.len() as u64;
        run.links.ask(node, &call::put_artifact(name.clone(), artifact, offset, piece)).await?;
        offset += length;
        if offset >= artifact.size {
            return Ok(());
        }
    }
}

/// Replaces a release's etcd if an adopted cluster needs another version. Every release that is locked for an
/// adopted cluster goes through this function.
pub(crate) async fn fit_etcd(run: &Run, release: &mut Release) -> Result<()> {
    match run.desired.secrets.as_ref().and_then(|secrets| adoption::etcd_instead(secrets, release)) {
        Some(version) => run.cache.with_etcd(&run.workspace.artifacts(), release, version).await,
        None => Ok(()),
    }
}

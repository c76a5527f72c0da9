//! The generation's binaries: from the store, else the provider's seed, else a control-plane node.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result, ensure};
use kubestead_protocol::{Channel, Request};
use kubestead_spec::Name;
use kubestead_spec::lock::Artifact;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::store::Store;
use tokio::task::spawn_blocking;

use crate::{Agent, Root, install, peers};

/// Those that neither the store nor the seed has.
pub(crate) async fn missing(root: &Root, wanted: BTreeMap<Name, Artifact>) -> Result<BTreeMap<Name, Artifact>> {
    let (store, seed) = (root.store(), root.seed());
    spawn_blocking(move || {
        let mut missing = BTreeMap::new();
        for (name, artifact) in wanted {
            if !store.has(&name, &artifact) && !store.borrow(&seed, &name, &artifact)? {
                missing.insert(name, artifact);
            }
        }
        Ok(missing)
    })
    .await?
}

pub(super) async fn keep(agent: &Agent, spec: &NodeSpec) -> Result<()> {
    let wanted = spec.binaries.iter().map(|(name, binary)| (name.clone(), binary.file)).collect();
    let store = agent.root.store();
    for (name, artifact) in missing(&agent.root, wanted).await? {
        // The running agent's own file outlives its name.
        if name.as_str() != Component::Agent.binary() || store.add(&name, File::open(install::OWN_BINARY)?)? != artifact
        {
            peers::ask_control_plane(agent, &spec.name, |channel| fetch(channel, &store, &name, artifact))
                .await
                .with_context(|| {
                    format!("the binary {name} is missing or damaged, and `kubestead apply` would send it")
                })?;
        }
        tracing::info!("put the binary {name} back");
    }
    Ok(())
}

async fn fetch(mut channel: Channel, store: &Store, name: &Name, artifact: Artifact) -> Result<()> {
    let mut offset = store.received(&artifact);
    loop {
        let request = Request::GetArtifact { name: name.clone(), artifact, offset };
        let (_, piece) = channel.call(&request, &[], peers::CALL).await?;
        let end = offset + piece.len() as u64;
        ensure!(end > offset || end == artifact.size, "the transfer of {name} stalled");
        let (store, name) = (store.clone(), name.clone());
        spawn_blocking(move || store.receive(&name, &artifact, offset, &piece)).await??;
        if end == artifact.size {
            return Ok(());
        }
        offset = end;
    }
}

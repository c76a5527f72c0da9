//! Restores the built-in objects that pods depend on, such as the `kube-dns` Service. `plan::objects::kept` says which
//! those are, and what they should be.
//!
//! Their metadata is watched, so a round in which nothing has changed sends no request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_k8s::{AnyObject, read};
use kubestead_kubeapi::{Client, Version, VersionWatches, refusal};
use kubestead_node::Agent;
use kubestead_pki::Secrets;
use kubestead_plan::objects::{self, APPLIED, Method, Write, covers, kept};
use kubestead_protocol::Duty;
use kubestead_spec::layout;
use serde_json::json;
use tokio::time::sleep;

use crate::failures::{Failures, Postponed};
use crate::lease::AgentLease;
use crate::{applied_config_map, record_repair, require_connection};

pub(crate) const DOING: &str = "restore the built-in objects";
const ROUND: Duration = Duration::from_secs(5);
/// The pause after a round that has failed, which keeps the lease free for others most of the time.
const RETRY: Duration = Duration::from_secs(15);

/// Everything that a comparison of the objects depends on.
#[derive(PartialEq)]
struct Snapshot {
    roster: Option<u64>,
    generation: Option<u64>,
    /// The versions of all objects that have our label, by their paths.
    versions: BTreeMap<String, Version>,
}

impl Snapshot {
    async fn take(agent: &Agent, watches: &mut VersionWatches) -> Result<Self> {
        let mut versions = BTreeMap::new();
        for (kind, list) in objects::lists() {
            for ((namespace, name), version) in watches.versions(&list).await?.iter() {
                let object = json!({"metadata": {"namespace": namespace, "name": name}});
                versions.extend(objects::path(kind, &object).map(|path| (path, version.clone())));
            }
        }
        let roster = agent.roster().map(|roster| roster.serial);
        Ok(Self { roster, generation: agent.generation().map(|generation| generation.number), versions })
    }

    /// Returns whether an object, and what it should be, are the same in both snapshots.
    fn agrees_with(&self, other: &Self, path: &str) -> bool {
        (self.roster, self.generation) == (other.roster, other.generation)
            && [APPLIED.0, path].into_iter().all(|path| self.versions.get(path) == other.versions.get(path))
    }
}

fn title(write: &Write) -> String {
    let AnyObject { kind, metadata, .. } = read(&write.body);
    format!("{kind} {}", metadata.title())
}

/// Returns the write for each object that agents keep.
async fn wanted(agent: &Agent, client: &Client) -> Result<Vec<Write>> {
    let applied = applied_config_map(client).await?;
    let (generation, roster) = agent.generation().zip(agent.roster()).context("this node is not configured yet")?;
    let text = generation.spec.file(layout::SECRETS).context("this node holds no secrets")?;
    // serde's own message could quote a secret.
    let secrets = Secrets::from_value(serde_json::from_str(text).ok().context("this node's secrets are damaged")?)?;
    Ok(kept::writes(&applied, &secrets, &roster))
}

async fn is_in_place(client: &Client, write: &Write) -> Result<bool> {
    Ok(client.get(&write.path).await?.is_some_and(|found| covers(&found, &write.body)))
}

async fn out_of_place(client: &Client, writes: Vec<Write>) -> Result<Vec<Write>> {
    let mut differing = Vec::new();
    for mut write in writes {
        let found = client.get(&write.path).await?;
        if let Some(found) = &found {
            kept::follow_scale(&mut write, found);
        }
        if !found.is_some_and(|found| covers(&found, &write.body)) {
            differing.push(write);
        }
    }
    Ok(differing)
}

/// Writes one object again, and never deletes it.
async fn restore(client: &Client, write: &Write) -> Result<()> {
    let invalid = match client.write(write.request()).await {
        Ok(()) if is_in_place(client, write).await? => return Ok(()),
        Ok(()) => None,
        Err(error) if refusal(&error) == Some(422) => Some(error),
        Err(error) => return Err(error),
    };
    // Server-side apply keeps the items that others have put into a list. A port whose number was edited is such an
    // item, and clashes with ours by its name. A merge patch replaces whole lists, and the apply then owns them again.
    let merge = Write { method: Method::Merge, ..write.clone() };
    client.write(merge.request()).await.map_err(|error| invalid.unwrap_or(error))?;
    client.write(write.request()).await?;
    ensure!(is_in_place(client, write).await?, "it has fields that are not ours; delete it, and it is made again");
    Ok(())
}

/// Restores what differs, and returns the titles of those objects. One that fails does not stop the others.
async fn restore_all(agent: &Agent, client: &Client) -> Result<Vec<String>> {
    // A run may have started and finished since the last look, and the lease may have brought a newer roster.
    let writes = out_of_place(client, wanted(agent, client).await?).await?;
    let mut restored = Vec::new();
    let mut fault = None;
    for write in &writes {
        match restore(client, write).await {
            Ok(()) => restored.push(title(write)),
            Err(error) => fault = fault.or(Some(anyhow!("{}: {}", title(write), error.root_cause()))),
        }
    }
    if !restored.is_empty() {
        record_repair(agent, format!("restored {}", restored.join(", ")));
    }
    fault.map_or(Ok(restored), Err)
}

struct ObjectReconciler<'a> {
    agent: &'a Arc<Agent>,
    client: Client,
    watches: VersionWatches,
    /// The last snapshot in which every object was in place.
    settled: Option<Snapshot>,
    /// The objects that the last round has restored.
    restored: Vec<String>,
}

impl ObjectReconciler<'_> {
    async fn round(&mut self) -> Result<()> {
        let restored_before = std::mem::take(&mut self.restored);
        let now = Snapshot::take(self.agent, &mut self.watches).await?;
        if self.settled.as_ref() == Some(&now) {
            return Ok(());
        }
        let mut writes = wanted(self.agent, &self.client).await?;
        // A watch that has not yet shown an object would not show its deletion as a change either.
        let shows_all = writes.iter().all(|write| now.versions.contains_key(&write.path));
        writes.retain(|write| !self.settled.as_ref().is_some_and(|settled| settled.agrees_with(&now, &write.path)));
        if out_of_place(&self.client, writes).await?.is_empty() {
            self.settled = shows_all.then_some(now);
            return Ok(());
        }
        let lease = AgentLease::take(self.agent).await?;
        self.restored = lease.briefly(restore_all(self.agent, &self.client)).await?;
        match self.restored.iter().find(|title| restored_before.contains(title)) {
            Some(title) => Err(anyhow!("something keeps changing {title}")),
            None => Ok(()),
        }
    }
}

pub(crate) async fn watch(agent: &Arc<Agent>) -> Result<()> {
    // The agents' own role is among the objects, so this cannot rely on it.
    let client = agent.api_as_admin().await?;
    let watches = VersionWatches::new(client.clone());
    let mut reconciler = ObjectReconciler { agent, client, watches, settled: None, restored: Vec::new() };
    let mut failures = Failures::new(agent, Duty::Objects, DOING);
    loop {
        let mut pause = ROUND;
        if agent.is_paused() {
            failures.clear();
        } else if !agent.is_leased() {
            let outcome = reconciler.round().await;
            if outcome.as_ref().is_err_and(|error| !error.is::<Postponed>()) {
                require_connection(&reconciler.client).await?;
                pause = RETRY;
            }
            failures.note(&outcome);
        }
        sleep(pause).await;
    }
}

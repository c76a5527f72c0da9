//! Takes scheduled backups, and keeps copies of the newest one on workers. The next backup's time follows from the last
//! one on disk, so a node that was off catches up.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use kubestead_node::{Agent, backup};
use kubestead_spec::backup::SCHEDULED;
use kubestead_spec::node::Component;
use tokio::time::sleep;

const POLL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(60);
/// The delay between one node's backup and the next node's, so that etcd's members are not all busy at once.
const STAGGER: SignedDuration = SignedDuration::from_secs(15);

/// Returns the scheduled time of the backup that is now due, if any. If the node has no scheduled backup yet, `since`
/// is used as the time of the last one.
fn due(agent: &Agent, since: Timestamp) -> Option<Timestamp> {
    let generation = agent.generation()?;
    let roster = agent.roster()?;
    let now = Timestamp::now();
    let schedule = &generation.spec.backup.as_ref()?.schedule;
    let place = roster.control_plane().position(|(name, _)| *name == generation.spec.name)?;
    let last =
        backup::list(agent.root()).ok()?.into_iter().rfind(|file| file.reason == SCHEDULED && file.taken_at <= now);
    let first = schedule.after(last.map_or(since.min(now), |file| file.taken_at))?;
    let passed = std::iter::successors(Some(first), |time| schedule.after(*time)).take_while(|time| *time <= now);
    let latest = passed.take(100_000).last()?;
    let own_turn = first + STAGGER * place as i32;
    (own_turn <= now).then_some(latest)
}

pub(crate) async fn on_schedule(agent: Arc<Agent>) {
    let mut since = Timestamp::now();
    let mut unsent = None;
    loop {
        sleep(POLL).await;
        if agent.generation().and_then(|running| running.spec.backup.as_ref()?.schedule.after(since)).is_none() {
            since = Timestamp::now();
            unsent = None;
            agent.upkeep().backup_fault = None;
            continue;
        }
        let owed = if agent.runs(Component::Etcd) { due(&agent, since) } else { None };
        if owed.is_none() && unsent.is_none() {
            continue;
        }
        let work = async {
            if let Some(due) = owed {
                unsent = Some((backup::make(&agent, Some(SCHEDULED)).await?.file, due));
            }
            if let Some((file, due)) = &unsent {
                backup::upload(&agent, file, Some(*due)).await.context("the last one is only on the node")?;
            }
            unsent = None;
            anyhow::Ok(())
        };
        let fault = work.await.err().map(|error| format!("{error:#}"));
        let before = std::mem::replace(&mut agent.upkeep().backup_fault, fault.clone());
        if let Some(fault) = fault {
            if before.as_ref() != Some(&fault) {
                agent.warn("BackupFailed", format!("a scheduled backup has failed: {fault}"));
            }
            sleep(RETRY).await;
        }
    }
}

/// Keeps the copies on workers up to date as backups are made and as workers come and go.
pub(crate) async fn keep_on_workers(agent: Arc<Agent>) {
    let mut last_fault = None;
    loop {
        sleep(if last_fault.is_some() { RETRY } else { POLL }).await;
        let fault = backup::spread(&agent).await.err().map(|error| format!("{error:#}"));
        if fault != last_fault
            && let Some(fault) = &fault
        {
            tracing::warn!("{fault}");
        }
        last_fault = fault;
    }
}

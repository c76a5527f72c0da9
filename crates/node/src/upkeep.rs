//! Maintains this node's etcd member: its database size, its alarms, and signs that its data is damaged.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use kubestead_backup::{Etcdctl, MemberStatus};
use kubestead_protocol::Space;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::process;
use tokio::time::{Instant, sleep};

use crate::membership::Turn;
use crate::{Agent, etcdctl};

const POLL: Duration = Duration::from_secs(5);
/// How often etcd is asked for its status while its database file keeps its size. Each query starts a process.
const ASK: Duration = Duration::from_secs(60);
const DEFAULT_QUOTA: u64 = 2 << 30;
/// Free pages below this many bytes are not worth the pause of a defragmentation.
const WASTE: u64 = 100 << 20;
/// The phrases that etcd and its database log when they give up on damaged files.
const DAMAGE: [&str; 12] = [
    "crc mismatch",
    "invalid database",
    "checksum error",
    "data inconsistency",
    "checkinitialhashkv failed",
    "failed to recover v3 backend",
    "failed to find database snapshot file",
    "failed to read wal",
    "freepages: failed",
    "assertion failed: page",
    "invalid freelist page",
    "was the raft log corrupted",
];

fn quota(spec: &NodeSpec) -> Option<u64> {
    match spec
        .components
        .etcd
        .as_ref()?
        .flags
        .get("quota-backend-bytes")
        .and_then(|bytes| bytes.last().parse::<i64>().ok())
    {
        None | Some(0) => Some(DEFAULT_QUOTA),
        Some(bytes) => Some(bytes.try_into().unwrap_or(u64::MAX)),
    }
}

fn measure(status: &MemberStatus, quota: u64) -> Space {
    Space {
        size: status.size,
        used: status.used,
        quota,
        alarm: status.alarms.iter().any(|(_, kind)| kind == "NOSPACE"),
    }
}

/// Returns the phrase from `DAMAGE` that a crashing member has logged, if any. Lines about data that has since been
/// replaced do not count.
async fn last_words(agent: &Agent) -> Option<String> {
    let data = agent.root.at(layout::ETCD_DATA).join("member").metadata().ok()?;
    let made = Timestamp::try_from(data.created().or(data.modified()).ok()?).ok()?.as_second() + 1;
    let since = format!("--since=@{}", made.max(Timestamp::now().as_second() - 60));
    let said = process::run(
        "journalctl",
        ["--quiet", "--output=cat", "--lines=3000", "--unit", &Component::Etcd.unit(), &since],
    )
    .await
    .ok()?
    .to_lowercase();
    let mut last_words = said.lines().filter(|line| line.contains("panic") || line.contains("fatal"));
    last_words.find_map(|line| DAMAGE.into_iter().find(|words| line.contains(words))).map(Into::into)
}

/// Defragments the member. It serves no requests meanwhile, so the lease limits this to one member at a time.
async fn shrink(agent: &Arc<Agent>, etcd: &Etcdctl, space: Space) -> Result<()> {
    let mut turn = Turn::take(agent).await?;
    if !space.alarm {
        ensure!(turn.is_unanimous(), "another control-plane node is away");
        etcd.tell(&["endpoint", "health", "--cluster"]).await?;
    }
    let work = async {
        etcdctl::hand_on_leadership().await?;
        etcd.tell_slowly(&["defrag"]).await
    };
    turn.during(work).await?;
    let message = format!("defragmented etcd, from {} to {} MiB", space.size >> 20, etcd.status().await?.size >> 20);
    agent.tell("Defragmented", message);
    Ok(())
}

async fn tend(agent: &Arc<Agent>, quota: u64) -> Result<()> {
    let etcd = Etcdctl::local();
    let inspect = async || {
        let status = etcd.status().await?;
        let own = status.alarms.iter().any(|(member, kind)| *member == status.member && kind == "CORRUPT");
        let mut upkeep = agent.upkeep();
        (upkeep.space, upkeep.damage) =
            (Some(measure(&status, quota)), own.then(|| "its hash differs from its peers'".into()));
        anyhow::Ok((measure(&status, quota), status))
    };
    let (mut space, mut status) = inspect().await?;
    if agent.root.is_paused() || agent.halt.is_held() {
        return Ok(());
    }
    if space.alarm && space.is_tight() {
        // The API servers compact only every five minutes, so the agent compacts now. The error is ignored, because
        // etcd refuses if nothing has been written since the last compaction.
        let _ = etcd.tell_slowly(&["compact", "--physical", &status.revision.to_string()]).await;
        (space, status) = inspect().await?;
    }
    let free = space.size.saturating_sub(space.used);
    if (free > WASTE && free > space.used) || (space.is_tight() && free > space.size / 10) {
        shrink(agent, &etcd, space).await?;
        (space, status) = inspect().await?;
    }
    if status.alarms.is_empty() || space.size >= quota / 20 * 19 {
        return Ok(());
    }
    // `alarm disarm` clears all alarms at once, so it must not run while one is for a member that is still corrupt. A
    // member that is still full raises its own alarm again.
    let members = etcdctl::list().await?.1;
    let stands = |(member, kind): &(u64, String)| kind != "NOSPACE" && members.iter().any(|known| known.id == *member);
    if !status.alarms.iter().any(stands) {
        etcd.tell(&["alarm", "disarm"]).await?;
        agent.tell("AlarmCleared", "cleared etcd's alarm".into());
    }
    inspect().await.map(drop)
}

pub(crate) async fn keep(agent: Arc<Agent>) {
    let (mut asked, database) = (None::<(Instant, u64, u64)>, agent.root.at(layout::ETCD_DATA).join("member/snap/db"));
    loop {
        sleep(POLL).await;
        let Some((quota, file)) =
            agent.generation().and_then(|running| quota(&running.spec)).zip(database.metadata().ok())
        else {
            continue;
        };
        let (runs, space) = (agent.outcome.borrow().status.runs(Component::Etcd), agent.upkeep().space);
        let is_calm = runs && space.is_some_and(|space| !space.alarm) && file.len() < quota / 5 * 4;
        if is_calm && asked.is_some_and(|(at, size, limit)| at.elapsed() < ASK && (size, limit) == (file.len(), quota))
        {
            continue;
        }
        asked = Some((Instant::now(), file.len(), quota));
        if let Some(words) = if runs { None } else { last_words(&agent).await } {
            agent.upkeep().damage = Some(format!("it exits with {words:?}"));
        } else if let Err(error) = tend(&agent, quota).await {
            tracing::debug!("cannot look after etcd: {error:#}");
            asked = None;
        }
    }
}

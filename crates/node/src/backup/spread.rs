//! Keeps the newest backup on two workers, so that it outlasts the control plane. Workers cannot decrypt it.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::stream::{self, StreamExt};
use jiff::Timestamp;
use kubestead_protocol::call;
use kubestead_spec::Name;
use kubestead_spec::backup::BackupFile;
use kubestead_spec::roster::Roster;

use super::{list, read_piece};
use crate::agent::CopiedBackup;
use crate::{Agent, peers};

const COPIES: usize = 2;
const ASKED_AT_ONCE: usize = 16;
/// The timeout for sending one piece. A worker answers the last piece only once the whole file is on its disk.
const PIECE: Duration = Duration::from_secs(300);

struct Worker {
    name: Name,
    stored: Vec<BackupFile>,
}

async fn ask(agent: &Agent, name: Name) -> Result<Worker> {
    let stored = peers::ask(agent, &name, &call::list_backups(), peers::CALL).await?;
    Ok(Worker { name, stored })
}

/// Returns the workers that answer, the best place for a copy first. Every control-plane node finds the same order.
async fn survey(agent: &Agent, roster: &Roster, names: Vec<Name>) -> Vec<Worker> {
    let answers: Vec<_> =
        stream::iter(names).map(|name| ask(agent, name)).buffer_unordered(ASKED_AT_ONCE).collect().await;
    let mut workers: Vec<Worker> = answers.into_iter().flatten().collect();
    // Stand-ins and machines that joined by a token sort last, because they are the likeliest to leave. Otherwise
    // workers that hold a copy come first, so that copies stay where they are.
    workers.sort_by_cached_key(|Worker { name, stored }| {
        let is_passing = name.stands_in_for().is_some() || roster.members[name].joined;
        (is_passing, stored.is_empty(), name.clone())
    });
    workers
}

async fn send(agent: &Agent, worker: &Name, file: &BackupFile) -> Result<()> {
    let mut channel = peers::open(agent, worker).await?;
    let transfer = u64::from_be_bytes(kubestead_pki::random());
    let mut offset = 0;
    while offset < file.size {
        let piece = read_piece(&agent.root, &file.name(), offset)?;
        ensure!(!piece.is_empty(), "the backup has become shorter");
        let length = piece.len() as u64;
        channel.ask(&call::put_backup(file.clone(), transfer, offset, piece), PIECE).await?;
        offset += length;
    }
    Ok(())
}

async fn discard(agent: &Agent, worker: &Name, file: &BackupFile) -> Result<()> {
    peers::ask(agent, worker, &call::discard_backup(file.clone()), peers::CALL).await
}

/// Ensures that two workers hold this node's newest backup or a later one, and then removes the other workers' copies.
pub async fn spread(agent: &Agent) -> Result<()> {
    let mut done = agent.spread.lock().await;
    let (Some(own), Some(roster)) = (agent.name(), agent.roster()) else { return Ok(()) };
    if !roster.control_plane().any(|(name, _)| *name == own) {
        return Ok(());
    }
    let now = Timestamp::now();
    let is_fit = |file: &BackupFile| file.taken_at <= now && file.size > 0 && !file.is_suspect();
    let Some(file) = list(&agent.root)?.into_iter().rfind(is_fit) else { return Ok(()) };
    let goal = Some(CopiedBackup { file: file.clone(), roster: roster.serial });
    if *done == goal {
        return Ok(());
    }

    let workers = roster.members.iter().filter(|(_, member)| !member.is_control_plane());
    let names: Vec<Name> = workers.map(|(name, _)| name.clone()).collect();
    let wanted = names.len().min(COPIES);
    let will_do = |copy: &BackupFile| copy.stands_for(&file) || (file.taken_at < copy.taken_at && copy.taken_at <= now);
    let mut copies = 0;
    let mut fault = "the others do not answer".to_owned();
    for Worker { name, stored } in survey(agent, &roster, names).await {
        if copies == COPIES {
            for old in stored.iter().filter(|old| old.taken_at <= file.taken_at) {
                if let Err(error) = discard(agent, &name, old).await {
                    tracing::warn!("{} stays on {name}: {error:#}", old.name());
                }
            }
        } else if stored.iter().any(will_do) {
            copies += 1;
        } else {
            match send(agent, &name, &file).await {
                Ok(()) => copies += 1,
                Err(error) => fault = format!("on {name}: {error:#}"),
            }
        }
    }
    ensure!(copies == wanted, "{} is on {copies} of {wanted} workers; {fault}", file.name());
    *done = goal;
    Ok(())
}

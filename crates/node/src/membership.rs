//! Keeps the node's roster current between runs, by fetching newer ones from the control plane.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use kubestead_protocol::{Channel, call};
use kubestead_spec::Name;

use crate::{Agent, peers};

/// How often an agent asks for a newer roster. Changes are pushed to every node, so this only serves a node that missed
/// a push.
const CATCH_UP: Duration = Duration::from_secs(60);
const CALL: Duration = Duration::from_secs(5);

/// Takes the roster of the agent on this channel, if it is newer than this node's.
pub async fn take_newer(agent: &Agent, channel: &mut Channel) -> Result<()> {
    let serial = agent.roster().map_or(0, |roster| roster.serial);
    if let Some(signed) = channel.ask(&call::roster_after(serial), CALL).await? {
        // The error is ignored, because the roster is refused if a still newer one has arrived meanwhile.
        let _ = agent.change(|state| state.put_roster(signed));
    }
    Ok(())
}

/// Fetches the newest roster from the control-plane agents that answer. A worker asks only until one has answered.
pub async fn refresh(agent: &Agent) {
    let (Some(name), Some(roster)) = (agent.name(), agent.roster()) else { return };
    if roster.members.get(&name).is_some_and(|member| member.is_control_plane()) {
        let others: Vec<Name> =
            roster.control_plane().map(|(other, _)| other.clone()).filter(|other| *other != name).collect();
        let ask = |other: Name| async move { take_newer(agent, &mut peers::open(agent, &other).await?).await };
        join_all(others.into_iter().map(ask)).await;
    } else {
        let ask = |mut channel| async move { take_newer(agent, &mut channel).await };
        let is_lost = peers::ask_control_plane(agent, &name, ask).await.is_err();
        agent.lost_control_plane.store(is_lost, Ordering::Relaxed);
    }
}

pub(crate) async fn follow(agent: Arc<Agent>) {
    // The first pauses are shorter, since the other agents may be starting too.
    let mut pause = Duration::from_secs(2);
    loop {
        refresh(&agent).await;
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(CATCH_UP);
    }
}

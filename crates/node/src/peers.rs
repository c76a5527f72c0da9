//! Calls to other agents.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kubestead_protocol::{Call, Channel, Stream, tls};
use kubestead_spec::Name;
use kubestead_spec::roster::{Member, Roster};

use crate::Agent;

const CONNECT: Duration = Duration::from_secs(3);
pub(crate) const CALL: Duration = Duration::from_secs(30);

pub(crate) async fn dial(agent: &Agent, node: &Name) -> Result<impl Stream + use<>> {
    let roster = agent.roster().context("this node has no roster yet")?;
    dial_member(agent, node.as_str(), roster.members.get(node).with_context(|| format!("{node} is not in the roster"))?)
        .await
}

/// Succeeds if an agent with the member's identity answers at the member's address. It need not know our identity.
pub async fn answers_at(agent: &Agent, node: &Name, member: &Member) -> Result<()> {
    dial_member(agent, node.as_str(), member).await.map(drop)
}

pub(crate) async fn greet(node: &str, stream: impl Stream + 'static) -> Result<Channel> {
    let channel = tokio::time::timeout(CONNECT, Channel::open(stream)).await;
    channel
        .ok()
        .and_then(Result::ok)
        .with_context(|| format!("{node} does not accept this node's identity; it may have been revoked"))
}

pub async fn open(agent: &Agent, node: &Name) -> Result<Channel> {
    greet(node.as_str(), dial(agent, node).await?).await
}

/// Makes one call to another agent, on a connection of its own.
pub async fn ask<T>(agent: &Agent, node: &Name, call: &Call<T>, deadline: Duration) -> Result<T> {
    Ok(open(agent, node).await?.ask(call, deadline).await?)
}

pub(crate) async fn dial_member(agent: &Agent, node: &str, member: &Member) -> Result<impl Stream + use<>> {
    let address = (member.address, agent.port).into();
    let known = member.other_identity.iter().chain([&member.identity]).cloned().collect();
    let connected = tokio::time::timeout(CONNECT, tls::connect_to_any(address, &agent.identity(), known)).await;
    let unreachable = || format!("cannot reach the agent of {node} at {address}");
    connected
        .map_err(|_| {
            anyhow!(
                "no answer within {} s; it is down or cut off, or this node may have been revoked",
                CONNECT.as_secs()
            )
        })
        .with_context(unreachable)?
        .with_context(unreachable)
}

/// Returns the control-plane nodes in the order that this node prefers. A control-plane node puts itself first. Workers
/// start at different places in the list, so that the load spreads.
pub(crate) fn control_plane<'a>(roster: &'a Roster, own: &Name) -> Vec<&'a Name> {
    let mut names: Vec<&Name> = roster.control_plane().map(|(name, _)| name).collect();
    let spread = roster.members.get(own).map_or(0, |member| u32::from(member.pod_range.nth(0)) as usize >> 8);
    let start = names.iter().position(|name| *name == own).or(spread.checked_rem(names.len()));
    names.rotate_left(start.unwrap_or(0));
    names
}

/// Asks the other control-plane agents in turn, until one call succeeds.
pub(crate) async fn ask_control_plane<T, F: Future<Output = Result<T>>>(
    agent: &Agent,
    own: &Name,
    ask: impl Fn(Channel) -> F,
) -> Result<T> {
    let roster = agent.state().roster().context("this node has no roster yet")?;
    let mut others = control_plane(&roster, own);
    others.retain(|node| *node != own);
    ask_each(agent, others, ask).await
}

pub(crate) async fn ask_each<T, F: Future<Output = Result<T>>>(
    agent: &Agent,
    nodes: Vec<&Name>,
    ask: impl Fn(Channel) -> F,
) -> Result<T> {
    let mut failure = anyhow!("there is no other node to ask");
    for node in nodes {
        match async { ask(open(agent, node).await?).await }.await {
            Ok(answer) => return Ok(answer),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

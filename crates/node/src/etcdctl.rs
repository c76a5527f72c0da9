//! Queries and commands for the etcd member on this node.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_backup::Etcdctl;
use kubestead_protocol::{EtcdCall, EtcdMember};
use kubestead_spec::Endpoint;
use kubestead_spec::layout::port;
use serde_json::Value;
use tokio::net::TcpStream;

const CONNECT: Duration = Duration::from_secs(2);

async fn tell(arguments: &[&str]) -> Result<()> {
    Etcdctl::local().tell(arguments).await
}

fn peer_url(address: Ipv4Addr) -> String {
    format!("--peer-urls=https://{address}:{}", port::ETCD_PEER)
}

/// Returns this member's ID, and the list of members as a quorum knows it.
pub(crate) async fn list() -> Result<(u64, Vec<EtcdMember>)> {
    let answer = Etcdctl::local().ask(&["member", "list", "--command-timeout=3s"]).await?;
    let member = |found: &Value| {
        let address = found["peerURLs"][0].as_str().and_then(|url| Endpoint::of_url(url)?.host.parse().ok());
        let (name, learner) = (found["name"].as_str().unwrap_or_default().into(), found["isLearner"] == true);
        Some(EtcdMember { id: found["ID"].as_u64()?, name, address, learner })
    };
    let members = answer["members"].as_array().and_then(|members| members.iter().map(member).collect());
    answer["header"]["member_id"].as_u64().zip(members).context("etcd does not say who its members are")
}

pub(crate) async fn announce(address: Ipv4Addr) -> Result<()> {
    tell(&["member", "update", &format!("{:x}", list().await?.0), &peer_url(address)]).await
}

/// Moves etcd's leadership to another voting member. Does nothing if this member is not the leader, or is alone.
pub(crate) async fn hand_on_leadership() -> Result<()> {
    let (own, members) = list().await?;
    let mut outcome = Ok(());
    for other in members.iter().filter(|other| other.id != own && !other.learner) {
        if Etcdctl::local().status().await?.leader != own {
            return Ok(());
        }
        outcome = tell(&["move-leader", &format!("{:x}", other.id)]).await;
    }
    outcome
}

pub(crate) async fn answer(call: EtcdCall) -> Result<Vec<EtcdMember>> {
    let (_, members) = list().await?;
    let at = |address| members.iter().find(|member| member.address == Some(address));
    match call {
        EtcdCall::AddLearner(address) if at(address).is_none() => {
            tell(&["member", "add", "new", "--learner", &peer_url(address)]).await?
        }
        EtcdCall::Promote(address) if at(address).is_none_or(|member| member.learner) => {
            let learner = at(address).with_context(|| format!("etcd has no member at {address}"))?;
            // A learner can catch up over connections that it opens itself. If its peer port is unreachable, promoting
            // it would create a vote that no other member can ask for.
            let reached = tokio::time::timeout(CONNECT, TcpStream::connect((address, port::ETCD_PEER))).await;
            ensure!(
                matches!(reached, Ok(Ok(_))),
                "its peer port, {}/tcp, does not answer at {address}",
                port::ETCD_PEER
            );
            ensure!(!learner.name.is_empty(), "it has not reached the others' peer port, {}/tcp", port::ETCD_PEER);
            tell(&["member", "promote", &format!("{:x}", learner.id)]).await?
        }
        EtcdCall::Remove(id) if members.iter().any(|member| member.id == id) => {
            tell(&["member", "remove", &format!("{id:x}")]).await?
        }

        _ => return Ok(members),
    }
    Ok(list().await?.1)
}

//! Asking and telling the etcd member on this node.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_protocol::{EtcdCall, EtcdMember};
use kubestead_spec::Endpoint;
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::{Authority, Leaf};
use kubestead_sys::{files, process};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::Root;

const CONNECT: Duration = Duration::from_secs(2);
const SNAPSHOT: Duration = Duration::from_secs(1800);
/// Enough for an upgrade across all that the skew policy allows, with a new etcd on the way.
const KEPT_SNAPSHOTS: usize = 4;

async fn run(arguments: &[&str], deadline: Duration) -> Result<String> {
    let mut command = process::command(&format!("{}/etcdctl", layout::BIN), arguments);
    command.arg(format!("--endpoints=https://127.0.0.1:{}", port::ETCD_CLIENT));
    command.args(["--cacert", &Authority::Etcd.trust_path()]);
    command.args(["--cert", &Leaf::EtcdAdmin.cert_path(), "--key", &Leaf::EtcdAdmin.key_path()]);
    process::finish(&mut command, &[], deadline).await.map_err(|error| match error.downcast_ref::<process::Failed>() {
        // Its logs come before its verdict.
        Some(failed) => anyhow!("{}", process::last_lines(&failed.said, 1).trim_start_matches("Error: ")),
        None => error,
    })
}

async fn ask(arguments: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(&run(&[arguments, &["--write-out=json"]].concat(), process::QUICK).await?)?)
}

async fn tell(arguments: &[&str]) -> Result<()> {
    run(arguments, process::QUICK).await.map(drop)
}

fn peer_url(address: Ipv4Addr) -> String {
    format!("--peer-urls=https://{address}:{}", port::ETCD_PEER)
}

/// This member's ID, and all members as a majority knows them.
async fn list() -> Result<(u64, Vec<EtcdMember>)> {
    let answer = ask(&["member", "list", "--command-timeout=3s"]).await?;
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

/// Does nothing on a member that does not lead, or that is alone.
pub(crate) async fn hand_on_leadership() -> Result<()> {
    let (own, members) = list().await?;
    let mut outcome = Ok(());
    for other in members.iter().filter(|other| other.id != own && !other.learner) {
        if ask(&["endpoint", "status"]).await?[0]["Status"]["leader"] != own {
            return Ok(());
        }
        outcome = tell(&["move-leader", &format!("{:x}", other.id)]).await;
    }
    outcome
}

async fn snapshot(root: &Root, name: &str) -> Result<()> {
    ensure!(name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c)), "{name:?} is not a plain name");
    let folder = root.at(layout::SNAPSHOTS);
    files::make_folder(&folder)?;
    // etcdctl writes beside that path, for root alone, and renames once the hash is right.
    let path = folder.join(format!("{name}.db"));
    run(&["snapshot", "save", &path.to_string_lossy()], SNAPSHOT).await.context("cannot save a snapshot")?;
    files::sync_parent(&path)?;
    let mut ours = files::list(&folder)?;
    ours.retain(|name| name.starts_with("before-") && (name.ends_with(".db") || name.ends_with(".db.part")));
    ours.sort_by_cached_key(|name| folder.join(name).metadata().and_then(|meta| meta.modified()).ok());
    ours.iter().rev().skip(KEPT_SNAPSHOTS).try_for_each(|name| files::remove(&folder.join(name)))
}

pub(crate) async fn answer(root: &Root, call: EtcdCall) -> Result<Vec<EtcdMember>> {
    let (_, members) = list().await?;
    let at = |address| members.iter().find(|member| member.address == Some(address));
    match call {
        EtcdCall::AddLearner(address) if at(address).is_none() => {
            tell(&["member", "add", "new", "--learner", &peer_url(address)]).await?
        }
        EtcdCall::Promote(address) if at(address).is_none_or(|member| member.learner) => {
            let learner = at(address).with_context(|| format!("etcd has no member at {address}"))?;
            // It can catch up over connections of its own, and would then hold a vote that nobody can ask for.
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
        EtcdCall::Snapshot(name) => snapshot(root, &name).await?,
        _ => return Ok(members),
    }
    Ok(list().await?.1)
}

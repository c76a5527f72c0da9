//! The etcd member on this node, and the changes to etcd's membership that runs ask for.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubestead_etcd::{Client, Credentials};
use kubestead_protocol::{EtcdCall, EtcdMember, MemberStatus};
use kubestead_spec::Secret;
use kubestead_spec::layout::port;
use kubestead_spec::node::{Authority, Leaf};
use tokio::net::TcpStream;

use crate::Root;

const CONNECT: Duration = Duration::from_secs(2);

/// Returns a client of the member on this node, with the certificate that is on disk now. It reaches kubeadm's etcd
/// too, because kubeadm's certificates have the same names.
pub fn local(root: &Root) -> Result<Client> {
    let trust = root.read(&Authority::Etcd.trust_path())?;
    let certificate = root.read(&Leaf::EtcdAdmin.cert_path())?;
    let key = Secret::new(root.read(&Leaf::EtcdAdmin.key_path())?);
    Ok(Client::new("127.0.0.1", port::ETCD_CLIENT, Credentials::from_pem(&trust, &certificate, &key)?))
}

pub(crate) fn peer_url(address: Ipv4Addr) -> String {
    format!("https://{address}:{}", port::ETCD_PEER)
}

/// Tells the cluster that this node's member has a new address.
pub(crate) async fn announce(root: &Root, address: Ipv4Addr) -> Result<()> {
    let etcd = local(root)?;
    etcd.set_peer_url(etcd.members().await?.own_id(), peer_url(address)).await
}

pub(crate) async fn hand_on_leadership(root: &Root) -> Result<()> {
    local(root)?.hand_on_leadership().await
}

pub(crate) async fn member_status(root: &Root) -> Result<MemberStatus> {
    let status = local(root)?.status().await?;
    Ok(MemberStatus { id: status.member_id(), leader: status.leader, size: status.size })
}

async fn members(etcd: &Client) -> Result<Vec<EtcdMember>> {
    Ok(etcd.members().await?.members.iter().map(EtcdMember::from).collect())
}

async fn promote(etcd: &Client, learner: &EtcdMember, address: Ipv4Addr) -> Result<()> {
    // A learner can catch up over connections that it opens itself. If its peer port is unreachable, promoting it would
    // create a vote that no other member can ask for.
    let reached = tokio::time::timeout(CONNECT, TcpStream::connect((address, port::ETCD_PEER))).await;
    ensure!(matches!(reached, Ok(Ok(_))), "its peer port, {}/tcp, does not answer at {address}", port::ETCD_PEER);
    ensure!(!learner.name.is_empty(), "it has not reached the others' peer port, {}/tcp", port::ETCD_PEER);
    etcd.promote(learner.id).await
}

/// Makes a change unless it has been made already, and returns the members as they are afterwards.
pub(crate) async fn answer(root: &Root, call: EtcdCall) -> Result<Vec<EtcdMember>> {
    let etcd = local(root)?;
    let before = members(&etcd).await?;
    let member_at = |address| before.iter().find(|member| member.address == Some(address));
    match call {
        EtcdCall::AddLearner(address) if member_at(address).is_none() => etcd.add_learner(peer_url(address)).await?,
        EtcdCall::Promote(address) if member_at(address).is_none_or(|member| member.learner) => {
            let learner = member_at(address).with_context(|| format!("etcd has no member at {address}"))?;
            promote(&etcd, learner, address).await?;
        }
        EtcdCall::Remove(id) if before.iter().any(|member| member.id == id) => etcd.remove_member(id).await?,
        EtcdCall::List | EtcdCall::AddLearner(_) | EtcdCall::Promote(_) | EtcdCall::Remove(_) => return Ok(before),
    }
    members(&etcd).await
}

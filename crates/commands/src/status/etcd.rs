//! etcd's leader, its size, and how many more members it can lose.

use futures::future::join_all;
use kubestead_engine::Run;
use kubestead_plan::Observed;
use kubestead_protocol::{MemberStatus, call};
use kubestead_spec::Name;
use kubestead_spec::node::Component;

use super::EtcdStatus;

/// Returns the leader that the most members name. One that is cut off may still take itself for the leader.
fn leader_id(answers: &[(&Name, MemberStatus)]) -> Option<u64> {
    let named = answers.iter().map(|(_, status)| status.leader).filter(|leader| *leader != 0);
    named.max_by_key(|leader| answers.iter().filter(|(_, status)| status.leader == *leader).count())
}

pub(super) async fn etcd_status(run: &Run, observed: &Observed) -> Option<EtcdStatus> {
    let roster = observed.roster.as_ref().filter(|_| observed.has_served())?;
    let votes = |node: &Name| observed.etcd.is_err() || observed.etcd_member(node).is_some_and(|own| !own.learner);
    let voters: Vec<&Name> = roster.control_plane().map(|(node, _)| node).filter(|node| votes(node)).collect();
    let members = match &observed.etcd {
        Ok(members) => members.iter().filter(|member| !member.learner).count(),
        Err(_) => voters.len(),
    };
    let mut healthy = voters.clone();
    healthy.retain(|node| observed.report(node).is_some_and(|report| report.runs(Component::Etcd)));

    let call = call::member_status();
    let answers = join_all(healthy.iter().map(|node| run.links.ask(node, &call))).await;
    let answers: Vec<(&Name, MemberStatus)> =
        healthy.iter().zip(answers).filter_map(|(node, answer)| Some((*node, answer.ok()?))).collect();
    let leader = leader_id(&answers).and_then(|id| {
        let answered = answers.iter().find(|(_, status)| status.id == id).map(|(node, _)| *node);
        let has_id = |node: &&Name| observed.etcd_member(node).is_some_and(|member| member.id == id);
        answered.or_else(|| voters.iter().copied().find(has_id))
    });
    let spaces: Vec<_> = voters.iter().filter_map(|node| observed.report(node)?.upkeep.space).collect();
    let size = answers.iter().map(|(_, status)| status.size).max();
    Some(EtcdStatus {
        leader: leader.cloned(),
        members,
        healthy_members: healthy.len(),
        quorum_margin: healthy.len() as i64 - (members / 2 + 1) as i64,
        size: size.or(spaces.iter().map(|space| space.size).max()),
        quota: spaces.iter().map(|space| space.quota).min(),
    })
}

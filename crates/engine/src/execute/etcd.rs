//! The steps that change etcd's members.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kubestead_plan::{Disruption, Observed, Step};
use kubestead_protocol::lease::is_lost;
use kubestead_protocol::{ComponentState, EtcdCall, EtcdMember, call};
use kubestead_spec::node::Component;
use kubestead_spec::roster::Founding;
use kubestead_spec::{Diagnostic, Name};

use super::generations::await_others;
use super::stage::Stage;
use crate::journal::last_lines;
use crate::run::Run;
use crate::ui::Event;
use crate::wait::{await_node, start_waiting};

/// The pause between tries. Each try adds a line to etcd's log.
const RETRY: Duration = Duration::from_millis(200);

fn address(node: &Name, stage: &Stage<'_>) -> Result<Ipv4Addr> {
    Ok(stage.roster.members.get(node).context("it is not in the roster")?.address)
}

/// Sends a call to etcd through the voting members other than `about`, in turn, until one succeeds.
async fn ask_etcd(run: &Run, about: &Name, call: &EtcdCall, observed: &Observed) -> Result<Vec<EtcdMember>> {
    let mut failure = anyhow!("no other member answers");
    for (node, machine) in run.control_plane(observed) {
        let votes = observed.etcd_member(node).is_some_and(|member| !member.learner);
        if node != about && votes && machine.report().is_some_and(|report| report.has_etcd_data) {
            match run.links.ask(node, &call::etcd(call.clone())).await {
                Err(error) if !is_lost(&error) => failure = error,
                answer => return answer,
            }
        }
    }
    Err(failure)
}

/// Retries a call until etcd accepts it. etcd changes its membership only once its current members have been
/// connected for a few seconds.
async fn call_etcd_with_retries(
    run: &Run,
    about: &Name,
    call: EtcdCall,
    observed: &Observed,
) -> Result<Vec<EtcdMember>> {
    let waiting = start_waiting(run);
    loop {
        match ask_etcd(run, about, &call, observed).await {
            Err(error) if !is_lost(&error) => {
                waiting.on(about.as_str(), &format!("etcd does not agree yet: {error:#}"))?
            }
            answer => return answer,
        }
        tokio::time::sleep(RETRY).await;
    }
}

pub(super) async fn add_learner(run: &Run, node: &Name, stage: &Stage<'_>) -> Result<Vec<EtcdMember>> {
    let own = address(node, stage)?;
    let members = call_etcd_with_retries(run, node, EtcdCall::AddLearner(own), stage.observed).await?;
    let learner = members
        .iter()
        .find(|member| member.address == Some(own))
        .filter(|member| member.learner && member.name.is_empty());
    let token = format!("{:x}", learner.with_context(|| format!("etcd has another member at {own}"))?.id);
    let entry = |member: &EtcdMember| {
        let name = if member.address == Some(own) { node.clone() } else { member.name.parse().ok()? };
        Some((name, member.address?))
    };
    let named: Option<BTreeMap<Name, Ipv4Addr>> = members.iter().map(entry).collect();
    let record =
        Founding { token, members: named.context("etcd has a member with no name or no address")?, existing: true };
    run.links.ask(node, &call::found(run.secrets()?.sign(&record)?)).await.map(|()| members)
}

/// Promotes a learner once it has caught up. The health timeout counts from the first start of its etcd, since the
/// node may have to install packages before that.
pub(super) async fn promote(run: &Run, node: &Name, stage: &Stage<'_>) -> Result<Vec<EtcdMember>> {
    let call = EtcdCall::Promote(address(node, stage)?);
    let limit = run.cluster().spec.rollout.health_timeout;
    await_node(run, node, Duration::ZERO, |report| {
        let started = report
            .status
            .components
            .iter()
            .any(|unit| unit.name == Component::Etcd && unit.state != ComponentState::Waiting);
        (!started && report.failed.is_none()).then(|| report.status.waiting.first().cloned().unwrap_or_default())
    })
    .await?;
    let waiting = start_waiting(run);
    loop {
        match ask_etcd(run, node, &call, stage.observed).await {
            Err(error) if is_lost(&error) => return Err(error),
            Err(error) if waiting.elapsed() >= limit.duration() => bail!(Diagnostic::new(
                format!(
                    "the learner has not caught up within {limit}: {error:#}{}",
                    last_lines(run, node, Some(Component::Etcd)).await
                ),
                "mend that, or raise rollout.healthTimeout"
            )),
            Err(error) => run.ui.event(Event::Waiting { target: node.as_str(), reason: &format!("{error:#}") }),
            promoted => return promoted,
        }
        tokio::time::sleep(RETRY).await;
    }
}

pub(super) async fn remove_member(run: &Run, node: &Name, step: &Step, observed: &Observed) -> Result<Vec<EtcdMember>> {
    let id = observed.etcd_member(node).context("etcd does not have it")?.id;
    if step.disruption != Disruption::None {
        await_others(run, node, &[Component::Etcd], observed).await?;
        run.links.ask(node, &call::step_down()).await?;
    }
    call_etcd_with_retries(run, node, EtcdCall::Remove(id), observed).await
}

//! The guard on etcd's first start.
//!
//! etcd reads its `initial-cluster` settings only when it finds no data. They describe the cluster to found or
//! to join until this member has had data, and from then on a cluster that cannot be joined. So a member that
//! loses its data fails to start, even when systemd starts it with no agent watching.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use kubestead_pki::Signed;
use kubestead_protocol::RestoreState;
use kubestead_spec::Name;
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::files;

use super::Findings;
use crate::{Agent, Root, halt};

/// What cannot be read counts as data.
pub(crate) fn has_data(root: &Root) -> bool {
    let log = files::list(&root.at(layout::ETCD_DATA).join("member/wal"));
    log.map_or(true, |names| names.iter().any(|name| name.ends_with(".wal")))
}

pub(crate) fn initial_cluster(members: &BTreeMap<Name, Ipv4Addr>) -> String {
    members
        .iter()
        .map(|(name, address)| format!("{name}=https://{address}:{}", port::ETCD_PEER))
        .collect::<Vec<_>>()
        .join(",")
}

/// As if this member had had data, whether or not a pass has seen any.
pub(crate) fn bar_empty_start(agent: &Agent) -> Result<()> {
    agent.state().note_etcd_data()?;
    let Some(generation) = agent.generation() else { return Ok(()) };
    files::write(&agent.root.at(layout::ETCD_ENVIRONMENT), unjoinable(&generation.spec), files::PRIVATE)
}

fn unjoinable(spec: &NodeSpec) -> String {
    environment("existing", &[(spec.name.clone(), spec.address)].into(), "none")
}

fn environment(state: &str, members: &BTreeMap<Name, Ipv4Addr>, token: &str) -> String {
    let variables = [("", initial_cluster(members)), ("_STATE", state.into()), ("_TOKEN", token.into())];
    variables
        .iter()
        .map(|(suffix, value)| format!("ETCD_INITIAL_CLUSTER{suffix}={}\n", kubestead_spec::shell_quote(value)))
        .collect()
}

/// The units that must not be started now.
pub(super) fn held_back(agent: &Agent, spec: &NodeSpec, findings: &mut Findings) -> &'static [Component] {
    if crate::restore::state(&agent.root) == Some(RestoreState::Stopped) {
        findings.wait("a restore has stopped the control plane here, and has not started it yet");
        return &Component::CONTROL_PLANE;
    }
    let founded = keep(agent, spec, findings);
    if findings.attempt(founded).is_some() { &[] } else { &[Component::Etcd] }
}

/// An error means that etcd must not be started.
fn keep(agent: &Agent, spec: &NodeSpec, findings: &mut Findings) -> Result<()> {
    if spec.components.etcd.is_none() {
        return Ok(());
    }
    let (has_data, mut state) = (has_data(&agent.root), agent.state());
    let first = has_data && !state.had_etcd_data();
    if first {
        state.note_etcd_data()?;
    }
    let content = if state.had_etcd_data() {
        unjoinable(spec)
    } else {
        let founding = state.founding().context("etcd waits for the founding record")?;
        // A member may have moved before any had started.
        let (roster, mut members) = (state.roster(), founding.members.clone());
        for (name, address) in &mut members {
            *address =
                roster.as_ref().and_then(|roster| roster.members.get(name)).map_or(*address, |member| member.address);
        }
        environment(if founding.existing { "existing" } else { "new" }, &members, &founding.token)
    };
    let written = files::ensure(&agent.root.at(layout::ETCD_ENVIRONMENT), content, files::PRIVATE)?;
    findings.wrote(layout::ETCD_ENVIRONMENT, Ok(written && !first));
    ensure!(
        has_data || !state.had_etcd_data(),
        "etcd has lost its data in {}, and will not start empty: where other members run, `kubestead apply` has it join anew; otherwise run `kubestead restore` with one of `kubestead backup list`",
        layout::ETCD_DATA
    );
    Ok(())
}

/// Takes a founding record, or a call to join. The data of a member that etcd has dropped is set aside for that.
pub(crate) async fn enlist(agent: &Agent, record: Signed) -> Result<()> {
    if !agent.state().must_start_over(&record)? {
        return agent.change(|state| state.found(record));
    }
    let _hold = halt::hold(agent).await?;
    halt::kill_control_plane(&agent.root).await?;
    let (data, aside) =
        (agent.root.at(layout::ETCD_DATA).join("member"), agent.root.at(layout::ETCD_DATA).join("member.removed"));
    if data.exists() {
        files::remove_tree(&aside)?;
        std::fs::rename(&data, &aside).and_then(|()| files::sync_parent(&aside))?;
    }
    agent.upkeep().damage = None;
    agent.change(|state| state.found(record))
}

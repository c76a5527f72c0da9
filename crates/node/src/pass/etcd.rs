//! Whether etcd may start, and with which [settings](crate::etcd_start).

use anyhow::{Result, ensure};
use kubestead_protocol::RestoreState;
use kubestead_spec::layout;
use kubestead_spec::node::{Component, NodeSpec};
use kubestead_sys::files;

use super::Findings;
use crate::Agent;
use crate::etcd_start::{environment, unjoinable};
use crate::wait::Wait;

/// Prepares etcd's start, and returns the units that must not be started now.
pub(super) fn held_back(agent: &Agent, spec: &NodeSpec, findings: &mut Findings) -> &'static [Component] {
    if crate::restore::state(&agent.root) == Some(RestoreState::Stopped) {
        findings.wait(Wait::StoppedByRestore);
        return &Component::CONTROL_PLANE;
    }
    let founded = keep(agent, spec, findings);
    if findings.attempt(founded).is_some() { &[] } else { &[Component::Etcd] }
}

/// Writes etcd's `initial-cluster` settings. An error means that etcd must not be started.
fn keep(agent: &Agent, spec: &NodeSpec, findings: &mut Findings) -> Result<()> {
    if spec.components.etcd.is_none() {
        return Ok(());
    }
    let has_data = agent.root.has_etcd_data();
    let mut state = agent.state();
    let first = has_data && !state.had_etcd_data();
    if first {
        state.note_etcd_data()?;
    }
    let content = if state.had_etcd_data() {
        unjoinable(spec)
    } else {
        let founding = state.founding().ok_or(Wait::FoundingRecord)?;
        // The roster's addresses win, because a member's address may have changed before any member started.
        let roster = state.roster();
        let mut members = founding.members.clone();
        for (name, address) in &mut members {
            *address =
                roster.as_ref().and_then(|roster| roster.members.get(name)).map_or(*address, |member| member.address);
        }
        environment(if founding.existing { "existing" } else { "new" }, &members, &founding.token)
    };
    let written = files::ensure(&agent.root.at(layout::ETCD_ENVIRONMENT), content, files::PRIVATE)?;
    findings.wrote(layout::ETCD_ENVIRONMENT, Ok(written && !first));
    ensure!(has_data || !state.had_etcd_data(), Wait::EtcdDataLost);
    Ok(())
}

//! Observes one machine.

use std::time::Duration;

use kubestead_plan::{Machine, MachineState};
use kubestead_protocol::call;
use kubestead_providers::{MachineInfo, Reach};
use kubestead_spec::lock::Arch;
use kubestead_spec::{ClusterId, Name};

use crate::run::Run;

/// What is known of a machine before its agent has been asked.
pub(crate) fn unasked(info: MachineInfo) -> Machine {
    let unasked = || MachineState::Unknown("it was not asked".into());
    match info {
        MachineInfo::Made { address, running } => {
            Machine::new(Some(address), if running { unasked() } else { MachineState::Stopped })
        }
        MachineInfo::Rented(server) => {
            // The label is removed before anything is put on the machine, so a labelled one is blank even if it has not
            // booted.
            let is_new = server.labels.contains_key(kubestead_spec::cloud_state::label::UNOPENED);
            let state = match (server.running, is_new) {
                (false, _) => MachineState::Stopped,
                (true, true) => MachineState::Blank,
                (true, false) => unasked(),
            };
            Machine { arch: server.arch, ..Machine::new(server.private, state) }
        }
        MachineInfo::Borrowed(Err(reason)) => Machine::new(None, MachineState::Unknown(reason)),
        MachineInfo::Borrowed(Ok(survey)) => Machine {
            address: None,
            arch: survey.machine.parse().unwrap_or(Arch::OURS),
            state: if survey.owner.is_some() { unasked() } else { MachineState::Blank },
            survey: Some(survey.into()),
        },
    }
}

/// Treats a host that has left the file as blank if it now has another cluster's or node's stamp. Such a host has been
/// wiped, and is no longer ours.
pub(super) fn disown(name: &Name, machine: &mut Machine, cluster: Option<ClusterId>) {
    if machine.owner().is_some_and(|stamp| Some(stamp.cluster) != cluster || stamp.name != *name) {
        *machine = Machine::new(None, MachineState::Blank);
    }
}

/// Returns `known`, updated with what the machine's agent says now.
pub(crate) async fn observe_machine(run: &Run, node: &Name, known: &Machine, wait_timeout: Duration) -> Machine {
    let unknown = |error: anyhow::Error| (known.arch, MachineState::Unknown(format!("{error:#}")));
    let (arch, state) = match run.links.connect(node, wait_timeout).await {
        Ok(Some(Reach::Blank(arch))) => (arch, MachineState::Blank),
        Ok(Some(Reach::AgentDown(arch, reason))) => (arch, MachineState::AgentDown(reason)),
        Ok(Some(Reach::Unreachable(reason))) => (known.arch, MachineState::Unknown(reason)),
        Ok(_) => run
            .links
            .ask(node, &call::report(None))
            .await
            .map_or_else(unknown, |report| (report.facts.arch, MachineState::Reporting(report))),
        Err(error) => unknown(error),
    };
    Machine { address: known.address, arch, state, survey: known.survey.clone() }
}

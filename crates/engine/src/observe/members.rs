//! Adds what the roster knows to the provider's view. A worker is believed only about what is signed or pinned.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::stream;
use futures::stream::StreamExt;
use kubestead_pki::Secrets;
use kubestead_plan::{Machine, MachineState, Observed};
use kubestead_protocol::{Report, call};
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::{Diagnostic, Name};

use super::machine::{disown, observe_machine, unasked};
use crate::each_node::PARALLEL;
use crate::link::RESTART;
use crate::run::Run;

pub(super) async fn observe_members(run: &Run, observed: &mut Observed) -> Result<()> {
    observe_roster(run, observed).await?;
    observe_departed(run, observed).await;
    observe_through_relay(run, observed).await;
    observe_joined(run, observed).await;
    observe_roster(run, observed).await
}

/// Observes the borrowed hosts that have been removed from the file, and that only the roster still knows.
async fn observe_departed(run: &Run, observed: &mut Observed) {
    let members = observed.roster.iter().flat_map(|roster| &roster.members);
    let observe = async |(name, member): (&Name, &Member)| {
        let mut machine = unasked(run.provider.survey(name, member.login.as_ref()).await?);
        disown(name, &mut machine, observed.owner);
        if machine.owner().is_some() || run.cluster().is_pulled() {
            machine = observe_machine(run, name, &machine, RESTART).await;
        }
        Some((name.clone(), machine))
    };
    let departed = members.filter(|(name, member)| !member.joined && !observed.machines.contains_key(*name));
    let found: Vec<_> = stream::iter(departed).map(observe).buffer_unordered(PARALLEL).collect().await;
    observed.machines.extend(found.into_iter().flatten());
}

/// Observes silent members through a control-plane node. A member whose own transport fails may still answer on its
/// agent's port.
async fn observe_through_relay(run: &Run, observed: &mut Observed) {
    let Some(roster) = observed.roster.clone() else { return };
    let Some((relay, _)) = roster.control_plane().find(|(name, _)| observed.report(name).is_some()) else { return };
    let silent = |machine: &Machine| matches!(machine.state, MachineState::Unknown(_)) && machine.survey.is_none();
    let unknown = observed.machines.iter_mut().filter(|(_, machine)| silent(machine));
    let observe = async |(name, machine): (&Name, &mut Machine)| {
        if run.links.relay(name, relay) {
            match observe_machine(run, name, machine, Duration::ZERO).await {
                relayed if relayed.report().is_some() => *machine = relayed,
                _ => run.links.give_up_relay(name),
            }
        }
    };
    stream::iter(unknown.filter(|(name, _)| roster.members.get(name).is_some_and(|member| !member.joined)))
        .for_each_concurrent(PARALLEL, observe)
        .await;
}

/// Observes the nodes that joined by a token, by having a control-plane node ask them. A second control-plane node
/// is tried for those that the first could not reach.
async fn observe_joined(run: &Run, observed: &mut Observed) {
    let Some(roster) = observed.roster.clone() else { return };
    let mut joined = BTreeMap::new();
    for (name, member) in roster.joined() {
        let unasked = MachineState::Unknown("no control-plane agent answers to ask it".into());
        joined.insert(name.clone(), Machine::new(Some(member.address), unasked));
    }
    for (via, _) in roster.control_plane().filter(|(name, _)| observed.report(name).is_some()).take(2) {
        let silent: Vec<Name> =
            joined.iter().filter(|(_, machine)| machine.report().is_none()).map(|(name, _)| name.clone()).collect();
        for names in silent.chunks(PARALLEL) {
            let Ok(reports) = run.links.ask(via, &call::reports(names.into())).await else {
                break;
            };
            for (name, report) in reports {
                let Some(machine) = joined.get_mut(&name) else { continue };
                run.links.forward(&name, via);
                let report = report.and_then(|report| {
                    let enrolled = report
                        .enrolment
                        .as_ref()
                        .is_none_or(|own| Some(own.cluster) == observed.owner && own.name == name);
                    let truthful = enrolled && roster.members[&name].is(&report.identity);
                    if truthful { Ok(report) } else { Err("it claims to be another node".into()) }
                });
                machine.arch = report.as_ref().map_or(machine.arch, |report| report.facts.arch);
                machine.state =
                    report.map_or_else(MachineState::Unknown, |report| MachineState::Reporting(report.into()));
            }
        }
    }
    observed.machines.extend(joined);
}

async fn roster_of(run: &Run, node: &Name, secrets: &Secrets) -> Result<Roster> {
    let answer =
        run.links.ask(node, &call::get_roster()).await.with_context(|| format!("cannot read the roster on {node}"))?;
    let Some(signed) = answer else { bail!("{node} has lost its roster meanwhile") };
    let foreign = |error| {
        anyhow!(Diagnostic::new(
            format!("on {node}, {error}"),
            "check that secrets.sops.yaml is this cluster's current one"
        ))
    };
    signed.open(secrets.cluster_id, &secrets.trusted_signers()?).map_err(foreign)
}

/// Finds the newest roster that any node can show. Afterwards no report claims a higher serial.
async fn observe_roster(run: &Run, observed: &mut Observed) -> Result<()> {
    // A stale secrets file may lack the key that has signed the roster. Such a file is refused elsewhere, with its
    // own message.
    let Some(secrets) = run.desired.secrets.as_ref() else { return Ok(()) };
    if kubestead_plan::keys::lag(&run.desired, observed).is_err() {
        return Ok(());
    }
    let control_plane_nodes: BTreeSet<Name> =
        run.control_plane(observed).into_iter().map(|(name, _)| name.clone()).collect();
    loop {
        let known = observed.roster.as_ref().map(|roster| roster.serial);
        let ours = observed
            .reports()
            .filter(|(_, report)| report.enrolment.as_ref().is_some_and(|own| own.cluster == secrets.cluster_id));
        let claims = ours
            .filter_map(|(name, report)| Some((report.roster?.0, control_plane_nodes.contains(name), name.clone())));
        let Some((_, is_control_plane, node)) = claims.filter(|(serial, ..)| Some(*serial) > known).max() else {
            return Ok(());
        };
        let shown = roster_of(run, &node, secrets).await;
        let Some(machine) = observed.machines.get_mut(&node) else { return Ok(()) };
        match (shown, &mut machine.state) {
            (Ok(roster), MachineState::Reporting(report)) => {
                report.roster = Some((roster.serial, roster.digest()));
                // If two rosters have the same serial, the control plane's wins.
                let rival = |(name, report): (&Name, &Report)| {
                    control_plane_nodes.contains(name)
                        && report.roster.is_some_and(|(serial, _)| serial >= roster.serial)
                };
                if Some(roster.serial) > known && (is_control_plane || !observed.reports().any(rival)) {
                    observed.roster = Some(roster);
                }
            }
            (Err(error), state) if !is_control_plane => *state = MachineState::Unknown(format!("{error:#}")),
            (shown, _) => return shown.map(drop),
        }
    }
}

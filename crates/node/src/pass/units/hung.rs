//! Gathers the evidence for the [decision about hangs](super::hang), names hung components, and restarts them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::future::join_all;
use kubestead_protocol::{Fault, FaultKind};
use kubestead_render::{Probe, Rendered};
use kubestead_spec::layout::{self, port};
use kubestead_spec::node::Component;
use kubestead_sys::files;

use super::hang::{self, Halt, Hang, Remedy, Sample, Watch};
use super::trouble::Signs;
use super::{Mode, process};
use crate::causes;
use crate::causes::Condition;
use crate::pass::{Drift, Findings};
use crate::probe::{Prober, Pulse};
use crate::{Agent, Root};

/// A process gets a liveness probe once it has failed its health check for this long.
const SUSPECT: Duration = Duration::from_secs(1);

struct Followed {
    watch: Watch,
    /// The process that fails its own health check although it has started up, and since when it does.
    failing: Option<(u32, Instant)>,
    /// The last process that was seen to work.
    proven: Option<u32>,
}

#[derive(Default)]
pub(super) struct Hung(BTreeMap<Component, Followed>);

/// The answers to the probes that the last pass has called for.
pub(super) struct Evidence {
    /// Each pulse comes with the PID of the process that it was meant for.
    pulses: BTreeMap<Component, (u32, Pulse)>,
    /// This is `None` if no restart was waiting for the answer.
    quorum_allows: Option<bool>,
}

/// Asks the other control-plane nodes. Each API server uses the etcd member beside it, so one that is ready shows a
/// member that is part of a quorum.
async fn quorum_allows(agent: &Agent, prober: &Prober) -> bool {
    let Some((roster, own)) = agent.roster().zip(agent.name()) else { return false };
    let others = roster.control_plane().filter(|(name, _)| **name != own);
    let probes: Vec<Probe> = others.map(|(_, member)| Probe::api_ready((member.address, port::API).into())).collect();
    let answers = join_all(probes.iter().map(|probe| prober.run(probe))).await;
    hang::quorum_allows(probes.len() + 1, answers.iter().filter(|answer| answer.is_ok()).count())
}

/// Returns whether etcd is copying its database, during which it answers no read.
fn is_defragmenting(root: &Root) -> bool {
    let names = files::list(&root.at(layout::ETCD_DATA).join("member/snap")).unwrap_or_default();
    names.iter().any(|name| name.starts_with("db.tmp"))
}

fn fault(component: Component, hang: Hang, remedy: Remedy, mode: Mode) -> Fault {
    let cause = match hang {
        Hang::Halted(Halt::Stopped) => format!("{component} is hung: a signal has stopped its process"),
        Hang::Halted(Halt::Frozen) => format!("{component} is hung: its cgroup is frozen"),
        Hang::Deadlocked => format!("{component} is hung: its process is idle, and does not answer its health check"),
        Hang::Busy => format!("{component} does not answer: its process is overloaded, or waits for a disk"),
    };
    let by_hand = format!("`systemctl restart {}`", component.unit());
    let cure = match remedy {
        _ if mode == Mode::Observe => format!("the agent repairs nothing now; resume the node, or run {by_hand} on it"),
        Remedy::RestartIfQuorumAllows => {
            "the other control-plane nodes need it for a quorum; repair them, and the agent then restarts it".into()
        }
        Remedy::BackOff => "a restart has not helped, so the next comes later; see `kubestead logs`".into(),
        _ if hang == Hang::Busy => "look at the node's load, its free memory and its disks".into(),
        _ => format!("wait for the agent to restart it, or run {by_hand} on the node"),
    };
    Fault { kind: FaultKind::Hung, component: Some(component), cause, cure }
}

impl Hung {
    /// Runs the probes for the components that have been failing. It runs none on a healthy node.
    pub async fn probe(&self, agent: &Agent, prober: &Prober, rendered: &Rendered) -> Evidence {
        let now = Instant::now();
        let mut pulses = Vec::new();
        for (&component, followed) in &self.0 {
            if let Some((pid, since)) = followed.failing
                && now.duration_since(since) >= SUSPECT
                && let Some(probe) = rendered.units.get(&component).and_then(|unit| unit.liveness(component))
            {
                pulses.push(async move { (component, (pid, prober.pulse(&probe).await)) });
            }
        }
        let needs_quorum = self.0.values().any(|followed| followed.watch.remedy(now) == Remedy::RestartIfQuorumAllows);
        let quorum = async { if needs_quorum { Some(quorum_allows(agent, prober).await) } else { None } };
        let (pulses, allows) = tokio::join!(join_all(pulses), quorum);
        Evidence { pulses: pulses.into_iter().collect(), quorum_allows: allows }
    }

    /// Reports the hung components, and kills those that are due. Returns the condition of those that need no further
    /// search for a cause.
    pub async fn keep(
        &mut self,
        root: &Root,
        mode: Mode,
        signs: &BTreeMap<Component, Signs>,
        evidence: &Evidence,
        findings: &mut Findings,
    ) -> BTreeMap<Component, Condition> {
        let now = Instant::now();
        let mut explained = BTreeMap::new();
        self.0.retain(|component, _| signs.contains_key(component));
        let fails =
            |component: &Component| signs.get(component).is_some_and(|it| it.sighting.condition != Condition::Works);
        for (&component, signs) in signs {
            let new = || Followed { watch: Watch::new(component), failing: None, proven: None };
            let followed = self.0.entry(component).or_insert_with(new);
            let mut sample = followed.sample(root, now, component, signs, evidence);
            // A kubelet says that it is stuck once it has lacked its runtime for a while, and a restart would not help.
            if let Some(sample) = sample.as_mut().filter(|_| causes::needs(component).iter().any(fails)) {
                sample.pulse.take_if(|pulse| *pulse == Pulse::Fails);
            }
            let watch = &mut followed.watch;
            watch.note(now, sample);
            let Some((hang, Sample { pid, .. })) = watch.hang().zip(sample) else { continue };
            let remedy = watch.remedy(now);
            let is_held_back = remedy == Remedy::RestartIfQuorumAllows && evidence.quorum_allows == Some(false);
            let shown = if remedy == Remedy::RestartIfQuorumAllows && !is_held_back { Remedy::Wait } else { remedy };
            findings.faults.push(fault(component, hang, shown, mode));
            if matches!(hang, Hang::Halted(_)) {
                explained.insert(component, Condition::Waits);
            }
            let is_due = remedy == Remedy::Restart
                || (remedy == Remedy::RestartIfQuorumAllows && evidence.quorum_allows == Some(true));
            if is_due && mode != Mode::Observe {
                let killed = process::kill(root, component, pid).await;
                if findings.attempt(killed.with_context(|| format!("cannot kill {component}"))).is_some() {
                    watch.note_restart(now);
                    explained.insert(component, Condition::Restarted);
                    findings.repaired(Drift::Unit, format!("restarted {component}: it was hung"));
                }
            }
        }
        explained
    }
}

impl Followed {
    /// Looks at the unit's process if that fails its own health check.
    fn sample(
        &mut self,
        root: &Root,
        now: Instant,
        component: Component,
        signs: &Signs,
        evidence: &Evidence,
    ) -> Option<Sample> {
        let earlier = self.failing.take();
        let pid = signs.sighting.pid?;
        if signs.sighting.condition == Condition::Works {
            self.proven = Some(pid);
        }
        if !signs.fails_own_check {
            return None;
        }
        // A start has systemd's own deadline. Until it ends, etcd may be replaying its log or waiting for its peers.
        if !signs.is_starting || self.proven == Some(pid) {
            self.failing = Some(earlier.filter(|(failed, _)| *failed == pid).unwrap_or((pid, now)));
        }
        let pulse = match evidence.pulses.get(&component) {
            _ if component == Component::Etcd && is_defragmenting(root) => None,
            Some((asked, pulse)) if *asked == pid => Some(*pulse),
            _ => None,
        };
        Some(Sample { pid, activity: process::activity(root, pid)?, pulse })
    }
}

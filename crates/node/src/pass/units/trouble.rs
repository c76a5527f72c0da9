//! Tells a unit that fails by itself from one that only waits for another, and hands it to the search for causes.

use std::collections::BTreeMap;
use std::time::Instant;

use kubestead_render::{Probe, Rendered};
use kubestead_spec::node::{Component, NodeSpec};

use super::Units;
use super::decision::{Decision, Observation};
use super::probes::Failures;
use crate::causes::{Condition, Sighting};
use crate::pass::Findings;
use crate::{Root, disks};

/// What a pass has seen of one unit.
pub(super) struct Signs {
    pub sighting: Sighting,
    /// Whether the unit has a process, and that process has failed its own health check.
    pub fails_own_check: bool,
    pub is_starting: bool,
}

pub(super) fn signs(
    rendered: &Rendered,
    units: &BTreeMap<Component, Observation>,
    decisions: &BTreeMap<Component, Decision>,
    failures: &Failures<'_>,
) -> BTreeMap<Component, Signs> {
    let mut all = BTreeMap::new();
    for (component, decision) in decisions {
        let state = &units[component].state;
        let own = rendered.units[component].own_check(*component);
        let failed_itself = failures.get(component).is_some_and(|(check, _)| Some(*check) == own);
        let condition = match decision {
            Decision::Running => Condition::Works,
            Decision::Restart(_) => Condition::Restarted,
            Decision::Exited | Decision::Unhealthy if failed_itself => Condition::Fails,
            // A unit that cannot start at all is started in every pass.
            Decision::Start => Condition::Fails,
            // Another program that has taken the port may be answering the check.
            Decision::AwaitsSystemd if !state.busy => Condition::Fails,
            _ => Condition::Waits,
        };
        let sighting = Sighting { condition, pid: state.pid, restarts: state.restarts };
        let fails_own_check = failed_itself && state.pid.is_some();
        all.insert(*component, Signs { sighting, fails_own_check, is_starting: state.starting });
    }
    all
}

impl Units {
    /// `overrides` has the units whose failure is explained already, because they are stopped or have been killed.
    pub(super) fn note_trouble(
        &mut self,
        root: &Root,
        signs: &BTreeMap<Component, Signs>,
        overrides: &BTreeMap<Component, Condition>,
        failures: &Failures<'_>,
    ) {
        let now = Instant::now();
        for (component, Signs { sighting, .. }) in signs {
            let condition = overrides.get(component).copied().unwrap_or(sighting.condition);
            self.causes.note(root, now, *component, Sighting { condition, ..*sighting });
        }
        let has_own_runtime = signs.contains_key(&Component::Containerd) || signs.contains_key(&Component::Crio);
        let external = match failures.get(&Component::Kubelet) {
            Some((check, why)) if !has_own_runtime && matches!(check.probe, Probe::Runtime(_)) => Some(why.clone()),
            _ => None,
        };
        self.causes.note_external_runtime(now, external);
    }

    /// Adds the causes that the host shows. A disk that takes no writes makes the node unhealthy before anything has
    /// crashed. Call this at the end of a pass, however far the pass has come.
    pub(in crate::pass) fn find_causes(&mut self, root: &Root, spec: &NodeSpec, findings: &mut Findings) {
        findings.faults.extend(disks::faults(root));
        let faults = self.causes.faults(root, spec, &findings.components);
        findings.faults.extend(faults);
    }
}

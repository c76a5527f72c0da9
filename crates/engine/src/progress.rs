//! Follows a run's steps, for the run's own terminal and for `status` in any other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use kubestead_plan::{Action, Disruption, Plan, Step};
use kubestead_protocol::{Progress, StepProgress, StepState};
use kubestead_spec::{Locked, Name};

use crate::ui::{Event, Ui};

/// The most entries in each list of a run's progress, since a stage may have a step for each of thousands of nodes.
const LISTED: usize = 20;

#[derive(Default)]
pub struct Tracker {
    done: usize,
    total: usize,
    starts_cluster: bool,
    current: BTreeMap<(String, Action), StepState>,
    next: Vec<StepProgress>,
    /// The latest reason for waiting of each target in the current stage.
    waits: BTreeMap<String, String>,
    /// The nodes of the current stage, of the next one, and those that the stage before has disrupted. A report may be
    /// a moment newer than the progress beside it, and a node may take a moment to settle.
    nearby: BTreeSet<Name>,
    /// The nodes that the current stage disrupts.
    disrupted: BTreeSet<Name>,
    /// The nodes that are on their way into or out of service, which takes several stages.
    out_of_service: BTreeSet<Name>,
}

/// Returns the node that a step can make unhealthy. Copying files does that to none.
fn affected_node(step: &Step) -> Option<&Name> {
    use Action::*;
    if matches!(step.action(), StageNode | StockNode | CopyImages | BackUp | HandOnBackups | SaveBackup) {
        return None;
    }
    step.node()
}

fn takes_out_of_service(action: Action) -> bool {
    use Action::*;
    matches!(action, CreateMachine | StartMachine | ConfigureNode | StopMember | StartMember)
        || matches!(action, CordonNode | DrainNode | RemoveMember | RemoveNode | DeleteMachine | WipeHost)
}

fn key(step: &Step) -> (String, Action) {
    (step.target().to_string(), step.action())
}

impl Tracker {
    pub fn done(&self) -> usize {
        self.done
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// Notes a plan that the user has agreed to.
    pub fn begin_plan(&mut self, plan: &Plan) {
        self.total = self.done + plan.shown().count();
        self.starts_cluster |= plan.has(Action::FoundCluster) || plan.has(Action::StartMember);
    }

    /// Notes that the first of these stages begins.
    pub fn begin_stage(&mut self, rest: &[Vec<Step>]) {
        let Some((stage, later)) = rest.split_first() else { return };
        self.total = self.total.max(self.done + rest.iter().map(Vec::len).sum::<usize>());
        self.waits.clear();
        self.current = stage.iter().map(|step| (key(step), StepState::Running)).collect();
        let pending = |step: &Step| StepProgress {
            action: step.action().to_string(),
            target: step.target().to_string(),
            state: StepState::Pending,
            waiting: None,
        };
        self.next = later.iter().flatten().take(LISTED).map(pending).collect();

        self.nearby = std::mem::take(&mut self.disrupted);
        self.nearby.extend(rest.iter().take(2).flatten().filter_map(affected_node).cloned());
        for step in stage {
            let Some(node) = step.node() else { continue };
            if step.disruption != Disruption::None {
                self.disrupted.insert(node.clone());
            }
            if takes_out_of_service(step.action()) {
                self.out_of_service.insert(node.clone());
            } else if step.action() == Action::UncordonNode {
                self.out_of_service.remove(node);
            }
        }
    }

    pub fn note(&mut self, event: Event<'_>) {
        match event {
            Event::Finished(step, _) => {
                self.done += 1;
                self.end_step(step, StepState::Done);
            }
            Event::Failed(step) => self.end_step(step, StepState::Failed),
            Event::Waiting { target, reason } => {
                self.waits.insert(target.into(), reason.into());
            }
            Event::Converged => {
                self.total = self.done;
                self.current.clear();
                self.next.clear();
                // What is still wrong with a node now is a problem, however long the run waits for it.
                self.nearby.clear();
                self.disrupted.clear();
                self.out_of_service.clear();
                self.waits.clear();
            }
            Event::Serving(node) => {
                self.waits.remove(node);
            }
            Event::Started(_) | Event::Notice(_) | Event::Warning(_) => {}
        }
    }

    fn end_step(&mut self, step: &Step, state: StepState) {
        self.waits.remove(&step.target().to_string());
        self.current.insert(key(step), state);
    }

    pub fn progress(&self) -> Progress {
        let mut waits = self.waits.clone();
        let mut steps = Vec::new();
        for ((target, action), state) in &self.current {
            let waiting = waits.remove(target);
            steps.push(StepProgress { action: action.to_string(), target: target.clone(), state: *state, waiting });
        }
        steps.sort_by_key(|step| step.state);
        steps.truncate(LISTED);
        steps.extend_from_slice(&self.next);
        Progress {
            done: self.done,
            total: self.total,
            steps,
            waiting: waits.iter().take(LISTED).map(|(target, reason)| format!("{target}: {reason}")).collect(),
            nodes: self.nearby.union(&self.out_of_service).cloned().collect(),
            starts_cluster: self.starts_cluster,
        }
    }
}

/// A run's user interface, with a tracker that sees all that the interface is told.
pub(crate) struct Tracked {
    pub ui: Arc<dyn Ui>,
    pub tracker: Arc<Mutex<Tracker>>,
}

impl Ui for Tracked {
    fn event(&self, event: Event<'_>) {
        self.tracker.locked().note(event);
        self.ui.event(event);
    }

    fn consent(&self, plan: &Plan, covered: bool) -> Result<()> {
        self.ui.consent(plan, covered)?;
        self.tracker.locked().begin_plan(plan);
        Ok(())
    }

    fn proceed(&self, rest: &[Vec<Step>], may_stop: bool) -> Result<()> {
        self.ui.proceed(rest, may_stop)?;
        self.tracker.locked().begin_stage(rest);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kubestead_plan::Operation;

    use super::*;

    fn stage(operation: fn(Name) -> Operation, node: &str) -> Vec<Step> {
        vec![Step::new(operation(node.parse().unwrap()), "it was asked for")]
    }

    fn reboots() -> Plan {
        let operations: [fn(Name) -> Operation; 3] =
            [Operation::CordonNode, Operation::RebootNode, Operation::UncordonNode];
        let stages = ["a", "b"].into_iter().flat_map(|node| operations.map(|operation| stage(operation, node)));
        Plan { stages: stages.collect(), ..Plan::default() }
    }

    #[test]
    fn a_node_is_the_runs_only_around_its_turn() {
        let plan = reboots();
        let mut tracker = Tracker::default();
        tracker.begin_plan(&plan);
        let mut seen = Vec::new();
        for (index, steps) in plan.stages.iter().enumerate() {
            tracker.begin_stage(&plan.stages[index..]);
            let Progress { done, total, nodes, .. } = tracker.progress();
            seen.push(format!("{done}/{total} {}", nodes.iter().map(Name::as_str).collect::<String>()));
            tracker.note(Event::Finished(&steps[0], Duration::ZERO));
        }
        assert_eq!(seen, ["0/6 a", "1/6 a", "2/6 ab", "3/6 b", "4/6 b", "5/6 b"]);
    }

    #[test]
    fn a_reason_stays_with_its_step_until_that_ends() {
        let plan = reboots();
        let mut tracker = Tracker::default();
        tracker.begin_stage(&plan.stages[4..]);
        tracker.note(Event::Waiting { target: "b", reason: "it is booting" });
        tracker.note(Event::Waiting { target: "demo", reason: "no API server is ready" });
        let Progress { steps, waiting, .. } = tracker.progress();
        assert_eq!((steps[0].action.as_str(), steps[0].waiting.as_deref()), ("reboot-node", Some("it is booting")));
        assert_eq!([steps[0].state, steps[1].state], [StepState::Running, StepState::Pending]);
        assert_eq!(waiting, ["demo: no API server is ready"]);

        tracker.note(Event::Failed(&plan.stages[4][0]));
        let step = tracker.progress().steps.remove(0);
        assert_eq!((step.state, step.waiting), (StepState::Failed, None));
    }
}

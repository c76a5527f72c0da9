//! The executor. It runs a plan stage by stage, and leaves the choice of steps to the planner.

mod adoption;
mod artifacts;
mod backups;
mod cloud;
mod dispatch;
mod drain;
mod etcd;
mod generations;
mod hosts;
mod images;
mod nodes;
mod outcome;
mod pods;
mod publish;
mod restore;
mod secrets;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;
use futures::stream::{self, StreamExt};
use kubestead_pki::Signed;
use kubestead_plan::{Action, BackupReason, Observed, Operation, Plan, Step, nodes_of, roster};

use kubestead_spec::Name;

use kubestead_spec::roster::Roster;
use tokio::sync::OnceCell;

use self::outcome::Outcome;
use crate::failure::summarise;
use crate::lease::{self, Lease};
use crate::{Engine, Event, PARALLEL};

/// What the steps of one stage work from.
struct Stage<'a> {
    plan: &'a Plan,
    lease: &'a Lease,
    observed: &'a Observed,
    roster: &'a Roster,
    /// The roster, signed once for all nodes of the stage.
    signed_roster: Option<Signed>,
    /// The loaded images, exported once for all nodes of the stage.
    images: OnceCell<images::Exported>,
}

impl Engine {
    pub(crate) async fn execute(&mut self, plan: &Plan, observed: &mut Observed, lease: &Lease) -> Result<()> {
        let mut cordoned = BTreeSet::new();
        for (index, steps) in plan.stages.iter().enumerate() {
            let may_stop = cordoned.is_empty() && !plan.is_halfway(index);
            tokio::task::block_in_place(|| self.ui.proceed(&plan.stages[index..], may_stop))?;
            cordoned.extend(nodes_of(steps, &[Action::CordonNode, Action::DrainNode]).into_iter().cloned());
            if self.destroys {
                self.record_destruction(&plan.stages[index..]);
            }
            if let Err(error) = lease.guard(self.execute_stage(plan, steps, observed, lease)).await {
                // The cordons stay if the lease is lost, since they may belong to another run by now.
                if !lease::is_lost(&error) {
                    let lift = async {
                        self.lift_cordons(&cordoned, observed).await;
                        Ok(())
                    };
                    let _ = lease.guard(lift).await;
                }
                return Err(error);
            }
            for node in nodes_of(steps, &[Action::UncordonNode, Action::RemoveNode]) {
                cordoned.remove(node);
            }
        }
        Ok(())
    }

    async fn execute_stage(
        &mut self,
        plan: &Plan,
        steps: &[Step],
        observed: &mut Observed,
        lease: &Lease,
    ) -> Result<()> {
        use Action::*;
        let has = |actions: &[Action]| steps.iter().any(|step| actions.contains(&step.action()));
        self.require_nothing_new(steps, observed).await?;
        lease.confirm().await?;
        for node in nodes_of(steps, &[DeleteMachine, WipeHost]) {
            lease.excuse(node);
        }
        self.brief_provider()?;
        if has(&[RemoveNode]) {
            let removed: Vec<Name> = nodes_of(steps, &[RemoveNode]).into_iter().cloned().collect();
            observed.roster = Some(self.expel(&removed, observed).await?);
        }
        self.report_removed_apis(steps, observed).await;
        let roster = match observed.roster.clone().filter(|_| has(&[RemoveNode])) {
            Some(roster) => roster,
            None => roster::next(self.cluster(), observed),
        };
        let signed_roster = if has(&[UpdateRoster]) { Some(self.secrets()?.sign(&roster)?) } else { None };
        let stage = Stage { plan, lease, observed, roster: &roster, signed_roster, images: OnceCell::new() };
        // A step that fails does not cancel the others of its stage, since a half-done step is worse than a finished
        // one.
        let outcomes: Vec<_> =
            stream::iter(steps).map(|step| self.run_reporting(step, &stage)).buffered(PARALLEL).collect().await;
        let control_plane_nodes = observed.control_plane_nodes(self.cluster());
        let (mut failures, mut lost) = (Vec::new(), None);
        for (step, outcome) in steps.iter().zip(outcomes) {
            match outcome {
                Ok(outcome) => outcome.record(step.node(), &mut self.desired, observed),
                Err(error) if lease::is_lost(&error) => lost = Some(error),
                // A worker that cannot be woken does not block the other nodes.
                Err(error)
                    if plan.certain.is_some()
                        && step.node().is_some_and(|node| !control_plane_nodes.contains(node)) =>
                {
                    self.unwakeable
                        .extend(step.node().map(|node| (node.clone(), format!("{} failed: {error:#}", step.action()))));
                }
                Err(error) => {
                    self.given_up.clone_from(&step.rollback);
                    failures.push(error.context(format!("{} {}", step.action(), step.target())));
                }
            }
        }
        self.take_cloud_state(observed);
        self.learn(observed);
        lost.map_or_else(|| summarise(failures), Err)?;
        if has(&[UpdateRoster]) {
            observed.roster = Some(roster);
        }
        if steps.iter().any(|step| {
            step.operation.binaries().is_some() && step.node().is_some_and(|node| control_plane_nodes.contains(node))
        }) {
            self.keep_record(observed).await?;
        }
        if has(&[LockArtifacts, FetchArtifacts]) {
            self.try_settings(plan, observed).await?;
        }
        if has(&[InstallAgent, PromoteMember, RemoveMember, RebootNode, ResizeMachine]) {
            lease.extend(self.cluster(), observed).await?;
        }
        Ok(())
    }

    /// Warns of removed APIs at the start of each hop of an upgrade, which begins with its backups.
    async fn report_removed_apis(&self, steps: &[Step], observed: &Observed) {
        if let [Step { operation: Operation::BackUp { reason: BackupReason::BeforeUpgrade(release), .. }, .. }, ..] =
            steps
        {
            for warning in self.removed_apis(observed, *release).await {
                self.ui.event(Event::Warning(&warning));
            }
        }
    }

    async fn run_reporting(&self, step: &Step, stage: &Stage<'_>) -> Result<Outcome> {
        self.ui.event(Event::Started(step));
        let started = Instant::now();
        let outcome = self.run(step, stage).await;
        let has_failed = matches!(outcome, Err(_) | Ok(Outcome::Failed));
        self.ui.event(if has_failed { Event::Failed(step) } else { Event::Finished(step, started.elapsed()) });
        outcome
    }
}

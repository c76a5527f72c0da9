//! The steps of a key rotation. The secrets file advances to the next phase only when a plan has nothing else to do,
//! which proves that every node has reached the current phase.

use kubestead_pki::{KeyKind, Phase, Secrets};
use kubestead_spec::Name;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::{Component, NodeSpec};

use super::draft::Draft;
use crate::{
    BackupReason, Desired, Disruption, KeyChange, MachineState, Observed, Operation, Plan, Refusal, Step, keys,
};

pub(super) fn update(change: KeyChange, reason: impl Into<String>) -> Step {
    Step::new(Operation::UpdateSecrets(change), reason)
}

impl<'a> Draft<'a> {
    /// Plans the steps that must finish before the next phase, and then the write that begins it. Each step can be
    /// repeated.
    fn advance(&mut self, secrets: &Secrets, nodes: &[&NodeDecl<'a>]) -> Result<(), Refusal> {
        let Desired { orders, cluster, .. } = self.desired;
        let cluster = || cluster.name().clone();
        let is = |kind, phase| secrets.phase(kind) == Some(phase);
        let trusts = is(KeyKind::Authorities, Phase::Trust);
        let signs = is(KeyKind::ServiceAccount, Phase::Switch);
        let switches = secrets.rotating().iter().any(|kind| is(*kind, Phase::Trust));
        if switches {
            self.back_up_once(BackupReason::BeforeRotation, &[]);
        }
        if trusts {
            self.plan
                .stage([Step::new(Operation::AwaitBundles { cluster: cluster() }, "every namespace gets the new CA")]);
        }
        if signs {
            let reason = "token Secrets get tokens from the new key";
            self.plan.stage([Step::new(Operation::ReissueTokens { cluster: cluster() }, reason)]);
        }
        if is(KeyKind::Encryption, Phase::Switch) {
            let reason = "every Secret is stored under the new key";
            self.plan.stage([Step::new(Operation::RewriteSecrets { cluster: cluster() }, reason)]);
        }
        if is(KeyKind::Authorities, Phase::Switch) {
            let reason = "pool tokens go with the CA that they pin";
            self.plan.stage([Step::new(Operation::DeleteTokens { cluster: cluster() }, reason)]);
        }
        if keys::pod_query(secrets)?.is_some() {
            let reason = if trusts { "its pods get the new CA" } else { "its pods get new tokens" };
            for group in
                nodes.chunk_by(|one, other| one.pool.map(|pool| &pool.name) == other.pool.map(|pool| &pool.name))
            {
                for batch in group.chunks(self.batch(group[0].pool)) {
                    self.plan.stage(batch.iter().map(|node| {
                        Step::new(Operation::RefreshPods(node.name.clone()), reason)
                            .restarting(vec![Component::Kubelet])
                    }));
                }
            }
        }
        if trusts && orders.restart_workloads {
            let step =
                Step::new(Operation::RestartWorkloads { cluster: cluster() }, "those that may have cached the old CA");
            self.plan.stage([step.disrupting(Disruption::Pods)]);
        }
        if signs && !orders.retire_now {
            let reason = "pods read their tokens once a minute";
            self.plan.stage([Step::new(Operation::AwaitClients { cluster: cluster() }, reason)]);
        }
        self.plan.stage([update(KeyChange::Advance, if switches { "the new keys sign" } else { "the old keys go" })]);
        Ok(())
    }

    /// Plans the next part of a rotation, and forecasts the rest. Call this after everything else has been planned.
    pub fn rotate(&mut self, nodes: &[&NodeDecl<'a>]) -> Result<(), Refusal> {
        let (desired, observed) = (self.desired, self.observed);
        let Some(secrets) = &desired.secrets else { return Ok(()) };
        let (asked, mut next) = (&desired.orders.rotate, secrets.clone());
        if !asked.is_empty() {
            let new_keys = desired.orders.new_keys.as_ref();
            let new_keys = new_keys.ok_or_else(|| Refusal::new("no new keys were drawn", "report this as a bug"))?;
            next = secrets.begun(asked, new_keys);
            let begin = update(
                KeyChange::Begin(next.clone().into()),
                format!("new keys join the old: {}", keys::titles(asked)),
            );
            if self.plan.is_empty() { self.plan.stage([begin]) } else { self.plan.later.push(begin) }
        } else if secrets.rotating().is_empty() {
            return Ok(());
        } else if self.plan.is_empty() && keys::holdouts(secrets, observed).is_empty() {
            self.advance(secrets, nodes)?;
            next = secrets.advanced();
        } else if self.plan.is_empty() {
            // A node that has only just started is waited for, and does not end the rotation.
            let starts = |name: &Name| {
                observed
                    .report(name)
                    .and_then(|report| report.generation.as_ref())
                    .is_some_and(|running| !running.confirmed)
            };
            let waiting = nodes.iter().map(|node| &node.name).filter(|name| starts(name) && !observed.is_paused(name));
            self.plan.stage(
                waiting.map(|name| {
                    Step::new(Operation::AwaitNode(name.clone()), "it must be healthy before the next phase")
                }),
            );
        }
        match keys::held_up(secrets, observed).filter(|_| self.plan.is_empty()) {
            Some(reason) => self.plan.notes.push(format!("warning: {reason}")),
            // There may be no forecast, since it is unknown what restarts while a release is not locked.
            None => self.plan.later.extend(forecast(desired, observed, next).unwrap_or_default()),
        }
        Ok(())
    }
}

/// Returns the steps of the remaining phases, starting with the phase that `next` is in.
fn forecast(desired: &Desired, observed: &Observed, next: Secrets) -> Result<Vec<Step>, Refusal> {
    let (mut desired, mut observed, mut steps) = (desired.clone(), observed.clone(), Vec::new());
    // The first round only brings the nodes to the current secrets. The plan itself does that, so its steps are
    // dropped.
    let phases = std::iter::successors(Some(next), |last| (!last.rotating().is_empty()).then(|| last.advanced()));
    for (round, secrets) in desired.secrets.clone().into_iter().chain(phases).enumerate() {
        desired.secrets = Some(secrets.clone());
        let nodes = observed.nodes(&desired.cluster);
        let mut draft = Draft::new(&desired, &observed, &nodes);
        let nodes = draft.reachable(&nodes);
        for group in nodes.chunk_by(|one, other| one.pool.map(|pool| &pool.name) == other.pool.map(|pool| &pool.name)) {
            draft.roll(group, draft.whole())?;
        }
        if !secrets.rotating().is_empty() {
            draft.advance(&secrets, &nodes)?;
        }
        let specs: Vec<_> =
            nodes.iter().filter_map(|node| Some((node.name.clone(), draft.spec(&node.name)?.clone()))).collect();
        let Plan { stages, .. } = draft.plan;
        steps.extend(stages.into_iter().flatten().filter(|_| round > 0).map(|step| step.changing(Vec::new())));
        for (name, spec) in specs {
            if let Some(MachineState::Reporting(report)) =
                observed.machines.get_mut(&name).map(|machine| &mut machine.state)
            {
                // Nodes that are alike share a spec, with the address of any one of them.
                report.generation.iter_mut().for_each(|running| {
                    running.spec =
                        NodeSpec { address: running.spec.address, network: running.spec.network, ..spec.clone() }
                });
            }
        }
    }
    Ok(steps)
}

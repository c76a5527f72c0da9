//! A second opinion on every plan, written apart from the planner. The executor runs no plan that fails it.

use std::collections::BTreeSet;

use kubestead_spec::node::Component;

use crate::{Action, Observed, Plan, Step};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it would found a cluster or generate keys although {0} is not seen to be blank")]
    NotBlank(String),
    #[error("it would create {0}, which exists")]
    Exists(String),
    #[error("it would start {0} before the founding is recorded")]
    StartsEarly(String),
    #[error("it would restart the control plane on more than one node at once")]
    Quorum,
}

pub fn check(plan: &Plan, observed: &Observed) -> Result<(), Violation> {
    let has = |action| plan.steps().any(|step| step.action == action);
    if has(Action::FoundCluster) || has(Action::GenerateSecrets) {
        let used = observed.machines.iter().find(|(_, machine)| {
            machine.doubt().is_some() || machine.report().is_some_and(|report| report.has_served())
        });
        used.map_or(Ok(()), |(name, _)| Err(Violation::NotBlank(name.to_string())))?;
    }
    let mut founded = observed.has_served();
    let existing: BTreeSet<&str> = observed.machines.keys().map(|name| name.as_str()).collect();
    for stage in &plan.stages {
        for step in stage {
            match step.action {
                Action::CreateMachine if existing.contains(step.target.as_str()) => {
                    return Err(Violation::Exists(step.target.clone()));
                }
                Action::ConfigureNode if !founded => return Err(Violation::StartsEarly(step.target.clone())),
                _ => {}
            }
        }
        founded |= stage.iter().any(|step| step.action == Action::FoundCluster);
        // A member that has never been healthy, in a cluster that does not answer, holds up no quorum.
        let counts = |step: &&Step| {
            observed.api.is_ok()
                || step.node().and_then(|node| observed.report(&node)).is_none_or(|report| report.proven)
        };
        if stage.iter().filter(counts).filter(|step| takes_a_member_down(step)).count() > 1 {
            return Err(Violation::Quorum);
        }
    }
    Ok(())
}

pub fn takes_a_member_down(step: &Step) -> bool {
    step.restarts.iter().any(|component| matches!(component, Component::Etcd | Component::ApiServer))
}

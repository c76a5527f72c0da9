//! Lets a test take the place of the agent's pass, so that a real agent can serve a host that is only a model. The
//! program itself calls none of this.

use std::time::Instant;

use anyhow::Result;
use kubestead_protocol::{Failure, Report, RestoreState, Status};
use kubestead_spec::facts::Facts;
use kubestead_spec::roster::Founding;

use crate::Agent;
use crate::agent::Outcome;

/// Returns the answer to `Request::Report`.
pub async fn report(agent: &Agent, since: Option<u64>) -> Report {
    crate::serve::report::report(agent, since).await
}

/// Returns the ID of the current boot.
pub fn boot(agent: &Agent) -> u64 {
    agent.boot
}

pub fn restore_state(agent: &Agent) -> Option<RestoreState> {
    crate::restore::state(&agent.root)
}

/// Returns the record from which etcd may start with no data. A member that has had data has none.
pub fn founding_to_start_from(agent: &Agent) -> Option<Founding> {
    let state = agent.state();
    let founding = state.founding()?;
    if state.had_etcd_data() { None } else { Some(founding.clone()) }
}

pub fn note_etcd_data(agent: &Agent) -> Result<()> {
    agent.state().note_etcd_data()
}

/// Publishes what a pass has found, as of the agent's current state.
pub fn finish_pass(agent: &Agent, facts: Facts, status: Status) {
    let request = *agent.requests.borrow();
    let epoch = agent.state().epoch;
    agent.outcome.send_modify(|last| {
        let has_changed = last.status != status || last.epoch != epoch;
        *last = Outcome { epoch, request, revision: last.revision + u64::from(has_changed), facts, status };
    });
}

/// Marks a generation as healthy.
pub fn confirm(agent: &Agent, number: u64) -> Result<()> {
    agent.state().generations.confirm(number).map(drop)
}

/// Does what the agent does when the health timeout of a generation on trial has passed.
pub fn give_up(agent: &Agent, failure: Failure) -> Result<()> {
    let Some(generation) = agent.generation() else { return Ok(()) };
    let after_timeout = Instant::now() + generation.health_timeout.duration();
    let mut state = agent.state();
    if state.generations.give_up_if_late(failure, after_timeout)?.is_some() {
        state.epoch += 1;
    }
    Ok(())
}

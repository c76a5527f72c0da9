//! Picks the one control-plane agent that does the work which only one may do.

use std::time::Duration;

use kubestead_node::{Agent, peers};
use kubestead_protocol::{Status, call};
use kubestead_spec::node::Component;

const CALL: Duration = Duration::from_secs(5);

fn is_fit(status: &Status) -> bool {
    status.runs(Component::ApiServer) && !status.paused
}

/// Returns whether this is the first control-plane node that answers, is not paused, and has a working API server. Two
/// nodes may both get `true` for a while, and then the lease decides between them.
pub(crate) async fn is_elected(agent: &Agent) -> bool {
    let (Some(name), Some(roster)) = (agent.name(), agent.roster()) else { return false };
    if !is_fit(&agent.status()) {
        return false;
    }
    let earlier: Vec<_> = roster.control_plane().map(|(other, _)| other).take_while(|other| **other != name).collect();
    for other in earlier {
        if peers::ask(agent, other, &call::last_report(), CALL).await.is_ok_and(|report| is_fit(&report.status)) {
            return false;
        }
    }
    true
}

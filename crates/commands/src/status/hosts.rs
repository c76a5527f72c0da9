//! The hosts whose logins do not work. Their nodes may be healthy, and are then asked through the control plane.

use kubestead_engine::Run;
use kubestead_engine::observe::Listing;
use kubestead_plan::Observed;
use kubestead_plan::health::Problem;

use super::Status;

pub(super) fn add_logins(run: &Run, listing: &Listing, observed: &Observed, status: &mut Status) {
    for (node, why) in &listing.untrusted {
        let problem =
            Problem { node: Some(node.clone()), cause: why.cause.clone(), cure: why.cure.clone(), follows: Vec::new() };
        // If the node could not be asked either, its problem is this one in other words.
        let is_silent = observed.report(node).is_none();
        match status.problems.iter_mut().find(|other| is_silent && other.node == problem.node) {
            Some(other) => *other = Problem { follows: std::mem::take(&mut other.follows), ..problem },
            None => status.add(problem, false),
        }
    }
    if !run.caller.is_command_line() || run.cluster().is_pulled() {
        return;
    }
    for (node, _) in observed.reports() {
        if run.links.is_relayed(node) && !listing.untrusted.contains_key(node) {
            status.warnings.push(format!(
                "the login on {node} does not work, so its agent was asked through the control plane; \
                 `kubestead exec {node} -- true` says why"
            ));
        }
    }
}

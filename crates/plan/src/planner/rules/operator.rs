//! The steps that set up the operator.

use kubestead_protocol::stock_digest;
use kubestead_spec::Name;

use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Operation, Refusal, Step};
use crate::{ResourceComparison, operator};

/// How many of an edited resource's fields a refusal lists at most.
const LISTED: usize = 8;

/// Returns a plan's `changes` together with the operator's stock of binaries and the update of the Cluster resource.
/// `picture` shows the cluster after the changes.
pub fn keep_operator(wanted: &Wanted<'_>, picture: &Picture<'_>, mut changes: Segment) -> Result<Segment, Refusal> {
    let observed = picture.observed;
    let is_enabled = wanted.cluster.spec.operator.enabled;
    changes.stage(stock_nodes(wanted, picture));

    let reason = if is_enabled { "the operator follows this file from now on" } else { "the operator is off" };
    let update = Step::new(Operation::UpdateResource { cluster: wanted.cluster.name().clone() }, reason);
    let Some(comparison) = &observed.operator else {
        if is_enabled && !observed.has_served() && wanted.orders.last.is_none() {
            changes.stage([update]);
        }
        return Ok(changes);
    };
    if !wanted.orders.overwrite {
        require_no_newer_edit(comparison)?;
    }
    if comparison.changes.is_empty() {
        return Ok(changes);
    }
    let update = update.changing(comparison.changes.clone());
    // An existing resource is updated first, or the operator would undo what a killed run has begun.
    if comparison.exists && !observed.is_full() {
        let mut whole = Segment::of([update]);
        whole.append(changes);
        return Ok(whole);
    }
    changes.stage([update]);
    Ok(changes)
}

/// Returns a step for each control-plane node that has other binaries in stock than the operator may need.
fn stock_nodes(wanted: &Wanted<'_>, picture: &Picture<'_>) -> Vec<Step> {
    let stock = stock_digest(&operator::stock(wanted.desired));
    let is_enabled = wanted.cluster.spec.operator.enabled;
    let differs = |name: &Name| match picture.observed.report(name) {
        Some(report) if !picture.is_fresh(name) => report.stock != stock,
        _ => is_enabled && picture.is_reachable(name),
    };
    let reason = if is_enabled {
        "it keeps the binaries that the operator may need"
    } else {
        "there is no operator to keep binaries for"
    };
    let nodes = wanted.cluster.control_plane_nodes().into_iter().filter(differs);
    nodes.map(|name| Step::new(Operation::StockNode(name), reason)).collect()
}

fn require_no_newer_edit(comparison: &ResourceComparison) -> Result<(), Refusal> {
    if comparison.newer.is_empty() {
        return Ok(());
    }
    let more = if comparison.newer.len() > LISTED { ", and more" } else { "" };
    let fields = comparison.newer.iter().take(LISTED).cloned().collect::<Vec<_>>().join(", ");
    Err(Refusal::new(
        format!(
            "the Cluster resource has been edited since the last `apply`, and this file differs from it in {fields}{more}"
        ),
        "nothing was changed; take those edits into the file, or undo them with `kubestead apply --overwrite`",
    ))
}

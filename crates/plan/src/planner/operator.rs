//! The steps that set up the operator, and the steps that only the operator takes.

use kubestead_protocol::stock_digest;
use kubestead_spec::cluster::NodeDecl;
use kubestead_spec::node::NodeSpec;

use super::draft::Draft;
use crate::{Binaries, Operation, Part, Refusal, Step, operator};

/// How many of an edited resource's fields a refusal lists at most.
const LISTED: usize = 8;

impl<'a> Draft<'a> {
    /// Plans the operator's stock of binaries and the update of the Cluster resource. An existing resource is updated
    /// first, or the operator would undo what a killed run has begun.
    pub fn keep_operator(&mut self) -> Result<(), Refusal> {
        let (desired, observed) = (self.desired, self.observed);
        let (cluster, stock) = (&desired.cluster, stock_digest(&operator::stock(desired)));
        let enabled = cluster.spec.operator.enabled;
        let lacks = |name: &kubestead_spec::Name| match observed.report(name).filter(|_| !self.fresh.contains(name)) {
            Some(report) => report.stock != stock,
            None => enabled && self.why_unreachable(name).is_none(),
        };
        let reason = if enabled {
            "it keeps the binaries that the operator may need"
        } else {
            "there is no operator to keep binaries for"
        };
        let stocks: Vec<Step> = cluster
            .control_plane_nodes()
            .into_iter()
            .filter(lacks)
            .map(|name| Step::new(Operation::StockNode(name), reason))
            .collect();
        self.plan.stage(stocks);

        let step = Step::new(
            Operation::UpdateResource { cluster: cluster.name().clone() },
            if enabled { "the operator follows this file from now on" } else { "the operator is off" },
        );
        let Some(comparison) = &observed.operator else {
            self.plan.stage((enabled && !observed.has_served() && desired.orders.last.is_none()).then_some(step));
            return Ok(());
        };
        if !comparison.newer.is_empty() && !desired.orders.overwrite {
            let more = if comparison.newer.len() > LISTED { ", and more" } else { "" };
            let fields = comparison.newer.iter().take(LISTED).cloned().collect::<Vec<_>>().join(", ");
            return Err(Refusal::new(
                format!(
                    "the Cluster resource has been edited since the last `apply`, and this file differs from it in {fields}{more}"
                ),
                "nothing was changed; take those edits into the file, or undo them with `kubestead apply --overwrite`",
            ));
        }
        if !comparison.changes.is_empty() {
            let place = if comparison.exists && !observed.is_full() { 0 } else { self.plan.stages.len() };
            self.plan.stages.insert(place, vec![step.changing(comparison.changes.clone())]);
        }
        Ok(())
    }

    /// Lets a new leader finish the hop that a lost leader began, although an upgrade otherwise needs every
    /// control-plane node. This is safe because no API server can be more than that hop behind. Returns whether it has
    /// planned any steps.
    pub fn end_hop(&mut self, nodes: &[NodeDecl<'a>]) -> Result<bool, Refusal> {
        let (orders, release) = (&self.desired.orders, self.route.hops[0]);
        let (live, silent): (Vec<_>, Vec<_>) = nodes
            .iter()
            .filter(|node| node.is_control_plane())
            .partition(|node| self.why_unreachable(&node.name).is_none());
        let is_begun = self.observed.specs().filter_map(NodeSpec::api_version).any(|api| release.admits(api));
        let is_behind = self.route.from.is_some_and(|from| from.minor < release.minor);
        if orders.last.is_some() && orders.replace.is_empty() && !silent.is_empty() && is_begun && is_behind {
            self.roll(&live, Binaries { release, part: Part::ControlPlane })?;
        }
        Ok(!self.plan.is_empty())
    }
}

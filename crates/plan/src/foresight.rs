//! Predicts how a plan would affect the user's workloads: their disruption budgets, pods and volumes, and their use of
//! APIs that a release removes.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_k8s::{ObjectMeta, PersistentVolume, Pod, PodDisruptionBudget};
use kubestead_spec::{Version, VersionRequest};

use crate::{Disruption, Operation, Plan, Step};

/// The most objects that a note names. It only counts the rest.
const MAX_NAMED: usize = 5;

#[derive(Debug, Clone, Default)]
pub struct Workloads {
    pub pods: Vec<Pod>,
    pub budgets: Vec<PodDisruptionBudget>,
    pub volumes: Vec<PersistentVolume>,
}

/// What a drain does with a pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// The drain ignores the pod, because it is a DaemonSet's pod or a static pod, or has finished.
    Ignored,
    Evicted,
    /// The pod has no controller to recreate it, so it is kept if its node stays in the cluster. Its disruption budget
    /// must still allow a disruption.
    Kept,
}

pub fn fate(pod: &Pod, leaving: bool) -> Fate {
    if pod.has_finished() {
        return Fate::Ignored;
    }
    match pod.metadata.controller().map(|owner| owner.kind.as_str()) {
        Some("DaemonSet" | "Node") => Fate::Ignored,
        None if !leaving => Fate::Kept,
        _ => Fate::Evicted,
    }
}

fn list<'a>(objects: impl Iterator<Item = &'a ObjectMeta>) -> Option<String> {
    let mut names: Vec<String> = objects.map(ObjectMeta::title).collect();
    if names.len() > MAX_NAMED {
        names[MAX_NAMED] = format!("{} more", names.len() - MAX_NAMED);
        names.truncate(MAX_NAMED + 1);
    }
    (!names.is_empty()).then(|| names.join(", "))
}

/// A pod that one of a plan's drains evicts or keeps.
struct DrainedPod<'a> {
    pod: &'a Pod,
    node: &'a str,
    /// Whether the node leaves the cluster.
    is_leaving: bool,
}

fn drained_pods<'a>(plan: &Plan, pods: &'a [Pod]) -> Vec<DrainedPod<'a>> {
    let mut drained = BTreeMap::new();
    for step in plan.steps() {
        if let Operation::DrainNode { node, is_leaving } = &step.operation {
            drained.insert(node.as_str(), *is_leaving);
        }
    }
    let on_drained_node = |pod: &'a Pod| {
        let node = pod.spec.node_name.as_deref()?;
        Some(DrainedPod { pod, node, is_leaving: *drained.get(node)? })
    };
    pods.iter().filter(|pod| fate(pod, true) != Fate::Ignored).filter_map(on_drained_node).collect()
}

fn of_budgets(budgets: &[PodDisruptionBudget], pods: &[DrainedPod<'_>]) -> Vec<String> {
    let mut notes = Vec::new();
    for budget in budgets.iter().filter(|budget| budget.status.disruptions_allowed < 1) {
        if let Some(DrainedPod { node, .. }) = pods.iter().find(|drained| budget.covers(drained.pod)) {
            notes.push(format!(
                "warning: the disruption budget {} allows no eviction now, so the drain of {node} may time out",
                budget.metadata.title()
            ));
        }
    }
    notes
}

fn of_pods(pods: &[DrainedPod<'_>]) -> Vec<String> {
    let names = |holds: fn(&DrainedPod<'_>) -> bool| {
        list(pods.iter().filter(|drained| holds(drained)).map(|drained| &drained.pod.metadata))
    };
    let ending = names(|drained| drained.is_leaving && fate(drained.pod, false) == Fate::Kept);
    let kept = names(|drained| fate(drained.pod, drained.is_leaving) == Fate::Kept);
    let losing_files = names(|drained| {
        let has_empty_dir = drained.pod.spec.volumes.iter().any(|volume| volume.empty_dir.is_some());
        has_empty_dir && fate(drained.pod, drained.is_leaving) == Fate::Evicted
    });
    let mut notes = Vec::new();
    notes.extend(ending.map(|names| format!("warning: these pods have no controller, and end for good: {names}")));
    notes.extend(kept.map(|names| format!("These pods have no controller, so they are not evicted: {names}")));
    notes.extend(losing_files.map(|names| format!("These pods lose what is in their emptyDir volumes: {names}")));
    notes
}

fn of_volumes(plan: &Plan, volumes: &[PersistentVolume]) -> Option<String> {
    let destroying = plan.steps().filter(|step| step.disruption == Disruption::Destroy);
    let going: BTreeSet<&str> = destroying.filter_map(Step::node).map(|node| node.as_str()).collect();
    let is_tied = |volume: &&PersistentVolume| {
        let requirements = volume.node_terms().iter().flat_map(|term| &term.match_expressions);
        requirements.flat_map(|requirement| &requirement.values).any(|node| going.contains(node.as_str()))
    };
    let names = list(volumes.iter().filter(is_tied).map(|volume| &volume.metadata))?;
    Some(format!("warning: these persistent volumes are on machines that go: {names}"))
}

/// Returns notes on what a plan's drains and deletions mean for the workloads.
pub fn of_drains(plan: &Plan, workloads: &Workloads) -> Vec<String> {
    let pods = drained_pods(plan, &workloads.pods);
    let mut notes = of_budgets(&workloads.budgets, &pods);
    notes.extend(of_pods(&pods));
    notes.extend(of_volumes(plan, &workloads.volumes));
    notes
}

/// Returns a warning for each API in use that the upgrade removes. It reads the API servers' metrics, which list each
/// deprecated API that has been requested since they started.
pub fn of_removed_apis(metrics: &str, from: Version, to: VersionRequest) -> BTreeSet<String> {
    let warning = |line: &str| {
        let labels = line.strip_prefix("apiserver_requested_deprecated_apis{")?;
        let label = |name: &str| {
            labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.split('"').next())
        };
        let removed = label("removed_release")?.parse::<VersionRequest>().ok()?;
        let api = [label("group")?, label("version")?].join("/");
        let resource = label("resource")?;
        (from.minor + 1..=to.minor).contains(&removed.minor).then(|| {
            format!(
                "a client still uses {resource} in {}, which Kubernetes {removed} removes",
                api.trim_start_matches('/')
            )
        })
    };
    metrics.lines().filter_map(warning).collect()
}

//! Predicts how a plan would affect the user's workloads: their disruption budgets, pods and volumes, and their use of
//! APIs that a release removes.

use std::collections::{BTreeMap, BTreeSet};

use kubestead_spec::{Version, VersionRequest};
use serde_json::Value;

use crate::{Disruption, Operation, Plan, Step};

/// The most objects that a note names. It only counts the rest.
const MAX_NAMED: usize = 5;

#[derive(Debug, Clone, Default)]
pub struct Workloads {
    pub pods: Vec<Value>,
    pub budgets: Vec<Value>,
    pub volumes: Vec<Value>,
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

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn fate(pod: &Value, leaving: bool) -> Fate {
    let controller = items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
    match controller.map(|owner| owner["kind"].as_str().unwrap_or_default()) {
        _ if ["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase) => Fate::Ignored,
        Some("DaemonSet" | "Node") => Fate::Ignored,
        None if !leaving => Fate::Kept,
        _ => Fate::Evicted,
    }
}

/// Returns an object's name as `namespace/name`, or the name alone if it has no namespace.
pub fn title(object: &Value) -> String {
    let parts = ["namespace", "name"].map(|key| object["metadata"][key].as_str());
    parts.into_iter().flatten().collect::<Vec<_>>().join("/")
}

fn list<'a>(objects: impl Iterator<Item = &'a Value>) -> Option<String> {
    let mut names: Vec<String> = objects.map(title).collect();
    if names.len() > MAX_NAMED {
        names[MAX_NAMED] = format!("{} more", names.len() - MAX_NAMED);
        names.truncate(MAX_NAMED + 1);
    }
    (!names.is_empty()).then(|| names.join(", "))
}

fn covers(budget: &Value, pod: &Value) -> bool {
    let (selector, labels) = (&budget["spec"]["selector"], &pod["metadata"]["labels"]);
    let holds = |rule: &Value| {
        let value = &labels[rule["key"].as_str().unwrap_or_default()];
        match rule["operator"].as_str() {
            Some("In") => items(&rule["values"]).contains(value),
            Some("NotIn") => !items(&rule["values"]).contains(value),
            Some("Exists") => !value.is_null(),
            _ => value.is_null(),
        }
    };
    budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        && selector.is_object()
        && selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(holds)
}

pub fn of_drains(plan: &Plan, workloads: &Workloads) -> Vec<String> {
    let mut drained = BTreeMap::new();
    for step in plan.steps() {
        if let Operation::DrainNode { node, is_leaving } = &step.operation {
            drained.insert(node.as_str(), *is_leaving);
        }
    }
    let leaves = |pod: &Value| drained.get(pod["spec"]["nodeName"].as_str()?).copied();
    let pods: Vec<&Value> =
        workloads.pods.iter().filter(|pod| leaves(pod).is_some() && fate(pod, true) != Fate::Ignored).collect();
    let mut notes = Vec::new();
    for budget in
        workloads.budgets.iter().filter(|budget| budget["status"]["disruptionsAllowed"].as_i64().unwrap_or(0) < 1)
    {
        let held = pods.iter().find(|pod| covers(budget, pod)).and_then(|pod| pod["spec"]["nodeName"].as_str());
        notes.extend(held.map(|node| {
            format!(
                "warning: the disruption budget {} allows no eviction now, so the drain of {node} may time out",
                title(budget)
            )
        }));
    }
    let bare = |leaving| {
        list(pods.iter().copied().filter(|pod| fate(pod, false) == Fate::Kept && leaves(pod) == Some(leaving)))
    };
    notes.extend(bare(true).map(|names| format!("warning: these pods have no controller, and end for good: {names}")));
    notes.extend(bare(false).map(|names| format!("These pods have no controller, so they are not evicted: {names}")));
    let has_scratch = |pod: &&Value| items(&pod["spec"]["volumes"]).iter().any(|volume| volume["emptyDir"].is_object());
    let scratch =
        pods.iter().copied().filter(|pod| fate(pod, leaves(pod) == Some(true)) == Fate::Evicted).filter(has_scratch);
    notes.extend(list(scratch).map(|names| format!("These pods lose what is in their emptyDir volumes: {names}")));
    let destroying = plan.steps().filter(|step| step.disruption == Disruption::Destroy);
    let going: BTreeSet<&str> = destroying.filter_map(Step::node).map(|node| node.as_str()).collect();
    let is_tied = |volume: &&Value| {
        let terms = items(&volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]).iter();
        let mut values =
            terms.flat_map(|term| items(&term["matchExpressions"])).flat_map(|rule| items(&rule["values"]));
        values.any(|value| value.as_str().is_some_and(|node| going.contains(node)))
    };
    let tied = list(workloads.volumes.iter().filter(is_tied));
    notes.extend(tied.map(|names| format!("warning: these persistent volumes are on machines that go: {names}")));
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
        let (api, resource) = ([label("group")?, label("version")?].join("/"), label("resource")?);
        (from.minor + 1..=to.minor).contains(&removed.minor).then(|| {
            format!(
                "a client still uses {resource} in {}, which Kubernetes {removed} removes",
                api.trim_start_matches('/')
            )
        })
    };
    metrics.lines().filter_map(warning).collect()
}

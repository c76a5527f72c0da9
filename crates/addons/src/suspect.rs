//! Deciding from one object alone whether its add-on may not be ready.

use kubestead_k8s::{
    CommonStatus, Condition, JobSpec, LabelSelector, PodCounts, Workload, read, read_spec, read_status,
};
use kubestead_kubeapi::Version;

use crate::api::Live;
use crate::ready::{self, UNOBSERVED};
use crate::{Id, Record, State};

/// What an add-on's objects must do to count as ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    /// Every pod is new and available, and every Job is complete.
    RolledOut,
    /// The objects do their work. Pods may come and go meanwhile, as in a drain or a rollout.
    Serving,
}

impl Goal {
    /// Returns the goal of an add-on that has been applied. Its `wait` needs to be met only once.
    pub fn of(record: &Record) -> Self {
        if record.state == State::Unready { Self::RolledOut } else { Self::Serving }
    }

    /// Returns whether objects of this kind are judged by their status. For the others, the metadata is enough.
    pub fn reads_status(self, id: &Id) -> bool {
        match (id.group.as_str(), id.kind.as_str()) {
            ("apps", "Deployment" | "StatefulSet" | "DaemonSet") | ("batch", "Job") | ("", "Pod") => true,
            ("apiregistration.k8s.io", "APIService") => true,
            _ => id.is_custom() || (id.is_definition() && self == Self::RolledOut),
        }
    }
}

/// How badly an object is off, from the worst to the mildest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Degree {
    /// The object is missing, or is being deleted.
    Gone,
    Down,
    /// The object works with fewer pods than it should. That counts only if the others are kept from starting.
    Reduced,
}

/// The pods of an object, as far as the object itself describes them.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Pods {
    /// The query that lists them, perhaps among others that `selector` does not match.
    pub query: String,
    pub selector: LabelSelector,
    pub wanted: u64,
    /// The UID of the object that makes the pods.
    pub owner: Option<String>,
    /// What a Deployment says of a ReplicaSet that cannot create its pods.
    pub refusal: Option<String>,
}

impl Pods {
    fn of(id: &Id, live: &Live) -> Option<Self> {
        let workload: Workload = read(live.json());
        let wanted = match (id.group.as_str(), id.kind.as_str()) {
            ("apps", "Deployment" | "StatefulSet") => workload.replica_counts().wanted,
            ("apps", "DaemonSet") => workload.daemon_counts().wanted,
            ("batch", "Job") => 1,
            ("", "Pod") => {
                let query = format!("fieldSelector=metadata.name%3D{}", id.name);
                return Some(Self { query, selector: LabelSelector::default(), wanted: 0, owner: None, refusal: None });
            }
            _ => return None,
        };
        let Workload { metadata, spec, status } = workload;
        let labels: Vec<String> =
            spec.selector.match_labels.iter().map(|(key, text)| format!("{key}%3D{text}")).collect();
        let failure = Condition::find(&status.conditions, "ReplicaFailure").filter(|failure| failure.is_true());
        Some(Self {
            query: format!("labelSelector={}", labels.join(",")),
            selector: spec.selector,
            wanted,
            owner: metadata.uid,
            refusal: failure.map(|failure| failure.message().to_owned()),
        })
    }
}

/// An object that is not as it should be.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Suspect {
    pub id: Id,
    pub degree: Degree,
    pub reason: String,
    pub pods: Option<Pods>,
}

impl Suspect {
    /// Judges an object by whether it is there. `expires` says that the cluster removes the object by itself.
    pub fn by_presence(id: &Id, expires: bool, version: Option<&Version>) -> Option<Self> {
        let reason = match version {
            _ if expires => return None,
            Some(version) if !version.is_terminating => return None,
            Some(_) => "it is being deleted",
            None => "it does not exist",
        };
        Some(Self { id: id.clone(), degree: Degree::Gone, reason: reason.into(), pods: None })
    }

    /// Judges an object as the cluster has it, which is with its status if `goal` reads that.
    pub fn of(id: &Id, expires: bool, live: Option<&Live>, goal: Goal) -> Option<Self> {
        let version = live.map(|live| Version::of(&live.metadata));
        let Some(live) = live.filter(|live| !live.metadata.is_terminating() && goal.reads_status(id)) else {
            return Self::by_presence(id, expires, version.as_ref());
        };
        let (degree, reason) = match goal {
            Goal::RolledOut => (Degree::Down, ready::waits(id, live)?),
            Goal::Serving => falls_short(id, live)?,
        };
        Some(Self { id: id.clone(), degree, reason, pods: Pods::of(id, live) })
    }
}

/// Returns how and why an object does less than its work.
fn falls_short(id: &Id, live: &Live) -> Option<(Degree, String)> {
    let status: CommonStatus = read_status(live.json());
    match (id.group.as_str(), id.kind.as_str()) {
        ("apps", "Deployment" | "StatefulSet") => lacks_pods(&read(live.json()), Workload::replica_counts),
        ("apps", "DaemonSet") => lacks_pods(&read(live.json()), ready::daemon_counts),
        ("batch", "Job") => match ready::job_failure(&status) {
            Some(failure) => Some((Degree::Down, failure)),
            None if read_spec::<JobSpec>(live.json()).suspend => None,
            None => Some((Degree::Reduced, ready::lacks(&status, "Complete")?)),
        },
        // A controller that is about to see an edit, or that reports no readiness, is no sign of trouble.
        _ if id.is_custom() => {
            Condition::find(&status.conditions, "Ready")?;
            Some((Degree::Down, ready::lacks(&status, "Ready")?))
        }
        _ => Some((Degree::Down, ready::waits(id, live)?)),
    }
}

fn lacks_pods(workload: &Workload, counts: fn(&Workload) -> PodCounts) -> Option<(Degree, String)> {
    if workload.status.observed_generation == 0 {
        return Some((Degree::Down, UNOBSERVED.into()));
    }
    let PodCounts { wanted, present, updated, available } = counts(workload);
    if available < wanted {
        let degree = if available == 0 { Degree::Down } else { Degree::Reduced };
        return Some((degree, format!("{available} of its {wanted} pods are available")));
    }
    // Old pods can keep a workload available for ever while its new ones never start.
    let is_rolling = wanted > 0 && workload.spec.update_strategy.replaces_all_pods() && updated < present.max(wanted);
    is_rolling.then(|| (Degree::Reduced, "its rollout is not finished".into()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::plain;

    fn degree(goal: Goal, version: &str, kind: &str, spec: Value, status: Value) -> Option<Degree> {
        let live = Live::new(json!({"metadata": {"generation": 2}, "spec": spec, "status": status}));
        Suspect::of(&plain(version, kind, "a").id, false, Some(&live), goal).map(|suspect| suspect.degree)
    }

    #[test]
    fn a_workload_is_down_only_with_no_pod_left_unless_its_rollout_is_waited_for() {
        let deployment = |goal, wanted: u32, present: u32, updated: u32, available: u32| {
            let status = json!({
                "observedGeneration": 2, "replicas": present, "updatedReplicas": updated,
                "availableReplicas": available,
            });
            degree(goal, "apps/v1", "Deployment", json!({"replicas": wanted}), status)
        };
        assert_eq!(deployment(Goal::Serving, 3, 3, 3, 3), None);
        assert_eq!(deployment(Goal::Serving, 0, 0, 0, 0), None);
        assert_eq!(deployment(Goal::Serving, 3, 3, 3, 2), Some(Degree::Reduced));
        assert_eq!(deployment(Goal::Serving, 1, 2, 1, 1), Some(Degree::Reduced));
        assert_eq!(deployment(Goal::Serving, 1, 1, 1, 0), Some(Degree::Down));
        assert_eq!(deployment(Goal::RolledOut, 3, 3, 3, 2), Some(Degree::Down));
    }

    #[test]
    fn a_job_may_run_or_expire_but_not_fail() {
        let job = |condition: &str| {
            let status = json!({"conditions": [{"type": condition, "status": "True"}]});
            degree(Goal::Serving, "batch/v1", "Job", json!({}), status)
        };
        assert_eq!(["Complete", "Other", "Failed"].map(job), [None, Some(Degree::Reduced), Some(Degree::Down)]);
        let absent = |expires| Suspect::of(&plain("batch/v1", "Job", "a").id, expires, None, Goal::Serving);
        assert_eq!(absent(true), None);
        assert_eq!(absent(false).unwrap().reason, "it does not exist");
    }

    #[test]
    fn a_custom_object_that_serves_is_judged_only_by_its_ready_condition() {
        let widget = |status: Value| degree(Goal::Serving, "example.test/v1", "Widget", json!({}), status);
        assert_eq!(widget(json!({"observedGeneration": 1})), None);
        assert_eq!(widget(json!({"conditions": [{"type": "Ready", "status": "False"}]})), Some(Degree::Down));
    }
}

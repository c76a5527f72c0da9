//! Deciding whether an object has finished its rollout, which is what `wait` waits for.

use kubestead_k8s::{
    CommonStatus, Condition, JobSpec, PodCounts, PodPhase, PodStatus, Workload, read, read_spec, read_status,
};

use crate::Id;
use crate::api::Live;

pub(crate) const UNOBSERVED: &str = "its controller has not seen it yet";

/// Returns why an object is not ready, or `None` if it is. A kind that reports no readiness is ready once it exists.
pub(crate) fn waits(id: &Id, live: &Live) -> Option<String> {
    let status: CommonStatus = read_status(live.json());
    match (id.group.as_str(), id.kind.as_str()) {
        ("apps", "Deployment" | "StatefulSet") => rollout_waits(&read(live.json()), Workload::replica_counts),
        ("apps", "DaemonSet") => rollout_waits(&read(live.json()), daemon_counts),
        ("batch", "Job") if !read_spec::<JobSpec>(live.json()).suspend => job_waits(&status),
        ("", "Pod") if read_status::<PodStatus>(live.json()).phase == PodPhase::Succeeded => None,
        ("", "Pod") => lacks(&status, "Ready"),
        ("apiregistration.k8s.io", "APIService") => lacks(&status, "Available"),
        _ if id.is_definition() => lacks(&status, "Established"),
        _ if status.observed_generation.is_some_and(|seen| seen < live.metadata.generation) => Some(UNOBSERVED.into()),
        _ if Condition::find(&status.conditions, "Ready").is_some() => lacks(&status, "Ready"),
        _ => None,
    }
}

/// Returns a message if a condition is absent or does not hold.
pub(crate) fn lacks(status: &CommonStatus, kind: &str) -> Option<String> {
    match Condition::find(&status.conditions, kind) {
        Some(condition) if condition.is_true() => None,
        Some(Condition { message: Some(why), .. }) => Some(format!("it is not {kind}: {why}")),
        _ => Some(format!("it is not {kind}")),
    }
}

fn job_waits(status: &CommonStatus) -> Option<String> {
    let why = lacks(status, "Complete")?;
    Some(job_failure(status).unwrap_or(why))
}

/// Returns a message if a Job has failed for good.
pub(crate) fn job_failure(status: &CommonStatus) -> Option<String> {
    let failed = Condition::find(&status.conditions, "Failed").filter(|failed| failed.is_true())?;
    Some(failed.message.as_ref().map_or("it has failed".into(), |why| format!("it has failed: {why}")))
}

/// Returns a DaemonSet's counts. It counts nodes and not pods, so it never has more than it wants.
pub(crate) fn daemon_counts(set: &Workload) -> PodCounts {
    let counts = set.daemon_counts();
    PodCounts { present: counts.wanted, ..counts }
}

fn rollout_waits(workload: &Workload, counts: fn(&Workload) -> PodCounts) -> Option<String> {
    if !workload.is_observed() {
        return Some(UNOBSERVED.into());
    }
    let PodCounts { wanted, present, updated, available } = counts(workload);
    // Old pods that are replaced only on request do not count as outdated.
    let rolls = workload.spec.update_strategy.replaces_all_pods();
    let outdated = if rolls { present.max(wanted).saturating_sub(updated) } else { 0 };
    // Until the outdated pods have gone, the available pods may be outdated ones.
    let ready = available.min(wanted.saturating_sub(outdated));
    (ready < wanted).then(|| format!("{ready} of its {wanted} pods are new and available"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::plain;

    fn waits_with(version: &str, kind: &str, spec: Value, status: Value) -> Option<String> {
        let live = Live::new(json!({"metadata": {"generation": 2}, "spec": spec, "status": status}));
        waits(&plain(version, kind, "a").id, &live)
    }

    #[test]
    fn a_workload_is_ready_once_its_new_pods_are_available() {
        let set = |strategy: &str, seen: u32, updated: u32| {
            let spec = json!({"replicas": 2, "updateStrategy": {"type": strategy}});
            let status =
                json!({"observedGeneration": seen, "replicas": 2, "updatedReplicas": updated, "availableReplicas": 2});
            waits_with("apps/v1", "StatefulSet", spec, status)
        };
        assert_eq!(set("RollingUpdate", 1, 2).unwrap(), UNOBSERVED);
        assert_eq!(set("RollingUpdate", 2, 1).unwrap(), "1 of its 2 pods are new and available");
        assert_eq!([set("RollingUpdate", 2, 2), set("OnDelete", 2, 1)], [None, None]);

        let status = json!({
            "observedGeneration": 2, "desiredNumberScheduled": 3, "updatedNumberScheduled": 3, "numberAvailable": 2,
        });
        let daemons = waits_with("apps/v1", "DaemonSet", json!({}), status);
        assert_eq!(daemons.unwrap(), "2 of its 3 pods are new and available");
    }

    #[test]
    fn a_job_is_ready_once_it_is_complete_or_while_it_is_suspended() {
        let job = |suspend: bool, condition: &str| {
            let status = json!({"conditions": [{"type": condition, "status": "True"}]});
            waits_with("batch/v1", "Job", json!({"suspend": suspend}), status)
        };
        assert_eq!(job(false, "Failed").unwrap(), "it has failed");
        assert_eq!(job(false, "Suspended").unwrap(), "it is not Complete");
        assert_eq!([job(false, "Complete"), job(true, "Suspended")], [None, None]);
    }

    #[test]
    fn a_custom_object_waits_only_for_what_it_reports_in_the_usual_form() {
        let widget = |status: Value| waits_with("example.test/v1", "Widget", json!({}), status);
        assert_eq!(widget(json!({"observedGeneration": 1})).unwrap(), UNOBSERVED);
        let unready = json!({"conditions": [{"type": "Ready", "status": "False", "message": "no disk"}]});
        assert_eq!(widget(unready).unwrap(), "it is not Ready: no disk");
        for odd in [json!("fine"), json!({"observedGeneration": "5f7c"}), json!({"conditions": {"Ready": false}})] {
            assert_eq!(widget(odd), None);
        }
    }
}

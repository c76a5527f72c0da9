//! Finding out why the pods of an object are not ready.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use kubestead_k8s::{Condition, ContainerStatus, Event, ObjectMeta, PersistentVolumeClaim, Pod};

use crate::Api;
use crate::suspect::Pods;

/// The number of pods in a page. It is small because an agent holds each page in memory whole.
const PAGE: usize = 100;
/// How long a pod may wait for a node or a new volume before it counts as stuck.
const SCHEDULING: SignedDuration = SignedDuration::from_secs(30);
/// How long a pod that has a node may take to become ready before it counts as stuck.
const STARTING: SignedDuration = SignedDuration::from_mins(5);
/// The reasons for which the kubelet has no image for a container.
const NO_IMAGE: [&str; 7] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
    "RegistryUnavailable",
    "SignatureValidationFailed",
];
/// The reasons for which the kubelet cannot start a container whose image it has.
const NO_START: [&str; 3] = ["CreateContainerConfigError", "CreateContainerError", "RunContainerError"];

/// How far a cause shows that something is wrong, from the least to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Weight {
    /// Every pod passes through this state.
    Passing,
    /// The pod has been in such a state for long. That is to be expected while a node is drained.
    Stuck,
    Fault,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Cause {
    pub weight: Weight,
    /// The text is a whole clause. It holds no count and no time, so it stays the same while the cause does.
    pub text: String,
}

fn with_detail(text: String, detail: &str) -> String {
    if detail.is_empty() { text } else { format!("{text}: {detail}") }
}

/// Returns the fault of one container, as words that follow its name.
fn container_fault(container: &ContainerStatus) -> Option<String> {
    let waiting = container.state.waiting.clone().unwrap_or_default();
    if NO_IMAGE.contains(&waiting.reason.as_str()) {
        return Some(with_detail(format!("cannot pull its image {}", container.image), &waiting.message));
    }
    if NO_START.contains(&waiting.reason.as_str()) {
        return Some(with_detail("cannot start".into(), &waiting.message));
    }
    let end = match &container.state.terminated {
        // The kubelet shows this state, too, while it backs off. `Unknown` is for a container whose node has rebooted.
        Some(end) if container.restart_count > 1 && end.exit_code != 0 && end.reason != "Unknown" => Some(end),
        _ if waiting.reason == "CrashLoopBackOff" => container.last_state.terminated.as_ref(),
        _ => return None,
    };
    Some(match end {
        Some(end) if end.reason == "OOMKilled" => "is in a crash loop: it runs out of memory".into(),
        Some(end) => format!("is in a crash loop: it exits with status {}", end.exit_code),
        None => "is in a crash loop".into(),
    })
}

/// Returns what a pod itself says of why it is not ready. A pod that is on its way out says nothing.
fn of_pod(pod: &Pod, now: Timestamp) -> Option<Cause> {
    if pod.is_ready() || pod.has_finished() || pod.metadata.is_terminating() {
        return None;
    }
    let name = &pod.metadata.name;
    for container in pod.status.init_container_statuses.iter().chain(&pod.status.container_statuses) {
        if let Some(fault) = container_fault(container) {
            let text = format!("the container {} of the pod {name} {fault}", container.name);
            return Some(Cause { weight: Weight::Fault, text });
        }
    }
    let condition = |kind: &str| Condition::find(&pod.status.conditions, kind);
    let (limit, text) = if pod.spec.node_name.is_none() {
        let said = condition("PodScheduled").map_or("", Condition::message);
        (SCHEDULING, with_detail(format!("the pod {name} is Pending, and has no node"), said))
    } else if pod.status.container_statuses.iter().all(|container| container.state.waiting.is_some()) {
        (STARTING, format!("the pod {name} has not started its containers"))
    } else {
        (STARTING, format!("the pod {name} is not Ready"))
    };
    let changed = condition("Ready").and_then(|ready| ready.last_transition_time.as_ref());
    let since = changed.or(pod.metadata.creation_timestamp.as_ref()).and_then(|time| time.parse::<Timestamp>().ok());
    let is_stuck = since.is_some_and(|since| now.duration_since(since) >= limit);
    Some(Cause { weight: if is_stuck { Weight::Stuck } else { Weight::Passing }, text })
}

/// Returns the Events of the object with this UID, the newest first.
async fn events(api: &Api, namespace: &str, uid: Option<&str>) -> Result<Vec<Event>> {
    let Some(uid) = uid else { return Ok(Vec::new()) };
    let path = format!("/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.uid%3D{uid}");
    let mut events: Vec<Event> = api.client.list_as(&path).await?;
    events.sort_by(|one, other| other.time().cmp(&one.time()));
    Ok(events)
}

/// Returns a message that names the claim which keeps a pod from being scheduled, if there is one.
async fn unbound_claim(api: &Api, pod: &Pod) -> Result<Option<String>> {
    let ObjectMeta { namespace, name: pod_name, .. } = &pod.metadata;
    let names: Vec<&str> = pod.spec.claims().collect();
    for name in names {
        let path = format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}");
        let waits = format!("the pod {pod_name} is Pending, and waits for the claim {name}");
        let Some(claim) = api.client.get_as::<PersistentVolumeClaim>(&path).await? else {
            return Ok(Some(format!("{waits}, which does not exist")));
        };
        if claim.is_bound() {
            continue;
        }
        let newest = events(api, namespace, claim.metadata.uid.as_deref()).await?.into_iter().next();
        let newest = newest.unwrap_or_default();
        // With these reasons it is the claim that waits for the pod.
        if !["WaitForFirstConsumer", "WaitForPodScheduled"].contains(&newest.reason.as_str()) {
            return Ok(Some(with_detail(format!("{waits}, which is not bound"), &newest.message)));
        }
    }
    Ok(None)
}

/// Adds what a pod's claims and Events say to a cause that the pod itself does not explain.
async fn deepen(api: &Api, pod: &Pod, Cause { weight, text }: Cause) -> Result<Cause> {
    if pod.spec.node_name.is_none() {
        return Ok(Cause { weight, text: unbound_claim(api, pod).await?.unwrap_or(text) });
    }
    let events = events(api, &pod.metadata.namespace, pod.metadata.uid.as_deref()).await?;
    let warning = events.iter().find(|event| event.is_warning() && event.reason != "FailedScheduling");
    Ok(Cause { weight, text: with_detail(text, warning.map_or("", |event| event.summary())) })
}

/// The result of going through an object's pods.
#[derive(Default)]
struct Census {
    count: u64,
    /// The first of the pods that have the weightiest cause.
    worst: Option<(Pod, Cause)>,
}

async fn census(api: &Api, namespace: &str, pods: &Pods) -> Result<Census> {
    let path = format!("/api/v1/namespaces/{namespace}/pods?{}", pods.query);
    let mut census = Census::default();
    let mut token = String::new();
    loop {
        let page = api.client.page_as::<Pod>(&path, PAGE, &token).await?;
        for pod in page.items.into_iter().filter(|pod| pods.selector.matches(&pod.metadata.labels)) {
            census.count += 1;
            if let Some(cause) = of_pod(&pod, Timestamp::now())
                && census.worst.as_ref().is_none_or(|(_, worst)| worst.weight < cause.weight)
            {
                census.worst = Some((pod, cause));
            }
        }
        token = page.metadata.continue_token;
        if token.is_empty() {
            return Ok(census);
        }
    }
}

/// Returns why a controller cannot create its pods, as when Pod Security or a quota forbids them. `count` is the number
/// of pods that it has.
async fn creation_refusal(api: &Api, namespace: &str, pods: &Pods, count: u64) -> Result<Option<String>> {
    // An Event outlasts its cause, so it counts only while pods are missing.
    if pods.refusal.is_some() || count >= pods.wanted {
        return Ok(pods.refusal.clone());
    }
    let newest = events(api, namespace, pods.owner.as_deref()).await?.into_iter().next();
    Ok(newest.filter(|event| event.reason == "FailedCreate").map(|event| event.message))
}

/// Returns the weightiest cause for which some of an object's pods are missing or not ready.
pub(crate) async fn find(api: &Api, namespace: &str, pods: &Pods) -> Result<Option<Cause>> {
    let Census { count, worst } = census(api, namespace, pods).await?;
    if let Some((_, cause)) = &worst
        && cause.weight == Weight::Fault
    {
        return Ok(Some(cause.clone()));
    }
    if let Some(refusal) = creation_refusal(api, namespace, pods, count).await? {
        let text = with_detail("it cannot create pods".into(), &refusal);
        return Ok(Some(Cause { weight: Weight::Fault, text }));
    }
    let Some((pod, cause)) = worst else { return Ok(None) };
    Ok(Some(deepen(api, &pod, cause).await?))
}

#[cfg(test)]
mod tests {
    use kubestead_k8s::read;
    use serde_json::{Value, json};

    use super::*;

    /// Returns the cause of a pod that was created some seconds ago, and has one container with this status.
    fn cause(age: i64, mut container: Value) -> Cause {
        let created: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        container["name"] = "main".into();
        container["image"] = "web:2".into();
        let pod = json!({
            "metadata": {"name": "web-0", "creationTimestamp": created.to_string()},
            "spec": {"nodeName": "w-1"},
            "status": {"containerStatuses": [container]},
        });
        of_pod(&read(&pod), created + SignedDuration::from_secs(age)).unwrap()
    }

    #[test]
    fn a_container_that_cannot_run_is_a_fault_at_once() {
        let waiting = |reason: &str, message: &str| json!({"waiting": {"reason": reason, "message": message}});
        let ended = |code: u32, reason: &str| json!({"terminated": {"exitCode": code, "reason": reason}});
        for (container, words) in [
            (json!({"state": waiting("ErrImagePull", "not found")}), "cannot pull its image web:2: not found"),
            (json!({"state": waiting("CreateContainerConfigError", "no secret")}), "cannot start: no secret"),
            (
                json!({"state": waiting("CrashLoopBackOff", "back-off 20s"), "lastState": ended(137, "OOMKilled")}),
                "is in a crash loop: it runs out of memory",
            ),
            (json!({"state": ended(3, "Error"), "restartCount": 2}), "is in a crash loop: it exits with status 3"),
        ] {
            let text = format!("the container main of the pod web-0 {words}");
            assert_eq!(cause(0, container), Cause { weight: Weight::Fault, text });
        }
    }

    #[test]
    fn a_pod_that_starts_is_stuck_only_after_a_while() {
        let creating = json!({"state": {"waiting": {"reason": "ContainerCreating"}}});
        assert_eq!([299, 300].map(|age| cause(age, creating.clone()).weight), [Weight::Passing, Weight::Stuck]);
        assert_eq!(cause(0, creating).text, "the pod web-0 has not started its containers");
        let rebooted = json!({"state": {"terminated": {"exitCode": 255, "reason": "Unknown"}}, "restartCount": 4});
        assert_eq!(cause(0, rebooted), Cause { weight: Weight::Passing, text: "the pod web-0 is not Ready".into() });
    }
}

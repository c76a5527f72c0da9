//! Deciding whether an object is ready.

use serde_json::Value;

use crate::Id;

/// Returns why an object is not ready, or `None` if it is. A kind that reports no readiness is ready once it exists.
pub(crate) fn waits(id: &Id, live: &Value) -> Option<String> {
    let (spec, status, number) = (&live["spec"], &live["status"], |value: &Value| value.as_u64().unwrap_or(0));
    let condition = |kind: &str| status["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind);
    let lacks = |kind: &str| match condition(kind) {
        Some(found) if found["status"] == "True" => None,
        found => Some(format!(
            "it is not {kind}{}",
            found.and_then(|found| found["message"].as_str()).map(|why| format!(": {why}")).unwrap_or_default()
        )),
    };
    let pods = |wanted: &Value, updated: &str, available: &str| {
        let strategy = &spec["updateStrategy"];
        // With `OnDelete` or a partition, old pods are replaced only on request, so they do not count as outdated.
        let rolls = strategy["type"] != "OnDelete" && number(&strategy["rollingUpdate"]["partition"]) == 0;
        // Until the old pods have gone, the available pods may be old ones.
        let old = if rolls {
            number(&status["replicas"]).max(number(wanted)).saturating_sub(number(&status[updated]))
        } else {
            0
        };
        let ready = number(&status[available]).min(number(wanted).saturating_sub(old));
        (ready < number(wanted)).then(|| format!("{ready} of its {} pods are new and available", number(wanted)))
    };
    let is_unseen = number(&status["observedGeneration"]) < number(&live["metadata"]["generation"]);
    match (id.group.as_str(), id.kind.as_str()) {
        ("apps", "Deployment" | "StatefulSet" | "DaemonSet") if is_unseen => {
            Some("its controller has not seen it yet".into())
        }
        ("apps", "Deployment" | "StatefulSet") => pods(&spec["replicas"], "updatedReplicas", "availableReplicas"),
        ("apps", "DaemonSet") => pods(&status["desiredNumberScheduled"], "updatedNumberScheduled", "numberAvailable"),
        ("batch", "Job") if spec["suspend"] != true => {
            lacks("Complete").map(|why| if lacks("Failed").is_none() { "it has failed".into() } else { why })
        }
        ("", "Pod") => lacks("Ready").filter(|_| status["phase"] != "Succeeded"),
        ("apiregistration.k8s.io", "APIService") => lacks("Available"),
        _ if id.is_definition() => lacks("Established"),
        _ if is_unseen && status["observedGeneration"].is_u64() => Some("its controller has not seen it yet".into()),
        _ => condition("Ready").and_then(|_| lacks("Ready")),
    }
}

//! Finding a workload's PersistentVolumeClaims from its manifest.

use kubestead_k8s::{ControllerSpec, CronJobSpec, ObjectMeta, PodSpec, StatefulSetSpec, read_spec};
use serde_json::Value;

use crate::Id;

/// Returns whether a workload's pods mount a claim by its name. The workload may be a pod, a controller of pods or a
/// CronJob, or a custom object in the form of one of these.
pub(crate) fn mounts(workload: &Id, body: &Value, claim: &Id) -> bool {
    if workload.namespace != claim.namespace {
        return false;
    }
    let pods: [PodSpec; 3] = [
        read_spec(body),
        read_spec::<ControllerSpec>(body).template.spec,
        read_spec::<CronJobSpec>(body).job_template.spec.template.spec,
    ];
    pods.iter().any(|pod| pod.mounts_claim(&claim.name))
}

/// Returns the name prefix of the claims from each of a StatefulSet's templates. A claim's name is such a prefix
/// followed by its pod's ordinal.
fn prefixes(set: &Id, body: &Value) -> Vec<String> {
    if !set.is_stateful_set() {
        return Vec::new();
    }
    let templates = read_spec::<StatefulSetSpec>(body).volume_claim_templates;
    let names = templates.iter().map(|template| &template.metadata.name).filter(|name| !name.is_empty());
    names.map(|template| format!("{template}-{}-", set.name)).collect()
}

pub(crate) fn has_templates(set: &Id, body: &Value) -> bool {
    !prefixes(set, body).is_empty()
}

/// Returns whether a claim's name fits one of a StatefulSet's templates. Any ordinal counts, so the claims of former
/// pods fit too.
pub(crate) fn fits_template(set: &Id, body: &Value, claim: &Id) -> bool {
    let fits = |prefix: &String| claim.name.strip_prefix(prefix).is_some_and(|number| number.parse::<u32>().is_ok());
    set.namespace == claim.namespace && prefixes(set, body).iter().any(fits)
}

/// Returns whether a claim has the labels of a StatefulSet's selector. The controller puts them on each claim that it
/// creates, whereas a claim that was prepared by hand lacks them.
pub(crate) fn bears_selector(set: &Value, claim: &ObjectMeta) -> bool {
    read_spec::<StatefulSetSpec>(set).selector.matches_labels(&claim.labels)
}

/// Returns the claims that the cluster deletes when a StatefulSet is scaled from `old` to `new`.
pub(crate) fn scaled_away(set: &Id, old: &Value, new: &Value) -> Vec<Id> {
    let before: StatefulSetSpec = read_spec(old);
    let after: StatefulSetSpec = read_spec(new);
    if !after.deletes_claims_when_scaled() {
        return Vec::new();
    }
    let mut lost = Vec::new();
    for prefix in prefixes(set, old) {
        for number in before.pod_ordinals().filter(|number| !after.pod_ordinals().contains(number)) {
            lost.push(Id {
                group: String::new(),
                kind: "PersistentVolumeClaim".into(),
                namespace: set.namespace.clone(),
                name: format!("{prefix}{number}"),
            });
        }
    }
    lost
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{claim, stateful_set, titles};

    #[test]
    fn a_template_fits_only_its_own_sets_claims() {
        let set = stateful_set("db");
        for (name, fits) in [("data-db-0", true), ("data-db-12", true), ("data-db-2-0", false), ("logs-db-0", false)] {
            assert_eq!(fits_template(&set.id, &set.body, &claim(name, "db").id), fits, "{name}");
        }
        let elsewhere = Id { namespace: "other".into(), ..claim("data-db-0", "db").id };
        assert!(!fits_template(&set.id, &set.body, &elsewhere));
    }

    #[test]
    fn fewer_replicas_lose_claims_only_under_that_policy() {
        let set = stateful_set("db");
        let lost = |policy: &str, from: u32, to: u32| {
            let mut old = set.body.clone();
            let mut new = set.body.clone();
            old["spec"]["replicas"] = from.into();
            new["spec"]["replicas"] = to.into();
            new["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenScaled": policy});
            titles(scaled_away(&set.id, &old, &new))
        };
        assert_eq!(lost("Delete", 2, 1), ["PersistentVolumeClaim/shop/data-db-1"]);
        assert!(lost("Delete", 1, 2).is_empty() && lost("Retain", 2, 1).is_empty());
    }
}

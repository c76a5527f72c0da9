//! The admission policy that keeps the `externalIPs` of Services within the ranges that the file allows.

use kubestead_spec::cluster::Cluster;
use serde_json::{Value, json};

use super::{object, path};
use crate::Api;

const KIND: &str = "ValidatingAdmissionPolicy";
const NAME: &str = "kubestead-external-ips";

pub(super) fn objects(cluster: &Cluster, api: &Api) -> Vec<Value> {
    let ranges = &cluster.spec.network.external_ips;
    let within: Vec<String> = ranges.iter().map(|range| format!(" || cidr('{range}').containsIP(address)")).collect();
    let is_kept = "oldObject != null && has(oldObject.spec.externalIPs) && address in oldObject.spec.externalIPs";
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["services"]},
        ]},
        "validations": [{
            "expression": format!(
                "!has(object.spec.externalIPs) || object.spec.externalIPs.all(address, ({is_kept}){})",
                within.concat()
            ),
            "message": "a new external IP must be in a range that network.externalIPs lists in the cluster file",
            "reason": "Forbidden",
        }],
    }});
    let policy = object(KIND, None, NAME, policy);
    // With no ranges the API servers' own plugin does the work. A policy that exists stays, and then denies every new
    // address too, so that there is no gap while the API servers restart.
    if ranges.is_empty() && !path(KIND, &policy).is_some_and(|path| api.objects.contains_key(&path)) {
        return Vec::new();
    }
    let binding = json!({"spec": {"policyName": NAME, "validationActions": ["Deny"]}});
    vec![policy, object("ValidatingAdmissionPolicyBinding", None, NAME, binding)]
}

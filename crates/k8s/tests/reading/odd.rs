//! Absent fields, nulls, values of the wrong type, and fields that no type knows.

use kubestead_k8s::*;
use serde_json::{Value, json};

#[test]
fn a_null_reads_like_an_absent_field() {
    let nulls = json!({
        "metadata": {"name": null, "labels": {"gone": null}, "deletionTimestamp": null, "ownerReferences": null},
        "spec": {"hostNetwork": null, "securityContext": null, "containers": null},
        "status": null,
    });
    for json in [nulls, json!({}), Value::Null] {
        assert_eq!(read::<Pod>(&json), Pod::default());
    }
    let volume: Volume = read(&json!({"hostPath": null, "nfs": null}));
    assert_eq!(volume, Volume::default());
}

#[test]
fn an_odd_value_spoils_neither_its_object_nor_its_list() {
    for odd in [json!(true), json!(-1), json!(0.5), json!(u64::MAX), json!("text"), json!([null, 1]), json!({"a": []})]
    {
        let pod = json!({
            "metadata": {"name": "odd", "generation": odd, "labels": odd, "managedFields": [{"fieldsV1": odd}]},
            "spec": {
                "hostNetwork": true,
                "hostUsers": odd,
                "securityContext": odd,
                "containers": [odd, {"ports": [{"name": odd, "hostPort": odd}]}],
                "volumes": [odd, {"emptyDir": odd, "nfs": odd}],
            },
            "status": {"phase": odd, "podIPs": odd},
        });
        let pods: List<Pod> = read(&json!({"items": [odd, pod, {"metadata": {"name": "plain"}}]}));
        assert_eq!(pods.items.iter().map(|pod| &pod.metadata.name).collect::<Vec<_>>(), ["", "odd", "plain"], "{odd}");
        assert!(pods.items[1].spec.host_network, "{odd}");

        let rules = json!([{"ports": [{"port": odd, "endPort": odd}], "from": [{"podSelector": odd}]}]);
        let policy: NetworkPolicySpec = read(&json!({"policyTypes": [odd, "Egress"], "ingress": rules}));
        assert_eq!(
            (policy.policy_types, policy.ingress.len()),
            (vec![PolicyType::Other, PolicyType::Egress], 1),
            "{odd}"
        );
    }
}

#[test]
fn a_whole_object_keeps_unknown_fields_nulls_and_their_order_through_an_edit() {
    let secret = |status: &str| json!({"type": "helm.sh/release.v1", "metadata": {"later": null, "labels": {"status": status, "a": ""}}, "x": [1.5]});
    let mut whole = read::<List<Whole<Secret>>>(&json!({"items": [secret("pending-upgrade")]})).items.remove(0);
    whole.edit(|json| edit::set_label(json, "status", "failed"));
    assert_eq!(whole.metadata.label("status"), Some("failed"));
    assert_eq!(whole.json().to_string(), secret("failed").to_string());
}

#[test]
fn removing_what_an_object_lacks_changes_nothing() {
    let mut object = json!({"metadata": {"name": "a"}});
    edit::remove_annotation(&mut object, "key");
    edit::set_namespace(&mut object, "");
    assert_eq!(object, json!({"metadata": {"name": "a"}}));
}

//! Maintains Node objects: their pod range, and the labels and taints from the cluster file, some of which a kubelet
//! may not set itself.
//!
//! An annotation lists the labels and taints that are ours, so that those of others stay.

use std::collections::BTreeMap;

use kubestead_spec::cluster::{Cluster, NodeDecl};
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::{Digest, Name};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Method, Write};
use crate::{Change, Setting, Values, changes_between};

const ALL: &str = "/api/v1/nodes";
const MANAGED: &str = "kubestead.dev/managed";
/// The label that holds a hash of the `MANAGED` annotation. A kubelet may edit its Node's annotations, but no label
/// with this prefix.
const SEAL: &str = "node-restriction.kubernetes.io/kubestead";

#[derive(Default, Serialize, Deserialize)]
struct Managed {
    labels: Vec<String>,
    taints: Vec<String>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn seal(annotation: &str) -> String {
    Digest::of(annotation.as_bytes()).to_string()[..32].into()
}

fn taint_id(taint: &Value) -> String {
    format!("{}:{}", text(&taint["key"]), text(&taint["effect"]))
}

/// Returns the write that brings a member's Node up to date, if one is needed. A revoked node's Node is deleted, and a
/// Node of any other name is left alone.
pub fn write(cluster: &Cluster, roster: &Roster, name: &Name, found: Option<&Value>) -> Option<Write> {
    match roster.members.get(name) {
        Some(member) => keep(cluster, &cluster.describe(name, member)?, member, found),
        None => found.filter(|_| roster.banned().contains(name)).map(|found| super::delete(&path(name), found)),
    }
}

/// Returns whether a write deletes a member's Node because the Node names another machine. Only a run makes such a
/// write, since an agent's roster may be out of date.
pub fn is_renewal(write: &Write, roster: &Roster) -> bool {
    write.method == Method::Delete && roster.members.keys().any(|name| write.path == path(name))
}

/// Returns the name of the Node that a write creates or changes.
pub fn written_by(write: &Write) -> Option<Name> {
    match (write.method, write.path.strip_prefix(ALL)?) {
        (Method::Create, _) => write.body["metadata"]["name"].as_str()?.parse().ok(),
        (Method::Merge, rest) => rest.strip_prefix('/')?.parse().ok(),
        _ => None,
    }
}

pub fn path(name: &Name) -> String {
    format!("{ALL}/{name}")
}

pub fn is_ours(node: &Value) -> bool {
    node["metadata"]["annotations"][MANAGED].is_string()
}

fn keep(cluster: &Cluster, node: &NodeDecl<'_>, member: &Member, found: Option<&Value>) -> Option<Write> {
    let name = &node.name;
    let labels: BTreeMap<String, String> =
        node.labels().iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    let taints: Vec<Value> = node.taints(cluster).iter().map(|taint| json!(taint)).collect();
    let managed = Managed { labels: labels.keys().cloned().collect(), taints: taints.iter().map(taint_id).collect() };
    let annotation = json!(managed).to_string();
    let network = &cluster.spec.network;
    let ipv6 = network.ipv6.map(|ipv6| json!(ipv6.pod_cidr.for_node(network.pod_cidr, member.pod_range)));
    let ranges: Vec<Value> = [json!(member.pod_range)].into_iter().chain(ipv6).collect();
    let mut body = json!({
        "metadata": {"labels": labels, "annotations": {MANAGED: annotation}},
        "spec": {"podCIDR": member.pod_range, "podCIDRs": ranges, "taints": taints},
    });
    body["metadata"]["labels"][SEAL] = seal(&annotation).into();
    if member.range().is_none() {
        body["spec"] = json!({"taints": taints});
    }
    let provider_id = member.cloud.as_ref().map(|cloud| cloud.provider_id.as_str());
    provider_id.into_iter().for_each(|id| body["spec"]["providerID"] = id.into());
    // A provider ID is immutable, and a Node with another one belongs to a machine that is gone, so the Node is
    // deleted.
    if let Some(old) =
        found.filter(|found| found["spec"]["providerID"].as_str().zip(provider_id).is_some_and(|(old, new)| old != new))
    {
        return Some(super::delete(&path(name), old));
    }
    let Some(found) = found else {
        (body["apiVersion"], body["kind"], body["metadata"]["name"]) = ("v1".into(), "Node".into(), json!(name));
        let changes = vec![Change::live(Setting::Other(format!("Node {name}")), None, Some("current".into()))];
        return Some(Write { method: Method::Create, path: ALL.into(), body, changes });
    };

    let recorded = Some(text(&found["metadata"]["annotations"][MANAGED]));
    let recorded = recorded.filter(|recorded| found["metadata"]["labels"][SEAL] == seal(recorded)).unwrap_or_default();
    let before: Managed = serde_json::from_str(&recorded).unwrap_or_default();
    let is_ours = |taint: &Value| [&before, &managed].iter().any(|list| list.taints.contains(&taint_id(taint)));
    let (ours, theirs): (Vec<Value>, Vec<Value>) =
        found["spec"]["taints"].as_array().into_iter().flatten().cloned().partition(is_ours);
    let settings = |labels: &Value, taints: &[Value], range: &Value| -> Values {
        let keys = before.labels.iter().chain(&managed.labels).filter(|key| labels[key].is_string());
        let labels = keys.map(|key| (format!("{name} label {key}"), text(&labels[key])));
        let taints = taints.iter().map(|taint| (format!("{name} taint {}", taint_id(taint)), text(&taint["value"])));
        let range = range.as_str().map(|range| (format!("{name} pod range"), range.into()));
        labels.chain(taints).chain(range).map(|(setting, value)| (Setting::Other(setting), value)).collect()
    };
    let mut changes = changes_between(
        &settings(&found["metadata"]["labels"], &ours, &found["spec"]["podCIDR"]),
        &settings(&body["metadata"]["labels"], &taints, &body["spec"]["podCIDR"]),
    );
    let unset = provider_id.filter(|_| found["spec"]["providerID"].is_null());
    changes.extend(unset.map(|id| Change::live(Setting::Other(format!("{name} provider ID")), None, Some(id.into()))));
    if changes.is_empty() && recorded != annotation {
        changes.push(Change::live(
            Setting::Other(format!("{name} annotation {MANAGED}")),
            Some(recorded),
            Some(annotation),
        ));
    }
    for dropped in before.labels.iter().filter(|key| !labels.contains_key(*key)) {
        body["metadata"]["labels"][dropped] = Value::Null;
    }
    body["spec"]["taints"] = [theirs, taints].concat().into();
    body["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"].clone();
    (!changes.is_empty()).then(|| Write { method: Method::Merge, path: path(name), body, changes })
}

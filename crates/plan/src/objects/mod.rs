//! What Kubestead keeps in the Kubernetes API, and the writes that would make it so.

mod builtin;
mod nodes;

use kubestead_spec::roster::Roster;
use serde_json::{Value, json};

use crate::{Api, Change, Desired};

pub const NAMESPACE: &str = "kubestead-system";
const OWNER_LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "kubestead");

/// One request to the API server.
#[derive(Debug, Clone, PartialEq)]
pub struct Write {
    pub method: Method,
    pub path: String,
    pub body: Value,
    pub changes: Vec<Change>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// Server-side apply.
    Apply,
    Create,
    /// A merge patch, which fails if the object has changed since it was read.
    Merge,
}

/// Each kind that we write: its name, its API version and its plural.
const KINDS: [(&str, &str, &str); 6] = [
    ("Namespace", "v1", "namespaces"),
    ("ConfigMap", "v1", "configmaps"),
    ("Service", "v1", "services"),
    ("EndpointSlice", "discovery.k8s.io/v1", "endpointslices"),
    ("ClusterRole", "rbac.authorization.k8s.io/v1", "clusterroles"),
    ("ClusterRoleBinding", "rbac.authorization.k8s.io/v1", "clusterrolebindings"),
];

fn prefix(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

/// For each kind, the request that lists our objects of it.
pub fn lists() -> impl Iterator<Item = (&'static str, String)> {
    let (key, value) = OWNER_LABEL;
    KINDS.into_iter().map(move |(kind, version, plural)| {
        (kind, format!("{}/{plural}?labelSelector={key}%3D{value}", prefix(version)))
    })
}

/// The path of an object of one of our kinds.
pub fn path(kind: &str, object: &Value) -> Option<String> {
    let (_, version, plural) = KINDS.into_iter().find(|(name, ..)| *name == kind)?;
    let namespace = object["metadata"]["namespace"].as_str().map(|namespace| format!("/namespaces/{namespace}"));
    Some(format!(
        "{}{}/{plural}/{}",
        prefix(version),
        namespace.unwrap_or_default(),
        object["metadata"]["name"].as_str()?
    ))
}

fn object(kind: &str, namespace: Option<&str>, name: &str, mut content: Value) -> Value {
    content["apiVersion"] = json!(KINDS.iter().find(|(known, ..)| *known == kind).map(|(_, version, _)| version));
    content["kind"] = kind.into();
    content["metadata"]["name"] = name.into();
    content["metadata"]["labels"][OWNER_LABEL.0] = OWNER_LABEL.1.into();
    if let Some(namespace) = namespace {
        content["metadata"]["namespace"] = namespace.into();
    }
    content
}

/// Whether `found` says all that `wanted` does. The server adds defaults, and others add labels.
fn covers(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(found), Value::Object(wanted)) => wanted.iter().all(|(key, wanted)| match key.as_str() {
            // The items of a list come without these.
            "apiVersion" | "kind" if !found.contains_key(key) => true,
            "data" => found.get(key) == Some(wanted),
            _ => found.get(key).is_some_and(|found| covers(found, wanted)),
        }),
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| covers(a, b))
        }
        _ => found == wanted,
    }
}

/// None on a converged cluster.
pub fn writes(desired: &Desired, roster: &Roster, api: &Api) -> Vec<Write> {
    let apply = |body: Value| {
        let kind = body["kind"].as_str()?;
        let path = path(kind, &body)?;
        let found = api.objects.get(&path);
        let setting = format!("{kind} {}", body["metadata"]["name"].as_str()?);
        let change = Change { setting, old: found.map(|_| "outdated".into()), new: Some("current".into()) };
        (!found.is_some_and(|found| covers(found, &body))).then(|| Write {
            method: Method::Apply,
            path,
            body,
            changes: vec![change],
        })
    };
    let objects = builtin::objects(desired, roster).into_iter().filter_map(apply);
    objects.chain(nodes::writes(&desired.cluster, roster, api)).collect()
}

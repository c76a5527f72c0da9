//! The objects that Kubestead keeps in the Kubernetes API, and the writes that bring them up to date.

mod applied;
mod builtin;
pub mod cordon;
pub mod dns;
mod external_ips;
pub mod kept;
mod members;
mod network;
pub mod nodes;
mod pools;
mod rbac;
pub mod trust;

use std::collections::BTreeSet;

use kubestead_k8s::{AnyObject, ObjectMeta, edit, read, read_metadata};
use kubestead_spec::Name;
use kubestead_spec::layout::NAMESPACE;
use kubestead_spec::pool::CONFIG_PREFIX;
use kubestead_spec::roster::Roster;
use serde_json::{Value, json};

pub use self::applied::{complete_file, sealed_lock};
use crate::{Api, Change, Desired, Observed, Refusal, Setting, pod_security};

/// The path of the ConfigMap with the public parts of the last applied file, and the file's key in that ConfigMap.
pub const APPLIED: (&str, &str) = ("/api/v1/namespaces/kubestead-system/configmaps/applied", "cluster.json");
const RBAC: &str = "rbac.authorization.k8s.io";
const MANAGER: &str = "kubestead";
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
    /// A deletion. The write's body is the UID that the object must have.
    Delete,
}

/// Each kind that we write: its name, its API version and its plural.
const KINDS: [(&str, &str, &str); 13] = [
    ("ServiceAccount", "v1", "serviceaccounts"),
    ("DaemonSet", "apps/v1", "daemonsets"),
    ("Deployment", "apps/v1", "deployments"),
    ("Namespace", "v1", "namespaces"),
    ("ConfigMap", "v1", "configmaps"),
    ("Service", "v1", "services"),
    ("EndpointSlice", "discovery.k8s.io/v1", "endpointslices"),
    ("ClusterRole", "rbac.authorization.k8s.io/v1", "clusterroles"),
    ("ClusterRoleBinding", "rbac.authorization.k8s.io/v1", "clusterrolebindings"),
    ("Role", "rbac.authorization.k8s.io/v1", "roles"),
    ("RoleBinding", "rbac.authorization.k8s.io/v1", "rolebindings"),
    ("ValidatingAdmissionPolicy", "admissionregistration.k8s.io/v1", "validatingadmissionpolicies"),
    ("ValidatingAdmissionPolicyBinding", "admissionregistration.k8s.io/v1", "validatingadmissionpolicybindings"),
];

fn prefix(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

/// Returns each kind that we write, with the path and query that list our objects of that kind.
pub fn lists() -> impl Iterator<Item = (&'static str, String)> {
    let (key, value) = OWNER_LABEL;
    KINDS.into_iter().map(move |(kind, version, plural)| {
        (kind, format!("{}/{plural}?labelSelector={key}%3D{value}", prefix(version)))
    })
}

/// Returns the API path of an object, or `None` if its kind is not one that we write.
pub fn path(kind: &str, object: &Value) -> Option<String> {
    let (_, version, plural) = KINDS.into_iter().find(|(name, ..)| *name == kind)?;
    let ObjectMeta { namespace, name, .. } = read_metadata(object);
    let within = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    Some(format!("{}{within}/{plural}/{name}", prefix(version)))
}

fn object(kind: &str, namespace: Option<&str>, name: &str, mut content: Value) -> Value {
    let version = KINDS.iter().find(|(known, ..)| *known == kind).map_or("", |(_, version, _)| version);
    edit::set_kind(&mut content, version, kind);
    edit::set_name(&mut content, name);
    edit::set_label(&mut content, OWNER_LABEL.0, OWNER_LABEL.1);
    edit::set_namespace(&mut content, namespace.unwrap_or_default());
    content
}

/// Returns whether `found` has everything that `wanted` has. It may have more, since the server adds defaults and
/// others add labels.
pub fn covers(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(found), Value::Object(wanted)) => wanted.iter().all(|(key, wanted)| match key.as_str() {
            // The API server omits these two fields from the items of a list.
            "apiVersion" | "kind" if !found.contains_key(key) => true,
            // The server leaves an empty list out.
            "subjects" if !found.contains_key(key) => wanted.as_array().is_some_and(Vec::is_empty),
            "data" => found.get(key) == Some(wanted),
            _ => found.get(key).is_some_and(|found| covers(found, wanted)),
        }),
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| covers(a, b))
        }
        _ => found == wanted,
    }
}

fn apply(body: Value, api: &Api) -> Option<Write> {
    let AnyObject { kind, metadata, .. } = read(&body);
    let path = path(&kind, &body)?;
    let found = api.objects.get(&path);
    let setting = format!("{kind} {}", metadata.name);
    let change = Change::live(Setting::Other(setting), found.map(|_| "outdated".into()), Some("current".into()));
    (!found.is_some_and(|found| covers(found, &body))).then(|| Write {
        method: Method::Apply,
        path,
        body,
        changes: vec![change],
    })
}

fn delete(path: &str, found: &ObjectMeta) -> Write {
    let name = path.rsplit('/').next().unwrap_or_default();
    let plural = path.rsplit('/').nth(1).unwrap_or_default();
    let kind = KINDS.iter().find(|(.., known)| *known == plural).map_or("Node", |(kind, ..)| kind);
    let change = Change::live(Setting::Other(format!("{kind} {name}")), Some("present".into()), None);
    Write { method: Method::Delete, path: path.into(), body: json!(found.uid), changes: vec![change] }
}

/// Returns whether an object with our label is one that we create and delete as pools, members and settings change. A
/// user's copy of such an object does not count.
fn comes_and_goes(metadata: &ObjectMeta) -> bool {
    let series = [
        (NAMESPACE, CONFIG_PREFIX),
        (NAMESPACE, "roster-"),
        ("kube-system", "kube-dns-"),
        ("kube-system", network::PODS),
        ("", network::PODS),
    ];
    metadata.is_applied_by(MANAGER)
        && series.iter().any(|(namespace, start)| metadata.namespace == *namespace && metadata.name.starts_with(start))
}

/// Returns the ConfigMap that records which Pod Security level the namespaces' labels are ready for.
fn pod_security_record(desired: &Desired) -> Value {
    let data = json!({"data": {"level": desired.cluster.pod_security()}});
    object("ConfigMap", Some(NAMESPACE), "pod-security", data)
}

/// Returns a write for every object that follows from the roster alone, whatever the API holds now.
pub fn member_writes(roster: &Roster) -> Vec<Write> {
    members::objects(roster).into_iter().filter_map(|object| apply(object, &Api::default())).collect()
}

/// Returns the writes that bring our objects up to date. A converged cluster needs none.
pub fn writes(desired: &Desired, observed: &Observed, roster: &Roster, api: &Api) -> Result<Vec<Write>, Refusal> {
    let objects = [
        builtin::objects(desired),
        vec![applied::config_map(desired, observed, api)],
        dns::objects(desired, observed),
        network::objects(desired, observed),
        external_ips::objects(&desired.cluster, api),
        vec![pod_security_record(desired)],
        members::objects(roster),
        pools::objects(desired, observed, roster, api)?,
    ]
    .concat();
    let objects = kept::with_record(objects, desired, roster);
    let wanted: BTreeSet<String> =
        objects.iter().filter_map(|object| path(&read::<AnyObject>(object).kind, object)).collect();
    let unwanted = api.objects.iter().filter(|(path, _)| !wanted.contains(*path));
    let stale = unwanted.map(|(path, found)| (path, read_metadata(found))).filter(|(_, found)| comes_and_goes(found));
    let names: BTreeSet<&Name> = roster.members.keys().chain(roster.banned()).collect();
    let nodes =
        names.into_iter().filter_map(|name| nodes::write(&desired.cluster, roster, name, api.node(name.as_str())));
    let applied = objects.into_iter().filter_map(|object| apply(object, api));
    Ok(applied
        .chain(nodes)
        .chain(pod_security::writes(desired, observed, api))
        .chain(trust::write(desired, observed, api))
        .chain(stale.map(|(path, found)| delete(path, &found)))
        .collect())
}

impl Write {
    /// Returns the HTTP method, the path with its query, the content type and the body of the request.
    pub fn request(&self) -> (&'static str, String, &'static str, Value) {
        let path = format!("{}?fieldManager={MANAGER}", self.path);
        let body = self.body.clone();
        match self.method {
            Method::Apply => ("PATCH", path + "&force=true", "application/apply-patch+yaml", body),
            Method::Create => ("POST", path, "application/json", body),
            Method::Merge => ("PATCH", path, "application/merge-patch+json", body),
            Method::Delete => {
                ("DELETE", self.path.clone(), "application/json", json!({"preconditions": {"uid": body}}))
            }
        }
    }
}

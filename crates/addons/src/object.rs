//! Kubernetes objects, their IDs, and the order in which they are applied.

use std::fmt;

use base64::prelude::*;
use kubestead_k8s::{JobSpec, StatefulSetSpec, read_spec};
use kubestead_spec::{Diagnostic, Digest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The groups and kinds that are known to be cluster-scoped before there is an API server to ask.
const UNSCOPED: [(&str, &str); 6] = [
    ("", "Namespace"),
    ("", "PersistentVolume"),
    ("apiextensions.k8s.io", "CustomResourceDefinition"),
    ("rbac.authorization.k8s.io", "ClusterRole"),
    ("rbac.authorization.k8s.io", "ClusterRoleBinding"),
    ("storage.k8s.io", "StorageClass"),
];

/// Identifies an object, whichever API version it is read through.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub group: String,
    pub kind: String,
    /// The namespace is empty once the kind is known to be cluster-scoped.
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}{}{}", self.kind, self.namespace, if self.namespace.is_empty() { "" } else { "/" }, self.name)
    }
}

impl Id {
    pub(crate) fn is(&self, group: &str, kind: &str) -> bool {
        (self.group.as_str(), self.kind.as_str()) == (group, kind)
    }

    pub(crate) fn is_definition(&self) -> bool {
        self.is("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    pub(crate) fn is_claim(&self) -> bool {
        self.is("", "PersistentVolumeClaim")
    }

    pub(crate) fn is_job(&self) -> bool {
        self.is("batch", "Job")
    }

    pub(crate) fn is_stateful_set(&self) -> bool {
        self.is("apps", "StatefulSet")
    }

    pub(crate) fn runs_pods(&self) -> bool {
        matches!(
            (self.group.as_str(), self.kind.as_str()),
            ("", "Pod" | "ReplicationController") | ("apps" | "batch", _)
        )
    }

    /// Returns whether this is a Namespace or a CRD, whose deletion deletes all objects in it or of its kind.
    pub(crate) fn is_container(&self) -> bool {
        self.is_definition() || self.is("", "Namespace")
    }

    /// Returns this ID without its namespace, as it would be if the kind turned out to be cluster-scoped.
    pub(crate) fn unscoped(&self) -> Self {
        Self { namespace: String::new(), ..self.clone() }
    }

    pub(crate) fn is_custom(&self) -> bool {
        // The other groups below k8s.io, such as the Gateway API's, come from CRDs.
        const BUILT_IN: &str = "admissionregistration apiextensions apiregistration authentication authorization \
            certificates coordination discovery events flowcontrol.apiserver internal.apiserver networking node \
            rbac.authorization resource scheduling storage storagemigration";
        let is_built_in = |group: &str| BUILT_IN.split(' ').any(|own| own == group);
        self.group.contains('.') && !self.group.strip_suffix(".k8s.io").is_some_and(is_built_in)
    }

    /// Returns the object's position in the order of applying. Lower ranks are applied first, and deleted last.
    pub(crate) fn rank(&self) -> u8 {
        match (self.group.as_str(), self.kind.as_str()) {
            _ if self.is_container() => 0,
            _ if self.runs_pods() => 2,
            // Webhooks and APIServices come last, since they would refuse other objects until their own pods run.
            ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => 4,
            _ if self.is_custom() => 3,
            _ => 1,
        }
    }

    /// Returns whether deleting this object would also delete data, or objects that belong to others.
    pub(crate) fn holds_data(&self, live: &Value) -> bool {
        let takes_claims = self.is_stateful_set() && read_spec::<StatefulSetSpec>(live).deletes_claims_when_deleted();
        let is_snapshot = self.group.ends_with("snapshot.storage.k8s.io") && !self.kind.ends_with("Class");
        let is_volume = self.is_claim() || self.is("", "PersistentVolume");
        self.is_container() || is_volume || is_snapshot || takes_claims
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub id: Id,
    pub(crate) body: Value,
    /// Whether the object's values must be hidden from output, since they may have been encrypted.
    pub(crate) hidden: bool,
}

/// Moves a Secret's `stringData` into `data`. Server-side apply does not own the `data` keys that the API makes from
/// `stringData`, so it would never remove one.
fn encode_strings(secret: &mut Value) -> Result<(), Diagnostic> {
    let strings = secret.as_object_mut().and_then(|secret| secret.shift_remove("stringData")).unwrap_or_default();
    for (key, value) in strings.as_object().into_iter().flatten() {
        let can_add_data = secret["data"].is_null() || secret["data"].is_object();
        let text = match value {
            _ if !can_add_data => None,
            Value::Null => Some(""),
            _ => value.as_str(),
        };
        let text = text.ok_or_else(|| {
            Diagnostic::new(format!("the value of {key} in this Secret is not text"), "put it in quotes")
        })?;
        secret["data"][key] = BASE64_STANDARD.encode(text).into();
    }
    Ok(())
}

impl Object {
    /// Reads the objects in one document, which may be a list. `namespace` is the default for objects that name none.
    pub(crate) fn read(mut body: Value, namespace: &str, hidden: bool) -> Result<Vec<Self>, Diagnostic> {
        if body["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) && body["metadata"]["name"].is_null() {
            let items = body["items"].as_array_mut().map(std::mem::take).unwrap_or_default();
            return Ok(items
                .into_iter()
                .map(|item| Self::read(item, namespace, hidden))
                .collect::<Result<Vec<_>, _>>()?
                .concat());
        }
        let field = |path: &str, also: &str| {
            let value = body
                .pointer(&format!("/{}", path.replace('.', "/")))
                .and_then(Value::as_str)
                .filter(|text| !text.is_empty());
            let text = value.ok_or_else(|| {
                Diagnostic::new(
                    format!("this object has no `{path}`"),
                    "add it as text; if this file holds no objects, move it out of the folder",
                )
            })?;
            let is_plain = !text.contains("..")
                && text != "."
                && text.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c));
            is_plain
                .then(|| text.to_owned())
                .ok_or_else(|| Diagnostic::new(format!("{text:?} cannot be an object's `{path}`"), "correct it"))
        };
        let version = field("apiVersion", "./-")?;
        let kind = field("kind", "-")?;
        let name = field("metadata.name", "-._:@+=,~")?;
        let group = version.rsplit_once('/').map_or("", |(group, _)| group).to_owned();
        let namespace = match body["metadata"]["namespace"].as_str() {
            _ if UNSCOPED.contains(&(&group, &kind)) => String::new(),
            None | Some("") => namespace.into(),
            Some(_) => field("metadata.namespace", "-")?,
        };
        let id = Id { group, kind, namespace, name };
        if let Some(part) = ["labels", "annotations"]
            .into_iter()
            .find(|part| !body["metadata"][part].is_null() && !body["metadata"][part].is_object())
        {
            return Err(Diagnostic::new(
                format!("the {part} of {id} are not a block of keys"),
                "write them as `key: value`",
            ));
        }
        // `kubectl get` adds these fields, and the API would treat them as preconditions of the write.
        for field in ["resourceVersion", "uid", "managedFields", "creationTimestamp", "generation", "selfLink"] {
            body["metadata"].as_object_mut().map(|metadata| metadata.shift_remove(field));
        }
        let is_secret = id.is("", "Secret");
        if is_secret {
            encode_strings(&mut body)?;
        }
        Ok(vec![Self { id, body, hidden: hidden || is_secret }])
    }

    pub(crate) fn digest(&self) -> Digest {
        Digest::of(self.body.to_string().as_bytes())
    }

    pub(crate) fn version(&self) -> &str {
        self.body["apiVersion"].as_str().unwrap_or_default()
    }

    /// Returns whether this is a Job with a time to live. The cluster removes such a Job by itself, and the removal
    /// must not make it run again.
    pub fn expires(&self) -> bool {
        self.id.is_job() && read_spec::<JobSpec>(&self.body).ttl_seconds_after_finished.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_and_their_snapshots_hold_data_and_their_classes_do_not() {
        for (group, kind, holds) in [
            ("", "PersistentVolumeClaim", true),
            ("snapshot.storage.k8s.io", "VolumeSnapshot", true),
            ("snapshot.storage.k8s.io", "VolumeSnapshotContent", true),
            ("groupsnapshot.storage.k8s.io", "VolumeGroupSnapshot", true),
            ("snapshot.storage.k8s.io", "VolumeSnapshotClass", false),
            ("storage.k8s.io", "StorageClass", false),
            ("apps", "StatefulSet", false),
        ] {
            let id = Id { group: group.into(), kind: kind.into(), namespace: String::new(), name: "a".into() };
            assert_eq!(id.holds_data(&Value::Null), holds, "{kind}");
        }
    }
}

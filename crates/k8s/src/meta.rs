//! The metadata that objects of every kind have.

use std::collections::BTreeMap;

use serde::Deserialize;

pub type Labels = BTreeMap<String, String>;

/// An object of any kind, of which only the kind and the metadata are read.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AnyObject {
    /// The API leaves this field and `kind` out of the items of a list.
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectMeta,
}

/// An object's metadata. Its times are text in RFC 3339, so sorting them sorts by time.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    pub name: String,
    /// The namespace is empty for a cluster-scoped object.
    pub namespace: String,
    pub uid: Option<String>,
    pub resource_version: Option<String>,
    pub generation: u64,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub owner_references: Vec<OwnerReference>,
    pub managed_fields: Vec<ManagedFieldsEntry>,
}

impl ObjectMeta {
    /// Returns `namespace/name`, or the name alone if the object has no namespace.
    pub fn title(&self) -> String {
        if self.namespace.is_empty() { self.name.clone() } else { format!("{}/{}", self.namespace, self.name) }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// Returns whether the object has been deleted, and only waits for its finalizers or its grace period.
    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    /// Returns the owner that manages this object, and that would create it again.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller)
    }

    /// Returns whether a field manager has written the object by server-side apply.
    pub fn is_applied_by(&self, manager: &str) -> bool {
        self.managed_fields.iter().any(|entry| entry.manager == manager && entry.operation == "Apply")
    }

    /// Returns the field managers that own a field, such as `["spec", "unschedulable"]`.
    pub fn managers_of(&self, path: &[&str]) -> Vec<&str> {
        let owners = self.managed_fields.iter().filter(|entry| entry.fields_v1.contains(path));
        owners.map(|entry| entry.manager.as_str()).collect()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerReference {
    pub kind: String,
    pub name: String,
    pub uid: Option<String>,
    pub controller: bool,
}

/// The API's record of what one field manager has written.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ManagedFieldsEntry {
    pub manager: String,
    pub operation: String,
    pub time: Option<String>,
    pub fields_v1: FieldSet,
}

/// A tree of field names. The API writes each name with the prefix `f:`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct FieldSet(BTreeMap<String, FieldSet>);

impl FieldSet {
    fn contains(&self, path: &[&str]) -> bool {
        let Some((first, rest)) = path.split_first() else { return true };
        self.0.get(&format!("f:{first}")).is_some_and(|inner| inner.contains(rest))
    }
}

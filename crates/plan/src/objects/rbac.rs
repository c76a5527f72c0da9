//! Builds roles, service accounts and their bindings.

use serde_json::{Value, json};

use super::{RBAC, object};

pub(super) fn bind(name: &str, role: &str, subject: Value) -> Value {
    let content = json!({"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}, "subjects": [subject]});
    object("ClusterRoleBinding", None, name, content)
}

/// Returns a service account in `kube-system`, and the ClusterRoleBinding that gives it a role.
pub(super) fn account(name: &str, role: &str) -> [Value; 2] {
    let subject = json!({"kind": "ServiceAccount", "name": name, "namespace": "kube-system"});
    [object("ServiceAccount", Some("kube-system"), name, json!({})), bind(name, role, subject)]
}

/// Returns a Role in a namespace, and the RoleBinding that gives it to groups.
pub(super) fn role(namespace: &str, name: &str, rules: Value, groups: &[&str]) -> [Value; 2] {
    let subjects: Vec<Value> =
        groups.iter().map(|group| json!({"apiGroup": RBAC, "kind": "Group", "name": group})).collect();
    let binding = json!({"roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name}, "subjects": subjects});
    [
        object("Role", Some(namespace), name, json!({"rules": rules})),
        object("RoleBinding", Some(namespace), name, binding),
    ]
}

//! Reads the cluster file as a JSON tree that adoption can add to. The tree has only the fields that the author set.

use std::path::Path;

use anyhow::{Result, ensure};
use kubestead_spec::cluster::Loaded;
use kubestead_spec::yaml::{Kind, Node};
use kubestead_spec::{BadInput, Problems, cluster, yaml};
use serde_json::Value;

use crate::workspace::{Workspace, read_optional};

/// Converts YAML to JSON. A scalar stays a string unless its typed value would be written back as the same text, so
/// `off` and `1.40` stay strings.
fn tree(node: &Node) -> Value {
    match &node.kind {
        Kind::List(items) => items.iter().map(tree).collect(),
        Kind::Map(entries) => {
            let set = entries.iter().filter(|(_, value)| !value.is_null());
            set.map(|(key, value)| (key.text().unwrap_or_default().to_owned(), tree(value))).collect()
        }
        Kind::Scalar { text, .. } => {
            let is_same =
                |value: &Value| !value.is_string() && serde_json::to_string(value).is_ok_and(|own| own == **text);
            yaml::typed(node).ok().filter(is_same).unwrap_or(Value::from(&**text))
        }
    }
}

pub(super) fn read(workspace: &Workspace) -> Result<Value> {
    let name = workspace.path.display().to_string();
    let bytes = read_optional(&workspace.path)?.unwrap_or_default();
    Ok(tree(&yaml::Document::read(&name, &bytes)?.root))
}

pub(super) fn load(path: &Path, document: &Value) -> Result<Loaded, Problems> {
    cluster::load(&format!("{}, as completed", path.display()), yaml::to_string(document).as_bytes())
}

/// Fails if writing the cluster file from `document` would change the file's meaning.
pub(super) fn require_faithful(workspace: &Workspace, document: &Value) -> Result<()> {
    ensure!(
        load(&workspace.path, document).is_ok_and(|loaded| loaded.cluster == workspace.file.cluster),
        BadInput::new(
            format!("{} cannot be completed without a change to its meaning", workspace.path.display()),
            "in `config` and `values`, write `true` and `false` for booleans, and leave out what is null",
        )
    );
    Ok(())
}

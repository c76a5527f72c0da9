//! The cluster file as a custom resource.

mod definition;
mod guard;

pub use definition::definition;
pub use guard::{differences, refusals};
use serde_json::{Value, json};

use crate::Problems;
use crate::cluster::Metadata;
use crate::yaml::{self, Node};

pub const DEFINITION: &str = "clusters.kubestead.dev";
pub const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const COLLECTION: &str = "/apis/kubestead.dev/v1/clusters";

pub mod annotation {
    pub const PAUSED: &str = "kubestead.dev/paused";
    pub const APPROVE: &str = "kubestead.dev/approve";
    /// This annotation names the nodes and add-ons that may be deleted with their data. The operator removes it once no
    /// steps are left.
    pub const DELETE: &str = "kubestead.dev/delete";
    /// Any new value of this annotation makes the operator retry a change that it has given up.
    pub const RETRY: &str = "kubestead.dev/retry";
    /// This annotation records when the command line last wrote what the operator works from.
    pub const APPLIED: &str = "kubestead.dev/applied";
}

/// These fields of the spec take `off`, which kubectl reads as false.
const SWITCHES: [&str; 5] =
    ["/backup/schedule", "/network/dns/runAs", "/network/encryption", "/network/kubeProxy", "/network/loadBalancers"];

/// Returns the text of a cluster file with a resource's spec.
pub fn as_file(resource: &Value, metadata: &Metadata) -> String {
    let mut spec = resource["spec"].clone();
    for pointer in SWITCHES {
        if let Some(switch @ Value::Bool(false)) = spec.pointer_mut(pointer) {
            *switch = "off".into();
        }
    }
    yaml::to_string(&json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": metadata, "spec": spec}))
}

fn field_at(node: &Node, offset: usize) -> Vec<String> {
    let entries =
        node.entries().iter().map(|(key, value)| (key.text().unwrap_or_default().to_owned(), key.span.start, value));
    let items = node.items().iter().enumerate().map(|(index, item)| (index.to_string(), item.span.start, item));
    let last = entries.chain(items).take_while(|(_, start, _)| *start <= offset).last();
    last.map(|(name, _, value)| [vec![name], field_at(value, offset)].concat()).unwrap_or_default()
}

/// Describes problems in a text from [`as_file`] by their fields, since nobody sees the lines of that text.
pub fn by_field(problems: &Problems, text: &str) -> String {
    let root = yaml::parse(text).ok();
    let lines = problems.list.iter().map(|problem| {
        let field = root.as_ref().zip(problem.span.as_ref()).map(|(root, span)| field_at(root, span.start).join("."));
        format!("{}: {}\nhelp: {}", field.unwrap_or("spec".into()), problem.cause, problem.cure)
    });
    lines.collect::<Vec<_>>().join("\n")
}

//! A model of the Kubernetes API, and of the kubelets and controllers that write to it.

pub(crate) mod controllers;
pub(crate) mod fidelity;
mod requests;
pub(crate) mod server;
mod store;
pub(crate) mod workload;

pub(crate) use store::{Key, Store};

pub(crate) const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
pub(crate) const NAMESPACES: &str = "/api/v1/namespaces";
pub(crate) const NODES: &str = "/api/v1/nodes";
pub(crate) const PODS: &str = "/api/v1/pods";
pub(crate) const SECRETS: &str = "/api/v1/secrets";
pub(crate) const VOLUMES: &str = "/api/v1/persistentvolumes";

/// Returns the time as the API writes it.
fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

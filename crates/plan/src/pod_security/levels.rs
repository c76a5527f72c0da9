//! How a namespace gets its level of Pod Security.

use kubestead_k8s::Namespace;
use kubestead_spec::cluster::PodSecurity;

/// The API servers admit every pod in this namespace, whatever its labels say.
pub const EXEMPT_NAMESPACE: &str = "kube-system";
pub(super) const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

pub(super) fn parse_level(text: &str) -> Option<PodSecurity> {
    serde_json::from_value(text.into()).ok()
}

/// Returns the level that a Namespace object's own label sets.
pub(super) fn level_of(namespace: &Namespace) -> Option<PodSecurity> {
    parse_level(namespace.metadata.label(ENFORCE)?)
}
